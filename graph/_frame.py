"""The state behind layers while a model function runs: names, parameters, statistics, randomness."""

import contextlib
import itertools
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from ._repeats import Repeat, notes_on, repeats
from ._source import Source, caller, explain, stack

T = TypeVar("T")
Initializer = Callable[..., Any]
Kind = Literal["params", "state"]


@dataclass(frozen=True)
class Variable:
    """What a layer asked for: a parameter or a running statistic."""

    kind: Kind
    shape: tuple[int, ...]
    initializer: Initializer
    source: Source | None

    def create(self, key: Array, name: str) -> Array:
        # Keyed by name, so adding a layer does not change the other layers' first values.
        key = jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
        value = jnp.asarray(self.initializer(key, self.shape, jnp.float32), jnp.float32)
        if value.shape != self.shape:
            cause = f"The initializer of {name!r} made shape {value.shape}, not {self.shape}."
            raise ValueError(explain(cause, "return an array of the shape it is given.", self.source))
        return value


@dataclass
class _Scope:
    path: tuple[str, ...]
    shared: bool
    counts: Counter[str] = field(default_factory=Counter)


@dataclass
class Frame:
    """One run of a model function. Without `values`, it only records what the layers ask for."""

    values: Mapping[Kind, Mapping[str, Array]] | None
    key: Array | None
    training: bool
    variables: dict[str, Variable] = field(default_factory=dict)
    updates: dict[str, Array] = field(default_factory=dict)
    scopes: list[_Scope] = field(default_factory=lambda: [_Scope((), shared=False)])
    draws: int = 0
    trace: object = field(default_factory=get_opaque_trace_state)


_FRAME: ContextVar[Frame | None] = ContextVar("frame", default=None)
# JAX would reuse the trace of a `jit` or `checkpoint` block and so skip its layers. A new epoch makes those
# caches miss. It starts only after a layer ran inside such a block, because every other cache misses too.
_EPOCH = jax.make_user_context(default_value=None)
_EPOCHS = itertools.count()
_THREAD = threading.local()


def _new_epoch() -> int:
    epoch = _THREAD.epoch = next(_EPOCHS)
    return epoch


def run_in(frame: Frame, fn: Callable[[], T]) -> T:
    """Call a model function, whose layers then use `frame`."""
    outer = _FRAME.get()
    token = _FRAME.set(frame)
    try:
        with _EPOCH(_THREAD.epoch if hasattr(_THREAD, "epoch") else _new_epoch()):
            return fn()
    finally:
        _FRAME.reset(token)
        if outer is not None:  # The outer model must not meet this one's traces either.
            _EPOCH(_new_epoch()).__enter__()


def _current() -> Frame:
    """The running frame, for a caller that is about to read or change it."""
    frame = _FRAME.get()
    if frame is None:
        fix = "call it inside a function decorated with @amp.model, or use amp.graph.ops on your own arrays."
        raise RuntimeError(explain("A layer was called outside a model.", fix))
    if get_opaque_trace_state() != frame.trace:
        _EPOCH(_new_epoch()).__enter__()  # `run_in` restores the old one.
    for repeat in _repeats():
        if repeat.is_loop:
            _rewind_if_repeated(frame, repeat)
    return frame


def _repeats() -> Iterator[Repeat]:
    """The loops and `vmap`s between the model function and the running layer."""
    return repeats(itertools.takewhile(lambda caller: caller.f_code is not run_in.__code__, stack()))


def _rewind_if_repeated(frame: Frame, loop: Repeat) -> None:
    """JAX may call a loop body again (for a remainder, a promoted carry): it must get the same weights."""
    if notes_on(loop.body):
        return
    notes_on(loop.body)["seen"] = True
    parent = frame.scopes[-1]
    start = (parent.counts.copy(), len(frame.variables))
    counts, made = notes_on(loop.call).setdefault(loop.body.f_code, start)
    parent.counts = counts.copy()
    while len(frame.variables) > made:
        frame.variables.popitem()


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        fix = "use a non-empty string without '/', and nest with layers.scope(...)."
        raise ValueError(explain(f"{name!r} cannot name a layer, scope or parameter.", fix))


@contextlib.contextmanager
def scope(name: str | None, *, kind: str = "scope", shared: bool = False) -> Iterator[None]:
    """Nest names under `name`, or under the next free `kind_N`."""
    frame = _current()
    parent = frame.scopes[-1]
    if name is None:
        name = f"{kind}_{parent.counts[kind]}"
        parent.counts[kind] += 1
    _check_name(name)
    frame.scopes.append(_Scope((*parent.path, name), shared or parent.shared))
    try:
        with jax.named_scope(name):
            yield
    finally:
        frame.scopes.pop()
        _current()


def _path(frame: Frame, name: str) -> str:
    _check_name(name)
    return "/".join((*frame.scopes[-1].path, name))


def variable(kind: Kind, name: str, shape: Sequence[int], initializer: Initializer) -> Array:
    """The fp32 parameter or statistic called `name` in the current scope."""
    frame = _current()
    path = _path(frame, name)
    wanted = Variable(kind, tuple(shape), initializer, caller())
    first = frame.variables.setdefault(path, wanted)
    if first is not wanted and not frame.scopes[-1].shared:
        fix = "give one of them another name, or share on purpose inside layers.scope(name, shared=True)."
        raise ValueError(explain(f"{path!r} already exists; it was made at {first.source}.", fix))
    if (first.kind, first.shape) != (kind, wanted.shape):
        cause = f"Shared {path!r} has shape {first.shape} at {first.source} but {wanted.shape} here."
        raise ValueError(explain(cause, "share only layers of one shape."))
    if frame.values is None:
        return jnp.zeros(wanted.shape, jnp.float32)
    return frame.updates[path] if path in frame.updates else _look_up(frame.values[kind], path, wanted)


def _look_up(values: Mapping[str, Array], path: str, wanted: Variable) -> Array:
    if path not in values:
        near = get_close_matches(path, list(values), n=1)
        cause = f"`{wanted.kind}` has no {path!r}" + (f"; the nearest is {near[0]!r}." if near else ".")
        raise ValueError(explain(cause, "pass the params and state that this model's init returned."))
    if jnp.shape(values[path]) != wanted.shape:
        cause = f"{path!r} has shape {jnp.shape(values[path])}, but this input needs {wanted.shape}."
        raise ValueError(explain(cause, "pass inputs with the feature sizes given to init, or init again."))
    return values[path]


def update_state(name: str, value: Array) -> None:
    """Replace the statistic `name`, which `variable("state", ...)` made in the current scope."""
    frame = _current()
    path = _path(frame, name)
    known = frame.variables.get(path)
    if known is None or known.kind != "state" or known.shape != jnp.shape(value):
        cause = f"There is no state {path!r} of shape {jnp.shape(value)}."
        raise ValueError(explain(cause, "create it first with layers.state(name, shape)."))
    if get_opaque_trace_state() != frame.trace:
        cause = f"{path!r} is updated inside jit, checkpoint, vmap or a loop body, and cannot leave it."
        fix = "move the layer out of that function, or call ops.batch_norm and return its statistics."
        raise ValueError(explain(cause, fix))
    frame.updates[path] = jax.lax.stop_gradient(value).astype(jnp.float32)


def next_key() -> Array:
    frame = _current()
    if frame.key is None:
        fix = "pass key=jax.random.key(...) to apply or the training step, or training=False to apply."
        raise ValueError(explain("This model draws random numbers but was given no key.", fix))
    if repeat := next(_repeats(), None):
        cause = f"A random key is drawn inside {repeat.name}, where every element would get the same one."
        fix = "draw keys = jax.random.split(layers.next_key(), n) outside, and pass each element its own."
        raise ValueError(explain(cause, fix))
    frame.draws += 1
    return jax.random.fold_in(frame.key, frame.draws)


def is_training() -> bool:
    training = _current().training
    if isinstance(training, jax.core.Tracer):
        fix = 'make it static: jax.jit(net.apply, static_argnames="training").'
        raise TypeError(explain("The model's training flag is a traced array.", fix))
    return bool(training)
