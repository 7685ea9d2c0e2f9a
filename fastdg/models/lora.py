"""Low-rank adaptation (Hu and others, arXiv 2106.09685) of a transformer, through the `peft` library."""

import re
from collections.abc import Callable

from torch import nn

from fastdg._shared._errors import InputError
from fastdg.models.classifier import Classifier


def is_transformer(network: nn.Module) -> bool:
    return any(re.search("Attention|Attn", type(part).__name__) for part in network.modules())


def add_lora(model: Classifier, rank: int, name: str) -> Callable[[], object]:
    """Freezes the backbone, and adapts its linear layers. Returns what merges those and leaves an ordinary model."""
    backbone = next(part for path, part in model.featurizer.named_modules() if path.endswith("backbone"))
    if not is_transformer(backbone):
        raise InputError(f"--lora is for transformers, and {name} is none")
    try:
        from peft import LoraConfig, LoraModel

        from fastdg.models.lora_layers import ADAPTER, IN_PLACE_OF
    except ImportError as error:
        raise ImportError("--lora needs peft (pip install 'fastdg[lora]')") from error
    # peft takes PyTorch's own attention as a whole, with its output layer, unless its keys have another width.
    whole = [part for part in backbone.modules() if isinstance(part, nn.MultiheadAttention)]
    whole = [part for part in whole if part.in_proj_weight is not None]
    left_out = {model.head, *(part.out_proj for part in whole)}
    layers = {
        path: part
        for path, part in backbone.named_modules()
        if (isinstance(part, nn.Linear) or part in whole or type(part).__name__ == "Conv1D") and part not in left_out
    }
    transposed = any(type(part).__name__ == "Conv1D" for part in layers.values())  # as in GPT-2
    config = LoraConfig(
        r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, layers)), fan_in_fan_out=transposed
    )
    adapted = LoraModel(backbone, config, ADAPTER)
    within = {part.out_proj for part in whole}
    kinds = {part: type(part) for part in backbone.modules() if type(part) in IN_PLACE_OF and part not in within}
    for part, kind in kinds.items():
        part.__class__ = IN_PLACE_OF[kind]
    model.head.requires_grad_()

    def merge() -> None:
        for part, kind in kinds.items():  # peft adds each change to the weight that it reads.
            part.__class__ = kind
        adapted.merge_and_unload()

    return merge
