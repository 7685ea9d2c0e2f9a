"""peft's layers, changed so that code which reads a layer's weight without calling it gets the adapted weight.

BEiT, EVA-02, Swin and PyTorch's own encoder all do so. With peft's own, those adapters would be passed over.
"""

from types import SimpleNamespace
from typing import Any

from peft.tuners.lora import layer as lora
from torch import Tensor

ADAPTER = "default"


class Linear(lora.Linear):
    @property
    def weight(self) -> Tensor:
        return super().weight + self.get_delta_weight(ADAPTER)


class MultiheadAttention(lora.MultiheadAttention):
    """A call merges both of its adapters for the while, so its output layer stays peft's own."""

    @property
    def in_proj_weight(self) -> Any:
        return super().in_proj_weight + self.get_delta_weight(ADAPTER)

    @property
    def out_proj(self) -> Any:
        layer: Any = self.get_base_layer().out_proj
        return SimpleNamespace(weight=layer.weight + layer.get_delta_weight(ADAPTER), bias=layer.bias)


IN_PLACE_OF: dict[type, type] = {lora.Linear: Linear, lora.MultiheadAttention: MultiheadAttention}
