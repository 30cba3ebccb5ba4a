"""`ampgraph dump`."""

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from .._autocast import Autocast, autocast
from .._model import Model
from .._options import policy_from
from .._passes import rewrite
from .._report import Report
from .target import load


def dump(arguments: argparse.Namespace) -> None:
    fn, args = load(arguments.target, arguments.input)
    target = fn if isinstance(fn, Model | Autocast) else autocast(fn)
    options: Any = {
        name: getattr(arguments, name) for name in ("dtype", "level", "allow", "deny", "wide", "fuse")
    }
    options["policy"] = target.policy
    rewritten = rewrite(target._record(args, {}).graph, policy_from(options))
    if arguments.format == "table" and not arguments.output:
        Console().print(Report(rewritten))
        return
    text = f"# before\n{rewritten.before}\n\n# after\n{rewritten.after}"
    text = str(Report(rewritten)) if arguments.format == "table" else text
    if arguments.output:
        Path(arguments.output).write_text(text + "\n", encoding="utf-8")
    else:
        print(text)
