"""`ampgraph lists`."""

import argparse
import json
from typing import Any

from ..lists import FAMILIES, Policy, family_of
from ..lists._errors import did_you_mean
from ..lists._lists import ALIASES, CONTROL_FLOW, OP_NAMES, UNKNOWN
from .errors import mistake
from .options import device_of, policy_of
from .output import emit, format_for

HELP = "print the op lists in force, with their reasons"
EXAMPLES = """\
examples:
  ampgraph lists
  ampgraph lists softmax conv2d
  ampgraph lists --policy policy.toml --format json
"""

_FORMATS = ("table", "json")
_MEANINGS = {
    "allow": "half operands, fp32 accumulation",
    "wide": "half operands, fp32 result",
    "deny": "computes in fp32",
    "infer": "half only where the level permits",
    "clear": "exact in any dtype, so follows its input",
    "bodies": "the ops inside are rewritten",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="show only these ops")
    parser.add_argument("-f", "--format", choices=_FORMATS, help="default: by the suffix of -o, else table")


def run(arguments: argparse.Namespace) -> int:
    for op in arguments.ops:
        if op not in OP_NAMES:
            fix = "`ampgraph lists` prints every name. An op that is on no list keeps its traced dtypes."
            raise mistake(f"Unknown op {op!r}.{did_you_mean(op, OP_NAMES)}", fix)
    policy = policy_of(arguments)
    device_of(arguments)  # The lists are the same on every device, but a mistyped one is still an error.
    entries = _entries(policy, set(arguments.ops))
    if format_for(arguments.output, arguments.format, _FORMATS) == "json":
        head = {"schema": "ampgraph.lists", "version": 1, "dtype": policy.dtype, "level": policy.level}
        emit(json.dumps({**head, "families": entries}, indent=2), arguments.output)
        return 0

    from .._views.sections import Section, Sheet

    rows = [(e["list"], e["family"], e["reason"], " ".join(e["members"])) for e in entries]
    lines = [
        f"{name}: {meaning}" for name, meaning in _MEANINGS.items() if any(row[0] == name for row in rows)
    ]
    section = Section(("list", "family", "reason", "members"), rows)
    emit(Sheet(f"The lists for {policy.dtype} at {policy.level}", lines, [section]), arguments.output)
    return 0


def _entries(policy: Policy, wanted: set[str]) -> list[dict[str, Any]]:
    """The policy's own selectors, then the families without the ops that those have moved."""
    rows = [
        (name, "policy", policy.reasons.get(selector, "the policy says so"), [selector])
        for name in ("deny", "allow", "wide")
        for selector in getattr(policy, name)
    ]
    moved = _meant({*policy.deny, *policy.allow})
    rows += [(family.list, family.name, family.reason, sorted(family.ops - moved)) for family in FAMILIES]
    control = sorted(op for op in CONTROL_FLOW - moved if family_of(op) is UNKNOWN)
    rows.append(("bodies", "control flow", "operands, carries and results keep their dtypes", control))
    rows.append((UNKNOWN.list, UNKNOWN.name, f"{UNKNOWN.reason}, so it keeps its traced dtypes", ["*"]))
    if wanted:
        ops = _meant(wanted)
        rows = [(*row[:3], [member for member in row[3] if _meant({member}) & ops]) for row in rows]
    return [dict(zip(("list", "family", "reason", "members"), row, strict=True)) for row in rows if row[3]]


def _meant(names: set[str]) -> set[str]:
    """With the ops that answer to these names, as `linear` does to "matmul"."""
    return names | {op for op, aliases in ALIASES.items() if names.intersection(aliases)}
