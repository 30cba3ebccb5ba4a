"""Train one fp32 network in fp32, fp16 and bf16 on scikit-learn's digits, and compare held-out accuracy.

python examples/digits.py
python examples/digits.py --checkpoint runs/digits    # stop with Ctrl-C; run it again to resume
ampgraph dump examples/digits.py:example              # what runs in which precision, and why
"""

import argparse
import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import Array
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import amp
from amp.graph import layers, ops

BATCH = 32


def network(images: Array, labels: Array) -> tuple[Array, Array]:
    """The loss and the accuracy. Plain fp32, with no cast."""
    h = layers.prelu(layers.instance_norm(layers.conv2d(images, 16, 3, padding=1)))
    h = layers.prelu(layers.instance_norm(layers.conv2d(h, 32, 3, stride=2, padding=1)))
    h = layers.prelu(layers.conv2d_transpose(h, 8, 2, stride=2))
    logits = layers.linear(h.reshape(len(h), -1), 10)
    targets = ops.label_smooth(jax.nn.one_hot(labels, 10), epsilon=0.1)
    return jnp.mean(ops.softmax_cross_entropy(logits, targets)), jnp.mean(logits.argmax(-1) == labels)


MODELS = {
    "fp32": amp.model(network, level="O0"),
    "fp16": amp.model(network, dtype="float16"),
    "bf16": amp.model(network, dtype="bfloat16"),
}


def example() -> tuple[Any, tuple[Array, Array]]:
    """A model and its arguments, for `ampgraph dump`."""
    return MODELS["fp16"], (jnp.zeros((BATCH, 1, 8, 8)), jnp.zeros(BATCH, jnp.int32))


class Data(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Run(NamedTuple):
    """All that one training run needs to go on. `opt_state` includes the loss scaler."""

    params: dict[str, Array]
    state: dict[str, Array]
    opt_state: Any


Runs = dict[str, list[Run]]  # By precision, then by seed.


@functools.cache
def digits() -> tuple[Data, Data]:
    """The training set and the held-out set."""
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).reshape(-1, 1, 8, 8).astype(np.float32), labels.astype(np.int32)
    parts = train_test_split(np.arange(len(labels)), test_size=0.25, random_state=0, stratify=labels)
    training, held_out = (Data(images[part], labels[part]) for part in parts)
    return training, held_out


class Trainer:
    """The compiled functions of one precision."""

    def __init__(self, precision: str, epochs: int) -> None:
        self.net = MODELS[precision]
        self.batches = len(digits()[0].labels) // BATCH
        adamw = optax.adamw(optax.cosine_decay_schedule(5e-3, epochs * self.batches))
        # bf16 has fp32's range, so only fp16 needs loss scaling.
        self.optimizer = amp.loss_scaled(adamw) if precision == "fp16" else adamw
        self.step = amp.train_step(self.net, self.optimizer)
        self.apply = jax.jit(functools.partial(self.net.apply, training=False))

    def start(self, seed: int) -> Run:
        params, state = self.net.init(jax.random.key(seed), *digits()[0])
        return Run(params, state, self.optimizer.init(params))

    def epoch(self, run: Run, seed: int, epoch: int) -> tuple[Run, float]:
        """The run after one more epoch, and its mean loss."""
        images, labels = digits()[0]
        # The order depends only on the seed and the epoch, so a resumed run sees the same batches.
        order = np.random.default_rng([seed, epoch]).permutation(len(labels))
        losses = []
        for batch in order[: self.batches * BATCH].reshape(self.batches, BATCH):
            params, state, opt_state, (loss, _) = self.step(*run, images[batch], labels[batch])
            run = Run(params, state, opt_state)
            losses.append(loss)
        return run, float(np.mean(jax.device_get(losses)))

    def accuracy(self, run: Run) -> float:
        (_, accuracy), _ = self.apply(run.params, run.state, *digits()[1])
        return float(accuracy)


def open_checkpoints(directory: Path, settings: dict[str, Any]) -> ocp.CheckpointManager:
    """A manager whose steps are epochs. Exits if the folder was written with other settings."""
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    try:
        manager = ocp.CheckpointManager(directory.resolve(), options=options)
    except OSError as error:
        sys.exit(f"Cannot keep checkpoints in {directory}: {error}")
    if (epoch := manager.latest_step()) is not None:
        saved = manager.metadata(epoch).custom_metadata
        if saved != settings:
            manager.close()
            sys.exit(
                f"The checkpoint in {directory} was made with {saved}, but this run has {settings}.\n"
                "Use the same settings to resume, or another --checkpoint folder to start again."
            )
    return manager


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the epoch can finish and be saved. A second aborts."""
    interrupted = threading.Event()

    def handle(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


def train(trainers: dict[str, Trainer], args: argparse.Namespace, console: Console) -> tuple[Runs, int]:
    """Every run, and the number of epochs done. The runs advance together, so one checkpoint holds all."""
    settings = {"epochs": args.epochs, "seeds": args.seeds, "precision": list(trainers)}
    with contextlib.ExitStack() as stack:
        interrupted = stack.enter_context(deferred_interrupt())
        manager = (
            stack.enter_context(open_checkpoints(args.checkpoint, settings)) if args.checkpoint else None
        )
        runs = {
            name: [trainer.start(seed) for seed in range(args.seeds)] for name, trainer in trainers.items()
        }
        done = 0
        if manager and (done := manager.latest_step() or 0):
            runs = manager.restore(done, args=ocp.args.StandardRestore(runs))
            console.print(f"Resuming after epoch {done} of {args.epochs}.")

        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), "{task.fields[loss]}")
        progress = stack.enter_context(Progress(*columns, console=console))
        bars = {
            name: progress.add_task(name, total=args.epochs, completed=done, loss="") for name in trainers
        }
        last = min(args.epochs, done + (args.stop_after or args.epochs))
        while done < last and not interrupted.is_set():
            for name, trainer in trainers.items():
                results = [trainer.epoch(run, seed, done) for seed, run in enumerate(runs[name])]
                runs[name] = [run for run, _ in results]
                progress.update(bars[name], advance=1, loss=f"loss {np.mean([x for _, x in results]):.3f}")
            done += 1
            if manager:
                manager.save(done, args=ocp.args.StandardSave(runs), custom_metadata=settings)
    return runs, done


def comparison(trainers: dict[str, Trainer], runs: Runs) -> Table:
    title = f"Accuracy on {len(digits()[1].labels)} held-out digits"
    table = Table("precision", "mean", "by seed (%)", "final scale", "skipped steps", title=title)
    for name, trainer in trainers.items():
        percents = [100 * trainer.accuracy(run) for run in runs[name]]
        scalers = [amp.scaler_state(run.opt_state) for run in runs[name]] if name == "fp16" else []
        table.add_row(
            name,
            f"{np.mean(percents):.2f}%",
            " ".join(f"{percent:.1f}" for percent in percents),
            " ".join(f"{float(scaler.scale):g}" for scaler in scalers) or "-",
            " ".join(str(scaler.total_skipped) for scaler in scalers) or "-",
        )
    return table


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main(argv: Sequence[str] | None = None) -> Runs:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--epochs", type=positive, default=8, help="default: %(default)s")
    parser.add_argument("--seeds", type=positive, default=3, help="runs per precision (default: %(default)s)")
    parser.add_argument("--precision", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save each epoch here, and resume")
    parser.add_argument("--stop-after", type=positive, metavar="N", help="stop after N more epochs")
    args = parser.parse_args(argv)

    console = Console(highlight=False, markup=False)
    console.print(f"Training on {jax.devices()[0].device_kind}. The first epoch also compiles.")
    trainers = {name: Trainer(name, args.epochs) for name in MODELS if name in args.precision}
    runs, done = train(trainers, args, console)
    if done == args.epochs:
        console.print(comparison(trainers, runs))
    else:
        console.print(f"Stopped after epoch {done} of {args.epochs}.")
        if args.checkpoint:
            console.print("To resume, run the same command again.")
        else:
            console.print("Nothing was saved. With --checkpoint DIR, a stopped run can resume.")
    return runs


if __name__ == "__main__":
    main()
