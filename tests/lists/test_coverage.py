"""The lists know every primitive of the installed JAX that can meet a float."""

import subprocess
import sys

from amp.graph._compat import _PLAIN_CALLS
from amp.lists._lists import CONTROL_FLOW, FAMILIES

# In a process of its own, so that primitives defined by other tests and libraries do not count.
LIST_PRIMITIVES = """
import gc, importlib, pkgutil
import jax
from jax.extend.core import Primitive

public = [module.name for module in pkgutil.iter_modules(jax.__path__) if not module.name.startswith("_")]
nested = "scipy.linalg scipy.special scipy.sparse.linalg experimental.checkify extend.core.primitives".split()
for name in {*public, *nested} - {"collect_profile", "tools"}:  # Those two are programs.
    importlib.import_module("jax." + name)
print(*{item.name for item in gc.get_objects() if issubclass(type(item), Primitive)})
"""

# These take and return only integers, booleans, tokens or semaphores.
NEVER_FLOAT = """after_all and axis_index clz create_token delay dim_as_value dimension_size mulhi
multiple_of not num_programs or platform_index population_count program_id pxor reduce_and reduce_or
reduce_xor semaphore_read semaphore_signal semaphore_wait shape_assertion shift_left shift_right_arithmetic
shift_right_logical xor"""


def test_every_float_primitive_is_on_a_list():
    listing = subprocess.run([sys.executable, "-c", LIST_PRIMITIVES], capture_output=True, text=True)
    assert listing.returncode == 0, listing.stderr
    primitives = set(listing.stdout.split())
    assert {"dot_general", "exp", "scan", "cholesky", "psum", "random_bits"} <= primitives

    classified = CONTROL_FLOW.union(_PLAIN_CALLS, *(family.ops for family in FAMILIES))
    new = primitives - classified - set(NEVER_FLOAT.split())
    assert not new, f"Add these primitives to a family in lists/_lists.py: {sorted(new)}"
