"""peft's layers, changed so that code which reads a layer's weight without calling it gets the adapted weight.

BEiT, EVA-02, Swin and PyTorch's own attention all do so. With peft's own, those adapters would never train.
"""

from typing import Any

from peft.tuners.lora import layer as lora
from torch import Tensor
from torch.func import functional_call

ADAPTER = "default"


class Linear(lora.Linear):
    @property
    def weight(self) -> Tensor:
        return super().weight + self.get_delta_weight(ADAPTER)


class MultiheadAttention(lora.MultiheadAttention):
    @property
    def in_proj_weight(self) -> Any:
        return super().in_proj_weight + self.get_delta_weight(ADAPTER)

    @property
    def out_proj(self) -> Any:
        return self.get_base_layer().out_proj

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return functional_call(self.get_base_layer(), {"in_proj_weight": self.in_proj_weight}, inputs, options)


IN_PLACE_OF: dict[type, type] = {lora.Linear: Linear, lora.MultiheadAttention: MultiheadAttention}
