"""Error messages for bad options."""

import os
import traceback
from collections.abc import Iterable
from difflib import get_close_matches

_ROOT = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_NOT_THE_USERS = (
    *(os.path.join(_ROOT, folder, "") for folder in ("amp", "graph", "lists")),
    os.path.realpath(traceback.__file__).replace("traceback", "dataclasses"),
)


class OptionError(ValueError):
    """Its message gives the cause, the user's line and the fix."""

    cause: str
    fix: str


def bad_option(cause: str, fix: str) -> OptionError:
    lines = [cause]
    for frame in reversed(traceback.extract_stack()):
        generated = frame.filename.startswith("<") and frame.name == "__init__"
        if not generated and not os.path.realpath(frame.filename).startswith(_NOT_THE_USERS):
            lines.append(f"  At {frame.filename}:{frame.lineno}" + (f": {frame.line}" if frame.line else ""))
            break
    error = OptionError("\n".join([*lines, f"  Fix: {fix}"]))
    error.cause, error.fix = cause, fix
    return error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    near = get_close_matches(word, sorted(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
