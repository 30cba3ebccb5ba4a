"""Tables of plain text, for a terminal of any width or for HTML. No cell is ever read as markup."""

import html
from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..graph._text import printable

_NARROWEST_TABLE = 76
_ROOMY = 100
_NUMBERS = frozenset({"count", "ops", "f8", "half", "f32", "casts", "FLOPs", "in half"})
_PRECISIONS = frozenset({"before", "after"})
# These wrap; in a narrow terminal each gets a line of its own.
_PROSE = frozenset({"reason", "detail", "selectors", "members", "where"})


def coloured(text: str) -> Text:
    """Dtypes by colour. They are always spelled out too."""
    result = Text(text)
    for pattern, style in ((r"\bf32\b", "blue"), (r"\bb?f16\b", "yellow"), (r"\bf8\w*", "magenta")):
        result.highlight_regex(pattern, style)
    return result


class Section(NamedTuple):
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self.rows:
            return
        yield Text()
        if options.max_width < _NARROWEST_TABLE:
            yield from self._records()
            return
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        shown = [i for i in range(len(self.headings)) if options.max_width >= _ROOMY or self._matters(i)]
        for heading in (self.headings[i] for i in shown):
            table.add_column(heading, justify="right" if heading in _NUMBERS else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*(_cell(self.headings[i], row[i]) for i in shown))
        yield table

    def _matters(self, column: int) -> bool:
        return self.headings[column] != "before" or any(row[column] not in ("", "f32") for row in self.rows)

    def _records(self) -> RenderResult:
        for first, *rest in self.rows:
            cells = [(heading, cell) for heading, cell in zip(self.headings[1:], rest, strict=True) if cell]
            yield Text(printable(first), style="bold", overflow="fold")
            short = ", ".join(f"{heading} {cell}" for heading, cell in cells if heading not in _PROSE)
            for line in filter(None, (short, *(cell for heading, cell in cells if heading in _PROSE))):
                yield Padding(Text(printable(line), overflow="fold"), (0, 0, 0, 2), expand=False)

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            texts = (html.escape(printable(cell)) for cell in cells)
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{t}</{tag}>' for t in texts) + "</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        return (
            f"<table><thead>{row(self.headings, 'th')}</thead><tbody>{body}</tbody></table>" if body else ""
        )


def _cell(heading: str, text: str) -> Text:
    return (
        coloured(text)
        if heading in _PRECISIONS
        else Text(printable(text), style="dim" * (heading == "source"))
    )


class Sheet(NamedTuple):
    """A headline, lines below it, tables and warnings."""

    title: str
    lines: Sequence[str]
    sections: Sequence[Section]
    warnings: Sequence[str] = ()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(printable(self.title), style="bold")
        yield from (Text(printable(line)) for line in self.lines)
        yield from self.sections
        yield from (Text(f"\nwarning: {printable(message)}", style="yellow") for message in self.warnings)

    def html(self) -> str:
        title, *lines = (html.escape(printable(line)) for line in (self.title, *self.lines))
        warnings = "".join(f"<p>warning: {html.escape(printable(text))}</p>" for text in self.warnings)
        heading = "<br>".join([f"<b>{title}</b>", *lines])
        return f"<p>{heading}</p>{''.join(section.html() for section in self.sections)}{warnings}"


class Listing(NamedTuple):
    """The text form or a diff of it, in colour. Lines are left for the terminal to wrap."""

    text: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.text.split("\n"):
            text = coloured(line)
            text.highlight_regex(r"^\+", "bold green")
            text.highlight_regex(r"^-.*", "red")
            text.highlight_regex(r"(^|  )# .*", "dim")
            yield from text.render(console, end="\n")
