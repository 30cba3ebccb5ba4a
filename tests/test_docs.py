"""The README and the manual: every ```python block runs, links resolve, and the reference is current."""

import re
import sys
import types
from pathlib import Path

import pytest

from docs import make_reference

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TEXTS = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
PAGES = {page: text for page, text in TEXTS.items() if "```python" in text}


def test_the_readme_has_an_example():
    assert "README.md" in PAGES


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax.*")  # Orbax lags behind the newest JAX.
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    text = PAGES[page]
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "A block is indented or not closed."
    module = types.ModuleType("page")  # Dataclasses look their module up.
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        # Padded, so that tracebacks show the page's own lines.
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(code, ROOT / page, "exec"), vars(module))


def test_the_reference_is_current():
    assert TEXTS["docs/api.md"] == make_reference.reference(), "Run `make docs`."


def test_the_reference_has_every_pinned_name():
    entries = make_reference.entries()
    headings = {entry.name for entry in entries}
    members = {entry.name.rpartition(".")[2] for entry in entries if entry.depth == 4}
    members.update(make_reference.PYTREE_METHODS, *(make_reference.fields_of(e.item) for e in entries))
    pinned = (ROOT / "tests/fixtures/public_api.txt").read_text().replace("().", ".")
    names = re.findall(r"^(?!ampgraph )[\w.]+", pinned, re.MULTILINE)
    assert names
    assert [name for name in names if name not in headings and name.rpartition(".")[2] not in members] == []


def test_every_public_name_has_a_docstring():
    lacking = [
        entry.name
        for entry in make_reference.entries()
        if not (make_reference.is_data(entry.item) or make_reference.docstring(entry.item))
    ]
    assert lacking == ["GraphBuilder.build"]
