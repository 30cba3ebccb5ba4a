"""Kernels for a recent NVIDIA GPU. Without one, plain JAX stands in for its libraries; the rest runs."""

import functools

import pytest

import amp
from amp.graph._device import default_device
from amp.graph._kernels.hopper import runs_here

ON_GPU = default_device().capability >= (8, 0)
autocast = functools.partial(amp.autocast, device=None if ON_GPU else "H100")
# A wide last matmul would be taken for an output head.
uncentred = functools.partial(autocast, unfused=["centring"])
on_hopper = pytest.mark.skipif(not runs_here(), reason="needs a Hopper GPU")
stand_ins_expected = pytest.mark.filterwarnings(r"ignore:The \w+ kernel was chosen for H100")


def rows(mixed, kind, *args):
    """(made, detail) for one kind of fusion."""
    return [(made, detail) for found, made, detail in mixed.report(*args).fusions if found == kind]


def fused_nodes(mixed, kind, *args):
    return [node for node in mixed.graph(*args).walk() if node.fused and node.fused.kind == kind]


def dense_extras(plan):
    """The dtypes of the operands that vary along both the queries and the keys."""
    varying = ({axis for group in extra.grouping for axis in group} for extra in plan.extras)
    dense = (all(axes.intersection(group) for group in plan.scores[2:]) for axes in varying)
    return [extra.variable.dtype for extra, is_dense in zip(plan.extras, dense, strict=True) if is_dense]
