"""`ampgraph dump`."""

import argparse

from .options import policy_of
from .output import emit

HELP = "show what runs in which precision, and why"
EXAMPLES = "ampgraph dump model.py:net --input 'f32[8,3,32,32]' --input 'i32[8]'"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("table", "text"), default="table")


def run(arguments: argparse.Namespace) -> int:
    from .._autocast import Autocast, autocast
    from .._model import Model
    from .._passes import rewrite
    from .._report import Report
    from .target import load

    fn, args = load(arguments.target, arguments.input)
    target = fn if isinstance(fn, Model | Autocast) else autocast(fn)
    rewritten = rewrite(target._record(args, {}).graph, policy_of(arguments, fn))
    emit(Report(rewritten) if arguments.format == "table" else str(rewritten.after), arguments.output)
    return 0
