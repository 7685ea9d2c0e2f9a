"""Which runs may be compiled without being asked."""

from torch import nn

from fastdg.models.compiling import Compiled
from fastdg.models.tally import has_compiled_parts
from fastdg.train.method import Method

PASSES = ("forward", "losses", "take_step", "earlier_stages")  # where a method's own code may differentiate


def compiled_for(featurizer: nn.Module, method: Method) -> Compiled:
    asked, device = method.context.settings.compile, method.context.runtime.device
    return Compiled(featurizer, device, bool(asked), None if asked else _refusal(featurizer, method))


def _refusal(featurizer: nn.Module, method: Method) -> str | None:
    settings = method.context.settings
    if settings.compile is not None:
        return "it was turned off"
    if method.context.runtime.device.type != "cuda":
        return "by default only a GPU compiles"
    if has_compiled_parts(featurizer):
        return "the featurizer came compiled"
    if settings.micro_batch:
        return "micro-batches would need two graphs"
    if any(isinstance(part, nn.SyncBatchNorm) for part in featurizer.modules()):
        return "with SyncBatchNorm a failure could leave other ranks waiting"
    code = [*(getattr(method, name) for name in PASSES), method.model.training_outputs]
    if not all(getattr(function, "__module__", "").startswith("fastdg.") for function in code):
        return "a method or training_outputs of your own may take second derivatives, which compiled code lacks"
    return None
