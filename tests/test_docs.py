"""The README and the manual: every ```python block runs, links resolve, and the reference is current."""

import re
import sys
import types
from collections import Counter
from pathlib import Path

import pytest
from stock_models import import_nnx

from docs import make_reference

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TEXTS = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
PAGES = {page: text for page, text in TEXTS.items() if "```python" in text}
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)


def anchors(text):
    """As GitHub makes them from headings: a repeated one gets a number."""
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", text), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def links(text):
    """The targets of a page's relative links and images."""
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", text))
    return re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", prose)


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / path if path else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(target.read_text(encoding="utf-8")))


@pytest.mark.parametrize("page", TEXTS)
def test_links_resolve(page):
    assert [link for link in links(TEXTS[page]) if not resolves(link, page)] == []


def test_a_broken_link_is_noticed():
    text = "[a](docs/api.md#amppolicy) [`b`](docs/api.md#none) ![c](none.png) [d](#limits) [e](#none)"
    broken = [link for link in links(text) if not resolves(link, "README.md")]
    assert broken == ["docs/api.md#none", "none.png", "#none"]


def test_the_readme_lists_every_page():
    assert set(TEXTS) - set(links(TEXTS["README.md"])) == {"README.md"}


def test_the_pages_that_the_source_names_exist():
    sources = (file for folder in ("amp", "graph", "lists") for file in (ROOT / folder).rglob("*.py"))
    named = {name for file in sources for name in re.findall(r"docs/[\w.]*\w", file.read_text("utf-8"))}
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []


def test_the_readme_has_an_example():
    assert "README.md" in PAGES


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax.*")  # Orbax lags behind the newest JAX.
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    text = PAGES[page]
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "A block is indented or not closed."
    if "import nnx" in text:
        import_nnx()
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
    assert lacking == []
