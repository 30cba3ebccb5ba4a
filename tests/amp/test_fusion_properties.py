"""A fusion changes only the rounding, tried on seeded random programs. `AMP_PROPERTY_SEEDS` asks for more."""

import os
import random

import jax
import numpy as np
import pytest
import random_fusions
import random_layers
from fusion_forms import TABLES
from hopper import autocast, fused_nodes, stand_ins_expected
from mixed import TOLERANCE, compiled, with_gradient

from amp.lists._lists import FUSIONS

pytestmark = stand_ins_expected
MAKERS = random_fusions.MAKERS | random_layers.MAKERS
SEEDS = int(os.environ.get("AMP_PROPERTY_SEEDS", "2"))
# These have by far the most ways to be written.
SHARES = {"attention": 4, "cross-entropy": 2}
CASES = [(kind, seed) for kind in MAKERS for seed in range(SEEDS * SHARES.get(kind, 1))]
# Up to eight FP8 roundings of 3% to 5% each lie on the way to a gradient. The other kinds here are in fp32.
TOLERANCES = {"float8": 0.05 * 8**0.5, "variance": 1e-3, "norm": 1e-3, "pooling": 1e-6, "lookup": 1e-6}


def fused_program(kind, seed):
    """The first random function in which the fusion fires, the same without it, and their arguments."""
    rng = random.Random(f"{kind} {seed}")
    for _ in range(20):
        fn, *args = MAKERS[kind](rng)
        options, off = {"dtype": "float16", "level": rng.choice(["O1", "O2"])}, {"fuse": False}
        if kind == "float8-weights":
            options["dtype"] = rng.choice(["float16", "bfloat16"])
        elif "float8" in kind:  # `fuse` does not switch FP8 off.
            options, off = (
                {"dtype": "float8", "float8_min_size": 32, "allow": ["matmul"]},
                {"unfused": ["float8"]},
            )
        fused, unfused = autocast(fn, **options), autocast(fn, **options, **off)
        if fused_nodes(fused, kind, *args):
            assert not fused_nodes(unfused, kind, *args)
            return fused, unfused, args
    pytest.fail(f"{kind} fires in none of the programs")


def leaves(tree):
    return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(tree)]


def size(x):
    return np.linalg.norm(x[np.isfinite(x)])


def test_every_kind_has_random_programs():
    assert set(MAKERS) == set(FUSIONS)


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_fusing_changes_only_the_rounding(kind, seed, monkeypatch):
    for threshold in TABLES[kind].small:
        monkeypatch.setattr(*threshold)
    *functions, args = fused_program(kind, seed)
    got, wanted = compiled(lambda *given: [with_gradient(fn)(*given) for fn in functions])(*args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
    tolerance = (TOLERANCES | TOLERANCE)[kind if kind in TOLERANCES else functions[0].policy.dtype]

    for ours, theirs in zip(leaves(got[0]), leaves(wanted[0]), strict=True):
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        assert np.linalg.norm(ours[finite] - theirs[finite]) <= tolerance * size(theirs)

    # A spoiled gradient is spoiled either way, though perhaps in more of its elements.
    gradient, reference = leaves(got[1]), leaves(wanted[1])
    assert all(np.isfinite(x).all() for x in gradient) == all(np.isfinite(x).all() for x in reference)
    # A gradient may cancel to nothing, as a bias's does along the keys, so the largest sets the scale.
    scale = max(map(size, reference))
    for ours, theirs in zip(gradient, reference, strict=True):
        finite = np.isfinite(ours) & np.isfinite(theirs)
        assert size(ours[finite] - theirs[finite]) <= tolerance * max(size(theirs), scale / 4)
