"""Attention in bfloat16 on a CPU, in the two cases where PyTorch's own way is slow. It serves any library's network."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastdg._shared import _private

SCORES_AT_ONCE = 2**19  # for each thread, so that they stay in its cache
MOST_SCORES = 2**22  # of one sample; the fused kernel takes longer sequences, since it never stores them


class CpuAttention(TorchFunctionMode):
    """It affects only the thread that enters it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if function is functional.multi_head_attention_forward:
            # SigLIP pools with it. Given transposed keys, it copies its weights once for each token.
            dense = {id(x): x.contiguous() for x in args[:3]}
            args = [*(dense[id(x)] for x in args[:3]), *args[3:]]
        elif function is functional.scaled_dot_product_attention and _products_serve(args, options):
            return _by_products(args[0], args[1], args[2], options.get("scale"))
        return function(*args, **options)


def _products_serve(args: Sequence[Tensor], options: dict[str, Any]) -> bool:
    """Without AMX, the fused kernel is no faster in bfloat16 than in float32."""
    if len(args) != 3 or options.get("attn_mask") is not None or _private.has_amx():
        return False
    if any(options.get(name) for name in ("dropout_p", "is_causal", "enable_gqa")):
        return False
    queries, keys, values = args
    alike = queries.dim() == 4 and queries.shape[:2] == keys.shape[:2] == values.shape[:2]
    return alike and 0 < _scores_of_a_sample(queries, keys) <= MOST_SCORES


def _scores_of_a_sample(queries: Tensor, keys: Tensor) -> int:
    return queries.shape[1] * queries.shape[2] * keys.shape[2]


def _by_products(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """Each is `[samples, heads, tokens, width]`."""
    samples = max(1, SCORES_AT_ONCE * torch.get_num_threads() // _scores_of_a_sample(queries, keys))
    queries = queries * (queries.shape[3] ** -0.5 if scale is None else scale)
    keys = keys - keys.mean(2, keepdim=True)  # The softmax is the same, and smaller scores lose less to rounding.
    parts = zip(queries.split(samples), keys.split(samples), values.split(samples), strict=True)
    return torch.cat([((q @ k.mT).softmax(3) @ v).transpose(1, 2) for q, k, v in parts]).transpose(1, 2)
