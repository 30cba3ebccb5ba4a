"""The loss scales at which the half gradients fit, from the fp32 run."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp

from .programs import Readings
from .sites import Site

# The powers of two between the defaults of `amp.loss_scaled`.
_SCALES = [2.0**power for power in range(-14, 33)]
# If more ops than this overflow backward, the loss is large; if fewer, they are at fault.
_FEW = 3
# Underflow may use up this part of the tolerance.
_PART = 0.5


class Window(NamedTuple):
    """Below `low`, too much of a site's gradient is flushed. Above `high`, it overflows."""

    low: float
    high: float

    def __contains__(self, scale: object) -> bool:
        return isinstance(scale, float) and self.low <= scale <= self.high


def underflow(
    site: Site, fp32: Readings, half: str, kind: Literal["value", "gradient"] = "gradient"
) -> float:
    """The relative error that half's smallest step leaves in a site's values or unscaled gradients."""
    step = float(jnp.finfo(half).smallest_subnormal) / math.sqrt(12)
    spots = site.gradients if kind == "gradient" else (*site.operands, *site.results)
    found = (fp32.get((kind, spot)) for spot in spots)
    return max((step * math.sqrt(g.nonzero) / g.norm for g in found if g and g.norm), default=0.0)


def gradient_peak(site: Site, fp32: Readings) -> float:
    return max((g.peak for spot in site.gradients if (g := fp32.get(("gradient", spot)))), default=0.0)


def window(site: Site, fp32: Readings, half: str, tolerance: float) -> Window:
    peak = gradient_peak(site, fp32)
    high = float(jnp.finfo(half).max) / peak if peak else math.inf
    return Window(underflow(site, fp32, half) / (_PART * tolerance), high)


def usable(windows: list[Window]) -> tuple[float, float] | None:
    """The smallest and the largest power of two that suits every site."""
    common = Window(
        max((w.low for w in windows), default=0), min((w.high for w in windows), default=math.inf)
    )
    scales = [scale for scale in _SCALES if scale in common]
    return (scales[0], scales[-1]) if scales else None


def best_scale(sites: list[Site], windows: list[Window]) -> float:
    """The largest scale, less a factor of two as a dynamic scaler keeps, that suits the most work."""

    def merit(scale: float) -> tuple[int, bool, float]:
        pairs = zip(sites, windows, strict=True)
        fitting = [(site, w) for site, w in pairs if scale in w]
        return sum(site.flops + 1 for site, _ in fitting), all(2 * scale in w for _, w in fitting), scale

    return max(_SCALES, key=merit)


def cautious_scale(best: float, windows: list[Window], has_loss: bool) -> float:
    """Where possible, a policy should not need a scale below 1, nor any scale for what is not a loss."""
    if best < 1:
        return 1.0 if sum(w.high < 1 for w in windows) <= _FEW else best
    return best if has_loss else 1.0
