"""Warning once when steps keep being skipped at a sunk loss scale, from outside the compiled step.

A branch or a callback inside the step would make the host wait for the GPU on every step, which costs GPT-2
a quarter of its speed. So the count is read from the states that steps return, and only once it has arrived.
"""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

# This many skipped steps, with no useful lower scale left to try, are not bad luck.
_STUCK_STEPS = 3
# A scale that settles does not move by this factor.
_FAR = 256
# In place of the count, for as long as skips that interrupted training have not sunk the scale.
_FALLING = -1

_largest = jax.jit(jnp.max)


def stuck_after(state: Any, finite: jax.Array, scale: jax.Array, initial: float, floor: float) -> jax.Array:
    """`stuck_steps` after a step from `state` to `scale`. The floor of a fixed scale is infinite.

    Finite steps do not clear the count until the scale grows, since rare NaN sinks it as surely as a burst.
    """
    # A large loss needs a scale below 1. So the search for one, at the start or after growth, may go lower.
    interrupts = (state.good_steps > 0) | (state.stuck_steps != 0)
    lowest_sound = jnp.where(interrupts, min(1, initial / _FAR), min(1, initial) / _FAR)
    sunk = (state.scale <= floor) | (scale < lowest_sound)
    count = jnp.maximum(state.stuck_steps, 0)
    if_skipped = jnp.where(sunk, count + 1, jnp.where(interrupts, _FALLING, 0))
    # A scale that is no lower than it began has not sunk, so there only skips in a row count.
    if_finite = jnp.where((scale > state.scale) | (scale >= initial) | (floor >= initial), 0, count)
    return jnp.where(finite, if_finite, if_skipped)


class _Watch:
    def __init__(self) -> None:
        self._on_its_way: Any = None
        self._warned = False

    def restart(self) -> None:
        self._on_its_way, self._warned = None, False

    def look(self, stuck_steps: Any) -> None:
        """Never waits for an accelerator. Anything but a concrete count is ignored."""
        concrete = isinstance(stuck_steps, jax.Array) and not isinstance(stuck_steps, jax.core.Tracer)
        if not concrete or stuck_steps.dtype != jnp.int32 or stuck_steps.is_deleted() or not stuck_steps.size:
            return
        with jax.transfer_guard_device_to_host("allow"):
            self._poll(stuck_steps)

    def _poll(self, stuck_steps: jax.Array) -> None:
        if (earlier := self._on_its_way) is not None:
            if not earlier.is_ready():
                return
            self._on_its_way = None
            self._read(earlier)
        for shard in stuck_steps.addressable_shards[:1]:
            if shard.device.platform == "cpu" or shard.data.is_ready():
                self._read(shard.data)
            else:
                with jax.ensure_compile_time_eval():  # A copy, as the next step may be donated the original.
                    self._on_its_way = _largest(shard.data)
                self._on_its_way.copy_to_host_async()

    def _read(self, array: jax.Array) -> None:
        if jax.device_get(array).max() >= _STUCK_STEPS and not self._warned:
            self._warned = True
            warnings.warn(
                "Gradients keep being non-finite at the lowest loss scale, or at one that has sunk below 1. "
                "Those steps are skipped, and a low scale flushes the other steps' small gradients to zero, "
                "so training may have stopped. Loss scaling cannot cure this: look for NaN in the data (a "
                'rare bad batch is enough), find the overflow with amp.check, or use dtype="bfloat16".',
                RuntimeWarning,
                stacklevel=1,
            )


WATCH = _Watch()
