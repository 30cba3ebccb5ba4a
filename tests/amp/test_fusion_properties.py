"""A fusion changes only the rounding, tried on seeded random programs. `AMP_PROPERTY_SEEDS` asks for more."""

import os
import random

import jax
import numpy as np
import pytest
from hopper import autocast, fused_nodes, stand_ins_expected
from mixed import TOLERANCE, compiled, with_gradient
from random_fusions import MAKERS

from amp.lists._lists import FUSIONS

pytestmark = stand_ins_expected
SEEDS = range(int(os.environ.get("AMP_PROPERTY_SEEDS", "4")))
# Up to eight FP8 roundings of 3% to 5% each lie on the way to a gradient. The last three kinds are in fp32.
TOLERANCES = {"float8": 0.05 * 8**0.5, "variance": 1e-3, "norm": 1e-3, "pooling": 1e-6}


def program(kind, seed):
    """The function with the fusion and without, and its arguments."""
    rng = random.Random(f"{kind} {seed}")
    fn, *args = MAKERS[kind](rng)
    if kind == "float8":  # `fuse` does not switch it off.
        options = {"dtype": "float8", "float8_min_size": 32, "allow": ["matmul"]}
        return autocast(fn, **options), autocast(fn, **options, unfused=[kind]), args
    options = {"dtype": "float16", "level": rng.choice(["O1", "O2"])}
    return autocast(fn, **options), autocast(fn, **options, fuse=False), args


def leaves(tree):
    return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(tree)]


def size(x):
    return np.linalg.norm(x[np.isfinite(x)])


def test_every_kind_has_random_programs():
    assert tuple(MAKERS) == FUSIONS


@pytest.mark.parametrize("kind", MAKERS)
def test_the_random_programs_are_often_fused(kind):
    programs = (program(kind, seed) for seed in SEEDS)
    assert sum(bool(fused_nodes(fused, kind, *args)) for fused, _, args in programs) >= len(SEEDS) / 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", MAKERS)
def test_fusing_changes_only_the_rounding(kind, seed):
    *functions, args = program(kind, seed)
    got, wanted = (compiled(with_gradient(fn))(*args) for fn in functions)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
    tolerance = TOLERANCES.get(kind, TOLERANCE["float16"])

    for ours, theirs in zip(leaves(got[0]), leaves(wanted[0]), strict=True):
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(np.isfinite(ours), finite)
        assert size(ours[finite] - theirs[finite]) <= tolerance * size(theirs)

    # A gradient may cancel to nothing, as a bias's does along the keys, so the largest sets the scale.
    scale = max(map(size, leaves(wanted[1])))
    for ours, theirs in zip(leaves(got[1]), leaves(wanted[1]), strict=True):
        finite = np.isfinite(theirs)
        assert np.isfinite(ours[finite]).all()
        assert size(ours[finite] - theirs[finite]) <= tolerance * max(size(theirs), scale / 4)
