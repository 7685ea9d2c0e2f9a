"""Each pretend card has a random state of its own, and takes only CUDA generators."""

from contextlib import contextmanager

import torch

from . import card, ledger
from .places import HOST

DRAWS = {
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal", "bernoulli", "poisson",
    "multinomial", "normal_", "uniform_", "random_", "bernoulli_", "exponential_", "kaiming_uniform_", "dropout",
    "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "gumbel_softmax", "_standard_gamma", "_sample_dirichlet",
    "scaled_dot_product_attention", "multi_head_attention_forward",
}  # fmt: skip
HostGenerator = torch.Generator


class CudaGenerator(HostGenerator):
    device = card.DEVICES[0]

    def manual_seed(self, seed):
        ledger.refuse_in_a_capture("seeding")
        # The same seed gives other numbers on a GPU than on the host.
        return super().manual_seed(seed ^ 0x5EED)

    def initial_seed(self):
        return super().initial_seed() ^ 0x5EED


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)


class Generator(metaclass=_AnyGenerator):
    """Stands for `torch.Generator`, whose constructor would ask the driver."""

    def __new__(cls, device="cpu"):
        if (place := card.resolve(device)) not in card.DEVICES:
            return HostGenerator(device)
        generator = CudaGenerator()
        generator.device = place
        return generator


def check_generators(arguments, place):
    for value in arguments:
        if isinstance(value, HostGenerator) and isinstance(value, CudaGenerator) == (place is HOST):
            raise RuntimeError(f"Expected a '{place.type}' device type for generator but found '{value.device.type}'")


def _default(device):
    return torch.cuda.default_generators[card.resolve(device).index]


@contextmanager
def drawing_on(place):
    """The host's generator does the drawing, from the card's state."""
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(_default(place).get_state())
    try:
        yield
    finally:
        _default(place).set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)


def manual_seed_all(seed):
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


def get_rng_state(device="cuda"):
    ledger.refuse_in_a_capture("get_rng_state")
    return _default(device).get_state()


def set_rng_state(state, device="cuda"):
    ledger.refuse_in_a_capture("set_rng_state")
    _default(device).set_state(state)


def install():
    torch.Generator = Generator
    vars(torch.cuda).update(
        default_generators=tuple(Generator(device) for device in card.DEVICES),
        manual_seed=lambda seed: _default("cuda").manual_seed(seed),
        manual_seed_all=manual_seed_all,
        get_rng_state=get_rng_state,
        set_rng_state=set_rng_state,
    )
