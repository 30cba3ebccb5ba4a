"""Lets JAX and PyTorch take turns on a GPU that cannot hold both of their steps at once.

JAX's usual allocator never gives memory back. CUDA's own pool keeps it between steps just the same, but can
be told to return what is not in use.
"""

import ctypes
import os

import jax


def use_cuda_pool() -> None:
    """JAX reads these when it first uses the GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")  # The most that the pool keeps.


def release() -> None:
    """Return the memory that JAX holds but no array occupies."""
    if jax.default_backend() != "gpu":
        return
    cuda, pool, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    device = jax.devices()[0].local_hardware_id

    def call(name: str, *args: object) -> None:
        if status := getattr(cuda, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuCtxSynchronize")  # A buffer is free only once the stream has got that far.
    call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), device)
    call("cuMemPoolTrimTo", pool, ctypes.c_size_t(0))
