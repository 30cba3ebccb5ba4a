"""Every workload by name. Flax is imported only for those that need it."""

from typing import Any

import workloads

TEXTBOOK = ("gpt2", "resnet50", "unet")
FLAX = ("llama", "gemma", "moe", "bert", "vit", "convnext")
DECODING = ("decode-loop", "decode-call")
# The wide GPT is there for FP8, and the second Llama for layers in a loop. PyTorch runs neither.
NAMES = (*TEXTBOOK, "wide-gpt", *FLAX, "llama-scan", *DECODING)


def load(name: str, tiny: bool = False) -> Any:
    if name in workloads.WORKLOADS:
        return (workloads.TINY if tiny else workloads.WORKLOADS)[name]
    import stock

    return (stock.TINY if tiny else stock.WORKLOADS)[name]
