"""Train one GPT on the source of Python's standard library in each precision, and compare validation loss.

python examples/convergence.py                              # every run, then a table and a plot; needs a GPU
python examples/convergence.py --runs fp32 fp8 --out DIR    # finished runs in DIR are not repeated
python examples/convergence.py --all-kernels --out DIR      # with dropout, padding and a large vocabulary
python examples/convergence.py --plot --out DIR             # only the table and the plot
python examples/convergence.py --tiny                       # a toy model, to try the script on a CPU
"""

import argparse
import functools
import json
import math
import os
import sys
import sysconfig
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

import amp
from amp.graph import init, layers, ops

BYTES = 256
PADDING = -1
EVALUATIONS = 8
Record = dict[str, Any]  # What one run leaves in its JSON file.


class Settings(NamedTuple):
    """10.8M parameters."""

    width: int = 384
    depth: int = 6
    heads: int = 6
    length: int = 256
    batch: int = 32
    steps: int = 2000
    learning_rate: float = 1e-3
    validation_batches: int = 64
    dropout: float = 0  # Of attention's weights and of each branch.
    padding: float = 0  # The most of a window that is cut off.
    token_bytes: int = 1

    @property
    def window_bytes(self) -> int:
        return (self.length + 1) * self.token_bytes


TINY = Settings(32, depth=1, heads=2, length=16, batch=8, steps=80, learning_rate=1e-2, validation_batches=4)
# Pairs of bytes make 65,536 classes, enough for the head's kernel.
ALL_KERNELS: dict[str, Any] = {"dropout": 0.1, "padding": 0.25, "token_bytes": 2}


class Run(NamedTuple):
    policy: amp.Policy
    seed: int = 0  # Of the initial weights and of the batches.


RUNS = {
    "fp32": Run(amp.Policy(level="O0")),
    "fp32-seed1": Run(amp.Policy(level="O0"), seed=1),
    "fp16-O1": Run(amp.Policy(dtype="float16", level="O1")),
    "fp16-O2": Run(amp.Policy(dtype="float16", level="O2")),
    "bf16-O1": Run(amp.Policy(dtype="bfloat16", level="O1")),
    "bf16-O2": Run(amp.Policy(dtype="bfloat16", level="O2")),
    # By default, matmuls as small as this model's stay in bf16.
    "fp8": Run(amp.Policy(dtype="float8", level="O2", float8_min_size=16)),
}


def rotated(x: Array) -> Array:
    """Rotary positions, for [batch, length, heads, size]."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 10_000 ** (-np.arange(half) / half)
    cos, sin, a, b = np.float32(np.cos(angles)), np.float32(np.sin(angles)), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def attention(query: Array, key: Array, value: Array, real: Array, settings: Settings) -> Array:
    """`real` marks the tokens that are not padding."""
    mask = real[:, None, None, :] if settings.padding else None
    if not settings.dropout:
        return ops.attention(query, key, value, mask=mask, causal=True)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(query.shape[-1])
    visible = jnp.tri(real.shape[1], dtype=bool) & (True if mask is None else mask)
    weights = layers.dropout(jax.nn.softmax(jnp.where(visible, scores, -1e9)), settings.dropout)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


def gpt(windows: Array, *, settings: Settings) -> Array:
    """The mean loss of predicting each token of `windows` from those before it. Plain fp32, with no cast."""
    width, classes, real = settings.width, BYTES**settings.token_bytes, windows != PADDING
    linear = functools.partial(layers.linear, bias=False, weight_init=init.normal(0.02))

    def residual(x: Array) -> Array:
        branch = linear(x, width, weight_init=init.normal(0.02 / math.sqrt(2 * settings.depth)))
        return layers.dropout(branch, settings.dropout)

    h = layers.embedding(jnp.where(real, windows, 0)[:, :-1], classes, width)
    for block in range(settings.depth):
        with layers.scope(f"block_{block}"):
            mixed = linear(layers.layer_norm(h), 3 * width).reshape(*h.shape[:2], 3 * settings.heads, -1)
            query, key, value = jnp.split(mixed, 3, axis=2)
            # With learned positions, a GPT learns to copy suddenly and at a step that depends on chance,
            # which would drown the effect of precision. Rotary positions bring that forward.
            query, key = rotated(layers.rms_norm(query)), rotated(layers.rms_norm(key))
            h += residual(attention(query, key, value, real[:, :-1], settings).reshape(h.shape))
            h += residual(linear(layers.layer_norm(h), 4 * width, act="gelu"))
    logits = linear(layers.layer_norm(h), classes, name="head")
    return ops.softmax_cross_entropy(logits, windows[:, 1:], ignore_index=PADDING).sum() / real[:, 1:].sum()


@functools.cache
def corpus() -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the training files and of the held-out files, which are about one in ten."""
    root, left_out = Path(sysconfig.get_path("stdlib")), {"site-packages", "dist-packages", "test", "tests"}
    parts: tuple[list[bytes], list[bytes]] = ([], [])
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - left_out)
        for path in sorted(Path(folder, file) for file in files if file.endswith(".py")):
            held_out = zlib.crc32(path.relative_to(root).as_posix().encode()) % 10 == 0
            parts[held_out].append(path.read_bytes())
    if not all(parts):
        sys.exit(f"{root} holds too few .py files. Use a Python that comes with its library's source.")
    training, validation = (np.frombuffer(b"".join(part), np.uint8) for part in parts)
    return training, validation


def windows_at(text: Array, starts: Array, settings: Settings) -> Array:
    """Where a window starts also decides how much of it is padding."""
    found = text[starts[:, None] + jnp.arange(settings.window_bytes)].astype(jnp.int32)
    digits = found.reshape(len(starts), -1, settings.token_bytes)
    tokens = (digits * BYTES ** jnp.arange(settings.token_bytes)).sum(-1)
    last = settings.length - starts % (1 + int(settings.padding * settings.length))
    return jnp.where(jnp.arange(settings.length + 1) <= last[:, None], tokens, PADDING)


@functools.cache
def evaluator(settings: Settings) -> Callable[[dict[str, Array]], Array]:
    """The validation loss of some weights. Every run is scored in fp32, on the same evenly spread windows."""
    net, text = amp.model(functools.partial(gpt, settings=settings), level="O0"), corpus()[1]
    count = settings.validation_batches * settings.batch
    starts = np.linspace(0, len(text) - settings.window_bytes, count, dtype=np.int32)

    @jax.jit
    def loss(text: Array, starts: Array, params: dict[str, Array]) -> Array:
        def of_batch(starts: Array) -> Array:
            return net.apply(params, {}, windows_at(text, starts, settings), training=False)[0]

        return jax.lax.map(of_batch, starts).mean()

    return functools.partial(loss, jnp.asarray(text), jnp.asarray(starts.reshape(-1, settings.batch)))


@functools.cache
def trainer(policy: amp.Policy, settings: Settings) -> tuple[Any, Any, Callable[..., Any]]:
    """The model, its optimizer, and the compiled step, which also cuts its batch from the text."""
    net = amp.model(functools.partial(gpt, settings=settings), policy=policy)
    rate = optax.warmup_cosine_decay_schedule(0, settings.learning_rate, settings.steps // 10, settings.steps)
    adamw = optax.adamw(rate, b2=0.95, weight_decay=0.1, mask=lambda p: {k: v.ndim > 1 for k, v in p.items()})
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    scaled = policy.dtype == "float16"
    if scaled:  # At the default interval, so short a run would never find the highest scale that fits.
        optimizer = amp.loss_scaled(optimizer, growth_interval=max(1, settings.steps // 10))
    train_step = amp.train_step(net, optimizer)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, opt_state: Any, text: Array, starts: Array) -> tuple[Any, Any, Array]:
        scale = amp.scaler_state(opt_state).scale if scaled else 1.0
        windows, key = windows_at(text, starts, settings), jax.random.key(starts[0])
        params, _, opt_state, loss = train_step(params, {}, opt_state, windows, key=key)
        return params, opt_state, jnp.array([loss, scale])

    return net, optimizer, step


def conditions(settings: Settings) -> dict[str, Any]:
    """What runs must share to be comparable."""
    return {**settings._asdict(), "corpus_checksum": zlib.crc32(corpus()[0])}


def train(run: Run, settings: Settings) -> Record:
    net, optimizer, step = trainer(run.policy, settings)
    example = np.zeros((settings.batch, settings.length + 1), np.int32)
    fusions = net.report(example).fusions
    in_float8 = sum(made for kind, made, _ in fusions if kind == "float8")
    if run.policy.dtype == "float8":
        assert in_float8 == 4 * settings.depth, f"Every matmul of every block should be in FP8: {fusions}"

    params, _ = net.init(jax.random.key(run.seed), example)
    opt_state, text, evaluate = optimizer.init(params), jnp.asarray(corpus()[0]), evaluator(settings)
    shape, places = (settings.steps, settings.batch), len(text) - settings.window_bytes + 1
    batches = np.random.default_rng(run.seed).integers(places, size=shape, dtype="int32")
    scored = {math.ceil(settings.steps * (i + 1) / EVALUATIONS) for i in range(EVALUATIONS)}
    history, validation, started = [], {}, time.perf_counter()
    for done, starts in enumerate(batches, 1):  # Nothing here waits for a result from the device.
        params, opt_state, logged = step(params, opt_state, text, starts)
        history.append(logged)
        if done in scored:
            validation[done] = evaluate(params)
    losses, scales = np.array(jax.device_get(history)).T.tolist()
    scaled = run.policy.dtype == "float16"
    return {
        "conditions": conditions(settings),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "parameters": sum(weight.size for weight in params.values()),
        "float8_matmuls": in_float8,
        "fusions": sorted({f"{kind}: {detail}" for kind, made, detail in fusions if made}),
        "validation": [(done, float(loss)) for done, loss in validation.items()],
        "seconds_with_compiling": time.perf_counter() - started,
        "skipped": int(amp.scaler_state(opt_state).total_skipped) if scaled else None,
        "scales": scales if scaled else None,
        "losses": losses,
    }


def write(path: Path, save: Callable[[Path], object]) -> None:
    """Another process that shares the folder sees the whole file or none."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    save(partial)
    partial.replace(path)


def finished(folder: Path) -> dict[str, Record]:
    records = {}
    for name in RUNS:
        if (path := folder / f"{name}.json").exists():
            try:
                records[name] = json.loads(path.read_text(encoding="utf-8"))
            except ValueError as error:
                sys.exit(f"{path} is not a run's record: {error}. Delete it to repeat that run.")
    return records


def require_comparable(records: dict[str, Record], wanted: dict[str, Any], folder: Path) -> None:
    defaults = Settings()._asdict()  # A record may lack a setting that has its default.
    wanted = defaults | wanted
    for name, record in records.items():
        if differences := [
            f"{key}={found}, not {wanted.get(key)}"
            for key, found in (defaults | record["conditions"]).items()
            if found != wanted.get(key)
        ]:
            sys.exit(f"The run {name} in {folder} has {'; '.join(differences)}. Use another --out folder.")


def comparison(records: dict[str, Record]) -> Table:
    first = next(iter(records.values()))
    title = f"{first['parameters']:,} parameters, {first['conditions']['steps']} steps on {first['device']}"
    table = Table("run", "validation loss", "against fp32", "skipped steps", "FP8 matmuls", title=title)
    final = {name: record["validation"][-1][1] for name, record in records.items()}
    for name, record in records.items():
        gap = f"{final[name] / final['fp32'] - 1:+.2%}" if "fp32" in final and name != "fp32" else "-"
        skipped = "-" if record["skipped"] is None else str(record["skipped"])
        table.add_row(name, f"{final[name]:.4f}", gap, skipped, str(record["float8_matmuls"] or "-"))
    return table


def plot(records: dict[str, Record]) -> Figure:
    figure = Figure(figsize=(11, 7), dpi=100, layout="constrained")
    training, validation, gap, scale = figure.subplots(2, 2, sharex=True).flat
    for name, record in records.items():
        style = {"label": name, "color": f"C{list(RUNS).index(name)}", "linewidth": 1.2}
        count = len(record["losses"])
        span = max(1, count // 40)
        smooth = np.convolve(record["losses"], np.ones(span) / span, "valid")
        training.plot(range(span, count + 1), smooth, **style)
        steps, losses = np.array(record["validation"]).T
        validation.plot(steps, losses, marker=".", **style)
        if "fp32" in records:
            reference = np.array(records["fp32"]["validation"])[:, 1]
            gap.plot(steps, 100 * (losses / reference - 1), marker=".", **style)
        if record["scales"]:
            scale.step(range(1, count + 1), np.log2(record["scales"]), where="post", **style)
    training.set(title="Training loss, moving average", ylabel="nats per token")
    validation.set(title="Validation loss", ylabel="nats per token")
    gap.set(title="Validation loss against fp32", xlabel="step", ylabel="%")
    scale.set(title="Loss scale of the fp16 runs", xlabel="step", ylabel="log2 of the scale")
    validation.legend()
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def main(argv: Sequence[str] | None = None) -> dict[str, Record]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS), help="default: all")
    parser.add_argument("--out", type=Path, metavar="DIR", default="convergence", help="default: %(default)s")
    parser.add_argument("--steps", type=int, help=f"default: {Settings().steps}")
    parser.add_argument("--all-kernels", action="store_true", help="add dropout, padding and 65,536 classes")
    parser.add_argument("--plot", action="store_true", help="train nothing")
    parser.add_argument("--tiny", action="store_true", help="a toy model, for a CPU")
    args = parser.parse_args(argv)
    settings = TINY if args.tiny else Settings()
    settings = settings._replace(**ALL_KERNELS) if args.all_kernels else settings
    if args.steps is not None:
        if args.steps < 1:
            parser.error("--steps must be at least 1")
        settings = settings._replace(steps=args.steps)

    console = Console(highlight=False, markup=False, emoji=False)
    for name in [] if args.plot else args.runs:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            sys.exit(f"Cannot keep results in {args.out}: {error}")
        records = finished(args.out)
        require_comparable(records, conditions(settings), args.out)
        if name in records:
            console.print(f"{name}: already finished")
            continue
        console.print(f"{name}: {settings.steps} steps on {jax.devices()[0].device_kind}")
        record = train(RUNS[name], settings)
        write(args.out / f"{name}.json", functools.partial(Path.write_text, data=json.dumps(record)))
        seconds = record["seconds_with_compiling"]
        console.print(f"{name}: validation loss {record['validation'][-1][1]:.4f} after {seconds:.0f} s")

    if not (records := finished(args.out)):
        sys.exit(f"There is no finished run in {args.out}. Train some first, or pass another --out folder.")
    require_comparable(records, next(iter(records.values()))["conditions"], args.out)
    console.print(comparison(records))
    write(args.out / "convergence.png", plot(records).savefig)
    console.print(f"The curves are in {args.out / 'convergence.png'}")
    return records


if __name__ == "__main__":
    main()
