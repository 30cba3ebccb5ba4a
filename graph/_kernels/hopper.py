"""What all of our own kernels share: where they may run, and how they are called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from .._compat import MOSAIC_LACKS, MOSAIC_VERSIONS, untested_mosaic
from .._device import Device, default_device
from .._varied import Function
from .split import Axes, on_parts
from .terms import Term, parts

CAPABILITY = (9, 0)
# Tests put the parameters of Mosaic's interpreter here.
INTERPRET: Any = None


def refusal(kernel: str, device: Device, *terms: Term) -> str | None:
    """Why a kernel that evaluates these terms cannot run on the device."""
    if device.capability != CAPABILITY:
        return f"the {kernel} kernel needs a Hopper GPU, and this runs on {device.name}"
    if version := untested_mosaic():
        return f"the {kernel} kernel is tested with JAX {' to '.join(MOSAIC_VERSIONS)}, not {version}"
    if ops := MOSAIC_LACKS & {part.op for part in parts(*terms)}:
        return f"the {kernel} kernel has no {min(ops)} with this version of JAX"
    return None


def runs_here() -> bool:
    return default_device().capability == CAPABILITY


def multiprocessors() -> int:
    """Of this machine's GPU. Elsewhere, those of an H100, or just a few for the interpreter."""
    if INTERPRET:
        return 2
    return int(jax.local_devices()[0].core_count) if runs_here() else 132


def with_default_settings(fn: Function, *arrays: Array) -> Any:
    """Under the user's settings, our own indices could become 64 bits wide, or an error."""
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return fn(*arrays)


def on_hopper(
    native: Function, stand_in: Function, operands: Sequence[Axes], results: Sequence[Axes]
) -> Function:
    """`native` on each GPU's part of the arrays, and `stand_in` on other platforms. See `on_parts`.

    An exported function gets the stand-in, so that it runs on any GPU and may span several.
    """
    native, stand_in = (functools.partial(with_default_settings, fn) for fn in (native, stand_in))
    return on_parts(native, stand_in, operands, results)


def unless_mapped(usual: Function, mapped: Function) -> Callable[..., list[Array]]:
    """`usual`, but `mapped` in its place under a `vmap`. Both give a list of the same types."""

    def rule(_: int, batched: Sequence[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        axes = [0 if is_mapped else None for is_mapped in batched]
        results = jax.vmap(mapped, axes)(*arrays)
        return results, [True] * len(results)

    run = jax.custom_batching.custom_vmap(usual)
    run.def_vmap(rule)
    return run
