"""What an optimizer accepts, reads and trains. Optax does not say, so a trace of its `update` tells."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from ._finite import is_inexact
from .graph._compat import open_up
from .graph._ir import HALF_TYPES
from .graph._source import explain

Path = tuple[Any, ...]
Extra = dict[str, Any]
_GRADS, _PARAMS, _VALUE, _UPDATES = map(jax.tree_util.DictKey, ("grads", "params", "value", "updates"))
# What an optimizer raises for leaves or arguments that it cannot take.
_MISFIT = (TypeError, ValueError, AttributeError)


def update_offering(
    optimizer: optax.GradientTransformation,
    grads: Any,
    state: Any,
    params: Any,
    loss: Any,
    loss_fn: Callable[[Any], Any],
) -> tuple[Any, Any]:
    """`optimizer.update`, with those of Optax's extra arguments about the loss that it accepts."""
    extra = {"value": loss, "grad": grads, "value_fn": loss_fn, "obj_fn": loss_fn}
    while True:
        try:
            result: tuple[Any, Any] = optimizer.update(grads, state, params, **extra)
            return result
        except TypeError as error:  # No signature tells, as a chain passes them on to parts that may not.
            unwanted = re.search(r"[Uu]nexpected keyword argument[^']*'(\w+)'", str(error))
            if unwanted is None or unwanted[1] not in extra:
                raise
            del extra[unwanted[1]]


def acceptable(grads: Any, params: Any, update: Callable[[Any], Any]) -> Any:
    """The gradients of frozen leaves in a form that `update(grads)` takes.

    Optax calls a function that labels leaves on the gradients too, and it may go by dtype. So they keep the
    dtypes that `jax.grad` gives where they can: fp16 lacks the range, and clipping fails on `float0`.
    """
    narrow = {path for path, leaf in _half_leaves(params).items() if leaf.dtype == jnp.bfloat16}
    if narrow:
        grads = jax.tree.map_with_path(lambda at, g: g.astype(jnp.bfloat16) if at in narrow else g, grads)
    if any(map(_is_float0, jax.tree.leaves(grads))):
        try:
            jax.eval_shape(lambda: update(grads))
        except _MISFIT:
            return jax.tree.map(lambda g: jnp.zeros(g.shape, jnp.float32) if _is_float0(g) else g, grads)
    return grads


def exact_zeros(updates: Any, grads: Any, params: Any) -> Any:
    """Leaves that have no gradient get zeros that add exactly: a float would round a large integer."""
    absent = {path for path, grad in _by_path(grads).items() if _is_float0(grad)}
    weights = _by_path(params)

    def exact(path: Path, update: Any) -> Any:
        if path not in absent:
            return update
        return jnp.zeros_like(weights[path]) if path in weights else jnp.zeros(update.shape, bool)

    return jax.tree.map_with_path(exact, updates) if absent else updates


def refuse_trained_half(optimizer: optax.GradientTransformation, params: Any) -> None:
    """The check of `ignored_inputs`, before there are gradients."""
    if not (half := _half_leaves(params)):
        return

    def update(given: dict[str, Any]) -> Any:
        def step(grads: Any) -> Any:
            loss = jnp.float32(1)
            return update_offering(optimizer, grads, given["state"], given["params"], loss, lambda _: loss)[0]

        return {"updates": step(acceptable(given["grads"], None, step))}

    def widened(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, jnp.float32) if _is_half(leaf) else leaf

    # Some optimizers cannot even be traced on half leaves. One that needs arguments of its own fails both
    # times, and is judged in `update`, which has them.
    for example in params, jax.tree.map(widened, params):
        try:
            state = jax.eval_shape(optimizer.init, example)
            grads = jax.tree.map(_gradient_type, example)
            trace = _trace(update, {"grads": grads, "state": state, "params": example})
        except _MISFIT:
            continue
        return _refuse_if_trained(trace, half)


def ignored_inputs(
    optimizer: optax.GradientTransformation, grads: Any, state: Any, params: Any, extra: Extra
) -> set[Path]:
    """What cannot spoil this update, as paths under "grads" and "value". Refuses to train a half leaf.

    To check the gradient of a frozen half leaf would make the compiler compute it. And a loss that is not
    finite matters only if the optimizer reads it.
    """
    half = _half_leaves(params)
    if not half and not isinstance(extra.get("value"), jax.core.Tracer):
        return set()

    def update(given: dict[str, Any]) -> Any:
        named = replacing(extra, grads, given["grads"]) | {k: given[k] for k in extra if k == "value"}
        updates, after = optimizer.update(given["grads"], given["state"], given["params"], **named)
        return {"updates": updates, "state": after}

    trace = _trace(update, {"grads": grads, "state": state, "params": params, "value": extra.get("value")})
    _refuse_if_trained(trace, half)
    return {(_VALUE,), *((_GRADS, *path) for path in half)} - trace.read_by(set(trace.outputs))


class _Trace(NamedTuple):
    jaxpr: Any
    inputs: dict[Path, Any]  # The jaxpr's variables.
    outputs: dict[Path, Any]

    def read_by(self, outputs: Collection[Path]) -> set[Path]:
        _, used = dce_jaxpr(self.jaxpr, [path in outputs for path in self.outputs])
        return {path for path, is_used in zip(self.inputs, used, strict=True) if is_used}


def _trace(fn: Callable[[Any], Any], tree: Any) -> _Trace:
    leaves = _by_path(tree)
    arrays = {path: leaf for path, leaf in leaves.items() if hasattr(leaf, "dtype")}

    def flat(*given: Any) -> Any:
        merged = leaves | dict(zip(arrays, given, strict=True))
        return fn(jax.tree.unflatten(jax.tree.structure(tree), merged.values()))

    closed, results = jax.make_jaxpr(flat, return_shape=True)(*arrays.values())
    jaxpr, _ = open_up(closed)
    inputs = dict(zip(arrays, jaxpr.invars, strict=True))
    return _Trace(jaxpr, inputs, dict(zip(_by_path(results), jaxpr.outvars, strict=True)))


def _refuse_if_trained(trace: _Trace, half: dict[Path, Any]) -> None:
    """A leaf is trained if its update depends on its own gradient or, as in weight decay, on itself."""
    trace = trace._replace(jaxpr=trace.jaxpr.replace(eqns=list(map(_cut_if_zeroed, trace.jaxpr.eqns))))
    # `optax.masked` hands back the gradients of the leaves that it leaves alone.
    updated = [
        path
        for path in half
        if (update := trace.outputs.get((_UPDATES, *path))) is not None
        and update is not trace.inputs.get((_GRADS, *path))
    ]
    read_by_any = trace.read_by({(_UPDATES, *path) for path in updated})
    for path in updated:
        own = {(_GRADS, *path), (_PARAMS, *path)}
        if own & read_by_any and own & trace.read_by({(_UPDATES, *path)}):
            cause = (
                f"The parameter {jax.tree_util.keystr(path)} is {half[path].dtype}, and the optimizer trains "
                "it. Small updates to a half weight are rounded away, so it needs an fp32 master weight."
            )
            fix = "convert it with .astype(jnp.float32), or freeze it with optax.selective_transform."
            raise TypeError(explain(cause, fix))


def _cut_if_zeroed(eqn: Any) -> Any:
    """A learning rate of 0 freezes too, so a product with zero reads nothing."""
    if eqn.primitive is jax.lax.mul_p:
        for operand in eqn.invars:
            if isinstance(operand, Literal) and not np.any(operand.val):
                return eqn.replace(invars=[operand, operand])
    return eqn


def _gradient_type(leaf: Any) -> Any:
    if not hasattr(leaf, "dtype"):
        return None
    return leaf if is_inexact(leaf) else np.broadcast_to(np.zeros((), jax.dtypes.float0), leaf.shape)


def _is_float0(grad: Any) -> bool:
    """Whether this is what JAX gives for an integer or boolean leaf."""
    return bool(getattr(grad, "dtype", None) == jax.dtypes.float0)


def _is_half(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) in HALF_TYPES


def replacing(extra: Extra, old: Any, new: Any) -> Extra:
    """A line search is given the gradients a second time, by name."""
    return {name: new if given is old else given for name, given in extra.items()}


def _half_leaves(params: Any) -> dict[Path, Any]:
    return {path: x for path, x in _by_path(params).items() if _is_half(x)}


def _by_path(tree: Any) -> dict[Path, Any]:
    return dict(jax.tree.leaves_with_path(tree))
