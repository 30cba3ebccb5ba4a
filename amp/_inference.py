"""`amp.inference`: a function whose weights and cache are stored in half, once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack, overload

import jax
import numpy as np

from . import _storing
from ._autocast import Autocast, trace_call
from ._frameworks import map_leaves, pure_call
from ._model import Model
from ._options import Options, check_callable, device_from, policy_from
from ._passes import Rewrite, job_for, rewrite
from ._passes.job import Calling
from ._passes.outcome import Storage
from ._passes.plan import Choice, plan_storage
from ._passes.precision.bandwidth import LARGE_ARRAY
from ._passes.precision.holding import find_returned
from ._report import InferenceReport
from ._run import changes_nothing, examples_in, is_serving, run_rewritten, serving, warn
from ._trace import Traced
from .graph._device import Device, default_device
from .graph._ir import FLOAT32, Graph, Value
from .graph._products import least_size
from .graph._source import explain
from .lists import Policy

# Stored FP8 saves reading a weight, which pays at a far smaller size than multiplying in FP8 does.
_DEFAULTS = Policy(level="O2", float8_min_size=512)
_UNCHANGED = Choice("fp32", "O0 changes nothing")


class _Recorded(NamedTuple):
    """A call that is traced as if all were fp32."""

    traced: Traced
    given: dict[Value, Any]  # What each input really is.

    @property
    def calling(self) -> Calling:
        stored = {v: _storing.form_of(leaf) for v, leaf in self.given.items() if _storing.is_stored(leaf)}
        return Calling(stored, examples_in({v: _storing.parts_of(x)[0] for v, x in self.given.items()}))


@jax.tree_util.register_pytree_with_keys_class
class Inference(Autocast[..., Any]):
    """A function that takes its arguments as `cast` stores them, or in fp32.

    It is traced as fp32 code either way. A cache comes back in the dtype in which it went in, and all
    other results in fp32. `report` and `graph` describe the call on the arguments that `cast` would give.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs), is_leaf=_storing.is_packed)
        if is_serving() and not any(map(_storing.is_stored, leaves)):  # The outer one decides.
            return super().__call__(*args, **kwargs)
        recorded = self._recorded(args, kwargs)
        graph, calling = recorded.traced.graph, recorded.calling
        # JAX differentiates op by op, so refuse before the first op, and for closures after the last.
        guard = _refusing_derivatives if calling.stored else list
        if changes_nothing(self.policy):
            outputs = _in_fp32(recorded)
        else:
            for name in self._left_uncast(recorded)[:1]:
                warn(_not_cast(name))
            arguments = guard(
                [part for leaf in recorded.given.values() for part in _storing.operands_of(leaf)]
            )
            outputs = guard(run_rewritten(rewrite(graph, self.policy, self._device, calling), arguments))
        return recorded.traced.rebuild(outputs)

    def cast(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The positional arguments of a call, with each array in half that its readers would round anyway.

        It leaves the given arrays as they are, and keeps their shardings. Keywords are passed to the
        function, and are not stored. A `jax.ShapeDtypeStruct` can stand for an array.
        """
        stored, _, left_out = self._cast(args, kwargs, shapes_only=False)
        for message in left_out:
            warn(message)
        return stored

    def report(self, /, *args: Any, **kwargs: Any) -> InferenceReport:
        """What is stored how and why, the bytes saved, and what then runs in which precision. Print it."""
        return InferenceReport(self._rewrite(args, kwargs))

    def _rewrite(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rewrite:
        stored, rows, left_out = self._cast(args, kwargs, shapes_only=True)
        recorded = self._recorded(stored, kwargs)
        rewritten = rewrite(recorded.traced.graph, self.policy, self._device, recorded.calling)
        return dataclasses.replace(rewritten, warnings=(*left_out, *rewritten.warnings), stored=rows)

    def _recorded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Recorded:
        call, originals = pure_call(self._fn, args, kwargs), dict[int, Any]()
        stand_in = functools.partial(_stand_in, _storing.is_stored, originals)
        trees = {k: jax.tree.map(stand_in, v, is_leaf=_storing.is_packed) for k, v in call.trees.items()}
        with serving():
            traced = trace_call(dataclasses.replace(call, trees=trees), abstract=True)
        given = [originals.get(id(leaf), leaf) for leaf in traced.arguments]
        return _Recorded(traced, dict(zip(traced.graph.inputs, given, strict=True)))

    def _cast(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, shapes_only: bool
    ) -> tuple[tuple[Any, ...], tuple[Storage, ...], list[str]]:
        """The stored arguments, a row for each array, and warnings."""
        originals: dict[int, Any] = {}
        stand_in = functools.partial(_stand_in, _storing.is_storable, originals)
        shapes = map_leaves(stand_in, args, _storing.is_packed)
        recorded = self._recorded(shapes, kwargs)
        offered = {value: id(leaf) for value, leaf in recorded.given.items() if id(leaf) in originals}
        choices, left_out = self._choices(recorded.traced.graph, offered.keys())

        stored, rows, tied = dict[int, Any](), list[Storage](), dict[Any, Any]()
        for value, place in offered.items():
            leaf, choice, name = originals[place], choices[value], getattr(value, "name", "")
            # Tied weights stay one array. Each cache is its own, or it could not be donated.
            key = place if choice.is_cache else (id(leaf), choice.form, choice.axes)
            if key not in tied:
                tied[key] = _storing.store(leaf, choice, self.policy.half, name, shapes_only=shapes_only)
                rows.append(_row(name, leaf, tied[key], choice))
            stored[place] = tied[key]
        result = map_leaves(lambda leaf: stored.get(id(leaf), originals.get(id(leaf), leaf)), shapes)
        return result, tuple(rows), left_out

    def _left_uncast(self, recorded: _Recorded) -> list[str]:
        """Large arrays that every call converts: in the other half type, or an fp32 cache by half weights."""
        graph, stored = recorded.traced.graph, recorded.calling.stored
        large = {v for v in graph.inputs if v.dtype == FLOAT32 and least_size(v.size) >= LARGE_ARRAY}
        if not stored or not large:
            return []
        other = {
            v for v in large & stored.keys() if not stored[v].scale and stored[v].dtype != self.policy.half
        }
        slow = other | (large & set(find_returned(graph).values())) - stored.keys()
        choices = self._choices(graph, slow | stored.keys())[0] if slow else {}
        return [value.name for value in graph.inputs if value in slow and choices[value].form != "fp32"]

    def _choices(self, graph: Graph, offered: Any) -> tuple[dict[Value, Choice], list[str]]:
        if self.policy.level == "O0":
            return dict.fromkeys(offered, _UNCHANGED), []
        calling = Calling(stored={}, any_size=True)
        job, _ = job_for(graph, self.policy, self._device or default_device(), calling)
        choices, out_of_reach = plan_storage(graph, job, offered)
        large = [value for value in out_of_reach if value.is_static and value.size >= LARGE_ARRAY]
        return choices, [_not_an_argument(large)] if large else []


def _stand_in(is_wanted: Callable[[Any], bool], originals: dict[int, Any], leaf: Any) -> Any:
    """An fp32 shape in place of a leaf, which `originals` keeps under the shape's id.

    Each place gets its own, as one array may be given in two places that are stored differently.
    """
    if not is_wanted(leaf):
        return leaf
    originals[id(shape := _storing.as_fp32_shape(leaf))] = leaf
    return shape


def _row(name: str, before: Any, after: Any, choice: Choice) -> Storage:
    reason = choice.reason
    if _storing.is_packed(after) and _storing.SHARED in after:
        reason += "; what its classes share stays in fp32"
    rounded = _storing.parts_of(after)[0]
    sizes = least_size(4 * rounded.size), least_size(_storing.size_in_bytes(after))
    return Storage(name, str(rounded.dtype), reason, *sizes)


def _not_cast(name: str) -> str:
    return (
        f"{name} is not stored as this function's `cast` would store it, which slows every call. Pass the "
        "arguments through that `cast`; for generation, the decoding step's and not the prompt's."
    )


def _not_an_argument(weights: Sequence[Value]) -> str:
    return (
        f"The function has large weights that `cast` cannot store, such as one of shape {weights[0].shape}: "
        "they are closed over, part of the function, or keywords. Pass them as positional arguments, as in "
        "amp.inference(lambda model, x: model(x))."
    )


def _in_fp32(recorded: _Recorded) -> list[Any]:
    """The outputs of the function as it was written, with a cache in the dtype that it came in."""
    graph, given = recorded.traced.graph, recorded.given
    outputs = run_rewritten(
        rewrite(graph, Policy(level="O0")),
        [_storing.widened(leaf) if _storing.is_stored(leaf) else leaf for leaf in given.values()],
    )
    dtypes = {output: _storing.parts_of(given[v])[0].dtype for output, v in find_returned(graph).items()}
    pairs = zip(graph.outputs, outputs, strict=True)
    return [array.astype(dtypes[value]) if value in dtypes else array for value, array in pairs]


def _refusing_derivatives(items: Sequence[Any]) -> list[Any]:
    return [_no_derivative(x) if isinstance(x, jax.core.Tracer) and _is_float(x) else x for x in items]


def _is_float(array: Any) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, np.floating))


@jax.custom_jvp
def _no_derivative(array: Any) -> Any:
    return array


@_no_derivative.defjvp
def _refuse(*_: Any) -> Any:
    cause = (
        "amp.inference cannot be differentiated once its arguments are cast: a gradient would be summed and "
        "returned in half, and an update to a half weight would be rounded away."
    )
    fix = (
        "train with amp.autocast on the fp32 weights, which also takes frozen half ones. Where no "
        "gradient is meant, pass the arguments through jax.lax.stop_gradient."
    )
    raise TypeError(explain(cause, fix))


def _applying(model: Model) -> Callable[..., Any]:
    """`apply` in evaluation mode. The model's policy is left to the caller, who may have changed it."""
    neutral = Model(model._fn, Policy())

    def apply(params: Any, state: Any, /, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        return neutral.apply(params, state, *args, training=training, **kwargs)

    return apply


@overload
def inference(fn: Callable[..., Any], /, **options: Unpack[Options]) -> Inference: ...
@overload
def inference(**options: Unpack[Options]) -> Callable[[Callable[..., Any]], Inference]: ...
def inference(fn: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Serve an fp32 function with its weights and cache stored in half. Works as a call and as a decorator.

    Args:
        fn: The function, with its weights among its arguments. An `amp.model` is called like its `apply`,
            with `training=False`. The options of a model or an `amp.autocast` carry over, bar the level.
        options: Those of `amp.autocast`. Unless a `policy` is given, `level` is "O2" and `float8_min_size`
            is 512. With `dtype="float8"`, large weights are stored in FP8 and multiplied in bfloat16.
    """
    if fn is None:
        policy_from(options), device_from(options)  # A mistake should show at its own line.
        return functools.partial(inference, **options)
    check_callable(fn, "inference")
    if getattr(fn, "__func__", None) is Model.apply:
        fn = fn.__self__  # type: ignore[attr-defined]
    defaults = _DEFAULTS
    device: Device | None = device_from(options)
    if isinstance(fn, Model | Autocast):
        least = fn.policy.float8_min_size
        least = _DEFAULTS.float8_min_size if least == Policy().float8_min_size else least
        defaults = dataclasses.replace(fn.policy, level=_DEFAULTS.level, float8_min_size=least)
        device, fn = device or fn._device, _applying(fn) if isinstance(fn, Model) else fn._fn
    return Inference(fn, policy_from({**options, "policy": options.get("policy") or defaults}), device)
