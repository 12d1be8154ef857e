"""The provider's top-level modules import only from lower layers. Unit tests are exempt."""

import pytest

from lab.project import PROJECT_ROOT
from lab.rust_source import list_source_files, tokenize_source

SOURCE_DIRECTORY = "provider/src"
ALLOWED_IMPORTS = {
    "types": set(),
    "xml": {"types"},
    "image": {"types"},
    "libvirt": {"types", "xml", "image"},
    "storage": {"types", "xml", "image", "libvirt"},
    "framework": {"types", "xml", "image", "libvirt", "storage"},
    "resources": {"types", "xml", "image", "libvirt", "storage", "framework"},
    "functions": {"types", "xml", "image", "libvirt", "storage", "framework", "resources"},
    "compat": {"types", "xml", "image", "libvirt", "storage", "framework", "resources"},
}
UNRESTRICTED_MODULES = {"cli", "lib", "main", "package", "publication", "snippets"}


def find_imported_names(source, module_depth):
    """The items of the crate root that `source` names. `module_depth` is 1 in a top-level module.

    `super` is resolved as if `source` had no inline module.
    """
    tokens, names = list(tokenize_source(source)), set()
    for prefix in ["crate", "::"], ["super", "::"] * module_depth:
        for end in range(len(prefix), len(tokens)):
            if tokens[end - len(prefix) : end] == prefix:
                names.update(list_first_segments(tokens[end:]))
    return names


def list_first_segments(tokens):
    """The first segment of each path in the use tree with which `tokens` begins."""
    segments, brace_depth, previous = [], 0, ","
    for token in tokens:
        if brace_depth <= 1 and previous in ("{", ",") and token not in ("{", "}"):
            segments.append(token)
        brace_depth += (token == "{") - (token == "}")
        previous = token
        if brace_depth == 0:
            break
    return segments


def get_module_path(file):
    parts = file.relative_to(PROJECT_ROOT / SOURCE_DIRECTORY).with_suffix("").parts
    return parts[:-1] if parts[-1] == "mod" else parts


MODULE_PATHS = {file: get_module_path(file) for file in list_source_files(SOURCE_DIRECTORY)}


def test_every_top_level_module_has_a_layer():
    modules = {path[0] for path in MODULE_PATHS.values()}
    assert modules == ALLOWED_IMPORTS.keys() | UNRESTRICTED_MODULES


@pytest.mark.parametrize("module", ALLOWED_IMPORTS)
def test_module_imports_only_from_lower_layers(module):
    violations = [
        f"{'::'.join(path)} imports {name}"
        for file, path in MODULE_PATHS.items()
        if path[0] == module
        for name in sorted(find_imported_names(file.read_text(), len(path)))
        if name != module and name not in ALLOWED_IMPORTS[module]
    ]
    assert violations == []


def test_grouped_relative_and_inline_paths_are_imports():
    source = """
        use crate::{cli::{doctor, discover}, image};
        use super::sibling;
        use super::super::storage::record;
        fn run() { crate::xml::parse("crate::text") }
        #[cfg(test)]
        mod tests { use crate::resources; }
    """
    assert find_imported_names(source, module_depth=2) == {"cli", "image", "storage", "xml"}
