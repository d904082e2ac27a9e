"""The pages' links lead somewhere."""

import pkgutil
import re

import pytest

from tests.docs.pages import PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_import_paths_that_pages_name_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    paths = set(re.findall(r"trl_klsts\.\w+(?:\.\w+)+", text))
    assert paths and all(pkgutil.resolve_name(path).__name__ == path.rpartition(".")[2] for path in paths)
