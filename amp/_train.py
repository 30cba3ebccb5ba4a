"""The whole training step of a built model."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ._finite import choose, is_inexact, spoiled
from ._model import Arrays, Model
from ._optimizer import acceptable, update_offering
from ._scaling import axis_name_of, bound_axes, has_scaler, scaler_state, value_and_grad
from .graph._source import explain


def train_step(
    net: Model,
    optimizer: optax.GradientTransformation,
    *,
    donate: bool = False,
    axis_name: Hashable | None = None,
) -> Callable[..., tuple[Arrays, Arrays, Any, Any]]:
    """A jitted `step(params, state, opt_state, *batch, key=None) -> (params, state, opt_state, out)`.

    `net` returns its loss or `(loss, aux)`, and that is `out`. `key` is needed only where it draws random
    numbers. If `optimizer` is from `amp.loss_scaled`, a step with non-finite gradients changes nothing but
    the scaler. With `donate`, the step reuses the memory of the params, state and opt_state that it is
    given, and they must not be read again.

    An optimizer that takes Optax's `value`, `grad`, `value_fn` or `obj_fn` gets them, unscaled. Integer and
    boolean leaves of `params` stay as they are.

    Under `shard_map` or `pmap`, `axis_name` has the axes that split the batch, by default those given to
    `amp.loss_scaled`. The loss, gradients and state are averaged over them, and each device derives its own
    key. `aux` stays each device's own.
    """
    if not isinstance(net, Model):
        fix = "decorate it with @amp.model; for other functions, write the step with amp.value_and_grad."
        raise TypeError(explain(f"amp.train_step needs a built model, not {type(net).__name__}.", fix))

    axis_name = axis_name_of(optimizer) if axis_name is None else axis_name

    def step(
        params: Arrays, state: Arrays, opt_state: Any, *batch: Any, key: Array | None = None, **named: Any
    ) -> tuple[Arrays, Arrays, Any, Any]:
        axes = () if axis_name is None else bound_axes(axis_name)
        if axes and key is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(axes))

        def loss_of(params: Arrays) -> tuple[Array, tuple[Any, Arrays]]:
            out, new_state = net.apply(params, state, *batch, key=key, **named)
            loss = _loss_in(out)
            if axes:
                loss, new_state = jax.lax.pmean((loss, new_state), axes)
                out = (loss, out[1]) if isinstance(out, tuple) else loss
            return loss, (out, new_state)

        scaled = has_scaler(opt_state)

        def with_gradients(params: Arrays) -> tuple[Any, Arrays]:
            if scaled:
                result, grads = value_and_grad(loss_of, opt_state, has_aux=True)(params)
            else:
                result, grads = jax.value_and_grad(loss_of, has_aux=True, allow_int=True)(params)
            if axes and not _sums_gradients(axes):
                grads = jax.tree.map(lambda g: jax.lax.pmean(g, axes) if is_inexact(g) else g, grads)
            return result, grads

        (loss, (out, new_state)), grads = with_gradients(params)
        objective = _objective(loss_of, with_gradients)

        def update(grads: Arrays) -> tuple[Any, Any]:
            return update_offering(optimizer, grads, opt_state, params, _wide(loss), objective)

        updates, new_opt_state = update(grads if scaled else acceptable(grads, params, update))
        new_params = jax.tree.map(_updated, params, updates)
        new_state = _guarded(new_state, dict(state), loss)
        if scaled:
            taken = ~scaler_state(new_opt_state).skipped
            new_params, new_state = choose(taken, (new_params, new_state), (params, dict(state)))
        return new_params, new_state, new_opt_state, out

    return jax.jit(step, static_argnames="training", donate_argnums=(0, 1, 2) if donate else ())


def _updated(param: Array, update: Any) -> Any:
    return optax.apply_updates(param, update) if is_inexact(param) else param


def _wide(loss: Array) -> Array:
    return loss.astype(jnp.promote_types(loss.dtype, jnp.float32))


def _objective(
    loss_of: Callable[[Arrays], Any], with_gradients: Callable[[Arrays], Any]
) -> Callable[..., Any]:
    """The loss as a line search wants it. When that differentiates it, it gets the step's own gradients:
    computed at the loss scale, and averaged over devices."""

    def jvp(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Array, Array]:
        (loss, _), grads = with_gradients(*primals)
        pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(tangents), strict=True)
        loss = _wide(loss)
        slopes = (jnp.sum(g * t, dtype=loss.dtype) for g, t in pairs if is_inexact(t))
        return loss, sum(slopes, jnp.zeros_like(loss))

    objective = jax.custom_jvp(lambda params: _wide(loss_of(params)[0]))
    objective.defjvp(jvp)
    return lambda params: objective(params)  # Optax reads the signature, to pick its extra arguments.


def _guarded(new: Arrays, old: Arrays, loss: Array) -> Arrays:
    """The new state, except in a layer whose statistics overflowed. If the loss did too, none is trusted."""
    names = sorted(new)
    layers = np.array([name.rpartition("/")[0] or name for name in names], str)
    together = (layers[:, None] == layers) | ~jnp.isfinite(loss)
    held = (together & spoiled([new[name] for name in names], [old[name] for name in names])).any(-1)
    return {name: choose(~held[i], new[name], old[name]) for i, name in enumerate(names)}


def _sums_gradients(axes: tuple[Hashable, ...]) -> bool:
    """JAX does where it tracks which values differ between devices: in `shard_map`, with `check_vma`."""
    return bool(jax.typeof(jax.lax.axis_index(axes)).manual_axis_type.varying)


def _loss_in(out: Any) -> Any:
    loss = out[0] if isinstance(out, tuple) and len(out) == 2 else out
    if not isinstance(loss, jax.Array) or loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
        found = jax.typeof(loss).str_short() if isinstance(loss, jax.Array) else type(loss).__name__
        fix = "return a scalar loss, such as jnp.mean(losses), or a pair (loss, aux)."
        raise TypeError(explain(f"The model returned {found} in place of its loss.", fix))
    return loss
