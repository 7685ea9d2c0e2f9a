"""Deep feature reweighting (Kirichenko, Izmailov and Wilson, arXiv 2204.02937)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg import Method, setting
from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.sampling import hold_out
from fastdg.methods.parts import linear_head
from fastdg.train.inference import infer

ABSENT = -30.0  # the logit of an output that no training sample has


class DFR(Method, flag="dfr"):
    """After ERM, fits the head again on samples that were kept aside, with each class of each domain counting alike."""

    aside: float = setting(
        0.2, "the share of the samples that only the new head sees", search=(0.1, 0.4), above=0, at_most=0.9
    )
    penalty: float = setting(10.0, "weight of the new head's squared size", search=(0.1, 1000), log=True, above=0)

    objectives = ("classification",)

    def setup(self) -> None:
        linear_head(self)
        # Not the validation data, whose scores would then be those of training.
        rest, aside = hold_out(self.data, self.aside, generator_for(self.context.settings.seed, "aside"))
        if len(aside.labels.unique()) < max(2, len(self.data.labels.unique())):
            raise InputError("dfr needs every class among the samples that it keeps aside; raise --aside")
        vars(self)["data"], self._aside = rest, aside

    def balances_classes(self) -> bool:
        return True

    def after_training(self) -> None:
        runtime, head = self.context.runtime.for_evaluation(), linear_head(self)
        features = runtime.ranks.joined(torch.cat(list(infer(self.model.featurizer, self._aside, runtime))))
        head.load_state_dict(runtime.ranks.on_first(lambda: self._balanced_head(features.cpu().double())))

    def _balanced_head(self, features: Tensor) -> dict[str, Tensor]:
        from sklearn.linear_model import LogisticRegression

        _, groups, sizes = self._aside.groups().unique(return_inverse=True, return_counts=True)
        deviation, mean = torch.std_mean(features, 0, correction=0)
        deviation = deviation.masked_fill(deviation < 1e-12, 1)
        fitted = LogisticRegression(C=1 / self.penalty, max_iter=1000)
        sample_weights = len(groups) / len(sizes) / sizes[groups]
        fitted.fit((features - mean) / deviation, self._aside.labels, sample_weights.numpy())
        rows = torch.column_stack([torch.from_numpy(fitted.coef_) / deviation, torch.from_numpy(fitted.intercept_)])
        matrix = F.pad(rows.new_zeros(linear_head(self).weight.shape), (0, 1), value=ABSENT)
        matrix[fitted.classes_] = torch.cat([-rows, rows]) / 2 if len(rows) == 1 else rows
        return {"weight": matrix[:, :-1], "bias": matrix[:, -1] - matrix[:, :-1] @ mean}
