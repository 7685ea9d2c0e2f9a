"""Tensors that do not hold their values at their address, and PyTorch's transforms."""

import inspect
import json
import subprocess
import sys

import pytest
import torch
from helpers import HANG, assert_near, randint, randn
from ops import tensor_kinds
from torch import func
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fastdg
from fastdg import reference
from fastdg._shared import _native

SHAPED_BY_VALUES = {"match_nearest", "match_balanced", "match_random", "match_objects", "MatchedRows", "neighbours"}


def may_be_refused(op, kind, argument):
    if kind in tensor_kinds.UNREADABLE or kind in ("jvp", "dual"):
        return True
    if op == "mix_gather, into out":
        return kind == "vmap" or (argument == "out" and "DTensor" in kind)
    return op in SHAPED_BY_VALUES and kind in ("meta", "vmap", "jit_trace")


@pytest.fixture(scope="module")
def outcomes():
    child = subprocess.run([sys.executable, tensor_kinds.__file__], capture_output=True, text=True, timeout=HANG)
    lines = [json.loads(line) for line in child.stdout.splitlines()]
    assert child.returncode == 0, (lines[-1:], child.stderr)
    return {(op, kind, argument): outcome for op, kind, argument, outcome in lines}


@pytest.mark.parametrize("op", tensor_kinds.OPS)
def test_every_kind_of_tensor_gives_the_right_answer_or_is_named_as_unsupported(op, outcomes):
    own = {key: outcome for key, outcome in outcomes.items() if key[0] == op and outcome != "inapplicable"}
    wrong = {key: how for key, how in own.items() if how != "right" and not (how == "refused" and may_be_refused(*key))}
    assert not wrong
    assert {kind for _, kind, _ in own} >= {*tensor_kinds.READABLE, "sparse", "functionalize", "vmap", "grad"}


def test_every_public_op_is_tried():
    packages = ("fastdg.losses", "fastdg.matching", "fastdg.mixing")
    public = {name: getattr(fastdg, name) for name in fastdg.__all__}
    ops = {name for name, op in public.items() if inspect.isfunction(op) and op.__module__.startswith(packages)}
    assert "coral" in ops and ops <= set(tensor_kinds.OPS)


@pytest.mark.parametrize("make", [tensor_kinds.Wrapper, tensor_kinds.negated_view])
def test_no_address_is_given_for_a_tensor_that_does_not_hold_its_values(make):
    for describe in (_native.address, _native.rows):
        with pytest.raises(TypeError, match="its memory is not its values"):
            describe(make(randn(3, 2)))


def test_a_search_refuses_the_fake_results_of_real_tensors():
    arguments = randn(9, 2), randint(2, 9), randint(2, 9, seed=1)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="features has no values"):
        fastdg.match_nearest(*arguments)


def test_the_imaginary_part_of_a_conjugate_has_the_right_gradient():
    z, labels = torch.complex(randn(9, 4), randn(9, 4, seed=1)).requires_grad_(), randint(2, 9)
    got, want = (torch.autograd.grad(f(z.conj().imag, labels), z)[0] for f in (fastdg.infonce, reference.infonce))
    torch.testing.assert_close(got, want)


def test_grad_sees_through_vmap():
    x, domains = randn(3, 9, 4), randint(2, 9)

    def gradient(loss):
        return func.grad(lambda x: func.vmap(loss, (0, None))(x, domains).sum())(x)

    want = torch.stack([func.grad(reference.coral)(sample, domains) for sample in x])
    assert_near(gradient(fastdg.coral), want, 1e-3)
    lam, first = torch.rand(2, 9), torch.arange(9)
    with pytest.raises(NotImplementedError, match="gradient in lam"):
        func.grad(lambda lam: func.vmap(fastdg.mix_gather, (None, None, None, 0))(x[0], first, domains, lam).sum())(lam)


@pytest.mark.parametrize(
    ("outer", "words"),
    [(func.jacrev, "second derivative"), (func.jacfwd, "forward-mode"), (func.functionalize, "functionalize")],
)
def test_no_transform_of_a_gradient_is_silently_zero(outer, words):
    with pytest.raises(RuntimeError, match=words):
        outer(func.grad(fastdg.coral))(randn(9, 4), randint(2, 9))


def test_a_graph_that_holds_no_gradient_says_so():
    x, domains = randn(9, 4), randint(2, 9)
    graph = make_fx(lambda x: fastdg.coral(x, domains))(x)
    with pytest.raises(RuntimeError, match="trace it on features that require a gradient"):
        graph(x.requires_grad_()).backward()
