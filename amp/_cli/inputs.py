"""Reading one `--input`: a dtype and shape, a NumPy file or a plain value, with or without a name."""

import ast
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from .arrays import read
from .errors import mistake

_NAMED = re.compile(r"\s*(?P<name>[^\W\d][\w./-]*)\s*=(?P<rest>.*)", re.DOTALL)
_SIZES = r"\s*(?:\d+(?:\s*[,x\u00d7 ]\s*\d+)*\s*,?\s*)?"
_SPEC = re.compile(rf"(?P<dtype>[a-z]\w*)\s*(?P<shape>\[{_SIZES}\]|\({_SIZES}\))?")
_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "s": "int", "u": "uint", "c": "complex"}
_WORDS = {"float": "float32", "int": "int32", "pred": "bool"}
_FORMS = "write a dtype and a shape, as in 'f32[8,3]', 'i32[]' or 'x=f32[8,3]', or name a .npy or .npz file."


def parse(text: str) -> tuple[str | None, Any]:
    """The input's name, if it has one, and its value. A .npz file gives a dict."""
    named = None if _is_file_name(text) and os.path.isfile(text) else _NAMED.fullmatch(text)
    name, rest = (named["name"], named["rest"].strip()) if named else (None, text.strip())
    if _is_file_name(rest):
        return name, read(Path(os.path.expanduser(rest)))
    if name and re.fullmatch(r"True|False|None|-?(0|[1-9]\d*)(\.\d*)?(e-?\d+)?", rest):
        return name, ast.literal_eval(rest)
    return name, _shape(rest, text)


def _is_file_name(text: str) -> bool:
    return text.lower().endswith((".npy", ".npz"))


def _shape(spec: str, text: str) -> jax.ShapeDtypeStruct:
    match = _SPEC.fullmatch(spec.lower())
    if match is None:
        raise mistake(f"Cannot read --input {text!r}.", _FORMS)
    shape = tuple(map(int, re.findall(r"\d+", match["shape"] or "")))
    if match["dtype"] == "key":
        return jax.ShapeDtypeStruct(shape, jax.eval_shape(jax.random.key, 0).dtype)
    name = re.sub(r"^[a-z]+(?=\d)", lambda letters: _PREFIXES.get(letters[0], letters[0]), match["dtype"])
    scalar_type = getattr(jnp, _WORDS.get(name, name), None)
    if not isinstance(scalar_type, type(jnp.float32)):
        fix = "use f32, f16, bf16, i32, u8, bool or key, as in 'f32[8,3]'."
        raise mistake(f"Unknown dtype {match['dtype']!r} in --input {text!r}.", fix)
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(scalar_type))
