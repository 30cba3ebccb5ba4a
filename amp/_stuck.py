"""Warning once when training is stuck at the lowest loss scale, from outside the compiled step.

A branch or a callback inside the step would make the host wait for the GPU on every step, which costs GPT-2
a quarter of its speed. So the count is read from the states that steps return, and only once it has arrived.
"""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

# This many skipped steps in a row, with no lower scale left to try, are not bad luck.
_STUCK_STEPS = 3

_largest = jax.jit(jnp.max)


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
        count = int(jax.device_get(array).max())
        if count == 1:  # A new streak. A zero may belong to another scaler, and any other to an older state.
            self._warned = False
        if count >= _STUCK_STEPS and not self._warned:
            self._warned = True
            warnings.warn(
                f"Gradients were not finite for {_STUCK_STEPS} or more steps in a row at the lowest loss "
                "scale, so training is not advancing. Loss scaling cannot cure this: look for NaN in the "
                'data, find the overflow with amp.check, or use dtype="bfloat16".',
                RuntimeWarning,
                stacklevel=1,
            )


WATCH = _Watch()
