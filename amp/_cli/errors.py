"""Errors as the command shows them: the cause, the user's line and the fix."""

import re
import traceback
from pathlib import Path

_MOST_LINES = 8
_MOST_CHARACTERS = 600


def mistake(cause: str, fix: str) -> ValueError:
    """Something wrong on the command line, where there is no line of code to point at."""
    return ValueError(f"{cause}\n  Fix: {fix}")


def describe(error: BaseException, target: str = "") -> str:
    """A short message for any error. Ours already say what to do; others get the line that raised them."""
    text = str(error).strip()
    if "\n  Fix: " in text:
        return _harmless(re.sub(r"\n  At (.+?):\d+.*", _unless_launcher, text))
    lines = text.split("\n\n")[0].splitlines()[:_MOST_LINES]
    cause = f"{type(error).__name__}: " + "\n  ".join(line[:_MOST_CHARACTERS] for line in lines)
    frame = _users_frame(error)
    place = f"\n  At {frame.filename}:{frame.lineno}: {frame.line or ''}".rstrip(": ") if frame else ""
    return _harmless(f"{cause.rstrip(': ')}{place}\n  Fix: {_fix(error, target if frame else '')}")


def _fix(error: BaseException, target: str) -> str:
    more = "--traceback shows the whole error."
    if isinstance(error, ModuleNotFoundError):
        return f"install {error.name!r} beside ampgraph, or put its folder on PYTHONPATH."
    if isinstance(error, SystemExit):
        return 'put the script\'s own work under `if __name__ == "__main__":`.'
    if isinstance(error, TypeError | ValueError) and re.search("shape|dimension|rank|broadcast", str(error)):
        return f"check the order, shapes and dtypes of the inputs. {more}"
    return f"correct {target}, which raised this, or its inputs. {more}" if target else more


def _is_launcher(file: str) -> bool:
    return file.startswith("<") or Path(file).stem in ("ampgraph", "runpy", "__main__")


def _unless_launcher(line: re.Match[str]) -> str:
    return "" if _is_launcher(line[1]) else line[0]


def _users_frame(error: BaseException) -> traceback.FrameSummary | None:
    from ..graph._source import is_user_file

    if isinstance(error, SyntaxError) and error.filename:
        return traceback.FrameSummary(error.filename, error.lineno, "")
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f for f in frames if is_user_file(f.filename) and not _is_launcher(f.filename)), None)


def _harmless(text: str) -> str:
    """A message may quote a user's name, which must not drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
