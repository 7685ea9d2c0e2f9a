"""A pretend NCCL: gloo, taking only CUDA tensors on the rank's current device."""

import inspect
from functools import wraps

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from . import card, ledger
from .places import HOST, place_of, tensors_in

ON_TENSORS = (
    "all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single", "broadcast", "gather",
    "recv", "reduce", "reduce_scatter", "reduce_scatter_tensor", "scatter", "send",
)  # fmt: skip
# Under NCCL these bring their result back to the host.
WAITING = ("all_gather_object", "barrier", "broadcast_object_list", "gather_object", "scatter_object_list")
_nccl_groups = set()


def _is_nccl(group):
    return (group or dist.group.WORLD) in _nccl_groups


def _checked(name):
    function = getattr(dist, name)
    signature = inspect.signature(function)

    @wraps(function)
    def collective(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs).arguments
        ledger.collective(name)
        if _is_nccl(arguments.get("group")):
            if name in WAITING:
                ledger.wait(name)
            else:
                _check_places(tensors_in(*arguments.values()))
        return function(*args, **kwargs)

    return collective


def _check_places(tensors):
    for place in map(place_of, tensors):
        if place is HOST:
            raise RuntimeError("No backend type associated with device type cpu")
        if place.index != card.state.current:
            raise RuntimeError(f"NCCL got a tensor on {place}, but this rank's device is cuda:{card.state.current}")


def _leaves_a_parameter_out(module, outputs):
    pending, reached = [tensor.grad_fn for tensor in tensors_in(tree_leaves(outputs))], set()
    while pending:
        if (node := pending.pop()) is not None and node not in reached:
            reached.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    used = {node.variable for node in reached if hasattr(node, "variable")}
    return any(weight.requires_grad and weight not in used for weight in module.parameters())


def install():
    start, new_group, get_backend = dist.init_process_group, dist.new_group, dist.get_backend
    start_ddp, forward_ddp = DistributedDataParallel.__init__, DistributedDataParallel.forward

    def start_on_gloo(backend=None, *args, device_id=None, **kwargs):
        start("gloo", *args, **kwargs)
        if backend == "nccl":
            _nccl_groups.add(dist.group.WORLD)

    def new_group_on_gloo(ranks=None, *, backend=None, **kwargs):
        group = new_group(ranks, backend="gloo", **kwargs)
        if backend == "nccl" or (backend is None and _is_nccl(None)):
            _nccl_groups.add(group)
        return group

    def start_ddp_on_host(self, module, device_ids=None, output_device=None, **kwargs):
        if _is_nccl(kwargs.get("process_group")):
            _check_places(module.parameters())
        start_ddp(self, module, **kwargs)

    def forward(self, *args, **kwargs):
        outputs = forward_ddp(self, *args, **kwargs)
        searching = self.find_unused_parameters and self.require_backward_grad_sync and torch.is_grad_enabled()
        if searching and _is_nccl(self.process_group) and _leaves_a_parameter_out(self, outputs):
            ledger.wait("DDP asks whether any rank used a parameter")  # Its reducer does, in C++, after backward.
        return outputs

    vars(dist).update(
        {name: _checked(name) for name in ON_TENSORS + WAITING},
        init_process_group=start_on_gloo,
        new_group=new_group_on_gloo,
        get_backend=lambda group=None: "nccl" if _is_nccl(group) else get_backend(group),
    )
    DistributedDataParallel.__init__ = start_ddp_on_host
    DistributedDataParallel.forward = forward
