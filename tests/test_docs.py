"""The Python examples of the docs run, their links resolve, and the API reference is current."""

import re
import shutil
from pathlib import Path

import pytest
from matplotlib import pyplot

from docs import generate_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_PAGE = "input.md"  # the examples of the other pages run with the slow tests
SLOW_MARKS = [pytest.mark.slow, pytest.mark.optimized]


def extract_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name == QUICK_PAGE else SLOW_MARKS)
        for page in PAGES
        if extract_blocks(page)
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    pyplot.switch_backend("agg")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in extract_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
    pyplot.close("all")


def test_links_resolve_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_api_reference_is_current():
    expected = generate_api.render_reference()
    for text in (
        "### `jm.fit`",
        "Fit.transition_matrix(",
        "- `loglik: float`",
        "### `jm.core.fit_intensities`",
    ):
        assert text in expected
    is_current = generate_api.OUTPUT_PATH.read_text(encoding="utf-8") == expected
    assert is_current, "Run `python3 dev.py docs`."
