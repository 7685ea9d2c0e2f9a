"""A linear model that is fitted directly, to a pretrained backbone's frozen features or else to the inputs."""

from torch import nn

from fastdg.data.dataset import DomainDataset
from fastdg.learners.learner import Assignment, Learner
from fastdg.train.head import check_head, start_head


class Linear(Learner):
    name, title = "linear", "linear model"

    def __init__(self, given: Assignment) -> None:
        super().__init__(given)
        check_head(self.run.model, self.run.data)

    def fit(self, rows: DomainDataset) -> nn.Module:
        start_head(self.run, rows)
        return self.run.model
