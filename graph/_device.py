"""The device that kernels are chosen for. It need not be in this machine."""

import re
from typing import Any, NamedTuple

import jax

from ._source import explain

# NVIDIA's compute capabilities.
_GPUS = {
    **dict.fromkeys(["V100"], (7, 0)),
    **dict.fromkeys(["T4"], (7, 5)),
    **dict.fromkeys(["A100", "A30"], (8, 0)),
    **dict.fromkeys(["A10", "A10G", "A40"], (8, 6)),
    **dict.fromkeys(["L4", "L40", "L40S"], (8, 9)),
    **dict.fromkeys(["H100", "H200", "GH200"], (9, 0)),
    **dict.fromkeys(["B200", "GB200"], (10, 0)),
}


class Device(NamedTuple):
    name: str
    # The compute capability of an NVIDIA GPU. Anything else has (), which compares below them all.
    capability: tuple[int, ...] = ()

    @property
    def lacks_bfloat16(self) -> bool:
        return () < self.capability < (8, 0)

    @property
    def has_float8(self) -> bool:
        return self.capability >= (8, 9)


def default_device() -> Device:
    """Where computations run unless their inputs say otherwise."""
    device = jax.default_device.value
    return _described(
        jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device
    )


def _described(device: Any) -> Device:
    is_nvidia = "cuda" in device.client.platform_version
    capability = tuple(map(int, device.compute_capability.split("."))) if is_nvidia else ()
    return Device(str(device.device_kind), capability)


def device_named(given: Any) -> Device:
    """From the `device` option: a name such as "H100", "Tesla T4", "sm_86" or "cpu", or a `jax.Device`."""
    if isinstance(given, Device):
        return given
    if isinstance(given, jax.Device):
        return _described(given)
    text = given.strip().upper() if isinstance(given, str) else ""
    if text == "CPU":
        return Device("cpu")
    if numbered := re.fullmatch(r"SM_?([1-9]\d?)(\d)", text):
        return Device(f"sm_{numbered[1]}{numbered[2]}", (int(numbered[1]), int(numbered[2])))
    for word in re.split(r"[\W_]+", text):
        if word in _GPUS:
            return Device(word, _GPUS[word])
    fix = f'use {", ".join(_GPUS)}, cpu, or a compute capability such as "sm_86".'
    raise ValueError(explain(f"Unknown device {given!r}.", fix))
