"""The same footing on any machine."""

import os

import jax
import pytest

# Every pass is verified, in the processes that tests start too.
os.environ["AMPGRAPH_VERIFY"] = "1"

# Sharding tests reach these through `jax.devices("cpu")`.
jax.config.update("jax_num_cpu_devices", 4)

# fp32 is the tests' reference, but a GPU's default is TF32, which is no finer than fp16. Asking JAX for
# more would change the graphs under test, so NVIDIA's libraries are told, and made to run every matmul.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_enable_triton_gemm=false"

# JAX 0.11's CPU backend sums some bf16 matmuls in bf16, so that the same step differs by percents between
# one device and four. See the limits in docs/autocast.md.
if jax.__version_info__[:2] == (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_experimental_ynn_fusion_type="

# On a CPU, the tests' small programs take far longer to optimise than to run.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
if jax.default_backend() == "cpu":
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def true_fp32():
    """On a GPU, an "fp32" product has the ten mantissa bits of float16, and is no reference."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
