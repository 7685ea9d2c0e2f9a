"""The interpreter's stand-in for tensor cores rounds as they do, and the launchers give it their real dtypes."""

from functools import partial

import pytest
import torch
from helpers import assert_like_reference, randint, randn
from torch.backends.cuda import matmul

import fastdg
from fastdg import reference

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
if not triton.knobs.runtime.interpret:
    pytest.skip("a GPU has tensor cores of its own", allow_module_level=True)


@triton.jit
def multiply(a, b, out, PRECISION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))


@triton.jit
def add_in_bfloat16(a, b, out):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(a + at).to(tl.bfloat16) + tl.load(b + at).to(tl.bfloat16))


def product(a, b, precision):
    out = torch.empty(16, 16)
    multiply[(1,)](a, b, out, precision)
    return out


@pytest.mark.parametrize(
    ("precision", "kept"), [("tf32", 2**-10), ("tf32x3", 2**-10 + 2**-12), ("ieee", 2**-10 + 2**-12 + 2**-23)]
)
def test_float32_products_keep_the_bits_of_their_precision(precision, kept):
    a = torch.full((16, 16), 1 + 2**-10 + 2**-12 + 2**-23)
    assert product(a, torch.eye(16), precision).unique().tolist() == [1 + kept]


def test_bfloat16_is_a_number_that_rounds_to_even():
    a, b, out = randn(16, 16), randn(16, 16, seed=1), torch.empty(16, 16, dtype=torch.bfloat16)
    a[0, :3], b[0, :3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf]), 0
    add_in_bfloat16[(1,)](a, b, out)
    assert torch.equal(out, a.bfloat16() + b.bfloat16())
    b = b.bfloat16()
    torch.testing.assert_close(product(b, b, "tf32"), b.float() @ b.float())


@pytest.mark.parametrize("kind", ["bfloat16", "TF32"])
@pytest.mark.parametrize(
    ("op", "shape"), [("match_infonce", (20, 3, 19)), ("infonce", (40, 300)), ("coral", (90, 9)), ("coral", (30, 200))]
)
def test_losses_on_tensor_cores_are_near_the_reference(monkeypatch, request, op, shape, kind):
    from triton.runtime.interpreter import InterpreterBuilder

    seen, dot = set(), InterpreterBuilder.create_dot

    def watched(self, a, b, total, precision, *rest):
        seen.add({"bf16": "bfloat16", "fp16": "float16"}.get(a.dtype.scalar.name, precision.name))
        return dot(self, a, b, total, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", watched)
    x, ids = randn(*shape), randint(3, shape[0])
    if kind == "TF32":
        request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
        matmul.fp32_precision = "tf32"
    else:
        x = x.bfloat16()
    widen = 5 if kind == "TF32" else 30
    assert_like_reference(getattr(fastdg, op), getattr(reference, op), x, ids, backend="triton", widen=widen)
    gram_form = shape == (30, 200)  # It cancels, so it keeps float32's products.
    assert seen == {"float16" if op != "coral" else "TF32x3" if gram_form and kind == "bfloat16" else kind}
