"""Flax and Haiku keep state in Python objects, which a trace must not change behind our back.

Neither is imported here: a framework that the user has not loaded cannot be in use.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ._trace import by_name
from .graph._source import explain, stack


@dataclass(frozen=True)
class PureCall:
    """`finish(run(trees))` does what the call does, and `run` changes nothing outside itself."""

    trees: dict[str, Any]
    run: Callable[[dict[str, Any]], Any]
    finish: Callable[[Any], Any]


def pure_call(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> PureCall:
    # The weights of a bound method or a partial application are arguments like any others.
    while type(fn) is functools.partial:
        fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
    if isinstance(fn, types.MethodType):
        fn, args = fn.__func__, (fn.__self__, *args)
    positional = by_name(fn, args)
    # The extra names cannot be Python identifiers, so they cannot collide with a keyword.
    keywords = {name if name not in positional else f"{name}=": name for name in kwargs}
    trees = {"(self)": fn, **positional, **{key: kwargs[name] for key, name in keywords.items()}}

    def run(given: dict[str, Any]) -> Any:
        named = {name: given[key] for key, name in keywords.items()}
        return given["(self)"](*(given[name] for name in positional), **named)

    nnx = sys.modules.get("flax.nnx")
    return PureCall(trees, run, lambda result: result) if nnx is None else _with_nnx(nnx, trees, run)


def _with_nnx(nnx: Any, trees: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> PureCall:
    """Split NNX objects outside the trace, merge copies inside, and write back the variables that changed."""

    def is_nnx(item: Any) -> bool:
        return isinstance(item, nnx.Pytree | nnx.Variable)

    flat: dict[str, Any] = {
        name: jax.tree.flatten_with_path(tree, is_leaf=is_nnx) for name, tree in trees.items()
    }
    objects = {
        name + jax.tree_util.keystr(path): leaf
        for name, (pairs, _) in flat.items()
        for path, leaf in pairs
        if is_nnx(leaf)
    }
    if not objects:
        return PureCall(trees, run, lambda result: result)
    holders = {name for name, (pairs, _) in flat.items() if any(is_nnx(leaf) for _, leaf in pairs)}
    # One split for all, so that a variable that two arguments share stays shared.
    graphdef, state = nnx.split(objects)
    originals = _variables(nnx, objects)

    def plain(name: str) -> Any:
        pairs, tree = flat[name]
        return tree.unflatten(None if is_nnx(leaf) else leaf for _, leaf in pairs)

    def run_on_copies(given: dict[str, Any]) -> Any:
        copies = nnx.merge(graphdef, nnx.State(given["(nnx)"]), copy=True)
        before = {path: jax.tree.leaves(variable) for path, variable in _variables(nnx, copies).items()}
        arguments = dict(given)
        for name in holders:
            pairs, tree = flat[name]
            others = tree.flatten_up_to(given[name])
            keys = (name + jax.tree_util.keystr(path) for path, _ in pairs)
            arguments[name] = tree.unflatten(map(copies.get, keys, others))
        result = run(arguments)
        changed = [
            (path, variable)
            for path, variable in _variables(nnx, copies).items()
            if path not in before or _differ(before[path], jax.tree.leaves(variable))
        ]
        return result, _Keyed(changed)

    def finish(outcome: Any) -> Any:
        result, changed = outcome
        for path, variable in changed.pairs:
            if path in originals:
                originals[path].update_from_state(variable)
            else:  # Made by the call, as `sow` does.
                owner = functools.reduce(_child, path[1:-1], objects[path[0]])
                setattr(owner, path[-1], variable)
        return result

    pure_trees = {name: plain(name) if name in holders else tree for name, tree in trees.items()}
    return PureCall({"(nnx)": state.raw_mapping, **pure_trees}, run_on_copies, finish)


@jax.tree_util.register_pytree_node_class
class _Keyed:
    """Variables under their paths, which need not be sortable."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        self.pairs = pairs

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return [variable for _, variable in self.pairs], tuple(path for path, _ in self.pairs)

    @classmethod
    def tree_unflatten(cls, paths: tuple[Any, ...], variables: Sequence[Any]) -> "_Keyed":
        return cls(list(zip(paths, variables, strict=True)))


def _variables(nnx: Any, objects: dict[str, Any]) -> dict[tuple[Any, ...], Any]:
    return {path: item for path, item in nnx.iter_graph(objects) if isinstance(item, nnx.Variable)}


def _child(owner: Any, key: Any) -> Any:
    return getattr(owner, key) if isinstance(key, str) and hasattr(owner, key) else owner[key]


def _differ(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return len(before) != len(after) or any(a is not b for a, b in zip(before, after, strict=True))


@contextlib.contextmanager
def guarding_state() -> Iterator[None]:
    """Raise if a trace writes into framework state that lives outside it."""
    readers = _enclosing_state()
    before = [leaf for read in readers for leaf in jax.tree.leaves(read())]
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "TraceContextError":
            raise
        cause = "The function changes an NNX module that it closes over, which amp.autocast cannot see."
        raise RuntimeError(explain(cause, "pass the module as an argument.")) from error
    known = set(map(id, before))
    after = (leaf for read in readers for leaf in jax.tree.leaves(read()))
    if any(isinstance(leaf, jax.core.Tracer) and id(leaf) not in known for leaf in after):
        cause = (
            "amp.autocast wraps code inside a Flax linen or Haiku module that creates or updates parameters, "
            "state or random streams. The framework would be left holding tracers."
        )
        fix = "run `init` unwrapped, and wrap the whole `apply` (or the loss function that calls it) instead."
        raise RuntimeError(explain(cause, fix))


def _enclosing_state() -> list[Callable[[], Any]]:
    """Functions that read the state of the linen modules and the Haiku transform that are running."""
    readers: list[Callable[[], Any]] = []
    linen, haiku = sys.modules.get("flax.linen"), sys.modules.get("haiku")
    if linen is not None:
        methods = (frame for frame in stack() if frame.f_code.co_varnames[:1] == ("self",))
        modules = (frame.f_locals.get("self") for frame in methods if "flax" in frame.f_code.co_filename)
        scopes = {m.scope.root for m in modules if isinstance(m, linen.Module) and m.scope is not None}
        readers.extend(scope.variables for scope in scopes)
    if haiku is not None:
        with contextlib.suppress(ValueError):  # Raised outside a transform.
            haiku.running_init()
            readers.extend((haiku.get_params, haiku.get_current_state, haiku.maybe_get_rng_sequence_state))
    return readers
