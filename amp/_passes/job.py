"""What every pass of one rewrite is told."""

from typing import NamedTuple

from ..graph._device import Device
from ..lists import Policy
from .precision.overrides import Overrides
from .precision.provenance import Provenances


class Job(NamedTuple):
    policy: Policy
    device: Device
    overrides: Overrides
    provenances: Provenances  # Of the traced graph's values, which last until the casts are inserted.
