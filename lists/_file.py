"""The policy file: versioned TOML, with one line for each exception and its reason."""

import codecs
import contextlib
import os
import re
import secrets
import shutil
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._errors import did_you_mean

VERSION = 1
_SETTINGS = ("dtype", "level", "fuse", "float8_min_size")
_TABLES = {
    "deny": "Kept in fp32.",
    "wide": "Half operands, fp32 result.",
    "allow": "In half, whatever the rules say.",
}
_KEYS = ("version", *_SETTINGS, "unfused", *_TABLES)
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def file_error(path: Path, cause: str, fix: str) -> ValueError:
    return ValueError(f"{cause}\n  In {path}\n  Fix: {fix}")


def to_toml(fields: Mapping[str, Any]) -> str:
    lines = ["# An ampgraph policy. Use it with amp.Policy.load(path) or --policy.", f"version = {VERSION}"]
    lines += [f"{name} = {_literal(fields[name])}" for name in _SETTINGS]
    if fields["unfused"]:  # Left out otherwise, so that releases without the option can read the file.
        lines.append(f"unfused = [{', '.join(map(_literal, fields['unfused']))}]")
    for name, meaning in _TABLES.items():
        if fields[name]:
            lines += ["", f"[{name}]  # {meaning}"]
            lines += [f"{_literal(s)} = {_literal(fields['reasons'].get(s, ''))}" for s in fields[name]]
    return "\n".join(lines) + "\n"


def _literal(value: str | int) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    chars = (_ESCAPES.get(char, char if char.isprintable() else f"\\U{ord(char):08X}") for char in value)
    return f'"{"".join(chars)}"'


def read_fields(path: Path) -> dict[str, Any]:
    """The keyword arguments of the `Policy` in a file."""
    document = _document(path)
    # First, because a newer file may have keys that this release does not know.
    _check_version(path, document.pop("version", None))
    for key in document:
        if key not in _KEYS:
            cause = f"Unknown key {key!r}.{did_you_mean(key.lower(), _KEYS)}"
            raise file_error(path, cause, f"use only {', '.join(_KEYS)}.")
    tables = {name: _table(path, name, document[name]) for name in _TABLES if name in document}
    reasons = {selector: why for table in tables.values() for selector, why in table.items() if why}
    return {**document, **{name: list(table) for name, table in tables.items()}, "reasons": reasons}


def _document(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = re.sub(r"\r+\n?", "\n", data.decode(encoding))
    except UnicodeError as error:
        raise file_error(path, f"The policy is not UTF-8 text: {error}.", "save it as UTF-8.") from None
    try:
        return tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        cause = f"The policy is not valid TOML: {error}: {line.strip()!r}"
        fix = 'write each key once, with text and selectors in straight quotes: "scope:head" = "why".'
        raise file_error(path, cause, fix) from None


def _check_version(path: Path, version: Any) -> None:
    if type(version) is not int or version < 1:
        cause = "The policy has no 'version'." if version is None else f"'version' is {version!r}."
        raise file_error(path, cause, f"start the file with the line: version = {VERSION}")
    if version > VERSION:
        cause = f"The policy has version {version}, and this ampgraph reads up to version {VERSION}."
        raise file_error(path, cause, "upgrade ampgraph.")


def _table(path: Path, name: str, given: Any) -> dict[str, str]:
    """Selectors with their reasons, from a table, or from a list that gives no reasons."""
    fix = f'under [{name}], write one line for each selector: "scope:head" = "why".'
    if isinstance(given, list) and all(isinstance(item, str) for item in given):
        return dict.fromkeys(given, "")
    if not isinstance(given, dict):
        raise file_error(path, f"{name!r} is {given!r}.", fix)
    for selector, reason in given.items():
        if selector in _KEYS:
            raise file_error(path, f"{selector!r} is inside [{name}].", "move it above the first table.")
        if not isinstance(reason, str):
            raise file_error(path, f"The reason for {selector!r} is {reason!r}, not text.", fix)
    return given


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part. A link and a file's mode are kept."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
