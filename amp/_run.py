"""Running a function under a policy, and opting a region out."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ._passes import rewrite
from ._passes.precision.overrides import FULL_PRECISION, REWRITTEN
from ._trace import Traced
from .graph._device import Device
from .graph._lower import evaluate
from .graph._source import caller
from .lists import Policy

# A scope that is opened outside a trace does not show in it. JAX's caches respect this flag.
_IN_FULL_PRECISION = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Keep the ops in this block in fp32. Also a decorator: `@amp.full_precision()`."""
    with jax.named_scope(FULL_PRECISION), _IN_FULL_PRECISION(True):
        yield


def run(policy: Policy, device: Device | None, plain: Callable[[], Any], trace: Callable[[], Traced]) -> Any:
    """The result of a call, which `plain` makes as it is and `trace` records."""
    if _IN_FULL_PRECISION.value:
        return plain()
    if policy.level == "O0":
        with jax.named_scope(REWRITTEN):
            return plain()
    traced = trace()
    rewritten = rewrite(traced.graph, policy, device)
    for message in rewritten.warnings_if_run:
        warn(message)
    with jax.named_scope(REWRITTEN):
        return traced.rebuild(evaluate(rewritten.after, *traced.arguments))


def warn(message: str) -> None:
    """Warn at the user's line, however many JAX frames lie between."""
    file, line = caller() or ("ampgraph", 0)
    warnings.warn_explicit(message, UserWarning, file, line, registry=_SHOWN)


_SHOWN: dict[Any, Any] = {}
