"""Max pooling that remembers its winners."""

import math
from dataclasses import replace

from ...graph._ir import Node
from ...graph._kernels.pooling import MOST_TAPS, max_pool
from ...graph._op import OpCall
from ..matching.constants import Constants
from ..matching.edits import Changes, Outcome


def remembering_pool(node: Node, _: Constants) -> tuple[Changes, list[Outcome]] | None:
    if node.op != "reduce_window_max" or node.call is not None or not node.inputs[0].castable:
        return None
    window, dilations = (
        node.attrs["window_dimensions"],
        (*node.attrs["base_dilation"], *node.attrs["window_dilation"]),
    )
    fixed = all(isinstance(size, int) and size for size in (*node.inputs[0].shape, *node.outputs[0].shape))
    if not fixed or math.prod(window) > MOST_TAPS or set(dilations) != {1}:
        return None
    attrs = (
        ("window", window),
        ("strides", node.attrs["window_strides"]),
        ("padding", node.attrs["padding"]),
    )
    pool = replace(node, call=OpCall(node.op, max_pool, 1, (True,), attrs, None))
    return {node: (pool,)}, [Outcome("pooling", node.origin, True, "its gradient needs no scatter")]
