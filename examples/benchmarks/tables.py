"""The figures as tables for a terminal. A row is a dict, as in the JSON file."""

from typing import Any

from rich.table import Table
from rich.text import Text

Row = dict[str, Any]
SHOWN_KERNELS = 30


def _cell(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _time(row: Row) -> str:
    if row["failure"]:
        return "failed check" if row["failure"].startswith("failed check") else "failed"
    if row["ms"] is None:
        return "not timed"
    digits = 2 if row["ms"] < 10 else 1
    return f"{row['ms']:.{digits}f} ± {row['spread']:.{digits}f}"


def times(title: str, unit: str, rows: list[Row]) -> Table:
    errors = list(dict.fromkeys(key for row in rows for key in row if key.endswith(" error")))
    failures = "\n".join(f"{row['contender']}: {row['failure']}" for row in rows if row["failure"])
    table = Table("contender", f"ms a {unit}", "GiB", "compile s", *errors, title=title)
    table.caption, table.caption_justify = Text(failures) if failures else None, "left"
    for row in rows:
        cells = _cell(row["GiB"], ".2f"), _cell(row["compile s"], ".0f")
        table.add_row(row["contender"], _time(row), *cells, *(_cell(row.get(key), ".1e") for key in errors))
    return table


def _shortened(text: str, width: int, keep_end: bool = False) -> Text:
    if len(text) > width:
        text = "…" + text[1 - width :] if keep_end else text[: width - 1] + "…"
    return Text(text)


def kernels(title: str, row: Row) -> Table:
    shown, rest = row["kernels"][:SHOWN_KERNELS], row["kernels"][SHOWN_KERNELS:]
    total = sum(kernel["ms"] for kernel in row["kernels"])
    table = Table("ms", "share", "calls", "kernel", "from", title=f"{title}: {total:.2f} ms in kernels")
    if rest:
        sums = {key: sum(kernel[key] for kernel in rest) for key in ("ms", "calls")}
        shown.append(sums | {"name": f"{len(rest)} others", "origin": ""})
    for kernel in shown:
        figures = f"{kernel['ms']:.3f}", f"{kernel['ms'] / total:.1%}", f"{kernel['calls']:.4g}"
        table.add_row(*figures, _shortened(kernel["name"], 56), _shortened(kernel["origin"], 44, True))
    return table
