"""Each private name of PyTorch still means what fastdg takes it to. On a new torch, look here first."""

import ast
import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close

from fastdg._shared import _private as private

pytestmark = pytest.mark.not_repeated


def test_every_name_is_tested_here_and_used_in_the_package():
    source = Path(private.__file__)
    statements = ast.parse(source.read_text()).body
    names = {one.name for one in statements if isinstance(one, ast.FunctionDef)}
    targets = (target for one in statements if isinstance(one, ast.Assign) for target in one.targets)
    names |= {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    assert names - set(re.findall(r"private\.(\w+)", Path(__file__).read_text())) == set()
    package = " ".join(file.read_text() for file in source.parents[1].rglob("*.py") if file != source)
    assert names - set(re.findall(r"\w+", package)) == set()


@pytest.mark.parametrize(
    ("many", "one", "operands", "rest"),
    [
        (private.foreach_abs, "abs", 1, ()),
        (private.foreach_sign, "sign", 1, ()),
        (private.foreach_copy_, "copy_", 2, ()),
        (private.foreach_add, "add", 2, ()),
        (private.foreach_add_, "add_", 2, ()),
        (private.foreach_sub, "sub", 2, ()),
        (private.foreach_mul, "mul", 2, ()),
        (private.foreach_div, "div", 2, ()),
        (private.foreach_lerp_, "lerp_", 2, (0.25,)),
        (private.foreach_addcmul_, "addcmul_", 3, ()),
        (private.foreach_addcdiv_, "addcdiv_", 3, ()),
    ],
)
def test_an_op_on_lists_is_that_op_on_each_tensor(many, one, operands, rest):
    lists = [[torch.randn(3), torch.randn(2, 2)] for _ in range(operands)]
    expected = [getattr(first.clone(), one)(*others, *rest) for first, *others in zip(*lists, strict=True)]
    result = many(*lists, *rest)
    assert_close(lists[0] if one.endswith("_") else list(result), expected)


def test_tensors_and_nests_come_back_from_being_flattened():
    nest = {"a": torch.ones(2, 3), "b": [torch.zeros(4), "text"]}
    leaves, shape = private.tree_flatten(nest)
    assert len(private.tree_leaves(nest)) == 3 and private.tree_unflatten([1, 2, 3], shape) == {"a": 1, "b": [2, 3]}
    assert private.tree_map(len, nest) == {"a": 2, "b": [4, 4]}
    assert private.tree_map_only(torch.Tensor, len, nest) == {"a": 2, "b": [4, "text"]}
    flat = private.flatten_tensors(leaves[:2])
    assert flat.shape == (10,)
    assert_close(private.unflatten_tensors(flat, leaves[:2]), leaves[:2])


def test_assertions_gamma_draws_and_a_kept_graph():
    private.assert_async(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="astray"):
        private.assert_async(torch.tensor(False), "astray")
    draws = [private.standard_gamma(torch.full((4000,), 3.0), torch.Generator().manual_seed(0)) for _ in range(2)]
    assert torch.equal(*draws) and abs(draws[0].mean() - 3) < 0.15
    x, kept = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: kept.append(private.backward_keeps_graph()))
    for retain in (True, False):
        (2 * x).backward(retain_graph=retain)
    assert kept == [True, False]


@pytest.mark.filterwarnings("ignore")
def test_each_watcher_of_ops_is_seen():
    x, seen = torch.ones(2), []

    def look(x):
        watchers = private.is_under_torch_func(), private.is_transformed(), private.transforms()
        seen.append((*watchers, private.is_jit_tracing(), private.is_in_dispatch_mode()))
        return x.sum()

    def look_outside(x):
        with private.without_torch_func():
            look(torch.ones(1))
        return x

    look(x)
    torch.func.vmap(look_outside)(x)
    torch.func.vmap(torch.func.grad(look))(x)
    torch.func.jvp(torch.func.functionalize(look), (x,), (x,))
    with forward_ad.dual_level():
        look(x)
    torch.jit.trace(look, x, check_trace=False)
    with FakeTensorMode():
        assert isinstance(look(torch.ones(2)), private.FakeTensor)
    assert seen == [
        *[(False, False, set(), False, False)] * 2,
        (True, True, {"Vmap", "Grad"}, False, False),
        (True, True, {"Jvp", "Functionalize"}, False, False),
        (False, True, set(), False, False),
        (False, False, set(), True, False),
        (False, False, set(), False, True),
    ]


def test_kinds_of_tensor_are_told_apart_and_unwrapped():
    x, found = torch.ones(2, 3, device="cpu"), []
    bits, negated = private.dispatch_keys(x).raw_repr(), private.dispatch_keys(torch._neg_view(x)).raw_repr()
    assert negated & ~bits == private.dispatch_bits("Negative") != 0
    assert private.is_zero_tensor(torch._efficientzerotensor(2)) and not private.is_zero_tensor(x)
    assert private.is_view(x[0]) and not private.is_view(x) and not private.is_wrapped(x)
    before = private.writes_to(x)
    assert private.writes_to(x.mul_(1)) > before

    def unwrap(one):
        if private.is_functional(one):
            one[0].add_(1)
            private.apply_pending_writes(one)
        found.append((private.is_wrapped(one), private.is_batched(one), private.without_wrapper(one)))
        return one

    torch.func.vmap(unwrap)(x)
    torch.func.functionalize(unwrap)(x.clone())
    assert [(*kinds, float(bare.sum())) for *kinds, bare in found] == [(True, True, 6), (True, False, 9)]


def test_a_modules_parts_and_its_own_call():
    module, x = nn.Sequential(norm := nn.BatchNorm1d(2)), torch.randn(4, 2)
    assert isinstance(norm, private.BatchNorm) and not isinstance(nn.InstanceNorm1d(2), private.BatchNorm)
    assert all(isinstance(one, private.NormWithStatistics) for one in (norm, nn.InstanceNorm1d(2)))
    assert vars(module)[private.MODULES] == {"0": norm} and vars(norm)[private.PARAMETERS]["bias"] is norm.bias
    assert vars(norm)[private.BUFFERS]["running_mean"] is norm.running_mean
    compiled = torch.compile(norm, backend="eager")
    assert not private.is_compiled(module) and private.is_compiled(compiled)
    setattr(module, private.OWN_CALL, lambda x: "own")
    assert module(x) == "own" and private.is_compiled(module)
    assert_close(private.plain_call(module, x), copy.deepcopy(module)(x))
    assert vars(module).keys() | vars(compiled).keys() >= private.IDLE_IN_MODULES


def test_every_hook_is_found():
    module, hook = nn.Linear(1, 1), lambda *_: None
    optimizer, weight = torch.optim.SGD(module.parameters()), module.weight
    module.register_forward_pre_hook(hook), module.register_forward_hook(hook)
    optimizer.register_step_pre_hook(hook), optimizer.register_step_post_hook(hook)
    weight.register_hook(hook), weight.register_post_accumulate_grad_hook(hook)
    assert [[*map(len, private.hooks_of(one))] for one in (module, optimizer, weight)] == [[1, 1]] * 3
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    with nn.modules.module.register_module_forward_hook(hook), register_optimizer_step_pre_hook(hook):
        assert sum(hook in one.values() for one in private.global_hooks() if isinstance(one, dict)) == 2


def test_the_compilers_switches():
    double = torch.compile(lambda x: 2 * x, backend="eager")
    with private.at_most_graphs(1), private.allowing_retain_graph():
        assert not torch._functorch.config.donated_buffer
        private.mark_dynamic(x := torch.ones(3), 0)
        assert double(x).sum() + double(torch.ones(5)).sum() == 16
        with pytest.raises(Exception, match="recompile_limit"):
            double(torch.ones(2, 2))


def test_the_processors_features_and_a_packed_layer():
    assert {type(private.has_amx()), type(private.has_avx512_bfloat16())} == {bool}
    if torch.backends.mkldnn.is_available():
        x, weight, bias = torch.randn(5, 16), torch.randn(8, 16), torch.randn(8)
        assert_close(private.packed_linear(weight, bias, 64)(x), F.linear(x, weight, bias))
