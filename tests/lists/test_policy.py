import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from expect import explained

from amp.lists import Policy
from amp.lists._selector import matches_path


def test_defaults():
    assert Policy() == Policy(dtype="bfloat16", level="O1", allow=(), deny=(), fuse=True)


@pytest.mark.parametrize("given", ["float16", "FP16", "half", np.float16, jnp.float16, np.dtype("float16")])
def test_spellings_of_float16(given):
    assert Policy(dtype=given).dtype == "float16"


@pytest.mark.parametrize("given", ["bf16", jnp.bfloat16, jnp.dtype("bfloat16")])
def test_spellings_of_bfloat16(given):
    assert Policy(dtype=given).dtype == "bfloat16"


def test_selectors_may_come_in_any_collection():
    assert Policy(deny="conv2d").deny == ("conv2d",)
    assert Policy(deny=iter(["exp", "add", "exp"])).deny == ("exp", "add")
    assert Policy(deny={"exp", "add", "scope:a*"}).deny == ("add", "exp", "scope:a*")


def test_a_policy_is_a_value():
    given = ["exp"]
    policy = Policy(level="o2", deny=given, reasons={"exp": "it overflowed"})
    given.append("add")
    assert {policy, pickle.loads(pickle.dumps(policy))} == {Policy(level="O2", deny=["exp"])}
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.level = "O1"
    with explained(ValueError, "in both allow and deny", "dataclasses.replace(", "remove it"):
        dataclasses.replace(policy, allow=["exp"])


@pytest.mark.parametrize(
    ("options", "cause", "fix"),
    [
        ({"dtype": "flaot16"}, "Did you mean 'float16'?", 'dtype="float16"'),
        ({"dtype": jnp.float32}, "'float32' is not a half-precision dtype.", 'level="O0"'),
        ({"level": "01"}, "Unknown level '01'", "the letter O"),
        ({"fuse": "no"}, "fuse is 'no'", "True or False"),
        ({"allow": ["conv2d_tranpose"]}, "Did you mean 'conv2d_transpose'?", "FAMILIES"),
        ({"deny": [jnp.exp]}, "deny holds", "pass strings"),
        ({"deny": ["layer:head"]}, "'layer:head' is not a selector", "scope:GLOB"),
        ({"deny": ["scope:"]}, "is not a selector", "scope:GLOB"),
        ({"deny": ["product:-1"]}, "is not a selector", "product:N"),
        ({"allow": ["exp"], "deny": ["exp"]}, "'exp' is in both allow and deny", "remove it"),
        ({"wide": ["linear"], "deny": ["linear"]}, "in both wide and deny", "remove it"),
        ({"allow": ["cholesky"]}, "'cholesky' cannot run in half", "remove it"),
    ],
)
def test_errors(options, cause, fix):
    with explained(ValueError, cause, "Policy(**options)", fix):
        Policy(**options)


@pytest.mark.parametrize(
    ("glob", "matches"),
    [
        *(
            (glob, True)
            for glob in ("net", "linear_10", "net/blocks[0]", "net.blocks[0]", "n*/linear_1?", "*")
        ),
        *((glob, False) for glob in ("linear_1", "linear", "et", "Net", "net/linear_10", "n.t", "(")),
    ],
)
def test_a_glob_matches_whole_parts_of_a_path(glob, matches):
    assert matches_path(glob, ("net", "blocks[0]", "linear_10")) == matches


def test_the_lists_need_only_the_standard_library():
    code = "import sys, amp; amp.Policy(deny='exp'); assert not {'jax', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
