"""A wrong argument gives the cause, the caller's line and a fix."""

import jax
import numpy as np
import pytest

from amp.graph import ops

IMAGE, KERNEL = np.ones((2, 4, 6, 6), np.float32), np.ones((4, 4, 3, 3), np.float32)
ROWS, HEADS = np.ones((2, 5), np.float32), np.ones((2, 5, 4, 8), np.float32)
KEY = np.zeros(2, np.uint32)

WRONG_VALUES = {
    r"must be \[batch, channels, height, width\]": lambda: ops.conv2d(IMAGE[0], KERNEL),
    r"weight has shape \(4, 3, 3\)": lambda: ops.conv2d(IMAGE, KERNEL[0]),
    "has 6 channels, but its weight": lambda: ops.conv2d(IMAGE, KERNEL, data_format="NHWC"),
    "4 input channels into 3 groups": lambda: ops.conv2d(IMAGE, KERNEL, groups=3),
    "Did you mean 'NHWC'": lambda: ops.conv2d(IMAGE, KERNEL, data_format="nhwc"),
    "Did you mean 'SAME'": lambda: ops.conv2d(IMAGE, KERNEL, padding="sme"),
    r"padding cannot be \(1, 2, 3\)": lambda: ops.conv2d(IMAGE, KERNEL, padding=(1, 2, 3)),
    "padding is out of range: -1": lambda: ops.conv2d(IMAGE, KERNEL, padding=-1),
    "pads the batch or the channels": lambda: ops.conv2d(IMAGE, KERNEL, padding=[[1, 1]] * 4),
    "stride has 3 values": lambda: ops.conv2d(IMAGE, KERNEL, stride=(1, 1, 1)),
    r"window covers \(7, 7\)": lambda: ops.conv2d(IMAGE, KERNEL, dilation=3),
    r"conv2d's bias has shape \(5,\)": lambda: ops.conv2d(IMAGE, KERNEL, ROWS[0]),
    r"\[in, out / groups, kh, kw\]": lambda: ops.conv2d_transpose(IMAGE, KERNEL[:2]),
    r"output_padding \(1, 1\) is too large": lambda: ops.conv2d_transpose(IMAGE, KERNEL, output_padding=1),
    r"from \(13, 13\) to \(14, 14\)": lambda: ops.conv2d_transpose(IMAGE, KERNEL, stride=2, output_size=12),
    "both": lambda: ops.conv2d_transpose(IMAGE, KERNEL, stride=2, output_size=14, output_padding=1),
    "crops the whole result": lambda: ops.conv2d_transpose(IMAGE, KERNEL, padding=4),
    "has 5 features": lambda: ops.linear(ROWS, ROWS),
    "cannot multiply shapes": lambda: ops.matmul(ROWS, ROWS),
    "got id 2, but its table has 2 rows": lambda: ops.embedding(np.array([0, 2]), ROWS),
    "got id -1": lambda: ops.embedding([-1], ROWS),
    "equal shapes": lambda: ops.dot(ROWS, ROWS.T),
    r"must be \[n\] or \[batch, n\]": lambda: ops.dot(IMAGE, IMAGE),
    "no axis of length 3": lambda: ops.cross(ROWS, ROWS),
    "is not 3 long": lambda: ops.cross(KERNEL, KERNEL, axis=0),
    "fill a whole": lambda: ops.max_pool2d(IMAGE, 2, padding=2),
    "exactly one of size and scale_factor": lambda: ops.interpolate(IMAGE),
    "Did you mean 'bilinear'": lambda: ops.interpolate(IMAGE, 3, mode="linear"),
    "no meaning for nearest": lambda: ops.interpolate(IMAGE, 3, align_corners=True),
    "to nothing": lambda: ops.interpolate(IMAGE, scale_factor=0.1),
    r"the input needs \(4,\)": lambda: ops.instance_norm(IMAGE, weight=ROWS[0]),
    "no statistics to use": lambda: ops.instance_norm(IMAGE, use_input_stats=False),
    "group_norm cannot split": lambda: ops.group_norm(IMAGE, 3),
    "each only once": lambda: ops.layer_norm(ROWS, axis=(1, -1)),
    "eps is out of range": lambda: ops.rms_norm(ROWS, eps=-1),
    "prelu's weight has shape": lambda: ops.prelu(IMAGE, ROWS[0]),
    "axis is 2": lambda: ops.softmax(ROWS, 2),
    "rate is out of range": lambda: ops.dropout(ROWS, KEY, 1.5),
    r"integer classes of shape \(2,\)": lambda: ops.softmax_cross_entropy(ROWS, ROWS.astype(int)),
    "does not apply to float labels": lambda: ops.softmax_cross_entropy(ROWS, ROWS, ignore_index=0),
    "epsilon is out of range": lambda: ops.label_smooth(ROWS, epsilon=2),
    "give the smoothing as epsilon=": lambda: ops.label_smooth(ROWS, 0.1),
    "do not fit": lambda: ops.attention(HEADS, HEADS[..., :4], HEADS),
    "3 key heads among 4": lambda: ops.attention(HEADS, HEADS[:, :, :3], HEADS[:, :, :3]),
    "does not broadcast": lambda: ops.attention(HEADS, HEADS, HEADS, mask=ROWS > 0),
}
WRONG_TYPES = {
    "must be an array, not NoneType": lambda: ops.relu(None),
    "has dtype complex64": lambda: ops.tanh(ROWS * 1j),
    "stride must be an integer": lambda: ops.conv2d(IMAGE, KERNEL, stride=1.5),
    "must be True or False": lambda: ops.gelu(ROWS, "tanh"),
    "ids must be integers": lambda: ops.embedding(ROWS, ROWS),
    "eps is a traced array": lambda: jax.jit(lambda eps: ops.layer_norm(ROWS, eps=eps))(1e-5),
    "rate is a traced array": lambda: jax.jit(lambda rate: ops.dropout(ROWS, KEY, rate))(0.5),
    "needs one random key": lambda: ops.dropout(ROWS, 0, 0.5),
    "needs running_mean": lambda: ops.batch_norm(IMAGE, None, None),
    "mask must be boolean": lambda: ops.attention(HEADS, HEADS, HEADS, mask=ROWS[0]),
    "bias is boolean": lambda: ops.attention(HEADS, HEADS, HEADS, bias=ROWS[0] > 0),
}


@pytest.mark.parametrize("cause", [*WRONG_VALUES, *WRONG_TYPES])
def test_error_names_the_cause_the_line_and_a_fix(cause):
    call = (WRONG_VALUES | WRONG_TYPES)[cause]
    with pytest.raises(ValueError if cause in WRONG_VALUES else TypeError, match=cause) as error:
        call()
    assert f"test_ops_errors.py:{call.__code__.co_firstlineno}:" in str(error.value)
    assert "Fix:" in str(error.value)
