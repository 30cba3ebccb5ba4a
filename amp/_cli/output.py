"""Results go to stdout or to a file that is replaced whole; everything else goes to stderr."""

import contextlib
import errno
import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from .errors import mistake

_BY_SUFFIX = {
    **{f".{name}": name for name in ("diff", "json", "dot", "svg", "html", "png", "pdf")},
    **{".htm": "html", ".gv": "dot", ".mlir": "stablehlo"},
}

_RESULTS: ContextVar[TextIO | None] = ContextVar("results", default=None)
_FILE_WIDTH = 120


@contextlib.contextmanager
def results_only() -> Iterator[None]:
    """Keep stdout for `emit`, so that a target's own `print` cannot spoil a JSON dump."""
    token = _RESULTS.set(sys.stdout)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _RESULTS.reset(token)


def emit(result: Any, output: str | None) -> None:
    """Write a string as it is, or anything that `rich` can print."""
    if output and output != "-":
        with _explaining(output):
            _replace(Path(output), _encoded(_text(result, None)))
        return
    stream = _RESULTS.get() or sys.stdout
    text = _text(result, stream)
    try:
        if isinstance(stream, io.TextIOWrapper):
            # A table suits the terminal's encoding; JSON, DOT, SVG and HTML are UTF-8 anywhere.
            stream.flush()
            stream.buffer.write(_encoded(text, "utf-8" if isinstance(result, str) else stream.encoding))
        else:
            stream.write(text)
        stream.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def is_terminal(output: str | None) -> bool:
    return output in (None, "-") and (_RESULTS.get() or sys.stdout).isatty()


def format_for(output: str | None, chosen: str | None, formats: Sequence[str]) -> str:
    """The chosen format, or else the one that the output's suffix names, or else a table."""
    suffix = Path(output or "").suffix.lower()
    name = chosen or _BY_SUFFIX.get(suffix, "table")
    if name not in formats:
        raise mistake(f"This command cannot write a {suffix} file.", f"use --format {' or '.join(formats)}.")
    return name


def check_writable(output: str | None, sources: Iterable[str] = ()) -> None:
    """Fail before the work, not after it. `sources` name the files that the command reads."""
    if not output or output == "-":
        return
    if os.path.isfile(output) and any(os.path.isfile(s) and os.path.samefile(s, output) for s in sources):
        raise mistake(f"The output {output!r} is a file that this command reads.", "give -o another name.")
    with _explaining(output):
        path = Path(output).resolve()
        if path.is_dir():
            raise OSError(errno.EISDIR, "it is a folder")
        if not Path(output).exists() and not path.parent.is_dir():
            raise OSError(errno.ENOENT, f"there is no folder {str(Path(output).parent)!r}")
        if not os.access(output if Path(output).exists() else path.parent, os.W_OK):
            raise OSError(errno.EACCES, "permission denied")


@contextlib.contextmanager
def _explaining(output: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "give -o a file in a folder that exists and that you can write to."
        raise mistake(f"Cannot write {output!r}: {error.strerror or error}.", fix) from error


def _encoded(text: str, encoding: str = "utf-8") -> bytes:
    return text.encode(encoding, "backslashreplace")


def _text(result: Any, stream: TextIO | None) -> str:
    if isinstance(result, str):
        return result if result.endswith("\n") else result + "\n"
    from rich.console import Console

    on_screen = stream is not None and (stream.isatty() or "COLUMNS" in os.environ)
    plain = stream is None or bool(os.environ.get("NO_COLOR"))
    console = Console(
        file=stream or io.StringIO(),
        width=None if on_screen else _FILE_WIDTH,
        color_system=None if plain else "auto",
        force_jupyter=False,
    )
    with console.capture() as capture:
        console.print(result, crop=False)
    return "".join(line.rstrip() + "\n" for line in capture.get().splitlines())


def _replace(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/null.
        path.write_bytes(data)
        return
    path = path.resolve()
    draft = path.with_name(f".ampgraph-{secrets.token_hex(4)}.tmp")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
