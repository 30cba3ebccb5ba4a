"""For tests of scripts that call `jax.jit` themselves, where compiling is most of the time."""

import contextlib
from collections.abc import Iterator

import jax

_OPTION = "jax_disable_most_optimizations"


@contextlib.contextmanager
def unoptimised() -> Iterator[None]:
    before = jax.config.read(_OPTION)
    jax.config.update(_OPTION, jax.default_backend() == "cpu")
    try:
        yield
    finally:
        jax.config.update(_OPTION, before)
