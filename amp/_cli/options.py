"""The flags that commands share."""

import argparse
import dataclasses
import os
import re
from typing import TYPE_CHECKING, Any

from ..lists import Policy
from .errors import mistake

if TYPE_CHECKING:
    from ..graph._device import Device

_SELECTORS = {"allow": "run in half", "deny": "keep in fp32", "wide": "give an fp32 result"}


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        nargs="?",  # See `find_target`.
        help="file.py:name or module:name, which is Python code and is executed: a model or function, or a "
        "function of no arguments that returns (fn, args)",
    )
    parser.add_argument(
        "-i",
        "--input",
        action="extend",
        nargs="+",
        default=[],
        help="an argument: 'f32[8,3]', 'i32[]' or a .npy or .npz file; 'name=' in front picks the parameter",
    )


def find_target(arguments: argparse.Namespace) -> str:
    """A flag with several values swallows a target that comes after it."""
    if arguments.target is not None:
        return str(arguments.target)
    for values in filter(None, (getattr(arguments, flag) for flag in ("input", "unfused", *_SELECTORS))):
        for text in values:
            if re.fullmatch(r"(?!scope:|param:|product:).+:[^\W\d][\w.]*", text):
                values.remove(text)
                return str(text)
    raise mistake("No target is given.", f"name one, as in: ampgraph {arguments.command} model.py:net")


def add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write here, not to stdout")
    parser.add_argument("--traceback", action="store_true", help="show the traceback of an error")
    parser.add_argument("--device", metavar="NAME", help="choose kernels for H100, A100, T4, cpu and so on")
    group = parser.add_argument_group("policy", "Each flag replaces that option of the target or the file.")
    group.add_argument("--policy", metavar="FILE", help="a saved policy, in place of the target's own")
    group.add_argument("--dtype", help="bfloat16 (the default), float16 or float8")
    group.add_argument("--level", help="O0, O1 (the default) or O2")
    for name, meaning in _SELECTORS.items():
        group.add_argument(
            f"--{name}", action="extend", nargs="+", metavar="SELECTOR", help=f"ops to {meaning}"
        )
    group.add_argument("--fuse", action=argparse.BooleanOptionalAction, help="use faster equivalents")
    group.add_argument(
        "--unfused", action="extend", nargs="+", metavar="KIND", help="kinds of fusion to switch off"
    )
    group.add_argument(
        "--float8-min-size", type=int, metavar="N", help="under float8, the smallest weight side for FP8"
    )


def device_of(arguments: argparse.Namespace, fn: Any = None) -> "Device | None":
    """The flag, or else the device that `fn` was decorated with."""
    if arguments.device is None:
        return getattr(fn, "_device", None)
    from ..graph._device import device_named

    return device_named(arguments.device)


def policy_of(arguments: argparse.Namespace, fn: Any = None) -> Policy:
    """The flags, over the policy file, or else over the policy that `fn` was decorated with."""
    own = getattr(fn, "policy", None)
    if arguments.policy and not os.path.exists(arguments.policy):
        fix = "check the path; `ampgraph calibrate -o FILE` writes one."
        raise mistake(f"There is no policy file {arguments.policy!r}.", fix)
    base = Policy.load(arguments.policy) if arguments.policy else own if isinstance(own, Policy) else Policy()
    flags = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Policy)}
    changes: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    for name in changes.keys() & {"unfused", *_SELECTORS}:
        # A glob may hold a comma; a list of op names may be written with them.
        changes[name] = [p for text in changes[name] for p in ([text] if ":" in text else text.split(","))]
    return dataclasses.replace(base, **changes)
