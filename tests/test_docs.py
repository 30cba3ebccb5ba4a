"""Every ```python block of the README and the manual runs."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = {
    str(page.relative_to(ROOT)): text
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in (text := page.read_text(encoding="utf-8"))
}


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
