"""Who competes on which workload. A new JAX contender is one line in `TRAINING` or `DECODING`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import built
import catalogue
import hand_tuned
import jax
import jax.numpy as jnp
from catalogue import FLAX, TEXTBOOK

import amp

Make = Callable[[Any], Callable[..., Any]]  # From a workload to its loss, or to its decoding function.
MODELS = (*TEXTBOOK, *FLAX)
# cuDNN cannot cap Gemma's scores, and JAX does not expose its dropout, which BERT needs.
CUDNN = ("llama", "llama-scan", "moe", "vit")


class Contender(NamedTuple):
    make: Make
    workloads: Sequence[str] = MODELS
    scaled: bool = False
    coarseness: float = 1.0  # Multiplies the workload's tolerance, which is for bf16.
    # From a decoding function and its arguments to the weights and the cache as they are stored.
    store: Callable[..., Any] = lambda _, params, caches, *rest: (params, caches)


def ours(*kit: Any, **options: Any) -> Make:
    return lambda workload: amp.autocast(workload.written(*kit), **options)


def cast_everything(workload: Any) -> Callable[..., Any]:
    import jmp

    policy = jmp.get_policy("params=float32,compute=bfloat16,output=float32")
    return lambda *args: policy.cast_to_output(workload.written()(*policy.cast_to_compute(args)))


def flax_bf16(workload: Any) -> Callable[..., Any]:
    return workload.written(dtype=jnp.bfloat16)


def has_cudnn() -> bool:
    return jax.default_backend() == "gpu"


def flax_cudnn(workload: Any) -> Callable[..., Any]:
    return workload.written(dtype=jnp.bfloat16, cudnn=has_cudnn())


def served(**options: Any) -> Make:
    return lambda workload: amp.inference(workload.written(), **options)


def as_cast(serve: Any, *arguments: Any) -> Any:
    return serve.cast(*arguments)[:2]


def in_bf16(_: Any, *arguments: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), arguments[:2])


def for_cudnn(fn: Any, *arguments: Any) -> Any:
    params, caches = in_bf16(fn, *arguments)
    return params, jax.tree.map(lambda x: x.swapaxes(1, 2), caches) if has_cudnn() else caches


TRAINING = {
    "fp32": Contender(lambda workload: workload.reference(), (*MODELS, "wide-gpt", "llama-scan")),
    "jmp": Contender(cast_everything, TEXTBOOK),
    "hand-tuned": Contender(lambda workload: workload.written(hand_tuned), TEXTBOOK),
    # Llama's attention weights alone would take 48 GiB without cuDNN.
    "flax-bf16": Contender(flax_bf16, [name for name in FLAX if name != "llama"]),
    "flax-cudnn": Contender(flax_cudnn, CUDNN),
    "O1": Contender(ours()),
    "O2": Contender(ours(level="O2"), (*MODELS, "wide-gpt", "llama-scan")),
    "O2-fp16": Contender(ours(level="O2", dtype="float16"), TEXTBOOK, scaled=True),
    # An E5M2 gradient has three significant bits, so each rounding is off by about 5%.
    "O2-fp8": Contender(ours(level="O2", dtype="float8"), ["gpt2", "wide-gpt", "llama"], coarseness=6),
    "ops-O0": Contender(ours(built, level="O0"), ["unet"]),
    "ops-O1-fp16": Contender(ours(built, dtype="float16"), ["unet"], scaled=True),
}
DECODING = {
    "fp32": Contender(lambda workload: workload.written(), catalogue.DECODING),
    "flax-bf16": Contender(flax_bf16, catalogue.DECODING, store=in_bf16),
    "flax-cudnn": Contender(flax_cudnn, catalogue.DECODING, store=for_cudnn),
    "O1": Contender(ours(), catalogue.DECODING),
    "O2": Contender(ours(level="O2"), catalogue.DECODING),
    "inference": Contender(served(), catalogue.DECODING, store=as_cast),
    # An E4M3 weight has four significant bits, half as many as in bf16.
    "inference-fp8": Contender(served(dtype="float8"), catalogue.DECODING, coarseness=6, store=as_cast),
}
TORCH = {"torch": False, "torch-compile": True}  # Whether it is compiled.


def labels(name: str) -> list[str]:
    """The contenders on a workload, with the reference first."""
    table = DECODING if name in catalogue.DECODING else TRAINING
    return [label for label, c in table.items() if name in c.workloads] + [*TORCH] * (name in MODELS)


def needs(name: str, label: str) -> list[str]:
    """The packages that a contender needs on a workload, beyond ampgraph's own."""
    flax = ["flax"] * (name not in (*TEXTBOOK, "wide-gpt"))
    if label in TORCH:
        return [*flax, "torch", *["timm" if name in ("vit", "convnext") else "transformers"] * (name in FLAX)]
    return flax + ["jmp"] * (label == "jmp")


def is_ours(label: str) -> bool:
    return label.startswith(("O", "ops", "inference"))
