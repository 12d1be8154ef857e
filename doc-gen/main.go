// Command doc-gen converts the resources' examples to every language, and writes the reference.
//
// It is separate from sdk-gen because Pulumi's YAML converter needs an older release of Pulumi's
// libraries. The versions are those of tools/yaml, so that the two share compiled packages.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/pulumi/pulumi/pkg/v3/codegen/schema"
)

func main() {
	if err := runCommand(os.Args[1:]); err != nil {
		fmt.Fprintf(os.Stderr, "doc-gen: %v\n", err)
		os.Exit(1)
	}
}

func runCommand(args []string) error {
	isSnippets := len(args) == 4 && args[0] == "snippets"
	if !isSnippets && (len(args) != 3 || args[0] != "reference") {
		return errors.New("expected `snippets SCHEMA SOURCES OUTPUT_DIRECTORY` or `reference SCHEMA OUTPUT_DIRECTORY`")
	}
	pkg, err := loadSchema(args[1])
	if err != nil {
		return fmt.Errorf("loading %s: %w", args[1], err)
	}
	if !isSnippets {
		return writeFiles(args[2], renderReference(pkg))
	}
	files, err := convertSnippets(pkg, args[2])
	if err != nil {
		return err
	}
	return writeFiles(args[3], files)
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
	return schema.ImportSpec(spec, nil, schema.ValidationOptions{})
}

func writeFiles(directory string, files map[string]string) error {
	for name, text := range files {
		path := filepath.Join(directory, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			return err
		}
	}
	return nil
}
