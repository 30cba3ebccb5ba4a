"""cuDNN's fused attention, which never stores the scores. It is reached through JAX's public wrapper."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._device import Device, default_device
from ..._varied import Function, gradients, of_varied, select
from ..kernel import Call, Kernel
from ..platforms import on_cuda
from .formula import attend
from .plan import MASKS, Plan, arranged, masks

# The lowest bias that cuDNN is given, by dtype. JAX itself gives it about these for a boolean mask.
_HIDDEN = {"float16": -3e4, "bfloat16": -(2.0**41)}
# An fp32 offset beyond this starts to round the scores that are added to it. cuDNN would not, so it would
# differ from the original.
_ABSORBING = 1e3


def _forward(plan: Plan, *operands: Array) -> list[Array]:
    out, statistics = _over_leading_axes(_cudnn_forward, plan)(*_cudnn_operands(plan, *operands))
    result = _result(plan, out)
    if plan.biased:
        result = lax.cond(_is_moderate(plan, operands), lambda: result, lambda: _by_formula(plan, *operands))
    return [result, out, statistics]


def _backward(
    plan: Plan,
    wanted: Sequence[bool],
    operands: Sequence[Array],
    residuals: Sequence[Array],
    cotangents: Sequence[Array],
) -> list[Array]:
    def by_cudnn() -> list[Array]:
        prepare = of_varied(functools.partial(_cudnn_operands, plan), operands, wanted)
        prepared, to_operands = jax.vjp(prepare, *select(operands, wanted))
        (of_out,) = gradients(functools.partial(_result, plan), residuals[:1], [True], cotangents[0])
        found = _over_leading_axes(_cudnn_backward, plan)(of_out, *residuals, *prepared)
        no_gradient = [np.zeros(mask.shape, jax.dtypes.float0) for mask in prepared[len(found) :]]
        return list(to_operands([*found, *no_gradient]))

    def by_formula() -> list[Array]:
        return gradients(functools.partial(_by_formula, plan), operands, wanted, cotangents[0])

    return lax.cond(_is_moderate(plan, operands), by_cudnn, by_formula) if plan.biased else by_cudnn()


def _arranged_data(plan: Plan, operands: Sequence[Array]) -> list[Array]:
    return [arranged(operands[i], plan.given[i], plan.wanted[i], plan.sizes) for i in range(3)]


def _result(plan: Plan, out: Array) -> Array:
    queries = plan.shape(plan.scores)[2]
    result: Array = arranged(out[:, :queries], plan.wanted.result, plan.given.result, plan.sizes)
    return result.astype(np.float32) if plan.wide else result


def _by_formula(plan: Plan, *operands: Array) -> Array:
    query, key, value = _arranged_data(plan, operands)
    return _result(
        plan, attend(query, key, value, *masks(plan, operands[3:]), causal=False, scale=plan.scale)
    )


def _masks_and_peak(plan: Plan, operands: Sequence[Array]) -> tuple[Array, Array, Array]:
    keep, offset = masks(plan, operands[3:])
    offset = jnp.broadcast_to(offset, (*offset.shape[:2], *plan.shape(plan.scores)[2:]))
    return keep, offset, lax.stop_gradient(offset.max(-1, keepdims=True))


def _is_moderate(plan: Plan, operands: Sequence[Array]) -> Array:
    """Whether cuDNN, given the offset as its bias, computes what the original does."""
    keep, offset, peak = _masks_and_peak(plan, operands)
    moderate = jnp.all(jnp.abs(peak) < _ABSORBING)
    if not any(edit.change in MASKS for edit in plan.edits):
        return moderate
    # A fill replaces a score, but cuDNN adds it. So the key must be finite, and no bias may lift the fill.
    hidden = keep | (offset < -2 * _ABSORBING)
    return moderate & jnp.all(hidden) & jnp.all(jnp.isfinite(operands[1]))


def _cudnn_operands(plan: Plan, *operands: Array) -> list[Array]:
    """The query, key and value, then a bias or a boolean mask if one is needed."""
    query, key, value = _arranged_data(plan, operands)
    queries, keys, extra = query.shape[1], key.shape[1], []
    hidden = _HIDDEN[query.dtype.name]
    if plan.edits:
        # cuDNN mishandles rows whose offsets are all huge, so each row's peak is moved to zero.
        keep, offset, peak = _masks_and_peak(plan, operands)
        if plan.biased:
            # A large score would leak through a mild fill that is only added to it.
            extra = [jnp.where(keep, jnp.maximum(offset - peak, hidden), hidden).astype(query.dtype)]
        else:
            # A row with nothing kept ignores its query: it is uniform, or NaN if the fill is infinite.
            by_query = peak.swapaxes(1, 2)
            blank = jnp.where(jnp.isfinite(by_query), 0, np.nan).astype(query.dtype)
            query, extra = jnp.where(by_query < 0, blank, query), [offset == peak]
    elif keys % 2 and not plan.causal:
        extra = [jnp.ones((1, 1, queries, keys), bool)]
    # JAX refuses the gradient of odd lengths. An added query sees every key, and an added key is hidden.
    extra = [_even(_even(x, 2, x.dtype == bool), 3, 0 if x.dtype == bool else hidden) for x in extra]
    return [*(_even(x, 1, 0) for x in (query, key, value)), *extra]


def _even(x: Array, axis: int, fill: float) -> Array:
    zeros = [(0, size % 2 if d == axis else 0, 0) for d, size in enumerate(x.shape)]
    return lax.pad(x, np.array(fill, x.dtype), zeros) if x.shape[axis] % 2 else x


def _over_leading_axes(fn: Callable[..., list[Array]], plan: Plan) -> Callable[..., list[Array]]:
    """`fn`, which under `vmap` gets more leading axes. JAX's own rule for cuDNN fails on a shared mask."""
    native, emulated = (functools.partial(fn, attention, plan) for attention in (_call_cudnn, _emulate_cudnn))
    stacked = jax.custom_batching.custom_vmap(
        lambda *operands: on_cuda(native, emulated, *operands) if _has_cudnn() else emulated(*operands)
    )

    @stacked.def_vmap
    def _(size: int, batched: Sequence[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        pairs = zip(operands, batched, strict=True)
        results = stacked(*(x if has_axis else lax.broadcast(x, (size,)) for x, has_axis in pairs))
        return results, [True] * len(results)

    return stacked


def _vjp(attention: Callable[..., Array], plan: Plan, query: Array, *rest: Array) -> tuple[Array, Any]:
    """cuDNN's output, with all leading axes joined into the batch, and JAX's pullback for the floats."""
    leading, operands = query.shape[:-3], (query, *rest)

    def joined(x: Array) -> Array:
        return jnp.broadcast_to(x, (*leading, *x.shape[-3:])).reshape(-1, *x.shape[-3:])

    def run(q: Array, k: Array, v: Array, *extra: Array) -> Array:
        named = {"mask" if x.dtype == bool else "bias": joined(x) if len(leading) > 1 else x for x in extra}
        return attention(joined(q), joined(k), joined(v), **named, scale=plan.scale, is_causal=plan.causal)

    floats = [x.dtype != bool for x in operands]
    out, pullback = jax.vjp(of_varied(run, operands, floats), *select(operands, floats))
    return out, pullback


def _statistics(out: Array, pullback: Any) -> Array | None:
    """Each row's logsumexp. JAX shows it in fp32 only among the residuals of its pullback."""
    batch, queries, heads, _ = out.shape
    leaves = (leaf for leaf in jax.tree.leaves(pullback) if isinstance(leaf, Array))
    return next((x for x in leaves if x.shape == (batch, heads, queries) and x.dtype == np.float32), None)


def _cudnn_forward(attention: Function, plan: Plan, query: Array, *rest: Array) -> list[Array]:
    out, pullback = _vjp(attention, plan, query, *rest)
    statistics = _statistics(out, pullback)
    if statistics is None:  # The emulation has none.
        statistics = jnp.zeros_like(out[..., 0].mT, np.float32)
    return [x.reshape(*query.shape[:-3], *x.shape[1:]) for x in (out, statistics)]


def _cudnn_backward(
    attention: Function, plan: Plan, cotangent: Array, out: Array, statistics: Array, *operands: Array
) -> Any:
    """JAX offers cuDNN's backward kernel only as a pullback. So the forward call is traced again, and its
    two results are swapped for the saved ones, which leaves it unread: the compiler drops it."""
    again, pullback = _vjp(attention, plan, *operands)
    saved = {id(again): out, id(_statistics(again, pullback)): statistics}
    pullback = jax.tree.map(lambda x: saved[id(x)].reshape(x.shape) if id(x) in saved else x, pullback)
    return list(pullback(cotangent.reshape(again.shape)))


def _call_cudnn(*arrays: Any, **options: Any) -> Array:
    out: Array = jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")
    return out


def _emulate_cudnn(*arrays: Any, **options: Any) -> Array:
    """For other platforms, and for a process without a GPU, where JAX cannot even trace cuDNN's call."""
    out: Array = jax.nn.dot_product_attention(*(x.astype(np.float32) for x in arrays), **options)
    return out.astype(arrays[0].dtype)


def _has_cudnn() -> bool:
    return _jax_refuses(head=64) is None


@functools.cache
def _jax_refuses(head: int) -> str | None:
    """JAX knows the limits of the installed cuDNN, and tells them only by raising."""
    example = jax.ShapeDtypeStruct((1, 64, 1, head), jnp.bfloat16)
    try:
        jax.eval_shape(lambda x: _call_cudnn(x, x, x), example)
    except (NotImplementedError, RuntimeError) as error:
        return str(error).rstrip(".")
    return None


def _refuses(call: Call, device: Device) -> str | None:
    plan = call.settings
    (_, queries, _, head), (_, keys, _, value_head) = map(plan.shape, (plan.wanted.query, plan.wanted.value))
    if head % 8 or head != value_head:
        return f"cuDNN needs one head size that is a multiple of 8, not {head} and {value_head}"
    if min(queries, keys) < 2:
        return "it has a single query or key"
    if device.capability < (8, 0):
        return f"cuDNN needs an NVIDIA GPU from Ampere on, and this runs on {device.name}"
    if head > (widest := 256 if device.capability >= (9, 0) else 128):
        return f"cuDNN takes heads of at most {widest} on {device.name}, not {head}"
    if device == default_device() and (refusal := _jax_refuses(head)):
        return f"cuDNN refuses it ({refusal})"
    return None


def _mode(call: Call) -> str:
    plan = call.settings
    _, _, queries, keys = plan.shape(plan.scores)
    mode = "with a mask operand" if plan.edits or keys % 2 else "with no mask"
    mode = "in causal mode" if plan.causal else "with a bias operand" if plan.biased else mode
    return mode + (", padded to even lengths" if queries % 2 or keys % 2 else "")


CUDNN = Kernel("cuDNN", _mode, _forward, _backward, _refuses, runs_here=_has_cudnn)
