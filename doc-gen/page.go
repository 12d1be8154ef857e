package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pulumi/pulumi/pkg/v3/codegen"
	"github.com/pulumi/pulumi/pkg/v3/codegen/schema"
)

// A page is Markdown that ends with a section for each type that its tables name.
type page struct {
	text  strings.Builder
	types []schema.Type
}

func newPage(title string) *page {
	p := &page{}
	p.text.WriteString(generatedHeader + "\n")
	p.writeParagraph("# " + title)
	return p
}

func (p *page) writeParagraph(text string) {
	p.text.WriteString("\n" + strings.TrimSpace(text) + "\n")
}

func (p *page) writeTableHeader(headings ...string) {
	p.text.WriteString("\n")
	p.writeRow(headings...)
	p.writeRow(slices.Repeat([]string{"---"}, len(headings))...)
}

func (p *page) writeRow(cells ...string) {
	for _, cell := range cells {
		fmt.Fprintf(&p.text, "| %s ", strings.ReplaceAll(strings.Join(strings.Fields(cell), " "), "|", `\|`))
	}
	p.text.WriteString("|\n")
}

func (p *page) writeInputs(heading string, properties []*schema.Property) {
	headings := []string{heading, "Type", "Description", "Default", "Cost of change"}
	if !slices.ContainsFunc(properties, func(property *schema.Property) bool { return parseDescription(property).changeImpact != "" }) {
		headings = headings[:4]
	}
	p.writeTableHeader(headings...)
	for _, property := range properties {
		parsed := parseDescription(property)
		cells := []string{"`" + property.Name + "`", formatType(property.Type, p.formatLink), parsed.text, parsed.defaultValue, parsed.changeImpact}
		p.writeRow(cells[:len(headings)]...)
	}
}

func (p *page) writeOutputs(properties []*schema.Property) {
	if len(properties) > 0 {
		p.writeTableHeader("Output", "Type", "Description")
	}
	for _, property := range properties {
		p.writeRow("`"+property.Name+"`", formatType(property.Type, p.formatLink), parseDescription(property).text)
	}
}

func (p *page) renderMarkdown() string {
	if len(p.types) > 0 {
		p.writeParagraph("## Types")
	}
	// Describing one type can add others to the list.
	for itemIndex := 0; itemIndex < len(p.types); itemIndex++ {
		p.writeParagraph("### " + getTypeName(p.types[itemIndex]))
		switch t := p.types[itemIndex].(type) {
		case *schema.EnumType:
			p.writeEnum(t)
		case *schema.ObjectType:
			p.writeObject(t)
		}
	}
	return p.text.String()
}

func (p *page) writeEnum(enum *schema.EnumType) {
	p.writeTableHeader("Value", "Meaning")
	for _, element := range enum.Elements {
		p.writeRow(fmt.Sprintf("`%v`", element.Value), element.Comment)
	}
}

func (p *page) writeObject(object *schema.ObjectType) {
	// An object with output-only fields has a second type for its outputs.
	isInputType := func(other schema.Type) bool { return getTypeName(other)+"State" == getTypeName(object) }
	if itemIndex := slices.IndexFunc(p.types, isInputType); itemIndex >= 0 {
		p.writeParagraph("The fields of a " + p.formatLink(p.types[itemIndex]) + ", with those that were generated filled in.")
		p.writeOutputs(filterAdditionalOutputs(object.Properties, p.types[itemIndex].(*schema.ObjectType).Properties))
		return
	}
	p.writeParagraph(object.Comment)
	if parseDescription(object.Properties[0]).defaultValue == "" {
		p.writeOutputs(object.Properties)
	} else {
		p.writeInputs("Field", object.Properties)
	}
}

// formatLink returns a link to the section of t, and adds that section to the page.
func (p *page) formatLink(t schema.Type) string {
	name := getTypeName(t)
	if !slices.ContainsFunc(p.types, func(other schema.Type) bool { return getTypeName(other) == name }) {
		p.types = append(p.types, t)
	}
	return fmt.Sprintf("[%s](#%s)", name, strings.ToLower(name))
}

// getTypeName returns the name of an enum or an object.
func getTypeName(t schema.Type) string {
	if object, ok := t.(*schema.ObjectType); ok {
		return getShortName(object.Token)
	}
	return getShortName(t.(*schema.EnumType).Token)
}

// formatType formats t, with formatNamedType for the enums and objects in it.
func formatType(t schema.Type, formatNamedType func(schema.Type) string) string {
	switch t := codegen.UnwrapType(t).(type) {
	case *schema.ArrayType:
		return "list of " + formatType(t.ElementType, formatNamedType)
	case *schema.MapType:
		return "map of " + formatType(t.ElementType, formatNamedType)
	case *schema.EnumType, *schema.ObjectType:
		return formatNamedType(t)
	default:
		return t.String()
	}
}

type description struct{ text, defaultValue, changeImpact string }

// parseDescription splits the description of property. The schema generator ends that of an input
// with one labelled line for its default and one for each change impact.
func parseDescription(property *schema.Property) description {
	var parsed description
	for line := range strings.Lines(property.Comment) {
		label, value, _ := strings.Cut(strings.TrimSuffix(strings.TrimSpace(line), "."), ": ")
		switch label {
		case "Default":
			parsed.defaultValue = value
		case "Required":
			parsed.defaultValue = "**required**"
		case "Cost of change":
			parsed.changeImpact = value
		case "Cost of adding or removing it", "Cost of adding or removing an item":
			parsed.changeImpact = strings.TrimPrefix(label, "Cost of ") + ": " + value
		case "Removing it keeps the present value":
			parsed.changeImpact += "; kept if removed"
		default:
			parsed.text += line
		}
	}
	if property.Secret {
		parsed.text += " It is secret."
	}
	return parsed
}
