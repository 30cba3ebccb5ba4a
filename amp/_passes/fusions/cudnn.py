"""cuDNN's fused attention, which never stores the scores."""

from dataclasses import replace

from ...graph._ir import HALF_TYPES, Node
from ...graph._kernels.attention.cudnn import Sizes, why_not_cudnn
from ..matching.constants import Constants
from ..matching.edits import Changes, Outcome


def cudnn_attention(node: Node, _: Constants) -> tuple[Changes, list[Outcome]] | None:
    if node.op != "attention" or node.call is None or node.decision is None:
        return None
    query, key, value, *_masks = node.inputs
    sizes = node.attrs.get("sizes") or Sizes(query.shape[1], key.shape[1], query.shape[3], value.shape[3])
    if query.dtype in HALF_TYPES:
        refusal = why_not_cudnn(sizes)
    else:
        refusal = f"it stays in fp32: {node.decision.reason}"
    if refusal is not None:
        return {}, [Outcome("attention", node.origin, False, f"recognised, but {refusal}")]
    fused = replace(node, attrs={**node.attrs, "cudnn": True}, call=node.call.with_attrs(cudnn=True))
    return {node: (fused,)}, [
        Outcome("attention", node.origin, True, "cuDNN's kernel never stores the scores")
    ]
