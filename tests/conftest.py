"""Four virtual CPU devices, which sharding tests reach through `jax.devices("cpu")` on any machine."""

import jax

jax.config.update("jax_num_cpu_devices", 4)
