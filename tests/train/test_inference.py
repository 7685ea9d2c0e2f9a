"""Inference batches follow the samples' size and the memory."""

import pytest
import torch
from torch import nn

import fastdg
from fastdg.data.dataset import unlabelled
from fastdg.data.loading import Loader
from fastdg.data.runtime import Runtime
from fastdg.train import inference


class Noting(nn.Linear):
    def __init__(self, outputs=4, most=None, error=None):
        super().__init__(4, outputs)
        self.sizes, self.most, self.error = [], most, error

    def forward(self, x):
        if self.most is not None and len(x) > self.most:
            raise self.error
        self.sizes.append(len(x))
        return super().forward(x)


def outputs_of(module, data, micro_batch=None):
    return torch.cat(list(inference.infer(module, data, Runtime(Loader(), micro_batch=micro_batch))))


@pytest.mark.parametrize(
    ("outputs", "micro_batch", "sizes"),
    [(4, None, [128, 872]), (60, None, [128, 256, 256, 256, 104]), (999, None, [128] * 7), (4, 500, [128, 500, 372])],
)
def test_batches_grow_until_they_fill_the_room(monkeypatch, outputs, micro_batch, sizes):
    monkeypatch.setattr(inference, "HOST_BYTES", 1 << 16)
    module, x = Noting(outputs), torch.randn(sum(sizes), 4)
    found = outputs_of(module, unlabelled(x), micro_batch)
    assert module.sizes == sizes
    torch.testing.assert_close(found, module(x))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("can't allocate memory"), MemoryError()])
@pytest.mark.parametrize("kind", [torch.clone, list])
def test_running_out_of_memory_halves_the_batch_and_loses_no_row(error, kind):
    module, x = Noting(most=200 if kind is torch.clone else 50, error=error), torch.randn(1000, 4)
    with pytest.warns(RuntimeWarning, match="ran out of memory"):
        found = outputs_of(module, unlabelled(kind(x)))
    assert module.sizes[1] == (109 if kind is torch.clone else 32)
    torch.testing.assert_close(found, nn.Linear.forward(module, x))


def test_other_errors_and_a_sample_that_cannot_fit_are_raised():
    data = unlabelled(torch.randn(4, 4))
    with pytest.raises(RuntimeError, match="shapes"):
        outputs_of(Noting(most=1, error=RuntimeError("shapes")), data)
    with pytest.warns(RuntimeWarning), pytest.raises(torch.OutOfMemoryError):
        outputs_of(Noting(most=0, error=torch.OutOfMemoryError()), data)


@pytest.mark.parametrize("rows", [range(3, 290), [0, 2, 1, 3], range(0, 300, 2)])
def test_any_subset_comes_in_order_and_a_model_cannot_write_to_the_data(rows):
    x, rows = torch.randn(300, 4), torch.tensor(rows)
    before = x.clone()
    assert torch.equal(outputs_of(nn.ReLU(inplace=True), unlabelled(x).subset(rows)), before[rows].relu())
    assert torch.equal(x, before)


def test_scores_do_not_depend_on_the_batches():
    index = torch.arange(700)
    data = fastdg.DomainDataset(torch.randint(3, (700, 4)).float(), index % 3, index % 2)
    model = fastdg.Classifier(nn.Identity(), nn.Linear(4, 3, bias=False))
    model.head.weight.data = torch.eye(3, 4)
    assert fastdg.evaluate(model, data) == fastdg.evaluate(model, data, micro_batch=50)
