"""Just train twice (Liu and others, arXiv 2107.09044)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastdg import Batch, Method, Stage, setting
from fastdg.models.layers import trainable_copy


class JTT(Method, flag="jtt"):
    """Trains a copy of the model briefly, and then the model itself, drawing the copy's mistakes more often."""

    first_epochs: int = setting(1, "of the copy", search=[1, 2, 3], at_least=1)
    upweight: float = setting(6.0, "how many times as often a mistake is drawn", search=(2, 100), log=True, at_least=1)

    objectives = ("classification",)

    def setup(self) -> None:
        self.state["wrong"] = torch.zeros(len(self.data), dtype=torch.bool)

    def earlier_stages(self) -> list[Stage]:
        first = nn.Sequential(trainable_copy(self.model.featurizer), trainable_copy(self.model.head))

        def losses(batch: Batch) -> dict[str, Tensor]:
            return {"first": batch.mean(batch.sample_losses(batch.through(first, first, batch.x))[: batch.count])}

        def find_mistakes(done: int) -> dict[str, float]:
            if done == 0:  # The head may have been fitted since it was copied.
                first[1].load_state_dict(self.model.head.state_dict())
            if done < self.first_epochs:
                return {}
            chosen = torch.cat([logits.argmax(1) for logits in self.context.infer(first)])
            self.state["wrong"] = self.context.runtime.ranks.joined(chosen).cpu() != self.data.labels
            return {"mistakes": float(self.state["wrong"].float().mean())}

        stage = Stage(
            name="first",
            epochs=self.first_epochs,
            modules={"featurizer": first[0], "head": first[1]},
            losses=losses,
            draws=super().draws,
            between_epochs=find_mistakes,
        )
        return [stage]

    def draws(self, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
        """An epoch keeps its length. Evenly spaced marks give each sample its share, to within one draw."""
        ends = (1 + (self.upweight - 1) * self.state["wrong"].double()).cumsum(0)
        marks = torch.randperm(len(ends), generator=generator) + torch.rand((), generator=generator).double().view(1)
        return torch.searchsorted(ends, marks * (ends[-1] / len(ends))).clamp(max=len(ends) - 1).split(batch_size)
