"""The keyword options that `model`, `autocast` and the command share."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypedDict

from .graph._device import Device, device_named
from .lists import Policy
from .lists._errors import bad_option, did_you_mean


class Options(TypedDict, total=False):
    dtype: Any
    level: str
    allow: Iterable[str]
    deny: Iterable[str]
    wide: Iterable[str]
    fuse: bool
    unfused: Iterable[str]
    float8_min_size: int
    policy: Policy | None
    device: Any


def policy_from(options: Options, also: Iterable[str] = ()) -> Policy:
    """`options["policy"]`, or the default, with the other options in place of its fields.

    `also` names the caller's own options, for the error about an unknown one.
    """
    names = sorted({*Options.__optional_keys__, *also})
    for name in options:
        if name not in names:
            cause = f"Unknown option {name!r}.{did_you_mean(name, names)}"
            raise TypeError(*bad_option(cause, f"use one of {', '.join(names)}.").args)
    changes: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    changes.pop("device", None)  # It describes a machine, and a policy does not.
    policy = changes.pop("policy", Policy())
    if not isinstance(policy, Policy):
        fix = "pass an amp.Policy; amp.Policy.load(path) reads one from a file."
        raise TypeError(*bad_option(f"policy is {policy!r}.", fix).args)
    return dataclasses.replace(policy, **changes)


def device_from(options: Options) -> Device | None:
    """None stands for the default device, whichever that is when the function is traced."""
    return None if options.get("device") is None else device_named(options["device"])


def check_callable(fn: object, decorator: str) -> None:
    if not callable(fn):
        fix = f'options are keywords, as in @amp.{decorator}(dtype="float16").'
        raise TypeError(*bad_option(f"amp.{decorator} needs a function, not {fn!r}.", fix).args)
