"""The `ampgraph` command. JAX is imported only once the arguments have been read."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

_EXAMPLES = """\
examples:
  ampgraph dump model.py:net --input 'f32[8,3,32,32]' --input 'i32[8]'
  ampgraph dump model.py:make_example --dtype float16 --deny scope:head --format text
"""


def _version() -> str:
    try:
        return importlib.metadata.version("ampgraph")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "ampgraph", description="Automatic mixed precision for JAX.", epilog=_EXAMPLES, formatter_class=raw
    )
    parser.add_argument("--version", action="version", version=f"ampgraph {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    dump = commands.add_parser(
        "dump", help="show what runs in which precision, and why", epilog=_EXAMPLES, formatter_class=raw
    )
    dump.add_argument(
        "target",
        help="file.py:name or module:name, which is executed: a model or function, or a function of no "
        "arguments that returns (fn, args)",
    )
    dump.add_argument("--input", action="extend", nargs="+", default=[], help="an argument, as 'f32[8,3]'")
    dump.add_argument("--format", choices=("table", "text"), default="table")
    dump.add_argument("-o", "--output", metavar="FILE", help="write here, not to stdout")
    dump.add_argument("--dtype", help="bfloat16 or float16 (default: the target's own, else bfloat16)")
    dump.add_argument("--level", help="O0, O1 or O2 (default: the target's own, else O1)")
    for name, meaning in (
        ("allow", "run in half"),
        ("deny", "keep in fp32"),
        ("wide", "give an fp32 result"),
    ):
        dump.add_argument(
            f"--{name}", action="extend", nargs="+", metavar="SELECTOR", help=f"ops to {meaning}"
        )
    dump.add_argument("--fuse", action=argparse.BooleanOptionalAction, help="use faster equivalents")
    dump.add_argument("--traceback", action="store_true", help="show the traceback of an error")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        from .dump import dump

        dump(arguments)
    except Exception as error:
        if arguments.traceback:
            raise
        print(f"ampgraph: {type(error).__name__}: {error}", file=sys.stderr)
        return 2
    return 0
