"""The Python examples of each page run, top to bottom, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

from trl_klsts.objectives import LENGTH_MEANS, POTENTIALS, PROPER_LOSSES, SURROGATES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, tiny_model_dir):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    shutil.copy(ROOT / "recipes" / "demo.jsonl", tmp_path / "pairs.jsonl")
    monkeypatch.chdir(tmp_path)
    for registry in (LENGTH_MEANS, POTENTIALS, PROPER_LOSSES, SURROGATES):
        monkeypatch.setattr(registry, "entries", dict(registry.entries))
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model_dir), page, "exec"), namespace)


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
