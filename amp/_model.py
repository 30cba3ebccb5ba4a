"""`amp.model`: a function that is built from layers, with its parameters kept outside it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array

from ._options import Options, check_callable, device_from, policy_from
from ._passes import rewrite
from ._report import Report
from ._run import run
from ._trace import Traced, by_name, trace, trace_as_jitted
from .graph._device import Device
from .graph._frame import Frame, Variable, run_in
from .graph._ir import Graph
from .graph._source import explain
from .lists import Policy

Arrays = dict[str, Array]


class Model:
    """A model-building function as a pure pair, `init` and `apply`."""

    def __init__(self, fn: Callable[..., Any], policy: Policy, device: Device | None = None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self.policy = policy
        self._device = device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fix = (
            "use net.init(key, *args), then net.apply(params, state, *args); leave inner blocks undecorated."
        )
        raise TypeError(explain("A model cannot be called without its parameters.", fix))

    def init(self, key: Array, /, *args: Any, **kwargs: Any) -> tuple[Arrays, Arrays]:
        """The fp32 parameters and running statistics, by name. Only the shapes of `args` matter."""
        _check_key(key, "init(key, *args)")
        variables = self._variables(args, kwargs)
        created = {name: variable.create(key, name) for name, variable in variables.items()}
        return _of_kind("params", variables, created), _of_kind("state", variables, created)

    def apply(
        self,
        params: Mapping[str, Array],
        state: Mapping[str, Array],
        /,
        *args: Any,
        key: Array | None = None,
        training: bool = True,
        **kwargs: Any,
    ) -> tuple[Any, Arrays]:
        """The function's result and the new state. `key` is needed where the model draws random numbers."""
        for name, given in (("params", params), ("state", state)):
            if not isinstance(given, Mapping):
                fix = "call apply(params, state, *args) with both results of init, even if state is empty."
                raise TypeError(explain(f"`{name}` is a {type(given).__name__}, not a dict.", fix))
        if key is not None:
            _check_key(key, "apply(params, state, *args, key=key)")
        trees, call = self._call(dict(params), dict(state), key, training, args, kwargs)
        result: tuple[Any, Arrays] = run(
            self.policy, self._device, lambda: call(trees), lambda: trace(call, trees, abstract=True)
        )
        return result

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The rewritten graph for these arguments. No parameter is allocated."""
        return rewrite(self._record(args, kwargs).graph, self.policy, self._device).after

    def report(self, /, *args: Any, **kwargs: Any) -> Report:
        """What runs in which precision for these arguments, and why. Print it."""
        return Report(rewrite(self._record(args, kwargs).graph, self.policy, self._device))

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        variables = self._variables(args, kwargs)
        shapes = {name: jax.ShapeDtypeStruct(v.shape, jnp.float32) for name, v in variables.items()}
        params, state = _of_kind("params", variables, shapes), _of_kind("state", variables, shapes)
        trees, call = self._call(params, state, _key_shape(), kwargs.get("training", True), args, kwargs)
        notes = {name: _describe(variables[name].initializer) for name in params}
        return trace_as_jitted(call, trees, notes)

    def _variables(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Variable]:
        """What the layers ask for, found by a trace that computes nothing."""
        variables: dict[str, Variable] = {}
        trees, call = self._call({}, {}, _key_shape(), kwargs.get("training", True), args, kwargs, variables)
        trace(call, trees, abstract=True)
        return variables

    def _call(
        self,
        params: dict[str, Any],
        state: dict[str, Any],
        key: Any,
        training: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        record_into: dict[str, Variable] | None = None,
    ) -> tuple[dict[str, Any], Callable[[dict[str, Any]], tuple[Any, Arrays]]]:
        """The named inputs of one run, and the pure function of them."""
        positional = by_name(self._fn, args)
        training = positional.get("training", training)
        keywords = {name: value for name, value in kwargs.items() if name not in ("key", "training")}
        wants = inspect.signature(self._fn).parameters.keys() - positional.keys()

        def call(given: dict[str, Any]) -> tuple[Any, Arrays]:
            if record_into is None:
                frame = Frame(
                    {"params": given["(params)"], "state": given["(state)"]}, given["(key)"], training
                )
            else:
                frame = Frame(None, given["(key)"], training, record_into)
            offered = {"key": given["(key)"], "training": training}
            named = {name: given[name] for name in keywords} | {
                k: v for k, v in offered.items() if k in wants
            }
            result = run_in(frame, lambda: self._fn(*(given[name] for name in positional), **named))
            return result, {**given["(state)"], **frame.updates}

        return {"(params)": params, "(state)": state, "(key)": key, **positional, **keywords}, call


def _of_kind(kind: str, variables: Mapping[str, Variable], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name, variable in variables.items() if variable.kind == kind}


def _key_shape() -> Any:
    return jax.eval_shape(jax.random.key, 0)


def _check_key(key: Any, usage: str) -> None:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32):
        raise TypeError(explain("The key is not a JAX random key.", f"call {usage} with jax.random.key(0)."))


def _describe(initializer: Any) -> str:
    text = repr(initializer)
    return getattr(initializer, "__name__", type(initializer).__name__) if " at 0x" in text else text


@overload
def model(fn: Callable[..., Any], /, **options: Unpack[Options]) -> Model: ...
@overload
def model(**options: Unpack[Options]) -> Callable[[Callable[..., Any]], Model]: ...
def model(fn: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Turn an fp32 function that calls `amp.graph.layers` into a mixed-precision model.

    The options are those of `amp.autocast`.
    """
    policy, device = policy_from(options), device_from(options)
    if fn is None:
        return functools.partial(model, policy=policy, device=device)
    if isinstance(fn, Model):
        fn = fn._fn
    check_callable(fn, "model")
    return Model(fn, policy, device)
