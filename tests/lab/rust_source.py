"""A lexer for the project's Rust source, which omits comments and unit tests."""

import re
from collections.abc import Iterator
from pathlib import Path

from .project import PROJECT_ROOT

_TOKEN = re.compile(
    r"""
    //[^\n]* | /\*.*?\*/
    | b?r(?P<hashes>\#*)".*?"(?P=hashes) | b?"(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'
    | \#\[cfg\((?:any\()?test\b[^\]]*\]
    | \w+ | :: | \S
    """,
    re.VERBOSE | re.DOTALL,
)
_TEST_MODULE_DECLARATION = re.compile(r"#\[cfg\((?:any\()?test\b.*\]\s+(?:pub\S* )?mod (\w+);")


def list_source_files(directory: str) -> list[Path]:
    """The non-test Rust files under `directory`, which is relative to the project root."""
    files = sorted((PROJECT_ROOT / directory).rglob("*.rs"))
    test_modules = {
        (file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")) / name
        for file in files
        for name in _TEST_MODULE_DECLARATION.findall(file.read_text())
    }
    return [
        file for file in files if test_modules.isdisjoint([file.with_suffix(""), *file.parents])
    ]


def tokenize_source(source: str) -> Iterator[str]:
    """Yields the tokens of `source`, without comments and `#[cfg(test)]` items."""
    is_test_item, brace_depth = False, 0
    for match in _TOKEN.finditer(source):
        token = match[0]
        if is_test_item:
            brace_depth += (token == "{") - (token == "}")
            is_test_item = brace_depth > 0 or token not in (";", "}")
        elif token.startswith("#["):
            is_test_item = True
        elif not token.startswith(("//", "/*")):
            yield token


def find_string_literals(source: str) -> set[str]:
    """The text between the quotes of each string literal in `source`, with escapes unchanged."""
    matches = (re.fullmatch(r'(?s)b?r?#*"(.*)"#*', token) for token in tokenize_source(source))
    return {match[1] for match in matches if match}
