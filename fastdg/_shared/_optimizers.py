"""PyTorch's optimisers without its guards against the compiler, whose first use imports all of that: about a second."""

from inspect import unwrap

import torch
from torch.optim import Optimizer


class _Unguarded:
    add_param_group = unwrap(Optimizer.add_param_group)
    state_dict = unwrap(Optimizer.state_dict)
    load_state_dict = unwrap(Optimizer.load_state_dict)


class LBFGS(_Unguarded, torch.optim.LBFGS):
    zero_grad = unwrap(Optimizer.zero_grad)


class AdamW(_Unguarded, torch.optim.AdamW):
    step = torch.no_grad()(unwrap(torch.optim.AdamW.step))
    step.hooked = True  # or else PyTorch wraps it for its profiler, which a small step feels
