"""Pure functions on arrays, each of which is one node of the graph. A product's bias is a second node.

They work on their own, in a model and under `amp.autocast`. A result has the dtype of its data, except that
a loss is never half. Whatever sums, normalises, divides or exponentiates is computed in fp32 (float64 for
float64 data) and rounded once, and scales, biases and scalars are never rounded. A stride, dilation or
kernel size is one integer or (height, width). `data_format` is "NCHW" or "NHWC"; the norms and `prelu` read
only the place of the C, so they take any rank from 2.
"""

from ._activations import (
    dropout,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    prelu,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from ._attention import attention
from ._conv import conv2d, conv2d_transpose
from ._linear import bias_add, cross, dot, embedding, linear, matmul
from ._losses import label_smooth, softmax_cross_entropy
from ._norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from ._resample import avg_pool2d, interpolate, max_pool2d

__all__ = [
    "attention",
    "avg_pool2d",
    "batch_norm",
    "bias_add",
    "conv2d",
    "conv2d_transpose",
    "cross",
    "dot",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "instance_norm",
    "interpolate",
    "label_smooth",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "matmul",
    "max_pool2d",
    "prelu",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "tanh",
]
