"""A small fp16 training run, which tests also start as a process of its own.

python tests/small_run.py train FOLDER            # saves each step, and resumes
python tests/small_run.py share PORT RANK FILE    # one of two processes with two devices each
"""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from jax.sharding import Mesh, NamedSharding
from mixed import compiled, normal

import amp
from amp.graph import layers

STEPS, OVERFLOWS = 8, (2, 6)


@amp.model(dtype="float16")
def net(x, y):
    with layers.scope("encoder"):
        h = layers.batch_norm(layers.linear(x, 8, bias=False), data_format="NC")
    return jnp.mean((layers.linear(layers.dropout(h, 0.25), 8, name="head") - y) ** 2)


def optimizer(axis_name=None):
    inner = optax.adam(optax.linear_schedule(1e-2, 1e-3, STEPS))
    return amp.loss_scaled(inner, initial_scale=2**10, growth_interval=2, axis_name=axis_name)


def batch(index):
    x, y = normal(index, 16, 8), normal(100 + index, 16, 8)
    if index in OVERFLOWS:
        y[-1] = 1e7  # The loss stays finite; the gradient of the last row does not.
    return x, y


def start():
    """The weights, statistics and optimizer state. Nothing is compiled for them."""
    params, state = jax.eval_shape(net.init, jax.random.key(0), *batch(0))
    params = {name: normal(i, *p.shape, scale=0.5) for i, (name, p) in enumerate(params.items())}
    state = {name: np.ones(s.shape, s.dtype) for name, s in state.items()}
    return {"params": params, "state": state, "opt_state": jax.device_get(optimizer().init(params))}


@functools.cache
def stepper():
    step = amp.train_step(net, optimizer())

    @compiled
    def advance(run, index, x, y):
        *new, _ = step(run["params"], run["state"], run["opt_state"], x, y, key=jax.random.key(index))
        return dict(zip(("params", "state", "opt_state"), new, strict=True))

    return advance


def history(run, first=0, place=lambda arrays: arrays):
    """The run after each of the steps that are left."""
    for index in range(first, STEPS):
        yield (run := stepper()(run, index, *place(batch(index))))


def train(folder, on_saved):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
    with ocp.CheckpointManager(folder, options=options) as manager:
        run, done = start(), manager.latest_step() or 0
        if done:
            run = manager.restore(done, args=ocp.args.StandardRestore(run))
        for step, latest in enumerate(history(run, done), done + 1):
            manager.save(step, args=ocp.args.StandardSave(latest))
            on_saved(step)
    return latest


def share(port, rank, file):
    """Writes what this process's own devices hold after each step."""
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(np.array(jax.devices()), ("data",))

    def place(tree, axis="data"):
        def one(x):
            sharding = NamedSharding(mesh, P(axis) if x.ndim else P())
            return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])

        return jax.tree.map(one, tree)

    def own(tree):
        return [[(s.index, np.array(s.data)) for s in x.addressable_shards] for x in jax.tree.leaves(tree)]

    found = {
        layout: [own(run) for run in history(place(start(), axis), place=place)]
        for layout, axis in (("data", None), ("full", "data"))
    }

    def update(grads):
        updates, state = optimizer("data").update(grads, optimizer().init(grads))
        return updates, state.scale

    grads = place(np.float32([1, 1, 1, np.inf]))
    found["manual"] = own(
        compiled(jax.shard_map(update, mesh=mesh, in_specs=P("data"), out_specs=(P("data"), P())))(grads)
    )
    Path(file).write_bytes(pickle.dumps(found))
    jax.distributed.shutdown()


def launch(*arguments, **streams):
    """This file as a process on the CPU. It gets no proxy, which would be asked for the loopback address."""
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.Popen([sys.executable, __file__, *map(str, arguments)], env=env, text=True, **streams)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["train", folder]:
            train(Path(folder).resolve(), lambda step: (print(step, flush=True), sys.stdin.readline()))
        case ["share", port, rank, file]:
            share(port, int(rank), file)
        case _:
            sys.exit(__doc__)
