"""Train one small GPT in fp16 on one device, then data-parallel, fully sharded and tensor-parallel on all.

python examples/many_devices.py                          # on whatever devices JAX finds
JAX_NUM_CPU_DEVICES=4 python examples/many_devices.py    # without a GPU: four virtual devices
"""

import argparse
import math
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, P
from jax.sharding import AxisType, Mesh, NamedSharding
from rich.console import Console
from rich.table import Table

import amp
from amp.graph import layers, ops

WIDTH, HEADS, LENGTH, ROWS_PER_DEVICE = 64, 4, 32, 4
LAYOUTS = ("one-device", "data", "full", "tensor")
TEXT = np.frombuffer(topics["types"].encode(), np.uint8)


@amp.model(dtype="float16")
def gpt(windows: Array) -> Array:
    """There is no cast here, and nothing about devices."""
    h = layers.embedding(windows[:, :-1], 256, WIDTH)
    h += layers.attention(layers.layer_norm(h), HEADS, causal=True)
    wide = layers.linear(layers.layer_norm(h), 4 * WIDTH, act="gelu", name="up")
    logits = layers.linear(h + layers.linear(wide, WIDTH, name="down"), 256, name="head")
    return jnp.mean(ops.softmax_cross_entropy(logits, windows[:, 1:]))


class Result(NamedTuple):
    mesh: dict[str, int]
    bytes_per_device: int  # Of the weights and the optimizer's state.
    losses: list[float]
    scaler: amp.ScalerState


def mesh_for(layout: str) -> Mesh:
    devices = jax.devices()[:1] if layout == "one-device" else jax.devices()
    model = math.gcd(len(devices), HEADS) if layout == "tensor" else 1
    return jax.make_mesh(
        (len(devices) // model, model), ("data", "model"), (AxisType.Auto,) * 2, devices=devices
    )


def spec_for(layout: str, mesh: Mesh, name: str, shape: tuple[int, ...]) -> P:
    """How to split a weight, or a moment of Adam's that has its name."""
    if layout == "full" and shape and shape[0] % mesh.size == 0:
        return P("data")
    if layout == "tensor" and name.endswith(("query/weight", "key/weight", "value/weight", "up/weight")):
        return P(None, "model")
    if layout == "tensor" and name.endswith(("output/weight", "down/weight")):
        return P("model")
    return P()


def train(layout: str, steps: int) -> Result:
    mesh, rows = mesh_for(layout), ROWS_PER_DEVICE * jax.device_count()
    starts = np.random.default_rng(0).integers(len(TEXT) - LENGTH, size=(steps, rows, 1))
    batches = TEXT[starts + np.arange(LENGTH + 1)].astype(np.int32)
    optimizer = amp.loss_scaled(optax.adamw(3e-3))

    def sharding(path: Any, leaf: Any) -> NamedSharding:
        return NamedSharding(
            mesh, spec_for(layout, mesh, jax.tree_util.keystr(path, simple=True), leaf.shape)
        )

    params, state = gpt.init(jax.random.key(0), batches[0])
    start = params, state, optimizer.init(params)
    shardings = jax.tree.map_with_path(sharding, start)
    carried = jax.device_put(start, shardings)
    # Without `out_shardings`, XLA is free to split the results differently from step to step.
    step = jax.jit(amp.train_step(gpt, optimizer), out_shardings=(*shardings, None), donate_argnums=(0, 1, 2))
    losses = []
    for batch in batches:
        *carried, loss = step(*carried, jax.device_put(batch, NamedSharding(mesh, P("data"))))
        losses.append(loss)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(carried))
    return Result(dict(mesh.shape), held, list(map(float, losses)), amp.scaler_state(carried))


def main(argv: Sequence[str] | None = None) -> dict[str, Result]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="default: all")
    parser.add_argument("--steps", type=int, default=50, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    results = {layout: train(layout, args.steps) for layout in args.layouts}
    title = f"{args.steps} steps on {jax.device_count()} x {jax.devices()[0].device_kind}"
    table = Table("layout", "data x model", "state a device", "last loss", "scale", "skipped", title=title)
    for layout, (mesh, held, losses, scaler) in results.items():
        figures = (
            f"{held / 1024:.0f} KiB",
            f"{losses[-1]:.4f}",
            f"{scaler.scale:g}",
            str(scaler.total_skipped),
        )
        table.add_row(layout, f"{mesh['data']} x {mesh['model']}", *figures)
    Console().print(table)
    return results


if __name__ == "__main__":
    main()
