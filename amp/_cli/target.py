"""What the command runs on: a function or model, and its arguments."""

import importlib
import inspect
import sys
import types
from collections.abc import Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

from .._autocast import Autocast
from .._model import Model
from ..lists._errors import did_you_mean
from .errors import mistake
from .inputs import parse

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# A model is handed these by `apply`.
_SUPPLIED = ("key", "training")


def load(target: str, inputs: Sequence[str]) -> tuple[Any, tuple[Any, ...]]:
    """The function or model that `target` names, and its arguments: arrays or `jax.ShapeDtypeStruct`s.

    Where the target returns `(fn, args)`, inputs take the place of those arguments.
    """
    given = [parse(text) for text in inputs]
    fn, example = _find(target), None
    if _makes_example(fn, bool(inputs)):
        fn, example = _example(fn, target)
    if hasattr(fn, "lower") and isinstance(getattr(fn, "__wrapped__", None), Autocast):
        fn = fn.__wrapped__  # From outside its `jax.jit`, the graph is already rewritten.
    parameters = _parameters(fn)
    unnamed, named = _sorted(inputs, given, parameters)
    if example is not None and not unnamed:
        names = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
        named = dict(zip(names, example, strict=False)) | named
        unnamed = list(example[len(names) :])
        if unnamed:
            unnamed[:0] = [named.pop(name) for name in names]
    return _bind(fn, target, parameters, unnamed, named)


def _parameters(fn: Any) -> dict[str, Parameter]:
    try:
        return dict(inspect.signature(fn).parameters)
    except (TypeError, ValueError):
        return {"args": Parameter("args", Parameter.VAR_POSITIONAL)}


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty and parameter.kind not in _VARIADIC


def _makes_example(fn: Any, has_inputs: bool) -> bool:
    parameters = _parameters(fn).values()
    takes_inputs = bool(parameters) if has_inputs else any(map(_is_required, parameters))
    return not isinstance(fn, Model | Autocast) and not takes_inputs


def _example(make: Any, target: str) -> tuple[Any, tuple[Any, ...]]:
    match made := make():
        case (fn, tuple() | list() as args) if callable(fn):
            return fn, tuple(args)
    fix = "return (fn, args) with args a tuple, or name the model itself and give --input."
    raise mistake(f"{target} returned a {type(made).__name__}, not (fn, args).", fix)


def _sorted(
    texts: Sequence[str], given: list[tuple[str | None, Any]], parameters: dict[str, Parameter]
) -> tuple[list[Any], dict[str, Any]]:
    """Unnamed inputs in order, and named ones. An unnamed .npz file may hold several of either."""
    unnamed: list[Any] = []
    named: dict[str, Any] = {}
    for text, (name, value) in zip(texts, given, strict=True):
        if name is not None:
            _put(named, name, value, text)
        elif isinstance(value, dict) and list(value) == [f"arr_{i}" for i in range(len(value))]:
            unnamed += value.values()
        elif isinstance(value, dict) and all(key.split("/")[0] in parameters for key in value):
            for key, array in value.items():
                _put(named, key, array, text)
        else:
            unnamed.append(value)
    return unnamed, named


def _put(tree: dict[str, Any], path: str, value: Any, text: str) -> None:
    """`params/dense/w` is an entry of nested dicts."""
    *parents, last = path.split("/")
    for part in parents:
        tree = tree.setdefault(part, {}) if isinstance(tree, dict) else tree
    if not isinstance(tree, dict) or last in tree:
        raise mistake(
            f"The input {path!r} is given twice, the second time by {text!r}.", "give each argument once."
        )
    tree[last] = value


def _bind(
    fn: Any, target: str, parameters: dict[str, Parameter], unnamed: list[Any], named: dict[str, Any]
) -> tuple[Any, tuple[Any, ...]]:
    """Unnamed inputs fill the parameters that no named one took, in order."""
    kinds = {parameter.kind for parameter in parameters.values()}
    known = [name for name, parameter in parameters.items() if parameter.kind not in _VARIADIC]
    takes, count = f"{target} takes ({', '.join(parameters)})", len(unnamed) + len(named)
    for name in named:
        if name not in known and Parameter.VAR_KEYWORD not in kinds:
            fix = "use one of those names, or leave the names out and give the inputs in order."
            raise mistake(f"{takes}, but no {name!r}.{did_you_mean(name, known)}", fix)

    positional = [name for name in known if parameters[name].kind in _POSITIONAL]
    free = [name for name in positional if name not in named]
    values, extra = named | dict(zip(free, unnamed, strict=False)), unnamed[len(free) :]
    supplied = _SUPPLIED if isinstance(fn, Model) else ()
    missing = [n for n in known if _is_required(parameters[n]) and n not in values and n not in supplied]
    if missing or (extra and Parameter.VAR_POSITIONAL not in kinds):
        lack = f": none for {', '.join(missing)}" if missing else ""
        fix = "give one --input for each argument, as in --input 'f32[8,3]' or --input 'x=f32[8,3]'."
        raise mistake(f"{takes}, but got {count} input{'s' * (count != 1)}{lack}.", fix)

    args = []
    while positional and positional[0] in values:
        args.append(values.pop(positional.pop(0)))
    if not values:
        return fn, (*args, *extra)
    leading = known[: len(args)] + [f"arg{len(args) + i}" for i in range(len(extra))]
    return _taking_in_order(fn, leading, list(values)), (*args, *extra, *values.values())


def _taking_in_order(fn: Any, leading: list[str], keywords: list[str]) -> Any:
    """`fn` with the arguments `keywords` after the `leading` ones, since commands pass only `*args`."""
    if isinstance(fn, Model | Autocast):
        supplied = [n for n in _SUPPLIED if isinstance(fn, Model) and n in _parameters(fn)]
        return type(fn)(_wrapper(fn._fn, leading, keywords, supplied), fn.policy, fn._device)
    return _wrapper(fn, leading, keywords, [])


def _wrapper(fn: Any, leading: list[str], keywords: list[str], supplied: list[str]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args[: len(leading)], **dict(zip(keywords, args[len(leading) :], strict=True)), **kwargs)

    names = [*leading, *keywords]
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY) for name in supplied if name not in names]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return call


def _find(target: str) -> Any:
    location, _, path = target.rpartition(":")
    if not location or not path:
        raise mistake(f"The target {target!r} has no ':name'.", "write file.py:name or module:name.")
    if sys.path[:1] != [""]:
        sys.path.insert(0, "")
    is_file = location.endswith(".py") or "/" in location or "\\" in location
    found: Any = _run_file(Path(location).expanduser()) if is_file else _import(location)
    for name in path.split("."):
        if not hasattr(found, name):
            names = [key for key in dir(found) if not key.startswith("_") and callable(getattr(found, key))]
            fix = f"name one of {', '.join(names[:12])}." if names else "define it at the top level."
            raise mistake(f"{location} has no {path!r}.{did_you_mean(name, names)}", fix)
        found = getattr(found, name)
    if not callable(found):
        fix = "name a model, a function, or a function of no arguments that returns (fn, args)."
        raise mistake(f"{target} is a {type(found).__name__}, which cannot be called.", fix)
    return found


def _run_file(file: Path) -> types.ModuleType:
    if not file.is_file():
        near = did_you_mean(str(file), map(str, file.parent.glob("*.py")))
        raise mistake(f"There is no file {str(file)!r}.{near}", "check the path before the ':'.")
    # Under a name of its own, so that a user's `random.py` replaces no module. Dataclasses look it up.
    module = sys.modules["__ampgraph_target__"] = types.ModuleType("__ampgraph_target__")
    module.__file__ = str(file.resolve())
    sys.path.insert(0, str(file.resolve().parent))
    ours, sys.argv = sys.argv, [str(file)]
    try:
        exec(compile(file.read_bytes(), module.__file__, "exec"), vars(module))
    finally:
        sys.argv = ours
    return module


def _import(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        fix = f"install it, run from its folder, or name a file, as in {name.replace('.', '/')}.py:name."
        raise mistake(f"There is no module {name!r}.", fix) from error
