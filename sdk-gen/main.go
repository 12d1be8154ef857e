// Command sdk-gen writes one language's SDK for a schema, with Pulumi's own generators.
//
// `pulumi package gen-sdk` does the same through the language hosts, but the hosts that can be
// built from published Go modules are too old for it.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	golang "github.com/pulumi/pulumi/pkg/v3/codegen/go"
	"github.com/pulumi/pulumi/pkg/v3/codegen/nodejs"
	"github.com/pulumi/pulumi/pkg/v3/codegen/python"
	"github.com/pulumi/pulumi/pkg/v3/codegen/schema"
)

// toolName is named in the header of every generated file.
const toolName = "sdk-gen"

func main() {
	if err := runCommand(os.Args[1:]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", toolName, err)
		os.Exit(1)
	}
}

func runCommand(args []string) error {
	if len(args) != 3 {
		return errors.New("expected three arguments: SCHEMA LANGUAGE OUTPUT_DIRECTORY")
	}
	schemaPath, language, outputDirectory := args[0], args[1], args[2]

	pkg, err := loadSchema(schemaPath)
	if err != nil {
		return fmt.Errorf("loading %s: %w", schemaPath, err)
	}
	files, err := generateSDK(pkg, language)
	if err != nil {
		return fmt.Errorf("generating the %s SDK: %w", language, err)
	}
	return writeFiles(outputDirectory, files)
}

func loadSchema(path string) (*schema.Package, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var spec schema.PackageSpec
	if err := json.Unmarshal(text, &spec); err != nil {
		return nil, err
	}
	// The schema refers to no other package, so nothing needs loading.
	pkg, diagnostics, err := schema.BindSpec(spec, schema.NewNullLoader(), schema.ValidationOptions{})
	if err != nil {
		return nil, err
	}
	if diagnostics.HasErrors() {
		return nil, errors.Join(diagnostics.Errs()...)
	}
	return pkg, nil
}

func generateSDK(pkg *schema.Package, language string) (map[string][]byte, error) {
	switch language {
	case "nodejs":
		return nodejs.GeneratePackage(toolName, pkg, nil, nil, false, nil)
	case "python":
		return python.GeneratePackage(toolName, pkg, nil, nil)
	case "go":
		return golang.GeneratePackage(toolName, pkg, nil)
	default:
		return nil, errors.New("the languages are nodejs, python and go")
	}
}

func writeFiles(outputDirectory string, files map[string][]byte) error {
	for name, content := range files {
		path := filepath.Join(outputDirectory, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(path, content, 0o644); err != nil {
			return err
		}
	}
	return nil
}
