"""Telling JAX what to recompute in the backward pass."""

from collections.abc import Callable
from typing import Any

import jax

# Primitives that XLA fuses into the kernel that reads their result.
CHEAP = frozenset(
    """add add_any sub mul div neg abs sign max min clamp select_n square integer_pow pow sqrt rsqrt exp exp2
    expm1 log log1p tanh logistic erf erfc one_minus_square eq ne lt le gt ge and or not is_finite iota copy
    convert_element_type stop_gradient broadcast_in_dim reshape transpose squeeze slice split concatenate pad
    pvary""".split()  # noqa: SIM905
)


@jax.custom_jvp
def settled(x: Any) -> Any:
    """`x`, whose gradient is stored once, in its own dtype, for all who read it.

    Otherwise XLA computes it again for each, or cancels its rounding and stores it in fp32.
    """
    return x


settled.defjvp(lambda primals, tangents: (settled(*primals), jax.lax.optimization_barrier(*tangents)))


def _is_saved(primitive: Any, *operands: Any, **params: Any) -> bool:
    if primitive.name == "custom_jvp_call":  # A relu or a softmax is cheap, and a logsumexp is a sum.
        results = params["call_jaxpr"].out_avals
        return bool(sum(aval.size for aval in results) < max(aval.size for aval in operands))
    return primitive.name not in CHEAP


def recomputing(fn: Callable[..., Any], *, barrier: bool) -> Callable[..., Any]:
    """`fn`, whose backward pass keeps its operands and sums, and recomputes the cheap rest.

    Without the barrier, XLA is free to merge the recomputation with the forward pass.
    """
    return jax.checkpoint(fn, policy=_is_saved, prevent_cse=barrier)
