"""Elementwise functions as data, which is how a piece of the user's graph gets into a kernel.

A `Term` is a tree of `lax` ops over named variables. Equal functions are equal terms, so a model's layers
share one kernel. A kernel can evaluate a term on tiles, differentiate it, and simplify it for a special case.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from .._compat import bodies, open_up

T = TypeVar("T")
BOOL, INT, UINT, FLOAT = map(np.dtype, ("bool", "int32", "uint32", "float32"))
DTYPES = (BOOL, INT, UINT, FLOAT)

_LAX = (
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "square"),
    *("exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "sqrt", "rsqrt", "erf", "sin", "cos"),
    *("lt", "le", "gt", "ge", "eq", "ne", "is_finite", "select_n", "stop_gradient"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
)
# By the name of JAX's primitive. Each gets the term and then its evaluated arguments.
OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_LAX, lambda term, *args: getattr(lax, term.op)(*args)),
    **dict.fromkeys(("and", "or", "xor", "not"), lambda t, *args: getattr(lax, f"bitwise_{t.op}")(*args)),
    "integer_pow": lambda term, x: lax.integer_pow(x, term.detail),
    "convert_element_type": lambda term, x: lax.convert_element_type(x, term.dtype),
    "bitcast_convert_type": lambda term, x: lax.bitcast_convert_type(x, term.dtype),
}


@dataclass(frozen=True, eq=False)
class Term:
    """Make one with `variable`, `constant` or `apply`. Its dtype is one of `DTYPES`."""

    op: str
    dtype: np.dtype[Any]
    args: tuple["Term", ...] = ()
    detail: Any = None  # A variable's name, a constant's number, or an integer power.

    # Equal terms get one number. They share their parts, so a plain recursion could take exponential time.
    @functools.cached_property
    def _key(self) -> int:
        return _KEYS.setdefault((self.op, self.dtype, repr(self.detail), *map(hash, self.args)), next(_FRESH))

    def __hash__(self) -> int:
        return self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._key == other._key

    @functools.cached_property
    def variables(self) -> frozenset["Term"]:
        own = [self] if self.op == "variable" else []
        return frozenset(own).union(*(arg.variables for arg in self.args))

    @property
    def number(self) -> Any:
        """Of a constant, and else None."""
        return self.detail if self.op == "constant" else None

    def __repr__(self) -> str:
        if not self.args:
            return f"{'$' * (self.op == 'variable')}{self.detail}"
        return f"{self.op}({', '.join(map(repr, self.args))})"


_KEYS: dict[Hashable, int] = {}
_FRESH = itertools.count()


def variable(name: Hashable, dtype: Any) -> Term:
    return Term("variable", np.dtype(dtype), (), name)


def constant(number: Any, dtype: Any = FLOAT) -> Term:
    with np.errstate(over="ignore"):
        return Term("constant", np.dtype(dtype), (), np.asarray(number).astype(dtype).item())


def apply(op: str, *args: Term, dtype: Any = None, power: int | None = None) -> Term:
    """One of `OPS`, simplified. Only the two conversions need `dtype`, and only `integer_pow` a `power`."""
    compares = op in ("lt", "le", "gt", "ge", "eq", "ne", "is_finite")
    term = Term(op, np.dtype(BOOL if compares else dtype or args[-1].dtype), args, power)
    return _simplified(term) if term.variables else _folded(term)


@functools.cache
def _folded(term: Term) -> Term:
    with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return constant(evaluate(term, {}), term.dtype)


def _simplified(term: Term) -> Term:
    op, (first, *rest) = term.op, term.args
    if op in ("add", "mul", "and", "or") and first.number is not None:  # A constant goes second.
        return apply(op, rest[0], first)
    number = rest[0].number if rest else None
    if op == "select_n" and (first.number is not None or len({*rest}) == 1):
        return rest[int(first.number or 0)]
    if (op, number) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)):
        return first
    if op in ("and", "or") and term.dtype == BOOL and number is not None:
        return first if number == (op == "and") else rest[0]
    if op == "convert_element_type" and first.dtype == term.dtype:
        return first
    if op == "div" and term.dtype == FLOAT and number is not None and 1e-30 < abs(number) < 1e30:
        return apply("mul", first, constant(1 / number))
    # Only on a bare variable: a mask's fill could overflow under one factor and not under their product.
    scales = op == "mul" and number is not None and first.op == "mul" and first.args[0].op == "variable"
    if scales and first.args[1].number is not None:
        return apply("mul", first.args[0], apply("mul", first.args[1], rest[0]))
    return term


def fold(term: Term, visit: Callable[..., T], known: Mapping[Term, T]) -> T:
    """`visit(term, *what its arguments gave)`, once for each part. It stops at the parts that are `known`."""
    return _fold(term, visit, dict(known))


def _fold(term: Term, visit: Callable[..., T], done: dict[Term, T]) -> T:
    if term not in done:
        done[term] = visit(term, *(_fold(arg, visit, done) for arg in term.args))
    return done[term]


def parts(*terms: Term) -> Iterator[Term]:
    """Each once, a term before its arguments."""
    seen = list(dict.fromkeys(terms))
    for term in seen:
        yield term
        seen += [arg for arg in dict.fromkeys(term.args) if arg not in seen]


def substituted(term: Term, replacements: Mapping[Term, Term]) -> Term:
    def rebuilt(part: Term, *args: Term) -> Term:
        return apply(part.op, *args, dtype=part.dtype, power=part.detail) if args else part

    return fold(term, rebuilt, replacements)


def evaluate(term: Term, values: Mapping[Term, Any], ops: Mapping[str, Callable[..., Any]] = OPS) -> Any:
    """With arrays that broadcast against each other."""

    def visit(part: Term, *args: Any) -> Any:
        if part.op == "constant":
            return np.asarray(part.detail, part.dtype)
        if part.op in ("select_n", "clamp"):  # These do not broadcast by themselves.
            args = tuple(jnp.broadcast_arrays(*args))
        return ops[part.op](part, *args)

    return fold(term, visit, values)


# JAX's own rule for it can be a long polynomial, which is no op of a term.
_erf: Any = jax.custom_jvp(lambda x: lax.erf(x))
_erf.defjvps(lambda tangent, _, x: tangent * lax.exp(-lax.square(x)) * np.float32(2 / np.pi**0.5))
_DIFFERENTIATED = OPS | {"erf": lambda _, x: _erf(x)}

# JAX's rule keeps the digits of a small slope, at three times the instructions.
_tanh: Any = jax.custom_jvp(lambda x: lax.tanh(x))
_tanh.defjvps(lambda tangent, result, _: tangent * (1 - result * result))
_SLOPED = _DIFFERENTIATED | {"tanh": lambda _, x: _tanh(x)}
# Their slopes can be infinite, as can those of negative powers.
_STEEP = frozenset({"sqrt", "rsqrt", "log", "log1p", "div", "exp", "exp2", "expm1"})


@functools.cache
def pulled_back(term: Term, to: Term, cotangent: Term) -> Term:
    """The cotangent of the variable `to`, given that of `term`. JAX's rules decide, also at kinks."""
    return _derived(term, to, cotangent, _DIFFERENTIATED, lambda fn, x, given: jax.vjp(fn, x)[1](given))


@functools.cache
def slope(term: Term, along: Term) -> Term:
    """The derivative by a variable. Forward mode leaves it as a product of the steps' own, which is short.

    But after a choice, as in `sqrt(relu(x))`, forward mode would multiply a zero by an infinite slope.
    Reverse mode meets the choice last and drops the infinity, as the model's own gradient does.
    """
    steep = (
        part for part in parts(term) if part.op in _STEEP or (part.op == "integer_pow" and part.detail < 0)
    )
    if any(part.op in ("select_n", "clamp") and along in part.variables for part in parts(*steep)):
        return pulled_back(term, along, constant(1))
    return _derived(term, along, constant(1), _SLOPED, lambda fn, x, one: jax.jvp(fn, (x,), (one,))[1])


def _derived(term: Term, name: Term, seed: Term, ops: Any, derive: Callable[..., Any]) -> Term:
    others = [part for part in parts(term) if name not in part.variables]

    def derivative(x: Any, given: Any, *rest: Any) -> Any:
        values = dict(zip(others, rest, strict=True))
        return derive(lambda x: evaluate(term, {name: x, **values}, ops), x, given)

    inputs = (name, seed, *others)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        traced = jax.make_jaxpr(derivative)(*(jax.ShapeDtypeStruct((), part.dtype) for part in inputs))
    return _of_jaxpr(traced, inputs)[0]


def _of_jaxpr(closed: Any, inputs: tuple[Term, ...]) -> list[Term]:
    jaxpr, consts = open_up(closed)
    numbers = (constant(x, x.dtype) for x in consts)
    terms = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*numbers, *inputs), strict=True))

    def read(atom: Any) -> Term:
        dtype = atom.aval.dtype
        return constant(atom.val, dtype) if isinstance(atom, Literal) else terms[atom]

    for eqn in jaxpr.eqns:
        op, args = eqn.primitive.name, tuple(map(read, eqn.invars))
        if inner := bodies(op, eqn.params):
            results = _of_jaxpr(inner[0], args)
        elif op == "one_minus_square":
            results = [apply("sub", constant(1), apply("square", *args))]
        else:
            op = "add" if op == "add_any" else op
            results = [apply(op, *args, dtype=eqn.params.get("new_dtype"), power=eqn.params.get("y"))]
        terms.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
