"""What the command runs on: a function or model, and its arguments."""

import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from .._autocast import Autocast
from .._model import Model
from ..lists._errors import did_you_mean

_SPEC = re.compile(r"\s*(?P<dtype>[a-z]+\d*)\s*\[(?P<shape>\s*|\s*\d+(\s*[,x]\s*\d+)*\s*,?\s*)\]\s*")
_DTYPE_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}


def _error(cause: str, fix: str) -> ValueError:
    return ValueError(f"{cause}\n  Fix: {fix}")


def parse_input(text: str) -> jax.ShapeDtypeStruct:
    match = _SPEC.fullmatch(text.lower())
    if match is None:
        raise _error(
            f"Cannot read --input {text!r}.", "write a dtype and a shape, as in 'f32[8,3]' or 'i32[]'."
        )
    name = re.sub(
        r"^[a-z]+(?=\d)", lambda letters: _DTYPE_PREFIXES.get(letters[0], letters[0]), match["dtype"]
    )
    try:
        dtype = jnp.dtype(name)
    except TypeError:
        raise _error(f"Unknown dtype in --input {text!r}.", "use f32, f16, bf16, i32, u8 or bool.") from None
    return jax.ShapeDtypeStruct(tuple(map(int, re.findall(r"\d+", match["shape"]))), dtype)


def load(target: str, inputs: Sequence[str]) -> tuple[Any, tuple[Any, ...]]:
    """The function or model that `target` names, and its arguments."""
    found = _find(target)
    if inputs:
        args = tuple(map(parse_input, inputs))
    elif not isinstance(found, Model | Autocast) and _accepts(found, ()):
        made = found()
        if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[1], tuple | list)):
            raise _error(f"{target} returned a {type(made).__name__}.", "return (fn, args), or give --input.")
        found, args = made[0], tuple(made[1])
    else:
        args = ()
    if not _accepts(found, args):
        cause = f"{target} takes {inspect.signature(found)}, but got {len(args)} input(s)."
        raise _error(cause, "give one --input for each argument, as in --input 'f32[8,3]'.")
    return found, args


def _accepts(fn: Any, args: tuple[Any, ...]) -> bool:
    try:
        inspect.signature(fn).bind(*args)
    except TypeError:
        return False
    return True


def _find(target: str) -> Any:
    location, _, name = target.rpartition(":")
    if not location or not name:
        raise _error(f"The target {target!r} has no ':name'.", "write file.py:name or module:name.")
    if location.endswith(".py"):
        if not Path(location).is_file():
            raise _error(f"There is no file {location!r}.", "check the path.")
        sys.path.insert(0, str(Path(location).resolve().parent))
        names = runpy.run_path(location)
    else:
        sys.path.insert(0, "")
        names = vars(importlib.import_module(location))
    if not callable(names.get(name)):
        raise _error(f"{location} has no function {name!r}.{did_you_mean(name, names)}", "check the name.")
    return names[name]
