"""Our own kernels run on a Hopper GPU, and else in Mosaic's interpreter."""

import functools
import threading

import jax
import pytest

from amp._passes import handover
from amp.graph import _compat
from amp.graph._kernels import guessing, hopper, mlp, stacks, weight_gradient
from amp.graph._kernels.attention import flash_call

# The interpreter's memory is global, and XLA runs independent callbacks at the same time.
INTERPRETER = threading.Lock()


@pytest.fixture(autouse=True)
def any_version(monkeypatch):
    """These are the tests that a new JAX has to pass."""
    monkeypatch.setattr(hopper, "untested_mosaic", lambda: None)


@pytest.fixture
def one_device(monkeypatch):
    """The tests see several CPUs, and some kernels are only for a process with one device."""
    for module in (guessing, handover, stacks, weight_gradient):
        monkeypatch.setattr(module, "most_devices", lambda _: 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def any_mlp(monkeypatch):
    monkeypatch.setattr(mlp, "FEWEST_ROWS", 0)
    monkeypatch.setattr(mlp, "FEWEST_HIDDEN", 0)


@pytest.fixture
def kernel_runs(monkeypatch):
    """The interpreter also looks for races and misused barriers."""
    if hopper.runs_here():
        yield
        return
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("Mosaic GPU's interpreter runs these from JAX 0.11.2 on")
    monkeypatch.setattr(hopper, "INTERPRET", _compat.mosaic_gpu()[1].InterpretGPUParams(detect_races=True))
    for module, name in ((flash_call, "on_shards"), (hopper, "on_parts")):
        monkeypatch.setattr(module, name, lambda native, *_, **__: functools.partial(in_a_callback, native))
    jax.clear_caches()
    yield
    jax.clear_caches()


def in_a_callback(native, *arrays):
    """The interpreter has effects, which a derivative rule may not."""
    program = jax.jit(native)

    def alone(*arrays):
        with INTERPRETER:
            return jax.block_until_ready(program(*arrays))

    return jax.pure_callback(alone, jax.eval_shape(native, *arrays), *arrays)
