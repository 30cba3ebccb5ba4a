"""The options of a rewrite, as one immutable value."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._errors import OptionError, bad_option, did_you_mean
from ._file import file_error, read_fields, to_toml, write_atomically
from ._lists import CENTRING, FUSIONS, HANDOVER, family_of
from ._selector import parse

_DTYPES = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float8", "fp8", "f8"), "float8"),
}
_LEVELS = ("O0", "O1", "O2")


@dataclass(frozen=True, init=False)
class Policy:
    """How to rewrite a function.

    Args:
        dtype: "bfloat16", "float16", or "float8", which is bfloat16 with large matmuls in FP8.
        level: "O0" changes nothing, "O1" rounds only around products, "O2" also stores activations in half.
        allow: Selectors of ops to run in half whatever the rules say.
        deny: Selectors of ops to keep in fp32. They beat `allow`.
        wide: Selectors of products that keep half operands but return fp32.
        fuse: Whether to compute patterns such as attention and norms by faster kernels. FP8 and the centring
            of output heads are choices of precision, and hold without it.
        unfused: Kinds of fusion to switch off, as reports name them, such as "attention".
        float8_min_size: Under "float8", the least size of both dimensions of a weight that takes FP8.
        reasons: Why a selector is there. Reports show it; it does not affect equality.
    """

    dtype: str
    level: str
    allow: tuple[str, ...]
    deny: tuple[str, ...]
    wide: tuple[str, ...]
    fuse: bool
    float8_min_size: int
    reasons: Mapping[str, str] = field(compare=False, repr=False)
    unfused: tuple[str, ...] = ()

    def __init__(
        self,
        *,
        dtype: Any = "bfloat16",
        level: str = "O1",
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        wide: Iterable[str] = (),
        fuse: bool = True,
        unfused: Iterable[str] = (),
        float8_min_size: int = 2048,
        reasons: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(fuse, bool):
            raise bad_option(f"fuse is {fuse!r}.", "pass True or False (in a file, true or false).")
        if isinstance(float8_min_size, bool) or not isinstance(float8_min_size, int) or float8_min_size < 1:
            raise bad_option(f"float8_min_size is {float8_min_size!r}.", "pass a whole number, 1 or more.")
        fields = {
            "dtype": _dtype(dtype),
            "level": _level(level),
            "allow": _selectors("allow", allow),
            "deny": _selectors("deny", deny),
            "wide": _selectors("wide", wide),
            "fuse": fuse,
            "unfused": _kinds(unfused),
            "float8_min_size": float8_min_size,
            "reasons": {selector: str(reason) for selector, reason in (reasons or {}).items()},
        }
        vars(self).update(fields)
        _check_lists(self)

    @property
    def half(self) -> str:
        """The name of the half type."""
        return "bfloat16" if self.dtype == "float8" else self.dtype

    def to_toml(self) -> str:
        """The text that `save` writes."""
        return to_toml(vars(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as TOML. If that fails, an existing file stays whole."""
        write_atomically(Path(path), self.to_toml())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Read a file that `save` or a person wrote."""
        fields = read_fields(Path(path))
        try:
            return cls(**fields)
        except OptionError as error:
            raise file_error(Path(path), error.cause, error.fix) from None


def _dtype(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    spelling = name.strip().lower()
    if spelling not in _DTYPES:
        hint = "" if "32" in spelling else did_you_mean(spelling, _DTYPES)
        fix = 'use dtype="float16", "bfloat16" or "float8"; level="O0" keeps float32.'
        raise bad_option(f"{name!r} is not a half-precision dtype.{hint}", fix)
    return _DTYPES[spelling]


def _level(level: Any) -> str:
    spelling = str(level).strip().upper()
    if spelling not in _LEVELS:
        raise bad_option(f"Unknown level {level!r}.", 'use "O0", "O1" or "O2" (the letter O, then a digit).')
    return spelling


def _texts(option: str, given: Iterable[str], example: str) -> tuple[str, ...]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for text in texts:
        if not isinstance(text, str):
            raise bad_option(f"{option} holds {text!r}.", f"pass strings, such as {example}.")
    return tuple(sorted(set(texts)) if isinstance(given, set | frozenset) else dict.fromkeys(texts))


def _selectors(option: str, given: Iterable[str]) -> tuple[str, ...]:
    return tuple(parse(text).text for text in _texts(option, given, '["conv2d", "scope:head"]'))


def _kinds(given: Iterable[str]) -> tuple[str, ...]:
    kinds, known = _texts("unfused", given, '["attention"]'), (*FUSIONS, CENTRING, HANDOVER)
    for kind in kinds:
        if kind not in known:
            cause = f"Unknown kind of fusion {kind!r}.{did_you_mean(kind.lower(), known)}"
            raise bad_option(cause, f"use {', '.join(known)}.")
    return kinds


def _check_lists(policy: Policy) -> None:
    for option, texts in (("allow", policy.allow), ("wide", policy.wide)):
        for text in texts:
            if text in policy.deny:
                raise bad_option(f"{text!r} is in both {option} and deny.", "remove it from one of them.")
    for text in policy.allow:
        family = family_of(text)
        if family.pinned and text in family.ops:
            raise bad_option(f"{text!r} cannot run in half: {family.reason}.", "remove it from allow.")
