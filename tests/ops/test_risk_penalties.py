import pytest
import torch
from helpers import assert_like_reference, randint, randn, value_and_grad
from hypothesis import given
from hypothesis import strategies as st

from fastdg import irm_penalty, reference, vrex_penalty
from fastdg.objectives import NO_LABEL, OBJECTIVES

UNBIASED = [False, True, "pairs"]


def batch(objective, count, width, seed=0):
    """Outputs and labels. Where the objective allows gaps there are some, and the outputs there are NaN."""
    outputs, gaps = 2 * randn(count, width, seed=seed), randint(3, count, width, seed=seed + 1) == 0
    if objective == "classification":
        return outputs, randint(width, count, seed=seed + 2)
    if objective == "regression":
        return outputs, randn(count, width, seed=seed + 2)
    if objective == "multilabel":
        return [x.masked_fill(gaps, torch.nan) for x in (outputs, randint(3, count, width, seed=seed + 2) / 2)]
    logits = 2 * randn(count, width + 1, 5, seed=seed)  # The last position is padding that the labels lack.
    logits[:, :width][gaps] = torch.nan
    return logits, randint(5, count, width, seed=seed + 2).masked_fill(gaps, NO_LABEL)


@given(
    st.sampled_from(list(OBJECTIVES)),
    st.sampled_from(UNBIASED),
    st.integers(0, 30),
    st.integers(1, 4),
    st.integers(0, 99),
)
def test_any_objective_equals_the_reference(objective, unbiased, count, width, seed):
    inputs, options = (
        (*batch(objective, count, width, seed), 7 * randint(4, count, seed=seed + 3)),
        {"unbiased": unbiased},
    )
    assert_like_reference(irm_penalty, reference.irm_penalty, *inputs, objective=objective, widen=5, **options)


@pytest.mark.parametrize("unbiased", UNBIASED)
@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("count", [3, 70])
def test_the_slopes_are_those_of_the_trainers_losses(name, unbiased, count, device):
    outputs, labels = batch(name, 150, 3)
    outputs, domains = outputs.nan_to_num().double(), randint(count, 150, seed=5)
    scale, products = torch.ones((), dtype=torch.float64, requires_grad=True), []
    losses = OBJECTIVES[name].losses(scale * outputs, labels)
    slopes = torch.stack([torch.autograd.grad(loss, scale, retain_graph=True)[0] for loss in losses])
    for own in (slopes[domains == domain] for domain in domains.unique()):
        if not unbiased:
            products.append(own.mean() ** 2)
        elif len(own) > 1:
            products.append(
                torch.combinations(own).prod(1).mean() if unbiased == "pairs" else own[::2].mean() * own[1::2].mean()
            )
    given = [x.to(device) for x in (outputs, labels, domains)]
    value = irm_penalty(*given, unbiased=unbiased, objective=name, num_domains=count)
    torch.testing.assert_close(value.cpu(), torch.stack(products).mean())


@pytest.mark.parametrize("objective", ["regression", "multilabel"])
def test_one_target_needs_no_column_and_labels_may_be_integers(objective):
    outputs, labels, domains = randn(9, 1), randint(2, 9), randint(2, 9, seed=1)
    want = irm_penalty(outputs, labels[:, None].float(), domains, objective=objective)
    assert irm_penalty(outputs[:, 0], labels, domains, objective=objective) == want
    assert irm_penalty(outputs, labels.bool(), domains, objective=objective) == want


def test_a_confident_flag_keeps_its_slope():
    inputs = torch.tensor([18.0, -18.0]), torch.tensor([1.0, 0.0]), torch.tensor([0, 1])
    assert_like_reference(irm_penalty, reference.irm_penalty, *inputs, objective="multilabel", floors=(0, 0))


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


def test_tokens_too_many_for_one_piece_equal_the_reference():
    logits, labels, domains = randn(7, 40, 9000), randint(9000, 7, 38), randint(2, 7, seed=1)
    labels[:, ::3] = -100
    assert_like_reference(irm_penalty, reference.irm_penalty, logits, labels, domains, objective="tokens")


def test_nan_gets_through():
    logits, ids = torch.tensor([[1.0, torch.nan], [0.0, 1.0]]), torch.tensor([0, 1])
    assert irm_penalty(logits, ids, ids).isnan() and vrex_penalty(logits[:, 1], ids).isnan()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cannot_pretend("torch.compile")
def test_they_compile_whole_with_changing_batch_sizes():
    def both(logits, labels, domains):
        return (
            irm_penalty(logits, labels, domains)
            + irm_penalty(logits[:, None], labels[:, None], domains, unbiased=True, objective="tokens")
            + irm_penalty(logits[:, 0], labels > 1, domains, unbiased="pairs", objective="multilabel")
            + vrex_penalty(logits[:, 0], domains, num_domains=3)
        )

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (12, 31):
        inputs = randn(count, 4), randint(4, count), randint(3, count, seed=1)
        torch.testing.assert_close(value_and_grad(compiled, *inputs), value_and_grad(both, *inputs))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: irm_penalty(randn(3), randint(2, 3), randint(2, 3)), "outputs"),
        (lambda: irm_penalty(randn(3, 2), randint(2, 3), randint(2, 3), objective="ranking"), "objective"),
        (lambda: irm_penalty(randn(3, 2), randint(2, 3), randint(2, 3), unbiased="halves"), "unbiased"),
        (lambda: irm_penalty(randn(3, 2), randn(3), randint(2, 3), objective="regression"), "one shape"),
        (lambda: irm_penalty(randn(3, 2, 4), randint(2, 3, 5), randint(2, 3), objective="tokens"), "positions"),
        (lambda: irm_penalty(randn(3, 2, 4), randint(2, 3, 2) - 1, randint(2, 3), objective="tokens"), "in range"),
        (lambda: irm_penalty(randn(3, 2), torch.arange(3), randint(2, 3)), "labels must be in range"),
        (lambda: vrex_penalty(randn(3, 2), randint(2, 3)), "losses"),
        (lambda: vrex_penalty(randn(3), torch.arange(3), num_domains=2), "num_domains"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
