"""Every private name of PyTorch that fastdg uses, so that a new release can break only this file.

None has a public equal that is as fast. Most are bound and not wrapped: a call then costs no more, and a compiler sees
PyTorch's own function.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

# One launch for a whole list of tensors.
foreach_abs, foreach_sign, foreach_copy_ = torch._foreach_abs, torch._foreach_sign, torch._foreach_copy_
foreach_add, foreach_add_, foreach_sub = torch._foreach_add, torch._foreach_add_, torch._foreach_sub
foreach_mul, foreach_div, foreach_lerp_ = torch._foreach_mul, torch._foreach_div, torch._foreach_lerp_
foreach_addcmul_, foreach_addcdiv_ = torch._foreach_addcmul_, torch._foreach_addcdiv_
flatten_tensors, unflatten_tensors = torch._utils._flatten_dense_tensors, torch._utils._unflatten_dense_tensors

assert_async = torch._assert_async  # On a GPU, the host does not wait for it.
standard_gamma = torch._standard_gamma  # `torch.distributions` takes no generator.
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph

# Nests of tensors, with every container that a library has registered with PyTorch.
tree_map, tree_map_only, tree_leaves = _pytree.tree_map, _pytree.tree_map_only, _pytree.tree_leaves
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten

# Who is watching the ops.
is_jit_tracing, is_in_dispatch_mode = torch._C._is_tracing, _python_dispatch.is_in_torch_dispatch_mode
is_under_torch_func = torch._C._are_functorch_transforms_active
without_torch_func = pyfunctorch.temporarily_clear_interpreter_stack


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return is_under_torch_func() or forward_ad._current_level >= 0


def transforms() -> set[str]:
    """Those of `torch.func` that are under way: Vmap, Grad, Jvp or Functionalize."""
    return {interpreter.key().name for interpreter in _functorch.get_interpreter_stack() or ()}


# Kinds of tensor.
dispatch_keys, FakeTensor, is_zero_tensor = torch._C._dispatch_keys, torch._subclasses.FakeTensor, Tensor._is_zerotensor
is_functional, apply_pending_writes = torch._is_functional_tensor, torch._sync
is_wrapped, is_batched = _functorch.is_functorch_wrapped_tensor, _functorch.is_batchedtensor
without_wrapper = _functorch.get_unwrapped


def dispatch_bits(key: str) -> int:
    """Its part in `dispatch_keys(x).raw_repr()`."""
    return DispatchKeySet(getattr(DispatchKey, key)).raw_repr()


def is_view(x: Tensor) -> bool:
    return x._base is not None


def writes_to(x: Tensor) -> int:
    """It rises with each op that changes `x` in place."""
    return x._version


# Modules, and hooks.
BatchNorm, NormWithStatistics = nn.modules.batchnorm._BatchNorm, nn.modules.batchnorm._NormBase
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"  # the dictionaries in a module's `vars`
OWN_CALL = "_compiled_call_impl"  # what runs when it is called, if set. `Module.compile` sets it; copies drop it.
# Also in its `vars`. The compiler's wrappers compute what the module does, and these hooks run in no step.
IDLE_IN_MODULES = {OWN_CALL, "dynamo_ctx", "_state_dict_hooks", "_state_dict_pre_hooks"}
IDLE_IN_MODULES |= {"_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"}


def plain_call(module: nn.Module, *inputs: Any, **options: Any) -> Any:
    """Its hooks and its `forward`, whatever its `OWN_CALL` is."""
    return module._call_impl(*inputs, **options)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or getattr(module, OWN_CALL) is not None


def hooks_of(owner: nn.Module | torch.optim.Optimizer | Tensor) -> tuple[Any, ...]:
    """The dictionaries of those around a forward pass, around a step, or on a gradient. A tensor's may be None."""
    if isinstance(owner, nn.Module):
        return owner._forward_pre_hooks, owner._forward_hooks
    if isinstance(owner, Tensor):
        return owner._backward_hooks, owner._post_accumulate_grad_hooks
    return owner._optimizer_step_pre_hooks, owner._optimizer_step_post_hooks


def global_hooks() -> list[Any]:
    from torch.optim import optimizer

    return [v for one in (nn.modules.module, optimizer) for k, v in vars(one).items() if k.startswith("_global_")]


# The compiler, which `torch.compile` has imported by the time that these are called.
def mark_dynamic(x: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(x, axis)


def at_most_graphs(count: int) -> AbstractContextManager[Any]:
    """One more, like any other failure to compile, raises."""
    return torch._dynamo.config.patch(recompile_limit=count, fail_on_recompile_limit_hit=True, suppress_errors=False)


def allowing_retain_graph() -> AbstractContextManager[Any]:
    return torch._functorch.config.patch(donated_buffer=False)


# The processor.
def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def has_avx512_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def packed_linear(weight: Tensor, bias: Tensor | None, usual_rows: int) -> Callable[[Tensor], Tensor]:
    """A linear layer, in the dtype of `weight`, which is laid out for oneDNN once."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(packed.dtype), packed, bias, "none", [], "")
