"""Looking at what a rewritten function runs, and comparing it with fp32."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

TOLERANCE = {"float16": 5e-3, "bfloat16": 3e-2}


def compiled(fn: Callable[..., Any]) -> Any:
    """`jax.jit`, without skipping roundings, which would hide their damage."""
    return jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})


def normal(seed: int, *shape: int, scale: float = 1.0) -> np.ndarray:
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def equations(fn: Callable[..., Any], *args: Any) -> list[Any]:
    """Every equation that `fn` runs, those in bodies included."""

    def walk(jaxpr: Any) -> Iterator[Any]:
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(lambda *given: fn(*given))(*args).jaxpr))


def products(fn: Callable[..., Any], *args: Any) -> list[str]:
    """The operand dtype of each matmul and convolution, such as "float16" or "float16,float32"."""
    found = (e for e in equations(fn, *args) if e.primitive.name in ("dot_general", "conv_general_dilated"))
    return [",".join(sorted({str(var.aval.dtype) for var in eqn.invars})) for eqn in found]


def with_gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The result of `fn`, and the gradient for its first argument under a fixed, uneven cotangent."""

    def both(weights: Any, *rest: Any) -> Any:
        result, pullback = jax.vjp(lambda w: fn(w, *rest), weights)
        cotangent = jax.tree.map(lambda x: jnp.asarray(0.5 + normal(99, *x.shape), x.dtype), result)
        return result, pullback(cotangent)[0]

    return both


def distance(got: Any, wanted: Any) -> float:
    """The largest relative L2 error over the leaves of two trees, which must have the same types."""
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    errors = [0.0]
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert np.isfinite(theirs).all(), "the reference itself is not finite"
        gap = np.linalg.norm(ours - theirs) if np.isfinite(ours).all() else np.inf
        errors.append(float(gap / (np.linalg.norm(theirs) or 1.0)))
    return max(errors)


def assert_half_and_close(mixed: Any, plain: Any, *args: Any, dtype: str = "float16") -> None:
    """Every product of `mixed` has half operands, and it computes what `plain` does."""
    assert set(products(mixed, *args)) == {dtype}
    assert distance(compiled(mixed)(*args), compiled(plain)(*args)) < TOLERANCE[dtype]
