"""A kernel as a record, and the one place that gives it derivatives and sharding."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from .._device import Device
from .._sharding import varying_alike, with_result_sharding
from .._varied import Function, gradients, of_varied, select
from .derivatives import with_derivatives
from .platforms import Exported, unless_exported


class Call(NamedTuple):
    """What a kernel is asked to compute. Operands and results are JAX's types for them."""

    settings: Any  # Hashable. The matcher makes them, and the kernel gives them their meaning.
    operands: tuple[Any, ...]
    results: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """One way to compute a fusion.

    Args:
        name: Shown in reports and dumps.
        mode: `mode(call)` tells the user how this call runs.
        forward: `forward(settings, *operands)` gives the results, followed by any residuals.
        backward: `backward(settings, wanted, operands, residuals, cotangents)` gives the gradients of the
            operands that are `wanted`. Without it, JAX differentiates `forward`.
        refuses: `refuses(call, device)` gives the reason if the kernel would be wrong or slower there.
        runs_here: False where this process lacks the hardware or library, and `forward` emulates it.
            Where it is true, a library is still called through `on_cuda`, as the CPU may run the result.
        elementwise: XLA fuses it with its neighbours, so the backward pass may recompute it as it does them.
        rounds_to: The dtype to which it rounds the operands of its products, if that is below half.
        results_only: `forward` without the residuals, for a call that is not differentiated. It is needed
            only where one launch writes both, so that XLA cannot drop them.
        exported: When `jax.export` can hold its GPU call. Otherwise an exported call runs the body or, if it
            is differentiated, the plain JAX that stands in for the kernel on other platforms.
        aside: `aside(settings)` gives the positions of operands that get no gradient, and need not be kept.
    """

    name: str
    mode: Callable[[Call], str]
    forward: Callable[..., Sequence[Array]]
    backward: Callable[..., Sequence[Array]] | None = None
    refuses: Callable[[Call, Device], str | None] = lambda call, device: None
    runs_here: Callable[[], bool] = lambda: True
    elementwise: bool = False
    rounds_to: Any = None
    results_only: Callable[..., Sequence[Array]] | None = None
    exported: Exported = Exported.ALWAYS
    aside: Callable[[Any], Collection[int]] = lambda settings: ()


def launch(kernel: Kernel, call: Call, body: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    """`body(*operands)`, computed by `kernel`. Only the body reads any operands beyond the call's."""
    count = len(call.operands)
    axes = call.results[0].sharding.mesh.explicit_axes

    def forward(*given: Any, fn: Callable[..., Any] = kernel.forward) -> list[Any]:
        read = varying_alike(given[:count]) if kernel.backward else given[:count]
        return list(_jitted(fn, 0)(call.settings, *read))

    def backward(wanted: tuple[bool, ...], given: Sequence[Any], *rest: Sequence[Any]) -> list[Any]:
        read, wanted = varying_alike(given[:count]), wanted[:count]
        found = _jitted(kernel.backward, 0, 1)(call.settings, wanted, read, *rest)
        # The body takes its operands as they were traced, so only the kernel's are marked, and summed here.
        return gradients(lambda *x: select(varying_alike(x), wanted), given[:count], wanted, list(found))

    run = forward
    if kernel.backward is not None:
        if axes:  # The kernel leaves sharding to the compiler, but the body's nodes still state theirs.
            specs = tuple(jax.typeof(x).sharding.spec for x in operands)
            body = jax.sharding.explicit_axes(body, axes=axes, in_sharding=specs)
        alone: Function = functools.partial(forward, fn=kernel.results_only or kernel.forward)
        if kernel.exported is not Exported.ALWAYS:
            alone = _or_body(kernel, call, alone, body, operands)
        run = with_derivatives(body, forward, backward, len(call.results), alone, kernel.aside(call.settings))
    return with_result_sharding(run, [aval.sharding for aval in call.results] if axes else None)(*operands)


def _or_body(
    kernel: Kernel, call: Call, alone: Function, body: Function, operands: Sequence[Any]
) -> Function:
    """`alone`, or the body where an export cannot hold that. A stand-in computes in fp32, and is slower."""
    # A stored mask that only the body reads must not become a constant of every program.
    passed = [i < len(call.operands) or isinstance(x, jax.core.Tracer) for i, x in enumerate(operands)]
    stored = [None if is_passed else x for x, is_passed in zip(operands, passed, strict=True)]
    plain = of_varied(body, stored, passed)

    def native(*given: Any) -> Any:
        return alone(*given)[: len(call.results)]

    return lambda *given: unless_exported(native, plain, *select(given, passed), exported=kernel.exported)


@functools.cache
def _jitted(fn: Callable[..., Any], *static: int) -> Any:
    """So that a model's identical layers are traced once."""
    return jax.jit(fn, static_argnums=static)
