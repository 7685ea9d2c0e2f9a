"""What the methods whose penalty starts after a warm-up have in common."""

from torch import Tensor

from fastdg import Batch, Method, Step, setting

LARGE = 100  # A penalty's weight above this would swamp what the optimiser has learnt of the gradients' sizes.


class AfterWarmUp(Method):
    warm_up: float = setting(0.2, "the share of training that has no penalty", search=(0, 0.5), at_least=0, at_most=1)

    balances_domains = True

    def resets_optimizer(self) -> bool:
        return True

    def take_step(self, step: Step, batch: Batch) -> None:
        before = batch.step / round((batch.step + 1) / batch.progress)
        if before <= self.warm_up < batch.progress and self.resets_optimizer():
            step.reset()
        step.update(batch)

    def may_keep(self, progress: float) -> bool:
        """Without the penalty a model takes the shortcut, and validates better for it."""
        return progress > self.warm_up


class RiskPenalty(AfterWarmUp):
    penalty: float = setting(1.0, "weight of the penalty", search=(0.1, 1e4), log=True, at_least=0)
    rescale: bool | None = setting(
        None, f"when the penalty starts, divide the loss by it and reset the optimiser (default: above {LARGE})"
    )

    def resets_optimizer(self) -> bool:
        return self.penalty > (LARGE if self.rescale is None else 1) and self.rescale is not False

    def rescaled(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: term / self.penalty for name, term in terms.items()} if self.resets_optimizer() else terms
