package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/pulumi/pulumi/pkg/v3/codegen/schema"
)

const generatedHeader = "<!-- Generated from schema.json by `make schema`. -->"

const introduction = `Names are those of TypeScript and YAML. Python writes them in snake case, and Go with a capital.
[Common resource behaviour](../resources.md) explains sizes, durations and the costs of a change.
"Kept if removed" marks an input whose present value stays when you delete it from the program.`

// renderReference returns the text of each page by its file's name.
func renderReference(pkg *schema.Package) map[string]string {
	pages := map[string]string{}
	index := newPage("Reference")
	index.writeParagraph(introduction)

	index.writeParagraph("## Resources")
	index.writeTableHeader("Resource", "What it is")
	for _, resource := range pkg.Resources {
		name := getShortName(resource.Token)
		index.writeRow(fmt.Sprintf("[%s](%[1]s.md)", name), getFirstSentence(resource.Comment))
		pages[name+".md"] = renderResourcePage(resource)
	}

	index.writeParagraph("## Functions")
	index.writeTableHeader("Function", "What it does")
	for _, function := range pkg.Functions {
		name := getShortName(function.Token)
		index.writeRow(fmt.Sprintf("[%s](functions.md#%s)", name, strings.ToLower(name)), getFirstSentence(function.Comment))
	}
	pages["functions.md"] = renderFunctionsPage(pkg)

	index.writeParagraph("## Provider settings")
	index.writeParagraph("Set them with `pulumi config set " + pkg.Name + ":NAME VALUE`, or as the inputs of a `Provider`.")
	index.writeInputs("Setting", pkg.Provider.InputProperties)
	pages["README.md"] = index.renderMarkdown()
	return pages
}

func renderResourcePage(resource *schema.Resource) string {
	summary, rest, _ := strings.Cut(resource.Comment, "{{% examples %}}")
	example, importSection, _ := strings.Cut(rest, "{{% /examples %}}")
	p := newPage(getShortName(resource.Token))
	p.writeParagraph(summary)
	p.writeParagraph(collapseOtherLanguages(example))
	p.writeParagraph("## Inputs")
	p.writeInputs("Input", resource.InputProperties)
	p.writeParagraph("## Outputs")
	p.writeParagraph("It has an `id`, and each input is an output too.")
	p.writeOutputs(filterAdditionalOutputs(resource.Properties, resource.InputProperties))
	p.writeParagraph(importSection)
	return p.renderMarkdown()
}

func renderFunctionsPage(pkg *schema.Package) string {
	p := newPage("Functions")
	for _, function := range pkg.Functions {
		name := getShortName(function.Token)
		p.writeParagraph("## " + name)
		p.writeParagraph(function.Comment)
		p.writeInputs("Argument", function.Inputs.Properties)
		results := function.ReturnType.(*schema.ObjectType).Properties
		isLookupTarget := func(resource *schema.Resource) bool { return "get"+getShortName(resource.Token) == name }
		if itemIndex := slices.IndexFunc(pkg.Resources, isLookupTarget); itemIndex >= 0 {
			p.writeParagraph(describeLookupResult(pkg.Resources[itemIndex], results))
		} else {
			p.writeOutputs(results)
		}
	}
	return p.renderMarkdown()
}

// describeLookupResult links to the resource's page instead of repeating it.
func describeLookupResult(resource *schema.Resource, results []*schema.Property) string {
	var names []string
	for _, result := range results {
		names = append(names, "`"+result.Name+"`")
	}
	return fmt.Sprintf("It returns these outputs of a [%s](%[1]s.md): %s.", getShortName(resource.Token), strings.Join(names, ", "))
}

// filterAdditionalOutputs returns the outputs that no input equals in name and type.
func filterAdditionalOutputs(outputs, inputs []*schema.Property) []*schema.Property {
	return slices.DeleteFunc(slices.Clone(outputs), func(output *schema.Property) bool {
		return slices.ContainsFunc(inputs, func(input *schema.Property) bool {
			return input.Name == output.Name && formatType(input.Type, getTypeName) == formatType(output.Type, getTypeName)
		})
	})
}

var (
	shortcode = regexp.MustCompile(`\{\{% /?example %\}\}\n?`)
	fence     = regexp.MustCompile("(?s)```(python|go|yaml)\n.*?\n```\n")
	titles    = map[string]string{"python": "Python", "go": "Go", "yaml": "YAML"}
)

// collapseOtherLanguages wraps each code block of example, except TypeScript, in <details>.
func collapseOtherLanguages(example string) string {
	return fence.ReplaceAllStringFunc(shortcode.ReplaceAllString(example, ""), func(code string) string {
		title := titles[fence.FindStringSubmatch(code)[1]]
		return fmt.Sprintf("\n<details><summary>%s</summary>\n\n%s\n</details>\n", title, code)
	})
}

func getFirstSentence(text string) string {
	sentence, _, _ := strings.Cut(strings.Join(strings.Fields(text), " "), ". ")
	return strings.TrimSuffix(sentence, ".") + "."
}

// getShortName returns `Domain` for `libvirt:index/domain:Domain`.
func getShortName(token string) string {
	return token[strings.LastIndex(token, ":")+1:]
}
