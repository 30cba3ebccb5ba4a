"""Running `ampgraph` inside the test's process."""

import contextlib
import io
import shlex
import sys
from typing import NamedTuple
from unittest import mock

from amp._cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def attempt(line: str, *more: object) -> Outcome:
    out, err = io.StringIO(), io.StringIO()
    own_path = mock.patch.object(sys, "path", list(sys.path))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), own_path:
        code = main([*shlex.split(line), *map(str, more)])
    return Outcome(code, out.getvalue(), err.getvalue())


def ampgraph(line: str, *more: object) -> str:
    """The stdout of a run that succeeds."""
    code, out, err = attempt(line, *more)
    assert code == 0, err
    return out
