"""What an experiment can say about its model and its training. A field here is a flag and a config key."""

from dataclasses import dataclass, fields
from typing import Literal

from fastdg._shared._errors import InputError
from fastdg._shared._settings import check_settings, setting
from fastdg.encoding.image import ImageEncoder
from fastdg.learners import LEARNERS
from fastdg.models.hduva import HDUVASettings
from fastdg.models.small import BUILT_IN as BUILT_IN_BACKBONES
from fastdg.reading.task import Request
from fastdg.train.settings import VAL_SHARE, Settings

_OF_LEARNERS = [kind.Settings for kind in reversed(LEARNERS.values()) if fields(kind.Settings)]


@dataclass(frozen=True, kw_only=True)
class _Classifier:
    learner: Literal[tuple(LEARNERS)] = setting(  # type: ignore[valid-type]
        "network", "a network that the method trains, a direct linear fit, boosted trees, or a blend of the three"
    )
    backbone: str | None = setting(
        None,
        f"{', '.join(BUILT_IN_BACKBONES)}, a timm or torchvision name, hf:NAME, or a Python file "
        f"(default: by the data; {ImageEncoder.searched_backbones[0]} for image files)",
    )
    pretrained: bool | None = setting(
        None, "start from pretrained weights (default: where the backbone has any); of a file, says what it builds"
    )
    freeze_backbone: bool = setting(False, "embed each sample once, and train only an adapter and a head above that")
    lora: int | None = setting(None, "fine-tune a transformer through LoRA of this rank, such as 8", at_least=1)
    adapter: Literal["adapter", "linear", "table", "mlp"] = setting(
        "adapter", "what is trained above a frozen backbone"
    )
    mean: list[float] | None = setting(
        None,
        "subtracted from the inputs: one number, or one for each channel, of pixels in [0, 1] "
        "(default: the backbone's own, or the training data's)",
    )
    std: list[float] | None = setting(None, "what the inputs are then divided by, in the same way")
    kind: Literal["erm", "hduva"] = setting(
        "erm", "a linear head, or HDUVA's model, which trains under any other method"
    )
    calibration: float = setting(1.0, "multiplies the trained model's sureness; a search finds it", above=0)
    threshold: float | None = setting(
        None,
        "of two classes, the probability from which the rarer is named; a search finds it",
        above=0,
        at_most=0.9999,
    )


@dataclass(frozen=True, kw_only=True)
class Model(*_OF_LEARNERS, HDUVASettings, _Classifier):  # type: ignore[misc]
    def __post_init__(self) -> None:
        check_settings(self)
        if self.lora and (self.freeze_backbone or self.learner != "network"):
            raise InputError(
                "lora fine-tunes the backbone, so it takes neither --freeze-backbone nor another --learner"
            )
        if not all(abs(value) < float("inf") for value in self.mean or ()):
            raise InputError(f"mean must be finite, got {self.mean}")
        if not all(0 < value < float("inf") for value in self.std or ()):
            raise InputError(f"std must be finite and above 0, got {self.std}")


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    """All of `fit`'s settings, and where the run computes and reports."""

    steps: int | None = setting(None, "in place of --epochs: as many as it takes for about this many steps", at_least=1)
    val_share: float = setting(
        VAL_SHARE,
        "of the training data, held out to pick the epoch where no validation data is given",
        at_least=0,
        at_most=0.9,
    )
    device: str | None = setting(None, "such as cpu or cuda:1 (default: a GPU if there is one)")
    precision: str = setting("auto", "auto, float32, bfloat16 or float16")
    workers: int | None = setting(None, "processes that decode images (default: up to 8 with a GPU)", at_least=0)
    tensorboard: bool = setting(False, "write each epoch's record to the run's folder, for TensorBoard")
    tag: str | None = setting(None, "a word for the default folder's name and the results; it changes nothing else")


SCHEMAS = {"data": Request, "model": Model, "training": Training}
