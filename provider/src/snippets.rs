//! Each resource's description in the schema, with its example from `provider/snippets`.

use std::sync::LazyLock;

use serde_json::Value as Json;

/// `make schema` converts the examples, so that building the plugin needs no Go.
static SNIPPETS: LazyLock<Json> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../snippets/converted.json")).expect("converted.json must be valid JSON")
});

/// Markdown, from which an SDK keeps the example in its own language.
pub fn build_description(token: &str, doc: &str, import_forms: &str) -> String {
    let name = token.rsplit(':').next().unwrap_or(token);
    let snippet = &SNIPPETS[name];
    let title = snippet["title"].as_str().unwrap_or_default();
    let programs: String = ["typescript", "python", "go", "yaml"]
        .map(|language| format_code_block(language, iter_strings(&snippet["programs"][language]).map(str::to_owned)))
        .concat();
    let format_command = |id| shell_words::join(["pulumi", "import", token, "example", id]);
    let commands = format_code_block("sh", iter_strings(&snippet["importIds"]).map(format_command));
    let example = wrap_in_shortcode("example", &format!("### {title}\n\n{programs}"));
    let examples = wrap_in_shortcode("examples", &format!("## Example\n\n{example}"));
    format!("{doc}\n\n{examples}\n## Import\n\nThe id is {import_forms}.\n\n{commands}")
}

fn iter_strings(list: &Json) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Json::as_str)
}

fn format_code_block(language: &str, lines: impl Iterator<Item = String>) -> String {
    format!("```{language}\n{}\n```\n", lines.collect::<Vec<_>>().join("\n"))
}

fn wrap_in_shortcode(shortcode: &str, text: &str) -> String {
    format!("{{{{% {shortcode} %}}}}\n{text}{{{{% /{shortcode} %}}}}\n")
}
