"""Passes every kind of tensor in every tensor argument of every public op. test_tensor_kinds.py runs it as a program.

The property is that a call gives the value and the gradient that ordinary tensors give, or says what is unsupported.
It prints a line before each call and a line after, so that a crash can be traced to its call.
"""

import inspect
import json
import random
import re
import warnings
from functools import cached_property, partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, func, nn
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.utils._pytree import tree_map_only

import fastdg
from fastdg._shared import _backends
from fastdg._shared._cases import CASES, OpCase, backends_of

WIDTH = 101
COMBINATIONS = 12  # For each op: calls with a random kind in every argument at once.
GENERATOR = torch.Generator()


def seeded():
    return GENERATOR.manual_seed(0)


class Inapplicable(Exception):
    """This argument cannot be of this kind."""


class Subclass(Tensor):
    pass


class Wrapper(Tensor):
    """It has no memory of its own, and hands every op on to the tensor inside."""

    @staticmethod
    def __new__(cls, inner):
        outer = Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        outer.inner = inner
        return outer

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(Tensor, cls, op(*args, **kwargs))


def require(condition):
    if not condition:
        raise Inapplicable


def negated_view(x):
    require(x.dtype != torch.bool)
    return torch._neg_view(-x)


def with_gaps(x):
    return torch.stack([torch.zeros_like(x), x], -1)[..., 1]


def made_in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


def distributed(placement, x):
    require(x.dim() > 0)
    return DTensor.from_local(x, init_device_mesh("cpu", (1,)), [placement])


def escaped(transform, x):
    kept = []
    transform(lambda _, x: kept.append(x) or torch.zeros(()))(torch.zeros(()), x)
    return kept[0]


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


def one_byte_short(x):
    x.untyped_storage().resize_(x.untyped_storage().nbytes() - 1)
    return x


def compressed(x):
    require(x.dim() == 2)
    return x.to_sparse_csr()


def opaque(x):
    require(x.dtype == torch.float32 and x.dim() > 0 and torch.backends.mkldnn.is_available())
    return x.to_mkldnn()


def nested(layout, x):
    require(x.dim() > 0)
    return torch.nested.nested_tensor([x, x[:1]], layout=layout)


# Each makes, from an ordinary tensor, another kind with the same values.
READABLE = {
    "parameter": partial(nn.Parameter, requires_grad=False),
    "strided": with_gaps,
    "inference": made_in_inference_mode,
    "negated view": negated_view,
    "subclass": lambda x: x.as_subclass(Subclass),
    "wrapper": Wrapper,
    "collective's result": AsyncCollectiveTensor,
    "replicated DTensor": partial(distributed, Replicate()),
    "sharded DTensor": partial(distributed, Shard(0)),
    "left by grad": partial(escaped, func.grad),
    "left by functionalize": partial(escaped, func.functionalize),
}
UNREADABLE = {
    "sparse": lambda x: x.to_sparse(),
    "compressed": compressed,
    "mkldnn": opaque,
    "nested": partial(nested, torch.strided),
    "jagged": partial(nested, torch.jagged),
    "freed": freed,
    "shrunk": lambda x: one_byte_short(x.clone()),
    "strided and shrunk": lambda x: one_byte_short(with_gaps(x)),
}


def other_values(x):
    """As valid as `x`."""
    return x.flip(0).roll(1, 0) if x.dim() else x / 2


def plain(x):
    if torch._is_functional_tensor(x):
        torch._sync(x)
        x = torch._from_functional_tensor(x)
    return torch.tensor(x.inner.tolist() if isinstance(x, Wrapper) else x.tolist(), dtype=x.dtype).view(x.shape)


same_luck_vmap = partial(func.vmap, randomness="same")


class Call:
    """One op with its arguments. Each method tries a way of passing the argument `name`, and asserts the answer."""

    def __init__(self, case, backend="auto"):
        self.case, self.arguments = case, case.arguments(WIDTH)
        self.tensors = [name for name, value in self.arguments.items() if isinstance(value, Tensor)]
        self.data, self.options = self.tensors[0], {} if backend == "auto" else {"backend": backend}

    def run(self, **changes):
        return self.case.op(**self.arguments | changes, **self.options)

    def of(self, name):
        return lambda x: self.run(**{name: x})

    def answer(self, run, data):
        """The value of `run(data)`, and its gradient if there can be one."""
        if not self.case.differentiable or data.is_inference() or data._is_zerotensor():
            return [plain(run(data))]
        data = data.detach().requires_grad_()
        value = run(data)
        (gradient,) = torch.autograd.grad(value.square().sum(), data)
        return [plain(value), plain(gradient.full_tensor() if isinstance(gradient, DTensor) else gradient)]

    @cached_property
    def usual(self):
        return self.given({})

    def check(self, got, **changes):
        want = self.given(changes) if changes else self.usual
        torch.testing.assert_close(got, want[: len(got)], rtol=1e-3, atol=1e-5 * float(want[-1].abs().max()))

    def given(self, changes):
        return self.answer(lambda x: self.run(**changes | {self.data: x}), (self.arguments | changes)[self.data])

    def as_kinds(self, kinds):
        changes = {name: READABLE[kind](self.arguments[name].clone()) for name, kind in kinds.items()}
        self.check([plain(self.run(**changes))])
        if not any(kinds[name] == "inference" for name in kinds):  # Autograd refuses to save those.
            self.check(self.given(changes))

    def unreadable(self, name, kind):
        self.run(**{name: UNREADABLE[kind](self.arguments[name])})
        raise AssertionError("it was accepted")

    def lazy_zeros(self, name):
        require(name != "out")  # They cannot be written to.
        x = self.arguments[name]
        got = self.given({name: torch._efficientzerotensor(x.shape, dtype=x.dtype)})
        self.check(got, **{name: torch.zeros_like(x)})

    def meta(self, name):
        require(name == self.data)
        got = self.run(**{name: self.arguments[name].to("meta") for name in self.tensors})
        assert got.is_meta and got.shape == self.run().shape

    def through(self, transform, name):
        """`transform` maps a function of the data and the argument `name` to one that must do the same."""

        def run(data, x):
            return self.run(**{name: x} | {self.data: data})

        changed = transform(run)
        self.check(self.answer(lambda data: changed(data, self.arguments[name]), self.arguments[self.data]))

    def examples(self, name):
        return other_values(self.arguments[self.data]), other_values(self.arguments[name])

    def functionalize(self, name):
        self.through(func.functionalize, name)

    def vmap(self, name):
        def batched(run, data, x):
            if name == self.data:
                return same_luck_vmap(lambda data: run(data, x))(torch.stack([other_values(data), data]))[1]
            return same_luck_vmap(partial(run, data))(torch.stack([other_values(x), x]))[1]

        self.through(lambda run: partial(batched, run), name)

    def jit_trace(self, name):
        def traced(run):
            graph = torch.jit.trace(run, self.examples(name), check_trace=False)
            seeded()  # The graph holds the generator, but not its seeding.
            return graph

        self.through(traced, name)

    def export(self, name):
        require(name == self.data and self.case.differentiable)

        def exported(run):
            module = type("Op", (nn.Module,), {"forward": lambda _, data, x: run(data, x)})()
            try:
                return torch.export.export(module, self.examples(name)).module()
            except NotImplementedError as error:
                require("torch._C.Generator" not in str(error))  # torch 2.11 exports no op that is given a generator.
                raise

        self.through(exported, name)

    def grad(self, name):
        """The transform wraps both the data and the argument `name`."""

        def loss(data, x):
            value = self.run(**{name: x} | {self.data: data})
            return value.square().sum(), value

        data, x = self.arguments[self.data], self.arguments[name]
        if self.case.differentiable:
            self.check(list(func.grad(loss, has_aux=True)(data, x))[::-1])
        else:
            self.check([func.grad(lambda w, *rest: (w, loss(*rest)[1]), has_aux=True)(torch.ones(()), data, x)[1]])

    def vmap_of_grad(self, name):
        require(name == self.data and self.case.differentiable)
        data, gradient = self.arguments[name], func.grad(lambda x: self.of(name)(x).square().sum())
        self.check([self.run(), same_luck_vmap(gradient)(torch.stack([other_values(data), data]))[1]])

    def check_tangent(self, name, push):
        x = self.arguments[name]
        require(self.case.differentiable and x.is_floating_point())
        require(name == self.data or self.case.op is not fastdg.grad_reverse)  # Its scale counts as a constant.
        value, tangent = push(self.of(name), x, other_values(x))
        assert name == self.data and tangent is not None, "the tangent was dropped"
        want = (self.usual[1] * other_values(x)).sum()
        torch.testing.assert_close((2 * value * tangent).sum(), want, rtol=1e-2, atol=1e-4)

    def jvp(self, name):
        self.check_tangent(name, lambda run, x, tangent: func.jvp(run, (x,), (tangent,)))

    def dual(self, name):
        def push(run, x, tangent):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(run(forward_ad.make_dual(x, tangent)))

        self.check_tangent(name, push)


WAYS = ("lazy_zeros", "meta", "functionalize", "vmap", "jit_trace", "export", "grad", "vmap_of_grad", "jvp", "dual")


def ids(*names):
    return {name: torch.randint(3, (12,)) for name in names}


def mixed(module, x, **rest):
    return torch.cat(module(2.0, num_classes=3, generator=seeded())(x, **rest), 1)


def into(out, **arguments):
    assert fastdg.mix_gather(**arguments, out=out) is out
    return out


def matched_rows(table):
    return fastdg.MatchedRows([(torch.tensor([i]), 0) for i in range(3)], table)[1][0]


def mixing(width):
    return {"source": torch.randn(3, width)} | ids("first", "second") | {"lam": torch.rand(12)}


def case(op, sample, differentiable=False):
    def seeded(draw, width):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.set_state(draw.generator.get_state())
            return sample(width)

    return OpCase(op, op, seeded, differentiable)


# The public ops that have no reference, and the calls that take a path of their own.
OPS = CASES | {
    "infonce, with domains": case(
        fastdg.infonce, lambda d: {"features": torch.randn(12, d)} | ids("labels", "domains"), True
    ),
    "mix_gather, the short way": case(fastdg.mix_gather, mixing),
    "mix_gather, into out": case(into, lambda d: {"out": torch.zeros(12, d)} | mixing(d)),
    "grad_reverse": case(fastdg.grad_reverse, lambda d: {"x": torch.randn(d), "scale": torch.rand(())}, True),
    "Mixup": case(partial(mixed, fastdg.Mixup), lambda d: {"x": torch.randn(12, d)} | ids("targets"), True),
    "LISA": case(partial(mixed, fastdg.LISA), lambda d: {"x": torch.randn(12, d)} | ids("labels", "domains"), True),
    "lisa_partners": case(
        lambda **given: fastdg.lisa_partners(**given, strategy="intra_label", generator=seeded()),
        lambda _: ids("labels", "domains", "anchors"),
    ),
    "match_random": case(
        lambda **given: fastdg.match_random(**given, generator=seeded()), lambda _: ids("labels", "domains")
    ),
    "match_objects": case(fastdg.match_objects, lambda _: ids("objects", "domains")),
    "take_rows": case(
        lambda **given: fastdg.take_rows(**given)[0],
        lambda width: {"table": torch.randint(12, (4, 2)), "x": torch.randn(12, width)} | ids("labels"),
    ),
    "MatchedRows": case(matched_rows, lambda _: {"table": torch.randint(3, (4, 2))}),
}


def trials(op):
    """(kind, argument, a function that tries it)."""
    call, luck = Call(OPS[op]), random.Random(op)
    for name in call.tensors:
        for kind in READABLE:
            yield kind, name, partial(call.as_kinds, {name: kind})
        for kind in UNREADABLE:
            yield kind, name, partial(call.unreadable, name, kind)
        for way in WAYS:
            yield way, name, partial(getattr(call, way), name)
    if "backend" not in inspect.signature(OPS[op].op).parameters or op not in CASES:
        return
    backends = [backend for backend in backends_of(op) if not _backends.why_not(backend, torch.device("cpu"))]
    # PyTorch's own ops do not take two kinds of wrapper at once either.
    kinds = [kind for kind in READABLE if kind not in ("wrapper", "subclass")]
    for backend in backends:
        call = Call(OPS[op], backend)
        for _ in range(1 if backend == "triton" else COMBINATIONS):  # The interpreter is slow.
            chosen = {name: luck.choice(kinds) for name in call.tensors}
            yield "several", f"{chosen} on {backend}", partial(call.as_kinds, chosen)


def outcome(trial):
    try:
        trial()
    except Inapplicable:
        return "inapplicable"
    except Exception as error:
        said = isinstance(error, (TypeError, NotImplementedError)) and re.search("not support|no values", str(error))
        last = inspect.trace(0)[-1].filename
        return (
            "refused"
            if said and last.startswith(str(Path(fastdg.__file__).parent))
            else f"{type(error).__name__}: {error}"
        )
    return "right"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for op in OPS:
        for kind, argument, trial in trials(op):
            print(json.dumps([op, kind, argument, "it crashed the process"]), flush=True)
            print(json.dumps([op, kind, argument, outcome(trial)]), flush=True)
    dist.destroy_process_group()
