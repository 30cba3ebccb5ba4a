"""The call under examination, as an fp32 graph with real arguments."""

import functools
import hashlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._autocast import Autocast
from .._frameworks import guarding_state, pure_call
from .._inference import Inference
from .._model import Model
from .._options import check_callable
from .._passes.precision.overrides import REWRITTEN
from .._run import _IN_FULL_PRECISION
from .._storing import is_packed
from .._trace import Traced, is_array, trace, trace_as_jitted
from ..graph._device import Device
from ..graph._ir import Constant, Graph, Node, Value, is_inexact
from ..graph._source import explain
from ..lists import Policy

Trees = dict[str, Any]
# A larger constant on the device is known by its identity, which spares reading it back.
_LARGEST_READ = 1 << 16


class Callee(NamedTuple):
    """What is under the decorators, with the arguments that they add and the policy that they hold."""

    fn: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = types.MappingProxyType({})
    policy: Policy | None = None
    device: Device | None = None
    applied: bool = False  # `fn` is a model, and the call is that of its `apply`.
    served: bool = False  # It was under `amp.inference`.


def unwrap(fn: Any, command: str) -> Callee:
    if not callable(fn):
        check_callable(fn, command)
    if isinstance(fn, Model):
        return Callee(fn, policy=fn.policy, device=fn._device)
    if isinstance(fn, Autocast):
        inner = unwrap(fn._fn, command)
        served = inner.served or isinstance(fn, Inference)
        return inner._replace(
            policy=inner.policy or fn.policy, device=inner.device or fn._device, served=served
        )
    if getattr(fn, "__func__", None) is Model.apply:
        return unwrap(fn.__self__, command)._replace(applied=True)
    if type(fn) is functools.partial:
        inner = unwrap(fn.func, command)
        return inner._replace(args=(*inner.args, *fn.args), kwargs={**inner.kwargs, **fn.keywords})
    if type(fn).__name__ == "PjitFunction" and (inner := unwrap(fn.__wrapped__, command)).policy is not None:
        return inner
    return Callee(fn)


@dataclass(frozen=True)
class Subject:
    graph: Graph
    arguments: list[Any]
    groups: tuple[str, ...]  # For each input, the argument that it is a part of.
    outputs: tuple[str, ...]  # Their names.
    differentiated: tuple[int, ...]  # The outputs that get a cotangent: the loss, or else all of them.
    prefixes: frozenset[str]  # The names of the function's parameters, which selectors can do without.
    nested: bool  # The function calls another that is decorated.

    @property
    def has_loss(self) -> bool:
        return len(self.differentiated) == 1 and not self.graph.outputs[self.differentiated[0]].shape


def with_parameters(callee: Callee, args: Sequence[Any], params: Any, state: Any, seed: int) -> Callee:
    """A model as a call of its `apply`. What is not given is initialised from the seed."""
    model = callee.fn
    if not isinstance(model, Model) or callee.applied:
        if params is not None or state is not None:
            fix = "pass this function its weights among its arguments."
            raise TypeError(explain("`params` and `state` are options for an amp.model only.", fix))
        return callee
    if params is None or state is None:
        kwargs = {name: value for name, value in callee.kwargs.items() if name != "key"}
        wanted = [params is None, state is None]

        def missing(key: Any) -> list[Any]:
            made = model.init(key, *callee.args, *args, **kwargs)
            return [part if asked else None for part, asked in zip(made, wanted, strict=True)]

        made = jax.jit(missing)(jax.random.key(seed))
        params, state = made[0] if params is None else params, made[1] if state is None else state
    return callee._replace(args=(params, state, *callee.args), applied=True)


def subject_of(callee: Callee, args: Sequence[Any], seed: int) -> Subject:
    args, kwargs, parameters = (*callee.args, *args), dict(callee.kwargs), 0
    if callee.served and any(map(is_packed, jax.tree.leaves(args, is_leaf=is_packed))):
        fix = "pass the fp32 arguments, as they were before `cast`: they are the reference."
        raise TypeError(explain("The arguments hold weights that amp.inference has stored.", fix))
    if isinstance(callee.fn, Model):
        if len(args) < 2 or not all(isinstance(part, Mapping) for part in args[:2]):
            fix = "pass both results of the model's init, even if state is empty."
            raise TypeError(explain("A model's params and state must be dicts.", fix))
        key, training = kwargs.pop("key", jax.random.key(seed)), kwargs.pop("training", True)
        trees, call = callee.fn._call(dict(args[0]), dict(args[1]), key, training, args[2:], kwargs)
        parameters, stateful = len(args[0]), True
    else:
        pure = pure_call(callee.fn, args, kwargs)
        trees, call, stateful = pure.trees, pure.run, pure.stateful
    _check_real(trees)

    traced, paths = _traced(call, trees)
    nested = any(REWRITTEN in node.origin.scope for node in traced.graph.walk())
    if nested:
        with _IN_FULL_PRECISION(True):
            traced, paths = _traced(call, trees)
    graph = traced.graph
    if any(isinstance(v, Constant) and not v.known for node in graph.nodes for v in node.inputs):
        fix = "call it outside jit, grad and vmap, on a function that holds no mutable reference."
        raise TypeError(explain("The function closes over a tracer or a jax.Ref.", fix))
    if "(nnx)" in trees:
        paths = [tuple(path[1].split("/")) for path in paths]
    if stateful:  # The result, then the new state.
        paths = [path[1:] if path[0] == "0" else ("state", *path[1:]) for path in paths]
    return Subject(
        graph,
        traced.arguments,
        tuple("params" if i < parameters else v.name.split("/")[0] for i, v in enumerate(graph.inputs)),
        tuple("/".join(("output", *path)) for path in paths),
        _differentiated(graph.outputs, paths, skipped="state" if stateful else None),
        frozenset(trees),
        nested,
    )


def _check_real(trees: Trees) -> None:
    for name, tree in trees.items():
        for leaf in filter(is_array, jax.tree.leaves(tree)):
            if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
                fix = "pass real arrays, outside jit, grad and vmap: only values show what overflows."
                raise TypeError(explain(f"The argument {name.strip('()')!r} has a shape but no values.", fix))


def _traced(call: Callable[[Trees], Any], trees: Trees) -> tuple[Traced, list[tuple[str, ...]]]:
    """The trace, and the path of each of its outputs in the function's result."""
    paths: list[tuple[str, ...]] = []

    def noting_paths(given: Trees) -> Any:
        result = call(given)
        paths[:] = [
            tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
            for path, leaf in jax.tree.leaves_with_path(result)
            if isinstance(leaf, jax.core.Tracer)
        ]
        return result

    with guarding_state():
        try:
            return trace_as_jitted(noting_paths, trees), paths
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return trace(noting_paths, trees, abstract=False), paths


def _differentiated(
    outputs: Sequence[Value], paths: Sequence[tuple[str, ...]], skipped: str | None
) -> tuple[int, ...]:
    floats = [i for i, value in enumerate(outputs) if is_inexact(value) and paths[i][:1] != (skipped,)]
    if not floats:
        fix = "return the loss or the logits: integers cannot show how large an error is."
        raise ValueError(explain("The function computes no floating-point result.", fix))
    named = [i for i in floats if "".join(paths[i][-1:]).rpartition("/")[2] == "loss"]
    return next(((i,) for i in (*named, floats[0]) if not outputs[i].shape), tuple(floats))


def fingerprint(subject: Subject) -> list[Any]:
    """Equal for two subjects if one's compiled programs serve the other."""
    return [subject.groups, subject.outputs, subject.nested, *_parts(subject.graph, rules=True)]


def _parts(graph: Graph, *, rules: bool) -> Iterator[Any]:
    numbers: dict[Value, int] = {value: i for i, value in enumerate(graph.inputs)}

    def known_as(values: Sequence[Value]) -> list[Any]:
        return [_content(value) if isinstance(value, Constant) else numbers[value] for value in values]

    yield [(value.name, value.aval) for value in graph.inputs]
    for node in graph.nodes:
        origin = node.origin
        yield node.op, known_as(node.inputs), node.call, settings_of(node), origin.scope, origin.within
        yield origin.source
        numbers.update((value, len(numbers)) for value in node.outputs)
        for body in node.bodies:
            yield from _parts(body, rules=rules)
        if rules and node.derivative is not None:
            try:
                derivatives = node.derivative(tuple(map(is_inexact, node.inputs)))
            except Exception:  # A rule may refuse some operands. What cannot be seen cannot be equal.
                yield object()
            else:
                yield [list(_parts(derivative, rules=False)) for derivative in derivatives]
    yield known_as(graph.outputs)


def settings_of(node: Node) -> Any:
    """Its attributes without its bodies, in a form that can be compared and hashed."""
    if node.derivative is not None:  # Its attributes are its body and its rule, made anew by each trace.
        return None
    return {
        name: _comparable(item) for name, item in node.attrs.items() if not (node.bodies and _is_body(name))
    }


def _is_body(name: str) -> bool:
    return name.endswith("jaxpr") or name == "branches"


def _comparable(item: Any) -> Any:
    try:
        hash(item)
    except TypeError:
        return Same(item)
    return Same(item) if hasattr(item, "__array__") and not isinstance(item, np.generic | type) else item


def _content(constant: Constant) -> Any:
    data = constant.data
    on_device = isinstance(data, jax.Array)
    if not constant.known or (on_device and data.size > _LARGEST_READ):
        return Same(data)
    if on_device and jnp.issubdtype(data.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(data)
    return constant.aval, hashlib.blake2b(np.asarray(data).tobytes()).digest()


@dataclass(frozen=True, eq=False)
class Same:
    """Equal to another only if both hold the very same object."""

    item: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)
