"""Assertions that several test files share."""

import contextlib
import linecache
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pytest


@contextlib.contextmanager
def explained(error: type[Exception], cause: str, at: str, fix: str) -> Iterator[None]:
    """Expect an error that gives a cause, a line of the test that contains `at`, and a fix."""
    with pytest.raises(error) as caught:
        yield
    parts = re.fullmatch(r"(.+)\n  At (.+?):(\d+): (.+)\n  Fix: (.+)", str(caught.value))
    assert parts, str(caught.value)
    assert cause in parts[1]
    assert re.search(r"test_\w+\.py$", parts[2])
    assert at in parts[4]
    assert parts[4] == linecache.getline(parts[2], int(parts[3])).strip()
    assert fix in parts[5]


def same_bits(got: Any, wanted: Any) -> bool:
    def bits(tree: Any) -> Any:
        return jax.tree.map(lambda x: (x.dtype, x.shape, np.asarray(x).tobytes()), tree)

    return bool(bits(got) == bits(wanted))
