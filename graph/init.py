"""Initializers. Each factory returns a function of `(key, shape, dtype=float32)` that draws in fp32.

Like those of `jax.nn.initializers`, they read a shape as [..., in, out]. The layers draw in that layout,
a convolution kernel as [kh, kw, in / groups, out], and then rearrange, so both kinds see the right fans. A
layer takes any function of `(key, shape, dtype)`, and calls it with float32 whatever the model's dtype.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ._frame import Initializer
from ._source import caller, explain
from .ops import _check

__all__ = [
    "constant",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_Shape = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class _Init:
    text: str
    draw: Callable[[Array, _Shape], ArrayLike]
    # Given values are already in the layout that the layer stores.
    given: bool = False

    def __call__(self, key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        return jnp.asarray(self.draw(key, tuple(shape)), jnp.float32).astype(dtype)

    def __repr__(self) -> str:
        return self.text


def _text(name: str, **arguments: tuple[object, object]) -> str:
    """A call as it would be written. Each argument is (value, default), and defaults are left out."""
    shown = (f"{key}={value!r}" for key, (value, default) in arguments.items() if value != default)
    return f"{name}({', '.join(shown)})"


def constant(value: ArrayLike) -> Initializer:
    """A number, or an array that broadcasts to the parameter's stored shape."""
    if not isinstance(value, int | float | np.generic | np.ndarray):
        value = _check.array("constant's value", value)
    own, source = np.shape(value), caller()

    def draw(_: Array, shape: _Shape) -> Array:
        if len(own) > len(shape) or any(
            m not in (1, n) for m, n in zip(own[::-1], shape[::-1], strict=False)
        ):
            cause = f"A constant of shape {own} cannot fill a parameter of shape {shape}."
            raise ValueError(explain(cause, "pass a number, or an array of the parameter's shape.", source))
        return jnp.broadcast_to(jnp.asarray(value, jnp.float32), shape)

    shown = f"array{list(own)}" if own or _check.is_traced(value) else f"{np.asarray(value).item():.7g}"
    return _Init(f"constant({shown})", draw, given=True)


def zeros() -> Initializer:
    """All zeros."""
    return _Init("zeros()", lambda _, shape: jnp.zeros(shape, jnp.float32), given=True)


def ones() -> Initializer:
    """All ones."""
    return _Init("ones()", lambda _, shape: jnp.ones(shape, jnp.float32), given=True)


def normal(std: float, mean: float = 0.0) -> Initializer:
    """A normal distribution, not truncated."""
    std, mean = _check.number("normal's std", std, low=0), _check.number("normal's mean", mean)
    text = _text("normal", std=(std, None), mean=(mean, 0))
    return _Init(text, lambda key, shape: mean + std * jax.random.normal(key, shape, jnp.float32))


def uniform(low: float, high: float) -> Initializer:
    """A uniform distribution on [low, high)."""
    low = _check.number("uniform's low", low)
    high = _check.number("uniform's high", high, low=low)
    text = _text("uniform", low=(low, None), high=(high, None))
    return _Init(text, lambda key, shape: jax.random.uniform(key, shape, jnp.float32, low, high))


def xavier_normal(*, gain: float = 1.0) -> Initializer:
    """Normal, with variance `gain**2 * 2 / (fan_in + fan_out)`."""
    return _xavier("xavier_normal", normal, gain)


def xavier_uniform(*, gain: float = 1.0) -> Initializer:
    """Uniform, with variance `gain**2 * 2 / (fan_in + fan_out)`."""
    return _xavier("xavier_uniform", _centred_uniform, gain)


def kaiming_normal(*, negative_slope: float = 0.0, mode: str = "fan_in") -> Initializer:
    """Normal, with variance `2 / (1 + negative_slope**2) / fan`; `mode` is "fan_in" or "fan_out"."""
    return _kaiming("kaiming_normal", normal, negative_slope, mode)


def kaiming_uniform(*, negative_slope: float = 0.0, mode: str = "fan_in") -> Initializer:
    """Uniform, with variance `2 / (1 + negative_slope**2) / fan`; `mode` is "fan_in" or "fan_out"."""
    return _kaiming("kaiming_uniform", _centred_uniform, negative_slope, mode)


def _centred_uniform(std: float) -> Initializer:
    return uniform(-math.sqrt(3) * std, math.sqrt(3) * std)


def _xavier(name: str, with_std: Callable[[float], Initializer], gain: float) -> Initializer:
    gain = _check.number(f"{name}'s gain", gain, low=0)
    return _by_fan(_text(name, gain=(gain, 1)), with_std, gain**2, "fan_avg")


def _kaiming(name: str, with_std: Callable[[float], Initializer], slope: float, mode: str) -> Initializer:
    slope = _check.number(f"{name}'s negative_slope", slope)
    mode = _check.choice(f"{name}'s mode", mode, ("fan_in", "fan_out"))
    text = _text(name, negative_slope=(slope, 0), mode=(mode, "fan_in"))
    return _by_fan(text, with_std, 2 / (1 + slope**2), mode)


def _by_fan(text: str, with_std: Callable[[float], Initializer], scale: float, mode: str) -> Initializer:
    source = caller()

    def draw(key: Array, shape: _Shape) -> Any:
        if len(shape) < 2:
            cause = f"{text} needs a shape [..., in, out] to find its fans, not {shape}."
            raise ValueError(explain(cause, "use init.normal, init.uniform or init.constant here.", source))
        *window, inputs, outputs = shape
        width = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}[mode]
        return with_std(math.sqrt(scale / max(width * math.prod(window), 1)))(key, shape)

    return _Init(text, draw)


def _adopt(initializer: Any) -> _Init:
    """Any initializer as one of ours, so that a dump prints it the same way in every run."""
    if isinstance(initializer, _Init):
        return initializer
    if not callable(initializer):
        fix = "pass a function of (key, shape, dtype); for given values, init.constant(values)."
        raise _check.mistyped(f"An initializer must be callable, not {type(initializer).__name__}.", fix)
    name = getattr(initializer, "__name__", "")
    ours = name in __all__ and initializer is globals()[name]
    if ours or (name not in ("zeros", "ones") and initializer is getattr(jax.nn.initializers, name, None)):
        raise _check.mistyped(f"{name} makes an initializer, but is not one.", f"call it: {name}(...).")
    return _Init(_describe(initializer), lambda key, shape: initializer(key, shape, jnp.float32))


def _describe(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _describe(function.func)
    if not hasattr(function, "__qualname__"):
        return type(function).__name__ if " at 0x" in repr(function) else repr(function)
    # JAX's initializers are all closures called `init`; the factory around one says more.
    return str(function.__qualname__).removesuffix(".<locals>.init").rpartition(".")[2]


def _rearranged(initializer: Initializer, drawn: _Shape, to_stored: Callable[[Array], Array]) -> Initializer:
    """Draw in the shape `drawn`, which is [..., in, out], for a weight that is stored in another layout."""
    inner, source = _adopt(initializer), caller()

    def draw(key: Array, _: _Shape) -> Array:
        value = inner(key, drawn)
        if value.shape != drawn:
            cause = f"The initializer {inner} was asked for shape {drawn} but made {value.shape}."
            fix = "return the shape it is given; for values in the stored layout, use init.constant(values)."
            raise ValueError(explain(cause, fix, source))
        return to_stored(value)

    return inner if inner.given else _Init(inner.text, draw)
