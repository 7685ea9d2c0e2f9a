from collections import UserDict

import numpy as np
import pytest
import torch
from steps import around_steps
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

from fastdg import ERM, Classifier, DomainDataset, evaluate, fit

WORDS = ["ab"[i % 2] * (1 + i % 5) for i in range(160)]
LABELS, DOMAINS = np.arange(160) % 2, np.arange(160) // 80


def tokens(words):
    return [torch.tensor([ord(letter) - 96 for letter in word]) for word in words]


def padded(words):
    return pad_sequence(tokens(words), batch_first=True)


class Encoding(UserDict):
    """As a Hugging Face tokeniser's."""

    @property
    def ids(self):
        return self["ids"]


class Graphs:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graphs(self.nodes.to(device))


def as_tuple(words):
    return padded(words), torch.ones(len(words))


def as_mapping(words):
    return Encoding(ids=padded(words))


def as_object(words):
    return Graphs(padded(words))


def as_packed(words):
    return pack_sequence(tokens(words), enforce_sorted=False)


IDS_IN = {
    padded: lambda x: x,
    as_tuple: lambda x: x[0] * x[1][:, None].long(),
    as_mapping: lambda x: x.ids,
    as_object: lambda x: x.nodes,
    as_packed: lambda x: pad_packed_sequence(x, batch_first=True)[0],
    list: padded,
}


class Letters(nn.Embedding):
    def __init__(self, collate):
        super().__init__(3, 4, padding_idx=0)
        self.collate = collate

    def forward(self, x):
        ids = IDS_IN[self.collate](x)
        return super().forward(ids.to(self.weight.device) if self.collate is list else ids)


class Pooled(nn.Linear):
    def forward(self, x):
        return super().forward(x.sum(1))


@pytest.mark.parametrize("collate", IDS_IN)
def test_any_batch_reaches_the_model_with_workers_or_without(collate, device, tmp_path, request):
    if collate is as_packed and request.config.getoption("--pretend-cuda"):
        pytest.skip("the pretend GPU has no packed sequences")
    data, histories = DomainDataset(WORDS, LABELS, DOMAINS, collate=collate), []
    data = data.subset(torch.tensor([len(word) for word in WORDS]).argsort())  # Evaluation's batches differ in width.
    for workers, out in ((0, tmp_path), (1, None)):
        torch.manual_seed(0)
        model = Classifier(Letters(collate), Pooled(4, 2))
        histories.append(
            fit(model, data, ERM(), 2, lr=0.1, batch_size=32, val=data, device=device, workers=workers, out=out)
        )
    assert histories[0] == histories[1] and evaluate(model, data)["accuracy"] == 1


@pytest.mark.parametrize("collate", [as_tuple, as_mapping, as_object])
def test_a_collated_batch_is_moved_to_the_gpu(collate, counted):
    model, devices = Classifier(Letters(collate), Pooled(4, 2)), set()
    model.featurizer.register_forward_pre_hook(lambda _, x: devices.add(IDS_IN[collate](*x).device.type))
    fit(model, DomainDataset(WORDS, LABELS, DOMAINS, collate=collate), ERM(), 1, workers=1)
    assert devices == {"cuda"}


def test_a_shuffled_column_of_pandas_is_read_by_position():
    column = pytest.importorskip("pandas").Series(WORDS, index=range(159, -1, -1))
    assert DomainDataset(column, LABELS, DOMAINS, collate=padded).x[0] == WORDS[0]


@pytest.mark.parametrize("x", [WORDS, np.array(WORDS), tokens(WORDS)])
def test_strings_and_ragged_inputs_ask_for_a_collate(x):
    with pytest.raises((TypeError, ValueError), match="collate"):
        fit(Classifier(Letters(padded), Pooled(4, 2)), DomainDataset(x, LABELS, DOMAINS), ERM())


def test_tagging_ragged_inputs_learns_and_resumes_bit_for_bit(tmp_path):
    words = ["abbab"[i % 3 : 3 + i % 4] for i in range(60)]
    labels = [[-100, *(int(letter == "b") for letter in word[1:])] for word in words]
    data = DomainDataset(words, labels, np.arange(60) % 2, objective="tokens", collate=padded)

    def train(name):
        torch.manual_seed(0)
        model = Classifier(nn.Sequential(Letters(padded), nn.Dropout(0.1)), nn.Linear(4, 2))
        options = {"lr": 0.1, "batch_size": 8, "device": "cpu", "resume": True, "checkpoint_minutes": 0}
        return fit(model, data, ERM(), 3, select="worst_domain_accuracy", out=tmp_path / name, **options), model

    def stop_in_the_second_epoch(take_step, stage, step):
        if step == 10:
            raise KeyboardInterrupt
        take_step()

    with around_steps(stop_in_the_second_epoch), pytest.raises(KeyboardInterrupt):
        train("cut")
    (history, whole), (resumed, model) = train("whole"), train("cut")
    assert resumed == history and evaluate(model, data)["accuracy"] == 1
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
