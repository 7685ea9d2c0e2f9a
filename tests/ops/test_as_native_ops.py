"""Every loss in the table of `fastdg check` behaves as one of PyTorch's own."""

import pytest
import torch
from helpers import assert_near, need, randint, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdg
from fastdg._shared._cases import CASES, backends_of

LOSSES = ["match_infonce", "infonce", "supcon", "mmd", "coral", "match_distance"]
each_loss = pytest.mark.parametrize("name", LOSSES)
each_pair = pytest.mark.parametrize(("name", "backend"), [(n, b) for n in LOSSES for b in backends_of(n)])


def problem(name, device, backend="torch", rows=12, width=5):
    """Features, and the loss as a function of them."""
    arguments = CASES[name].arguments(width, need(backend, device))
    arguments = {k: v[:rows].clone() if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}
    x = arguments.pop(next(iter(arguments))).requires_grad_()
    options = {"backend": backend} if len(backends_of(name)) > 1 else {}
    return x, lambda x: CASES[name].op(x, **arguments, **options), lambda x: CASES[name].reference(x, **arguments)


@pytest.mark.parametrize("backend", ["native", "triton", "torch"])
@pytest.mark.parametrize("case", ["matched", "flat", "coral"])
@pytest.mark.cannot_pretend("torch.compile")
def test_opcheck(backend, device, case):
    device = need(backend, device)
    ids, x = randint(3, 12).to(device), randn(12, 2, 5).to(device)
    x = (x if case == "matched" else x[:, 0].clone()).requires_grad_()
    op, rest = (
        (torch.ops.fastdg.coral, (ids, None, True, None, backend))
        if case == "coral"
        else (torch.ops.fastdg.contrast, (0.1, ids, None, None, "infonce", True, None, backend, None))
    )
    assert set(torch.library.opcheck(op, (x, True, *rest)).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(op, (x.detach(), False, *rest)).values()) == {"SUCCESS"}


@each_loss
@pytest.mark.not_repeated
def test_gradcheck(name, device):
    x, loss, _ = problem(name, device)
    assert torch.autograd.gradcheck(loss, x.detach().double().requires_grad_())


@each_pair
def test_accumulation_and_retained_graph(name, backend, device):
    x, loss, reference = problem(name, device, backend)
    value = loss(x)
    value.backward(retain_graph=True)
    (2 * value).backward()
    loss(x).backward()
    assert_near(x.grad, 4 * torch.autograd.grad(reference(x.double()), x)[0], 1e-3)


@each_loss
def test_checkpointing_and_batched_gradients(name, device):
    x, loss, reference = problem(name, device)
    (want,) = torch.autograd.grad(reference(x.double()), x)
    assert_near(torch.autograd.grad(3 * checkpoint(loss, x, use_reentrant=False), x)[0], 3 * want, 1e-3)
    (both,) = torch.autograd.grad(loss(x), x, x.new_tensor([1, 2]), is_grads_batched=True)
    assert_near(both, torch.stack([want, 2 * want]), 1e-3)


@each_pair
def test_result_can_be_changed_in_place(name, backend, device):
    x, loss, reference = problem(name, device, backend)
    value = loss(x)
    value *= 3
    assert_near(torch.autograd.grad(value, x)[0], 3 * torch.autograd.grad(reference(x.double()), x)[0], 1e-3)


@each_pair
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_is_computed_where_none_is_wanted(name, backend, device, mode, monkeypatch):
    x, loss, reference = problem(name, device, backend)
    allocated, new_empty = [], torch.Tensor.new_empty

    def watched(*args, **options):
        allocated.append(made := new_empty(*args, **options))
        return made

    monkeypatch.setattr(torch.Tensor, "new_empty", watched)
    with mode():
        value = loss(x)
    without = sum(made.nbytes for made in allocated)
    assert not value.requires_grad
    if backend != "torch":  # That allocates in other ways too.
        allocated.clear()
        loss(x).backward()
        assert sum(made.nbytes for made in allocated) >= without + x.nbytes
    assert_near(value, reference(x.detach().double()), 1e-4)


@each_loss
def test_second_derivatives_are_right_or_raise(name, device):
    x, loss, reference = problem(name, device)

    def second(f):
        (first,) = torch.autograd.grad(f(x), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    if name == "match_distance":  # on its PyTorch path
        assert_near(second(loss), second(reference), 1e-3)
    else:
        with pytest.raises(RuntimeError, match="second derivative"):
            second(loss)


@each_pair
def test_autocast_with_a_gradient_scaler(name, backend, device):
    x, loss, reference = problem(name, device, backend)
    layer, scaler = nn.Linear(5, 5).to(x.device), torch.amp.GradScaler(x.device.type, init_scale=16)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    (want,) = torch.autograd.grad(reference(layer(x.half().float())), layer.weight)

    def step(inputs):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16):
            value = loss(layer(inputs))
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()

    step(x)
    assert scaler.get_scale() == 16
    assert_near(layer.weight.grad, want, 2e-2)
    step(x * 1e6)  # It overflows float16, and the scaler must notice.
    assert scaler.get_scale() == 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cannot_pretend("torch.compile")
def test_compiles_whole_with_changing_batch_sizes(device):
    modules = fastdg.MatchInfoNCELoss(), fastdg.InfoNCELoss(), fastdg.CORALLoss(), fastdg.CORALLoss(3)

    def total(x, labels, domains):
        x = fastdg.grad_reverse(x, 0.5)
        flat = modules[1](x[:, 0], labels, domains) + modules[2](x[:, 1], domains) + modules[3](x[:, 1], domains)
        return modules[0](x, labels) + fastdg.match_distance(x) + flat

    torch.compiler.reset()
    compiled = torch.compile(total, fullgraph=True, dynamic=True)
    for stance, rows in (("default", 12), ("fail_on_recompile", 31), ("fail_on_recompile", 20)):
        x = randn(rows, 2, 5).to(device).requires_grad_()
        ids = randint(3, rows).to(device), randint(3, rows, seed=1).to(device)
        with torch.compiler.set_stance(stance):
            got = compiled(x, *ids)
        want = total(x, *ids)
        torch.testing.assert_close((got, *torch.autograd.grad(got, x)), (want, *torch.autograd.grad(want, x)))


@each_pair
@pytest.mark.not_repeated
def test_training_follows_the_reference(name, backend, device):
    x, loss, reference = problem(name, device, backend, rows=24, width=9)

    def run(f):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(9, 16), nn.Tanh(), nn.Linear(16, 7)).to(x.device)
        optimizer, values = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9), []
        for _ in range(8 if backend == "triton" else 30):
            optimizer.zero_grad()
            (value := f(net(x))).backward()
            optimizer.step()
            values.append(value.detach())
        return torch.stack(values), nn.utils.parameters_to_vector(net.parameters()).detach()

    (values, weights), (true_values, true_weights) = run(loss), run(reference)
    assert values[-1] < values[0]
    assert_near(values, true_values, 1e-4)
    assert_near(weights, true_weights, 1e-4)


@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("rows", [12, 4100])
def test_a_half_gradient_is_scaled_and_cast_in_one_pass(rows, retain_graph):
    x, domains = randn(rows, 70).half().requires_grad_(), randint(3, rows)
    exact = x.detach().float().requires_grad_()
    (want,) = torch.autograd.grad(fastdg.coral(exact, domains, backend="torch"), exact)
    loss, scale = fastdg.coral(x, domains, backend="torch"), torch.tensor(60000.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        (got,) = torch.autograd.grad(loss, x, scale, retain_graph=retain_graph)
    own = [event for event in profile.events() if event.cpu_parent and event.cpu_parent.name == "DirectBackward"]
    passes = [event for event in own if event.name in ("aten::mul", "aten::mul_", "aten::to", "aten::copy_")]
    assert sum(torch.Size(event.input_shapes[0]).numel() for event in passes) == x.numel()
    assert torch.equal(got, (want * scale).half())  # Unscaled, the tall batch's gradient would vanish in float16.
