import pytest
import torch
from helpers import assert_like_reference, randint, randn, value_and_grad
from hypothesis import given
from hypothesis import strategies as st

from fastdg import irm_penalty, reference, vrex_penalty


@given(
    st.integers(0, 40), st.integers(1, 9), st.sampled_from([0.1, 1, 30]), st.sampled_from([0, 100]), st.integers(0, 99)
)
def test_any_batch_equals_the_reference(count, classes, spread, offset, seed):
    logits, labels = spread * randn(count, classes, seed=seed) + offset, randint(classes, count, seed=seed + 1)
    domains = 1000 * randint(4, count, seed=seed + 2) - 5
    assert_like_reference(irm_penalty, reference.irm_penalty, logits, labels, domains)
    assert_like_reference(vrex_penalty, reference.vrex_penalty, logits[:, 0], domains)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_under_autocast(dtype, device):
    logits, labels, domains = (5 * randn(300, 4)).to(device, dtype), randint(4, 300), randint(3, 300, seed=1)
    with torch.autocast(device.type, dtype):
        assert_like_reference(irm_penalty, reference.irm_penalty, logits, labels, domains, widen=5, num_domains=5)
        assert_like_reference(vrex_penalty, reference.vrex_penalty, logits[:, 0], domains, widen=5, num_domains=5)


def test_a_class_that_is_masked_with_minus_infinity_takes_no_part():
    logits, labels, domains = randn(9, 3), randint(2, 9), randint(2, 9, seed=1)
    value, grad = value_and_grad(irm_penalty, logits.index_fill(1, torch.tensor([2]), -torch.inf), labels, domains)
    torch.testing.assert_close((value, grad[:, :2]), value_and_grad(irm_penalty, logits[:, :2], labels, domains))


def test_nan_gets_through():
    logits, ids = torch.tensor([[1.0, torch.nan], [0.0, 1.0]]), torch.tensor([0, 1])
    assert irm_penalty(logits, ids, ids).isnan() and vrex_penalty(logits[:, 1], ids).isnan()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cannot_pretend("torch.compile")
def test_they_compile_whole_with_changing_batch_sizes():
    def both(logits, labels, domains):
        return irm_penalty(logits, labels, domains) + vrex_penalty(logits[:, 0], domains, num_domains=3)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (12, 31):
        inputs = randn(count, 4), randint(4, count), randint(3, count, seed=1)
        torch.testing.assert_close(value_and_grad(compiled, *inputs), value_and_grad(both, *inputs))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: irm_penalty(randn(3), randint(2, 3), randint(2, 3)), "logits"),
        (lambda: irm_penalty(randn(3, 2), torch.arange(3), randint(2, 3)), "labels must be in range"),
        (lambda: vrex_penalty(randn(3, 2), randint(2, 3)), "losses"),
        (lambda: vrex_penalty(randn(3), torch.arange(3), num_domains=2), "num_domains"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
