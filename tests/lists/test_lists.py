from collections import Counter

import pytest

from amp.graph import ops
from amp.lists import FAMILIES, family_of


def test_every_family_has_a_reason_and_every_op_one_family():
    assert {family.list for family in FAMILIES} == {"allow", "deny", "infer", "clear"}
    assert all(family.reason and family.ops for family in FAMILIES)
    assert len({family.name for family in FAMILIES}) == len(FAMILIES)
    assert [op for op, n in Counter(op for f in FAMILIES for op in f.ops).items() if n > 1] == []


def test_every_layer_op_is_listed():
    assert [name for name in ops.__all__ if name not in family_of(name).ops] == []


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ("allow", "dot_general conv_general_dilated linear matmul conv2d conv2d_transpose attention"),
        ("deny", "exp log pow div reduce_sum softmax layer_norm softmax_cross_entropy cholesky dot cross"),
        ("infer", "add mul prelu gelu tanh"),
        ("clear", "reshape transpose slice concatenate max relu"),
    ],
)
def test_where_the_common_ops_are(wanted, names):
    assert {family_of(name).list for name in names.split()} == {wanted}


def test_an_unknown_op_keeps_its_dtypes():
    family = family_of("a_primitive_of_next_year")
    assert (family.list, family.pinned) == ("deny", True)
