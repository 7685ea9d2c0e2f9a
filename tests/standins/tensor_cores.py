"""Makes Triton's interpreter round as a GPU does, and run faster. Call `install()` before any kernel runs.

Unaided, the interpreter computes with the bits of a bfloat16 as if they were an integer, and takes every product in
full float32. Here a bfloat16 is a number, and `tl.dot` follows its `input_precision`. The order in which tensor cores
add is not imitated, and neither is `tl.sum` of bfloat16, which a kernel should take in float32.
"""

import dataclasses
from functools import cache

import numpy as np
import torch

TF32_BITS = np.uint32(0xFFFFE000)  # The sign, the exponent and ten bits of the fraction.
TF32_HALF_STEP = np.uint32(0x1000)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(values):
    """The bits of the nearest bfloat16, the even one on a tie."""
    return torch.from_numpy(np.array(values, np.float32)).bfloat16().view(torch.uint16).numpy()


def truncated_to_tf32(values):
    return (values.view(np.uint32) & TF32_BITS).view(np.float32)


def rounded_to_tf32(values):
    rounded = truncated_to_tf32(values.view(np.uint32) + TF32_HALF_STEP)
    return np.where(np.isfinite(values), rounded, values)


def float32_product(a, b, precision):
    if precision == "ieee":
        return a @ b
    if precision == "tf32":
        return truncated_to_tf32(a) @ truncated_to_tf32(b)
    if precision != "tf32x3":
        raise NotImplementedError(f"no stand-in for input_precision={precision!r}")
    a_high, b_high = rounded_to_tf32(a), rounded_to_tf32(b)
    correction = truncated_to_tf32(a - a_high) @ b_high + a_high @ truncated_to_tf32(b - b_high)
    # As in Triton's own expansion, an infinite operand must not become NaN through its remainder.
    return a_high @ b_high + np.where(np.isnan(correction), np.float32(0), correction)


def _round_as_a_gpu(interpreter):
    import triton.language as tl

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    plain_cast, plain_binary, plain_dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def is_bfloat16(value):
        return value.dtype.scalar.name == "bf16"

    def widened(value):
        return handle(from_bfloat16(value.data), tl.float32) if is_bfloat16(value) else value

    def cast(self, value, to):
        if to.scalar.is_bf16():
            return handle(to_bfloat16(widened(value).data), tl.bfloat16)
        return plain_cast(self, widened(value), to)

    def binary(self, left, right, op):
        if not is_bfloat16(left):
            return plain_binary(self, left, right, op)
        result = op(widened(left).data, widened(right).data)
        return handle(result, tl.int1) if result.dtype == np.bool_ else handle(to_bfloat16(result), tl.bfloat16)

    @np.errstate(all="ignore")  # Tensor cores pass infinities and NaN on without a word.
    def dot(self, a, b, total, precision, imprecise_sums):
        if not a.dtype.scalar.is_fp32():  # Products of 16-bit numbers are exact in float32.
            return plain_dot(self, widened(a), widened(b), total, precision, imprecise_sums)
        return handle(float32_product(a.data, b.data, precision.name.lower()) + total.data, tl.float32)

    builder.cast_impl, builder.binary_op, builder.create_dot = cast, binary, dot
    builder.get_bf16 = lambda self, value: handle(to_bfloat16([value]), tl.bfloat16)


def _skip_chores(interpreter):
    """Two chores take over half the interpreter's time and change no result: it patches the language anew at every
    call of a device function, and it computes overflow checks that it asserts only when debugging."""
    patch, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def run_afresh(*args, **options):
        patched.clear()
        return run(*args, **options)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run_afresh
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _remember_types(interpreter):
    """Every operation builds its result's block type and a table of NumPy dtypes anew, though there are few."""
    import triton.language as tl

    build, look_up, block_types, numpy_types = tl.block_type.__init__, interpreter._get_np_dtype, {}, {}

    def build_once(self, element_ty, shape):
        key = element_ty.name, *map(int, shape)
        if key not in block_types:
            build(self, element_ty, shape)
            block_types[key] = dict(vars(self))
        vars(self).update(block_types[key])

    def look_up_once(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = look_up(dtype)
        return numpy_types[dtype.name]

    tl.block_type.__init__, interpreter._get_np_dtype = build_once, look_up_once


@cache
def install():
    """Change the interpreter for the rest of this process. A second call does nothing."""
    import triton
    from triton.runtime import interpreter

    from fastdg.kernels import _launch

    if not triton.knobs.runtime.interpret:
        raise RuntimeError("set TRITON_INTERPRET=1 before Triton is imported")
    _round_as_a_gpu(interpreter)
    _skip_chores(interpreter)
    _remember_types(interpreter)
    _launch.INTERPRETING = False  # The launchers need no longer keep bfloat16 from the interpreter.
