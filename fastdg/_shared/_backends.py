"""Which back ends exist, which can run here, and which one a call gets."""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Container
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastdg._shared import _verdicts
from fastdg._shared._tensors import is_traced
from fastdg._shared._verdicts import MOST_IN_A_SMALL_CALL, PASSED, Kind, takes_tf32

# In the order that "auto" tries them.
SERVES: dict[str, tuple[str, ...]] = {
    "match_infonce": ("native", "triton", "torch"),
    "infonce": ("native", "triton", "torch"),
    "supcon": ("native", "triton", "torch"),
    "mmd": ("native", "triton", "torch"),
    "coral": ("native", "triton", "torch"),
    "match_distance": ("native", "triton", "torch"),
    "match_nearest": ("native", "triton", "faiss", "torch"),
    "match_balanced": ("native", "triton", "torch"),
    "neighbours": ("native", "triton", "faiss", "torch"),
    "mix_gather": ("native", "torch"),
    "augment": ("native", "torch"),
}
NATIVE_ON_CUDA = ("mix_gather", "augment")
CANNOT_LAUNCH = "Triton cannot launch a kernel"
ATTEMPTS = 3  # at a trial that cannot finish, in one process
MOST_CHOICES = 1024

# The back end of each op's latest call, for a run's results.
used: dict[str, str] = {}
# What "auto" must not take, as (op, back end), and why. These are the kernels that failed their trial.
barred: dict[tuple[str, str], str] = {}
_known: dict[tuple[Kind, torch.device], str] = {}
_undecided: Counter[tuple[Kind, torch.device]] = Counter()
_chosen: dict[tuple[Any, ...], str] = {}  # by all that the choice depends on
_one_trial = threading.Lock()

# `os.environ.get` takes as long as the rest of a loss's choice.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_VARIABLE = os.environ.encodekey("FASTDG_BACKEND")


class _ThisThread(threading.local):
    trying = False  # It runs a trial, and so takes a kernel whatever is known of it.
    dispatched = False  # It is within a registered op, which a compiled graph or a tracer may have called.


this_thread = _ThisThread()


class Undecided(Exception):
    """A trial could not finish, for a reason that says nothing of the kernel."""


def forget() -> None:
    """Drop what this process has learnt from trials. The cache keeps its verdicts."""
    for learnt in (barred, _known, _undecided, _chosen):
        learnt.clear()
    _warn_once.cache_clear()


def torch_only() -> bool:
    """Whether FASTDG_BACKEND tells "auto" to take PyTorch's paths."""
    value = os.environ["FASTDG_BACKEND"] if _ENVIRONMENT.get(_VARIABLE) else "auto"
    if value not in ("auto", "torch"):
        raise ValueError(f"FASTDG_BACKEND must be 'torch' or 'auto', got {value!r}")
    return value == "torch"


@cache
def _load(name: str) -> ModuleType | str:
    """The module, or why it does not import. A broken FAISS raises RuntimeError, a missing library OSError."""
    try:
        return import_module(name)
    except (ImportError, RuntimeError, OSError) as error:
        return f"{type(error).__name__}: {error}"


def _why_not_native(device: torch.device, op: str | None) -> str | None:
    if isinstance(extension := _load("fastdg._C"), str):
        return f"the extension fastdg._C is not built; reinstall fastdg with GCC or Clang present ({extension})"
    if device.type == "cuda" and op in NATIVE_ON_CUDA and not torch.version.hip:
        reason: str | None = extension.why_not_gpu(device.index or 0)
        return reason
    return None if device.type == "cpu" else f"it takes CPU tensors, not {device.type}"


def _why_not_triton(device: torch.device) -> str | None:
    if isinstance(triton := _load("triton"), str):
        return f"Triton does not import ({triton})"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return f"it takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1, not {device.type}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    try:  # Triton imports without a C compiler, and first needs one to launch.
        import_module("fastdg.kernels.probe").launch_one(device)
    except Exception as error:
        return f"{CANNOT_LAUNCH} ({type(error).__name__}: {error})"
    return None


def _why_not_faiss(device: torch.device) -> str | None:
    if isinstance(faiss := _load("faiss"), str):
        return f"FAISS does not import; install the `gpu` or the `cpu` extra ({faiss})"
    if device.type == "cuda" and not (hasattr(faiss, "StandardGpuResources") and faiss.get_num_gpus()):
        return "this FAISS has no GPU support; install the `gpu` extra in place of `cpu`"
    return None if device.type in ("cpu", "cuda") else f"it takes CPU or CUDA tensors, not {device.type}"


@cache
def why_not(backend: str, device: torch.device, op: str | None = None) -> str | None:
    """Why `backend` cannot serve `op` on `device`, or None if it can."""
    if backend == "native":
        return _why_not_native(device, op)
    return None if backend == "torch" else {"triton": _why_not_triton, "faiss": _why_not_faiss}[backend](device)


def check_name(op: str, backend: str) -> None:
    if backend != "auto" and backend not in SERVES[op]:
        raise ValueError(f"backend must be 'auto' or one of {SERVES[op]} for {op}, got {backend!r}")


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def fastest(op: str, device: torch.device, declined: Container[str] = ()) -> str:
    """The back end that "auto" stands for."""
    if torch_only():
        return "torch"
    for name in SERVES[op]:
        # Only the caller knows when FAISS is worth its import, and Triton's interpreter is for tests.
        if name == "faiss" or (name == "triton" and device.type != "cuda") or name in declined or (op, name) in barred:
            continue
        reason = why_not(name, device, op)
        if reason is None:
            return name
        if reason.startswith(CANNOT_LAUNCH):
            advice = "Set FASTDG_BACKEND=torch to choose that without this warning"
            _warn_once(f"{reason}, so fastdg takes PyTorch's slower paths. {advice}.")
    return "torch"


def may_take_faiss(op: str, device: torch.device) -> bool:
    """For a caller that finds FAISS worth its import."""
    return not (torch_only() or (op, "faiss") in barred or why_not("faiss", device))


def bar(op: str, backend: str, why: str) -> None:
    if (op, backend) not in barred:
        barred[op, backend] = why
        _chosen.clear()
        _warn_once(f"{op} takes PyTorch's slower path, because {why}. `fastdg check` tries it afresh.")


def _may_try(device: torch.device) -> bool:
    """A trial waits for the card, and nothing may record it."""
    if this_thread.dispatched or is_traced() or torch.cuda.is_current_stream_capturing():
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def _learn(kind: Kind, device: torch.device, verdict: str) -> str:
    if (kind, device) not in _known:
        _known[kind, device] = verdict
        _chosen.clear()  # A compiled graph may have been taking these kernels untried.
    return verdict


def verdict_on(kind: Kind, device: torch.device) -> str | None:
    """`PASSED` or what went wrong, from the cache or else from a trial. None where none can be held now."""
    key = kind, device
    if verdict := _known.get(key) or _verdicts.stored(kind, device):
        return _learn(kind, device, verdict)
    if not _may_try(device):
        return None
    with _one_trial:
        if key not in _known:
            try:  # The trials import every op, and so this module.
                verdict = import_module("fastdg._shared._trials").run(kind, device)
            except Undecided as error:
                _undecided[key] += 1
                if _undecided[key] < ATTEMPTS:
                    raise
                verdict = f"its {kind.backend} kernel could not be tried ({error})"
            _learn(kind, device, verdict)
        return _known[key]


def _choice(op: str, asked: str, device: torch.device, declined: dict[str, str], *call: Any) -> tuple[str, bool]:
    """The back end, and whether the next such call may take it unasked. `call` is as `kind_of` takes it."""
    check_name(op, asked)
    backend = fastest(op, device, declined) if asked == "auto" else asked
    if asked != "auto" and (reason := declined.get(backend) or why_not(backend, device, op)):
        raise RuntimeError(f"{op} cannot use backend={backend!r}: {reason}")
    if device.type != "cuda" or backend not in ("native", "triton") or this_thread.trying:
        return backend, not this_thread.trying

    try:
        verdict = verdict_on(_verdicts.kind_of(op, backend, *call), device)
    except Undecided as error:
        if asked != "auto":
            return backend, False
        _warn_once(f"{op} takes PyTorch's slower path until its {backend} kernel can be tried ({error})")
        return "torch", False
    if verdict is None and asked == "auto":
        _warn_once(
            f"{op}'s {backend} kernel runs untried on this card, as it cannot be tried in a capture, a compiled graph "
            "or a transform. Make the same call once outside them: the cache keeps the verdict."
        )
    if verdict is None or verdict == PASSED:
        return backend, verdict == PASSED or this_thread.dispatched
    if asked != "auto":
        raise RuntimeError(f"{op} cannot use backend={backend!r}: {verdict}. `fastdg check` tries it afresh.")
    bar(op, backend, verdict)
    return "torch", True


def _remembered(key: tuple[Any, ...], backend: str, lasting: bool) -> str:
    if len(_chosen) >= MOST_CHOICES:
        _chosen.clear()
    if lasting:
        _chosen[key] = backend
    return backend


def choose(op: str, backend: str, device: torch.device, declined: dict[str, str] | None = None) -> str:
    """The back end for one call. `declined` gives the reasons of those that cannot serve this call's arguments."""
    declined = declined or {}
    key = op, backend, device, *declined, takes_tf32(), this_thread.dispatched, _ENVIRONMENT.get(_VARIABLE)
    used[op] = chosen = _chosen.get(key) or _remembered(key, *_choice(op, backend, device, declined))
    return chosen


NO_FLOAT64 = dict.fromkeys(("native", "triton"), "it computes in float32; float64 needs backend='torch'")


def choose_for_loss(op: str, backend: str, features: Tensor, switches: tuple[str, ...] = ()) -> str:
    """`switches` names the call's options that are compiled into its kernels, in the words of _trials.py."""
    device, dtype, width = features.device, features.dtype, features.shape[-1]
    large, variable = features.numel() > MOST_IN_A_SMALL_CALL * width, _ENVIRONMENT.get(_VARIABLE)
    key = op, backend, device, dtype, width, large, switches, takes_tf32(), this_thread.dispatched, variable
    chosen = _chosen.get(key)
    if chosen is None:
        declined, entries = NO_FLOAT64 if dtype == torch.float64 else {}, features.shape[:-1].numel()
        chosen = _remembered(key, *_choice(op, backend, device, declined, dtype, width, entries, switches))
    used[op] = chosen
    return chosen
