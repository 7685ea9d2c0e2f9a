import pytest
import torch
from helpers import randn

from fastdg import grad_reverse


@pytest.mark.parametrize("scale", [0.25, torch.tensor(0.25, dtype=torch.float64, requires_grad=True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_identity_forward_and_reversed_backward(device, scale, dtype):
    x = randn(3, 2, 5).to(device, dtype).requires_grad_()
    before, y = x.detach().clone(), grad_reverse(x, scale)
    assert torch.equal(y, x)
    y.relu_().sum().backward()
    assert torch.equal(x.grad, -0.25 * (x > 0).to(dtype)) and torch.equal(x, before)


def test_second_derivative():
    x = torch.tensor(3.0, requires_grad=True)
    (first,) = torch.autograd.grad(grad_reverse(x, 2) ** 2, x, create_graph=True)
    assert first == -12 and torch.autograd.grad(first, x)[0] == 8


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.cannot_pretend("torch.compile")
def test_compiles_with_a_changing_scale(kind):
    torch.compiler.reset()
    compiled = torch.compile(grad_reverse, fullgraph=True, backend="aot_eager")
    for step in range(12):  # More values than torch would recompile for.
        x = torch.ones(2 + step, requires_grad=True)
        compiled(x, kind(step / 4)).sum().backward()
        assert (x.grad == -step / 4).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"scale .*\[2\]"):
        grad_reverse(torch.ones(2), torch.ones(2))
    with pytest.raises(TypeError, match=r"scale .*str"):
        grad_reverse(torch.ones(2), "1")
    with pytest.raises(TypeError, match=r"x .*int64"):
        grad_reverse(torch.arange(2))
