"""Every relative link in the documentation and the examples resolves."""

import re

from lab.project import PROJECT_ROOT

PAGES = [
    *PROJECT_ROOT.glob("*.md"),
    *PROJECT_ROOT.glob("docs/**/*.md"),
    *PROJECT_ROOT.glob("examples/*.md"),
]
PAGES += PROJECT_ROOT.glob("examples/*/README.md")


def read_without_code_blocks(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def get_anchors(page):
    """Returns the anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", read_without_code_blocks(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in get_anchors(target))


def test_relative_links_resolve():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^):]+)\)", read_without_code_blocks(page))
    ]
    assert len(links) > len(PAGES)
    assert [(page, link) for page, link in links if not is_valid_link(page, link)] == []
