"""The attention that a frozen backbone uses in bfloat16 on a CPU."""

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from fastdg.encoding import attention
from fastdg.encoding.attention import CpuAttention
from fastdg.encoding.fast_copy import FastCopy, Route
from fastdg.models.huggingface import ImageNetwork

pytestmark = [pytest.mark.sampled, pytest.mark.not_repeated]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fused, self.largest = 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.fused += "flash_attention" in str(function)
        self.largest = max(self.largest, out.numel() if torch.is_tensor(out) else 0)
        return out


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, 0),
        ({"scale": 0.7, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}, 0),
        ({"is_causal": True}, 1),
        ({"attn_mask": torch.ones(6, 7, dtype=torch.bool).triu()}, 1),
    ],
)
def test_it_is_the_same_attention(monkeypatch, options, fused):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 300 // torch.get_num_threads())  # two samples of the five
    inputs = [torch.randn(5, 3, tokens, 4, dtype=torch.float64) for tokens in (6, 7, 7)]
    with Calls() as calls, CpuAttention():
        found = functional.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(found, functional.scaled_dot_product_attention(*inputs, **options))
    assert calls.fused == fused


def test_a_long_sequence_never_stores_its_scores(monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 100)
    with Calls() as calls, CpuAttention():
        functional.scaled_dot_product_attention(*torch.randn(3, 1, 1, 11, 4))
    assert calls.fused == 1


def test_keys_with_a_large_offset_keep_their_precision():
    queries, keys, values = torch.randn(3, 2, 2, 32, 16)
    rounded = [x.bfloat16() for x in (queries, keys + 40, values)]
    exact = functional.scaled_dot_product_attention(*(x.double() for x in rounded))
    with CpuAttention():
        found = functional.scaled_dot_product_attention(*rounded)
    assert (found - exact).norm() < 0.01 * exact.norm()


def test_siglip_keeps_its_features_and_copies_no_weights_for_each_token():
    width, tokens, notes = 32, 16, []
    config = transformers.SiglipVisionConfig(
        hidden_size=width, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=4
    )
    network = ImageNetwork(transformers.SiglipVisionModel(config), [0, 1, 2]).eval().requires_grad_(False)
    engine, x = FastCopy(torch.device("cpu"), [Route("bfloat16", torch.bfloat16)]), torch.randn(2, 3, 16, 16)
    engine(network, x, 2, notes)  # the checked batch
    with Calls() as calls:
        found = engine(network, x, 2, notes)
    assert not notes and (found - network(x)).norm() < 0.03 * found.norm()
    assert not calls.fused and calls.largest < tokens * width * width
