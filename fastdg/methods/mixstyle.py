"""MixStyle (Zhou and others, arXiv 2104.02008)."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fastdg import Batch, Method, Outputs, setting
from fastdg.models.layers import find_layer


class MixStyle(Method, flag="mixstyle"):
    """Blends the mean and deviation of each sample's feature maps with another sample's, which imitates new styles."""

    alpha: float = setting(0.1, "lam is drawn from Beta(alpha, alpha)", search=(0.05, 1), log=True, above=0)
    chance: float = setting(0.5, "that a layer mixes in a step", search=(0.2, 1), at_least=0, at_most=1)
    layers: list[str] | None = setting(None, "whose outputs are mixed (default: the last at each of three resolutions)")

    objectives = ("classification", "regression", "multilabel")

    def setup(self) -> None:
        self._layers = [find_layer(self.model, name) for name in self.layers or ()] or self._usual_layers()

    def _usual_layers(self) -> list[nn.Module]:
        """In a ResNet, the first three stages. A network with no maps is mixed over its last features."""
        by_size: dict[torch.Size, nn.Module] = {}

        def note(layer: nn.Module, _: Any, output: Any) -> None:
            is_map = isinstance(output, Tensor) and output.dim() == 4 and output.shape[2:].numel() > 1
            if is_map and list(layer.parameters()):
                by_size[output.shape[2:]] = layer

        with ExitStack() as hooks:
            for layer in self.model.featurizer.modules():
                hooks.enter_context(layer.register_forward_hook(note))
            self.context.first_output(self.model.featurizer)
        maps = list(by_size.values())
        return maps[-4:-1] or maps or [self.model.featurizer]

    def forward(self, batch: Batch) -> Outputs:
        def mixed(x: Any, labels: Tensor) -> Outputs:
            with ExitStack() as hooks:
                for layer in self._layers:
                    if torch.rand(()) < self.chance:
                        hooks.enter_context(layer.register_forward_hook(self._mix))
                return self.model.training_outputs(x, labels, batch.progress)

        return batch.through(self.model, mixed, batch.x, batch.labels)

    def _mix(self, _: nn.Module, __: Any, x: Tensor) -> Tensor:
        """Partners are among the samples that are in the network together, as for batch norm."""
        lam = torch.distributions.Beta(self.alpha, self.alpha).sample((len(x),)).view(-1, *[1] * (x.dim() - 1))
        lam, others = (drawn.to(x.device, non_blocking=x.is_cuda) for drawn in (lam, torch.randperm(len(x))))
        wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, tuple(range(2, x.dim())) or 1, keepdim=True)
        deviation, lam = (variance + 1e-6).sqrt(), lam.to(wide.dtype)
        scale = deviation[others].lerp(deviation, lam) / deviation
        return torch.addcmul((mean[others].lerp(mean, lam) - mean * scale).to(x.dtype), x, scale.to(x.dtype))
