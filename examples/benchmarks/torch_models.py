"""The workloads in PyTorch. Those of Flax are the models of transformers and timm, tuned.

As shipped, Llama is about an eighth slower and the mixture of experts three times as slow, which would
flatter us.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytorch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16
IGNORED = -100  # The label that PyTorch's losses skip.

Loss = Callable[..., Tensor]


class Model(NamedTuple):
    params: dict[str, Tensor]
    batch: tuple[Tensor, ...]  # The labels come last.
    loss: Loss
    # A library draws its own weights, so it needs its own reference: the loss untuned and without dropout.
    untuned: Loss | None = None
    dropping: nn.Module | None = None  # The module, if it has dropout to switch off for the check.


def tensor(array: np.ndarray) -> Tensor:
    x = torch.tensor(array, device=DEVICE, dtype=torch.long if array.dtype == np.int32 else None)
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _twin(module: nn.Module) -> nn.Module:
    """A copy that shares the parameters, and that later tuning leaves alone."""
    return copy.deepcopy(module, {id(param): param for param in module.parameters()}).eval()


def _on_cudnn(loss: Loss) -> Loss:
    """On an H100 its attention beats PyTorch's own kernels, with a mask and dropout or without."""

    def with_backend(*batch: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if DEVICE == "cuda" else contextlib.nullcontext():
            return loss(*batch)

    return with_backend


def textbook(workload: Any) -> Model:
    params = {name: tensor(array).requires_grad_() for name, array in workload.params().items()}
    batch = tuple(map(tensor, workload.batch()))
    return Model(params, batch, functools.partial(workload.loss, pytorch, params))


def _causal_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **options: Any) -> Any:
    """Padding is on the right, so causality hides it from every token that the loss counts."""
    mixed = functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=options["scaling"], enable_gqa=True
    )
    return mixed.transpose(1, 2), None


def _capped_attention(config: Any, length: int) -> Callable[..., Any]:
    def block_mask(window: int) -> flex_attention.BlockMask:
        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query - key < window)

        return flex_attention.create_block_mask(visible, None, None, length, length, device=DEVICE)

    cap, near, far = config.score_cap, block_mask(config.window), block_mask(length)

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
        mask = near if layer.sliding_window else far
        mixed = flex_attention.flex_attention(
            q.to(HALF), k.to(HALF), v.to(HALF), capped, mask, scale=options["scaling"], enable_gqa=True
        )
        return mixed.transpose(1, 2), None

    return attend


def _grouped_experts(experts: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Autocast leaves a grouped matmul in fp32, where it is a loop over the experts. So we cast."""
    owners, order = chosen.flatten().sort()
    ends = (owners <= torch.arange(experts.num_experts, device=x.device)[:, None]).sum(1, dtype=torch.int32)
    rows = x.to(HALF)[order // chosen.shape[1]]
    gate, up = functional.grouped_mm(rows, experts.gate_up_proj.to(HALF).mT, offs=ends).chunk(2, -1)
    rows = functional.grouped_mm(functional.silu(gate) * up, experts.down_proj.to(HALF).mT, offs=ends)
    return (rows[order.argsort()].unflatten(0, chosen.shape) * shares[..., None]).sum(1)


def _text_loss(module: nn.Module) -> Loss:
    return lambda tokens, real, labels: module(input_ids=tokens, attention_mask=real, labels=labels).loss


def _causal_language_model(c: Any) -> nn.Module:
    import transformers

    sizes = {
        "num_hidden_layers": c.depth,
        "hidden_size": c.width,
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_size,
        "intermediate_size": c.hidden,
        "vocab_size": c.vocabulary,
        "rope_parameters": {"rope_type": "default", "rope_theta": c.rotary_base},
        "tie_word_embeddings": True,
        "use_cache": False,
        "attn_implementation": "eager",
    }
    if c.gemma:
        caps = {"attn_logit_softcapping": c.score_cap, "final_logit_softcapping": c.logit_cap}
        scope = {"sliding_window": c.window, "query_pre_attn_scalar": c.head_size}
        return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes, **caps, **scope))
    if c.experts:
        routing = {"num_local_experts": c.experts, "num_experts_per_tok": c.experts_per_token}
        config = transformers.MixtralConfig(**sizes, **routing, experts_implementation="eager")
        return transformers.MixtralForCausalLM(config)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def decoder(workload: Any, compiled: bool) -> Model:
    import transformers

    config, (tokens, real) = workload.model.config, map(tensor, workload.batch())
    labels = tokens.where(real > 0, IGNORED)
    labels[:, 0] = IGNORED  # Nothing predicts it.
    with torch.device(DEVICE):
        module = _causal_language_model(config)
    untuned = _twin(module)
    # transformers builds no mask for an attention that it does not know. Flex has to be compiled, for a GPU.
    if not config.gemma or (compiled and DEVICE == "cuda"):
        attention = _capped_attention(config, tokens.shape[1]) if config.gemma else _causal_attention
        transformers.AttentionInterface.register("tuned", attention)
        module.set_attn_implementation("tuned")
    for layer in module.model.layers if config.experts else ():
        layer.mlp.experts.forward = types.MethodType(_grouped_experts, layer.mlp.experts)
    loss = _on_cudnn(_text_loss(module))
    return Model(dict(module.named_parameters()), (tokens, real, labels), loss, _text_loss(untuned))


def bert(workload: Any) -> Model:
    import transformers

    c, batch = workload.model.config, tuple(map(tensor, workload.batch()[:3]))
    config = transformers.BertConfig(
        num_hidden_layers=c.depth,
        hidden_size=c.width,
        num_attention_heads=c.heads,
        intermediate_size=4 * c.width,
        vocab_size=c.classes,
        max_position_embeddings=batch[0].shape[1],
        hidden_dropout_prob=c.dropout,
        attention_probs_dropout_prob=c.dropout,
        attn_implementation="eager",
    )
    with torch.device(DEVICE):
        module = transformers.BertForMaskedLM(config)
    untuned = _twin(module)
    module.set_attn_implementation("sdpa")
    loss = _on_cudnn(_text_loss(module))
    return Model(dict(module.named_parameters()), batch, loss, _text_loss(untuned), dropping=module)


def classifier(workload: Any, name: str) -> Model:
    from stock import SMOOTHING
    from timm.models import ConvNeXt, VisionTransformer

    c, (images, labels) = workload.model.config, workload.batch()
    if name == "vit":
        sizes = {"patch_size": c.patch, "embed_dim": c.width, "depth": c.depth, "num_heads": c.heads}
        module = VisionTransformer(img_size=images.shape[1], num_classes=c.classes, **sizes)
    else:
        module = ConvNeXt(num_classes=c.classes, depths=c.depths, dims=c.widths, ls_init_value=c.layer_scale)
    module = module.to(DEVICE, memory_format=torch.channels_last)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(module(images), labels, label_smoothing=SMOOTHING)

    batch = tensor(images.transpose(0, 3, 1, 2)), tensor(labels)
    return Model(dict(module.named_parameters()), batch, _on_cudnn(loss), loss)


def build(name: str, workload: Any, compiled: bool) -> Model:
    torch.manual_seed(0)
    if name in ("llama", "gemma", "moe"):
        return decoder(workload, compiled)
    if name in ("vit", "convnext"):
        return classifier(workload, name)
    return bert(workload) if name == "bert" else textbook(workload)
