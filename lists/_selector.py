"""Selectors: the strings in `allow` and `deny`."""

import fnmatch
import functools
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ._errors import bad_option, did_you_mean
from ._lists import FUSIONS, OP_NAMES

_NAMES = OP_NAMES.union(FUSIONS)
_FORMS = "an op name from amp.lists.FAMILIES, a kind of fusion, 'scope:GLOB', 'param:GLOB' or 'product:N'."


class Selector(NamedTuple):
    text: str
    kind: Literal["op", "scope", "param", "product"]
    pattern: str


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Selector:
    prefix, colon, pattern = text.partition(":")
    if not colon:
        if text not in _NAMES:
            raise bad_option(f"Unknown op {text!r}.{did_you_mean(text, _NAMES)}", f"use {_FORMS}")
        return Selector(text, "op", text)
    if prefix == "scope" and pattern:
        return Selector(text, "scope", pattern)
    if prefix == "param" and pattern:
        return Selector(text, "param", pattern)
    if prefix == "product" and pattern.isascii() and pattern.isdigit():
        return Selector(text, "product", str(int(pattern)))
    raise bad_option(f"{text!r} is not a selector.", f"use {_FORMS}")


@functools.lru_cache(maxsize=4096)
def _compiled(glob: str) -> re.Pattern[str]:
    # A name such as "blocks[0]" also selects itself, though its brackets mean something in a glob.
    return re.compile(f"{fnmatch.translate(glob)}|{re.escape(glob)}\\Z")


def matches_path(glob: str, parts: tuple[str, ...]) -> bool:
    """Whether `glob` matches a run of whole parts of a path, joined by '/' or '.'."""
    return any(map(_compiled(glob).match, _runs(parts)))


@functools.lru_cache(maxsize=4096)
def _runs(parts: tuple[str, ...]) -> Iterable[str]:
    spans = [parts[start:end] for start in range(len(parts)) for end in range(start + 1, len(parts) + 1)]
    return {joint.join(span) for span in spans for joint in "/."}
