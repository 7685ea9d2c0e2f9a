"""Fish (Shi and others, arXiv 2104.09937)."""

from fastdg import Batch, Method, Step, setting
from fastdg._shared import _private


class Fish(Method, flag="fish"):
    """Takes an update on each domain in turn, and then keeps only `meta_lr` of the whole way."""

    meta_lr: float = setting(0.5, "the share of the way that is kept", search=[0.05, 0.1, 0.5], above=0, at_most=1)

    balances_domains = True

    def take_step(self, step: Step, batch: Batch) -> None:
        statistics = [b for name, b in self.model.named_buffers() if name.endswith(("running_mean", "running_var"))]
        weights = [tensor.detach() for tensor in (*step.parameters(), *statistics)]
        before = [tensor.clone() for tensor in weights]
        for part in batch.by_domain():
            step.update(part)
        _private.foreach_lerp_(weights, before, 1 - self.meta_lr)
