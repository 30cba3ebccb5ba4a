"""`ampgraph dump`."""

import argparse

from .errors import mistake
from .output import format_for

HELP = "show what runs in which precision, and why"
EXAMPLES = """\
examples:
  ampgraph dump model.py:net --input 'f32[8,3,32,32]' --input 'labels=i32[8]'
  ampgraph dump model.py:example --dtype float16 --by scope
  ampgraph dump model.py:example --device H100 --unfused attention
  ampgraph dump model.py:example --why scope:head
  ampgraph dump model.py:example --format diff
  ampgraph dump model.py:example --format text --stage after --backward
  ampgraph dump model.py:example -o graph.html
"""

_FORMATS = ("table", "text", "diff", "stablehlo", "json", "dot", "svg", "html")
# The formats that each flag has a meaning in.
_FORMATS_OF = {
    "by": ("table",),
    "why": ("table",),
    "backward": ("text", "stablehlo", "dot", "svg"),
    "depth": ("table", "dot", "svg"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--format",
        choices=_FORMATS,
        type=str.lower,
        metavar="FORMAT",
        help=f"{', '.join(_FORMATS)} (default: by the suffix of -o, else table)",
    )
    parser.add_argument("--by", choices=("op", "scope"), help="the table's rows (default: op)")
    parser.add_argument(
        "--why", metavar="SELECTOR", help="explain the ops that a selector or file.py:LINE picks"
    )
    parser.add_argument("--stage", metavar="NAME", help="before, after, or the pass to stop after")
    parser.add_argument("--backward", action="store_true", default=None, help="include the backward pass")
    parser.add_argument("--depth", type=int, metavar="N", help="levels of scopes to unfold")
    parser.add_argument(
        "--memory",
        action=argparse.BooleanOptionalAction,
        help="measure the bytes kept for the backward pass (default: up to 5,000 nodes)",
    )


def run(arguments: argparse.Namespace) -> int:
    name = format_for(arguments.output, arguments.format, _FORMATS)
    for flag, formats in _FORMATS_OF.items():
        if getattr(arguments, flag) is not None and name not in formats:
            raise mistake(
                f"--{flag} means nothing to the format {name}.", f"use --format {' or '.join(formats)}."
            )
    if arguments.depth is not None and arguments.depth < 0:
        raise mistake(f"--depth is {arguments.depth}.", "give a number of levels, 0 or more.")

    from .formats import dump

    dump(name, arguments)
    return 0
