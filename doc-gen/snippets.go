package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/blang/semver"
	"github.com/pulumi/pulumi-yaml/pkg/pulumiyaml"
	converter "github.com/pulumi/pulumi-yaml/pkg/pulumiyaml/codegen"
	golang "github.com/pulumi/pulumi/pkg/v3/codegen/go"
	"github.com/pulumi/pulumi/pkg/v3/codegen/hcl2/syntax"
	"github.com/pulumi/pulumi/pkg/v3/codegen/nodejs"
	"github.com/pulumi/pulumi/pkg/v3/codegen/pcl"
	"github.com/pulumi/pulumi/pkg/v3/codegen/python"
	"github.com/pulumi/pulumi/pkg/v3/codegen/schema"
	"gopkg.in/yaml.v3"
)

// A snippet is a resource's example. Its file has two YAML documents: the first gives the title
// and the ids by which the resource could be imported, and the second is the program.
type snippet struct {
	Title     string   `yaml:"title" json:"title"`
	ImportIDs []string `yaml:"importIds" json:"importIds"`
	// The lines of the program, by the name that Markdown fences give its language.
	Programs map[string][]string `yaml:"-" json:"programs"`
}

var generators = []struct {
	language, file  string
	generateProgram converter.GenerateFunc
}{
	{"typescript", "index.ts", nodejs.GenerateProgram},
	{"python", "__main__.py", python.GenerateProgram},
	{"go", "main.go", golang.GenerateProgram},
}

// convertSnippets returns converted.json, which the plugin puts into its schema, and each program
// as a file of its own for the compilers to check.
func convertSnippets(pkg *schema.Package, directory string) (map[string]string, error) {
	files := map[string]string{}
	snippets := map[string]snippet{}
	for _, resource := range pkg.Resources {
		name := getShortName(resource.Token)
		path := filepath.Join(directory, name+".yaml")
		converted, err := convertSnippet(pkg, path)
		if err != nil {
			return nil, fmt.Errorf("converting %s: %w", path, err)
		}
		snippets[name] = converted
		for _, generator := range generators {
			files[filepath.Join(name, generator.file)] = strings.Join(converted.Programs[generator.language], "\n")
		}
	}
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(snippets)
	files["converted.json"] = text.String()
	return files, err
}

func convertSnippet(pkg *schema.Package, path string) (snippet, error) {
	var result snippet
	text, err := os.ReadFile(path)
	if err != nil {
		return result, err
	}
	header, source, found := strings.Cut(string(text), "\n---\n")
	if !found {
		return result, errors.New("no line `---` ends its title and importIds")
	}
	if err := yaml.Unmarshal([]byte(header), &result); err != nil {
		return result, err
	}
	template, loadDiagnostics, err := pulumiyaml.LoadYAMLBytes(path, []byte(source))
	if err := diagnosticsToError(loadDiagnostics, err); err != nil {
		return result, err
	}
	pclSource, diagnostics, err := converter.ConvertTemplateIL(template, singlePackageLoader{pkg})
	if err := diagnosticsToError(diagnostics, err); err != nil {
		return result, err
	}
	result.Programs = map[string][]string{"yaml": splitLines(source)}
	for _, generator := range generators {
		files, err := translateProgram(pkg, pclSource, generator.generateProgram)
		if err != nil {
			return result, fmt.Errorf("to %s: %w", generator.language, err)
		}
		result.Programs[generator.language] = splitLines(string(files[generator.file]))
	}
	return result, nil
}

// translateProgram translates pclSource from PCL, Pulumi's intermediate language. The converter's
// own binding omits the types, without which the Go code does not compile.
func translateProgram(pkg *schema.Package, pclSource string, generator converter.GenerateFunc) (map[string][]byte, error) {
	parser := syntax.NewParser()
	err := parser.ParseFile(strings.NewReader(pclSource), "main.pp")
	if err := diagnosticsToError(parser.Diagnostics, err); err != nil {
		return nil, err
	}
	program, diagnostics, err := pcl.BindProgram(parser.Files, pcl.Loader(singlePackageLoader{pkg}))
	if err := diagnosticsToError(diagnostics, err); err != nil {
		return nil, err
	}
	files, diagnostics, err := generator(program)
	return files, diagnosticsToError(diagnostics, err)
}

// diagnosticsToError treats warnings as errors: the converter only warns of an input that does not exist.
func diagnosticsToError[D interface {
	~[]E
	error
}, E any](diagnostics D, err error) error {
	if len(diagnostics) > 0 {
		return diagnostics
	}
	return err
}

func splitLines(text string) []string {
	return strings.Split(strings.TrimSpace(text), "\n")
}

// singlePackageLoader serves the schema, so that Pulumi starts no plugin to load it.
type singlePackageLoader struct{ pkg *schema.Package }

func (l singlePackageLoader) LoadPackage(name string, _ *semver.Version) (*schema.Package, error) {
	if name != l.pkg.Name {
		return nil, fmt.Errorf("an example may use only the package %s, not %s", l.pkg.Name, name)
	}
	return l.pkg, nil
}

func (l singlePackageLoader) LoadPackageV2(_ context.Context, descriptor *schema.PackageDescriptor) (*schema.Package, error) {
	return l.LoadPackage(descriptor.Name, descriptor.Version)
}

func (l singlePackageLoader) LoadPackageReference(name string, version *semver.Version) (schema.PackageReference, error) {
	pkg, err := l.LoadPackage(name, version)
	if err != nil {
		return nil, err
	}
	return pkg.Reference(), nil
}

func (l singlePackageLoader) LoadPackageReferenceV2(
	_ context.Context, descriptor *schema.PackageDescriptor,
) (schema.PackageReference, error) {
	return l.LoadPackageReference(descriptor.Name, descriptor.Version)
}
