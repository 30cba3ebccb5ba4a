"""Reading .npy and .npz files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .errors import mistake

_FIX = "save numeric arrays with np.save or np.savez. Pickled objects are never loaded."


def read(path: Path) -> jax.Array | dict[str, jax.Array]:
    """An array, or a dict of them. Every refusal names the file."""
    place = repr(str(path))
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, Mapping):
                return _on_device(loaded)
            arrays = {}
            for name in _arrays_in(loaded):
                place = f"{name!r} in {str(path)!r}"
                arrays[name] = _on_device(loaded[name])
            return arrays
    except FileNotFoundError as error:
        raise mistake(f"There is no file {place}.", "check the path.") from error
    # What a damaged file raises depends on the byte that is hit: zlib, zipfile and NumPy all have their own.
    except Exception as error:
        raise mistake(f"Cannot read {place}: {_why(error)}.", _FIX) from error


def _arrays_in(archive: Any) -> list[str]:
    """Not the notes, folders and macOS attributes that a zip file may hold beside them."""
    members = [name for name in archive.zip.namelist() if not name.startswith("__MACOSX/")]
    names = [name.removesuffix(".npy") for name in members if name.endswith(".npy")]
    if members and not names:
        raise ValueError("it is a zip file with no .npy file in it")
    return names


def _why(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"it is damaged, or too large for memory ({error})"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if "pickle" in str(error):
        return "it does not hold plain arrays"
    return str(error).partition("\n")[0].rstrip(".") or "it is damaged"


def _on_device(array: Any) -> jax.Array:
    if not isinstance(array, np.ndarray):
        raise TypeError("it is not an array")
    # The format has no name for bfloat16, and stores two raw bytes. `jnp.load` reads them so too.
    if array.dtype == np.dtype("V2"):
        return jnp.asarray(array.view(jnp.bfloat16))
    if array.dtype == np.dtype("V1"):
        raise TypeError("it holds FP8 or 4-bit numbers, whose type the format does not record; widen them")
    if array.dtype.kind not in "biufc":
        raise TypeError(f"it has dtype {array.dtype}")
    with np.errstate(over="ignore"):
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")), copy=False)
    if array.dtype.kind in "iu" and not np.array_equal(narrowed, array):
        raise ValueError(f"its integers do not fit in {narrowed.dtype}")
    if narrowed.dtype != array.dtype and (np.isinf(narrowed) & np.isfinite(array)).any():
        raise ValueError(f"its numbers do not fit in {narrowed.dtype}")
    return jnp.asarray(narrowed)
