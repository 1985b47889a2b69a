"""The manual's links lead somewhere."""

import re

import pytest

from tests.harness import ROOT

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *DOCS]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """The relative links, each as a path and an anchor, which may be empty."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken(targets):
    return [
        f"{path.name}#{anchor}"
        for path, anchor in targets
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken(links(page)) == []


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in DOCS} <= {path for path, _ in links(ROOT / "README.md")}


def test_the_pages_that_the_package_names_exist():
    source = "".join(path.read_text() for path in (ROOT / "dasgd_node").rglob("*.py"))
    named = re.findall(r"(docs/[\w-]+\.md)(?:#([\w-]+))?", source)
    assert named
    assert broken((ROOT / path, anchor) for path, anchor in named) == []
