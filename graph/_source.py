"""Finding the user's own line, for error messages and reports."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

_ROOT = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_OURS = tuple(os.path.join(_ROOT, folder, "") for folder in ("amp", "graph", "lists"))
_STANDARD_LIBRARY = os.path.join(os.path.realpath(sysconfig.get_path("stdlib")), "")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_LIBRARIES = frozenset({"amp", "equinox", "flax", "haiku", "jax", "jaxlib", "jaxtyping", "numpy", "optax"})


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@functools.cache
def is_user_file(filename: str) -> bool:
    if filename.startswith("<"):
        return not filename.startswith("<frozen")
    path = os.path.realpath(filename)
    parts = path.split(os.sep)
    for folder in _PACKAGE_FOLDERS:
        if folder in parts[:-1]:
            return parts[parts.index(folder) + 1] not in _LIBRARIES
    return not path.startswith((*_OURS, _STANDARD_LIBRARY))


def first_user_line(frames: Iterable[tuple[CodeType, int]]) -> Source | None:
    """The innermost user frame among (code, bytecode offset) pairs."""
    for code, offset in frames:
        if is_user_file(code.co_filename):
            return Source(code.co_filename, _line_at(code, offset))
    return None


@functools.lru_cache(maxsize=4096)
def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return next(lines, code.co_firstlineno)


def stack() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller() -> Source | None:
    return first_user_line((frame.f_code, frame.f_lasti) for frame in stack())


def explain(cause: str, fix: str, source: Source | None = None) -> str:
    """An error message: the cause, the user's line (by default the running one) and the fix."""
    source = source or caller()
    lines = [cause]
    if source is not None:
        code = linecache.getline(source.file, source.line).strip()
        lines.append(f"  At {source.file}:{source.line}" + (f": {code}" if code else ""))
    return "\n".join([*lines, f"  Fix: {fix}"])
