"""Trying a GPU's kernels against the float64 reference, before anything relies on them."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastdg
from fastdg._shared import _backends, _verdicts
from fastdg._shared._cases import CASES, GRADIENT_TOLERANCE, VALUE_TOLERANCE, WIDTHS, Arguments, judge, with_dtype
from fastdg._shared._verdicts import PASSED, Kind
from fastdg.losses.match_distance import METRICS

ROUNDED_TOLERANCES = (2e-2, 1e-1)  # of the value and the gradient, where products are in half precision or TF32
LOSSES = (*_verdicts.TILED_BY_WIDTH, "coral", "match_distance")
USUAL_SWITCHES = {"match_infonce": ("mask",), "match_distance": ("sqeuclidean", "mask")}
# MMD's plain formula holds every pair's difference, which would take gigabytes.
REFERENCES = {"mmd": partial(fastdg.mmd, backend="torch")}
PASSING_TROUBLES = ("out of memory", "alloc_failed", "capturing", "during capture")


def run(kind: Kind, device: torch.device) -> str:
    """Try the kernels now, and store the verdict. Raises `Undecided` if what went wrong says nothing of them.

    A new thread has none of the caller's autocast, inference mode, default device, or hooks on saved tensors.
    """
    outcome: list[str | Exception] = []

    def work() -> None:
        try:
            with _undisturbed(kind, device):
                outcome.append(_verdict(kind, device))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=work, name="fastdg-trial")
    try:
        thread.start()
    except RuntimeError as error:
        raise _backends.Undecided(str(error)) from error
    thread.join()
    if isinstance(verdict := outcome[0], Exception):  # After a kernel's crash, putting things back may fail too.
        raise _backends.Undecided(f"{type(verdict).__name__}: {verdict}")
    _verdicts.store(kind, device, verdict)
    return verdict


@contextmanager
def _undisturbed(kind: Kind, device: torch.device) -> Iterator[None]:
    used, debug_mode = _backends.used.get(kind.op), torch.cuda.get_sync_debug_mode()
    _backends.this_thread.trying = True
    try:
        if debug_mode:
            torch.cuda.set_sync_debug_mode(0)
        # The caller may be autograd's own thread for this card, which could not also run the trial's backward pass.
        with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
            torch.cuda.synchronize(device)  # An earlier error of the caller's is not the kernel's.
            yield
    finally:
        if debug_mode:
            torch.cuda.set_sync_debug_mode(debug_mode)
        _backends.used.pop(kind.op, None)
        if used:
            _backends.used[kind.op] = used


def _verdict(kind: Kind, device: torch.device) -> str:
    case = CASES[kind.op]
    case = replace(case, reference=REFERENCES.get(kind.op, case.reference))
    for arguments in _inputs(kind, device):
        exact = next(iter(arguments.values())).itemsize != 2 and not kind.tf32
        tolerances = (VALUE_TOLERANCE, GRADIENT_TOLERANCE) if exact else ROUNDED_TOLERANCES
        for by in (None, "tau") if "learnt tau" in kind.switches else (None,):
            value, gradient = case.expected(arguments, by)
            # As a gradient scaler does, or most of a float16 gradient would be rounded away.
            upstream = 1.0 if gradient is None else 2.0 ** -math.frexp(float(gradient.abs().max()))[1]
            expected = value, None if gradient is None else gradient * upstream
            for _ in range(2 if kind.op in LOSSES else 1):  # The second call is replayed from a plan.
                try:
                    status, detail = judge(case.answer(arguments, kind.backend, by, upstream), expected, *tolerances)
                except Exception as error:  # A compiler or a driver can fail with any kind.
                    if _may_pass(error):
                        raise
                    return f"its {kind.backend} kernel failed ({type(error).__name__}: {error})"
                if status != "ok":
                    return f"its {kind.backend} kernel gave a wrong answer ({detail})"
    return PASSED


def _may_pass(error: Exception) -> bool:
    """Whether the machine was short of something, or another thread's capture was in the way."""
    short = isinstance(error, torch.OutOfMemoryError | MemoryError | OSError)
    return short or any(words in str(error).lower() for words in PASSING_TROUBLES)


def _inputs(kind: Kind, device: torch.device) -> Iterator[Arguments]:
    make, dtype = partial(CASES[kind.op].arguments, device=device), getattr(torch, kind.dtype)
    if kind.backend == "native":  # These were compiled with the package, so each form costs only a launch.
        for width in WIDTHS:
            arguments = make(width)
            for some in (torch.float32, torch.float16, torch.bfloat16) if kind.op == "mix_gather" else (dtype,):
                yield with_dtype(arguments, some)
    elif kind.op == "coral":  # The covariance form, and the Gram form that fewer rows than columns take.
        for rows in (kind.entries, min(kind.entries, kind.width) - 16):
            yield with_dtype(_switched(make(kind.width, rows=rows), kind.switches, device), dtype)
    elif kind.op in LOSSES:
        yield with_dtype(_switched(make(kind.width, rows=kind.entries), kind.switches, device), dtype)
    else:
        arguments = make(kind.width // 4 + 1, rows=kind.entries)
        yield arguments
        if kind.op == "neighbours":  # A longer shortlist is another kernel.
            yield arguments | {"k": 16}


def _switched(arguments: Arguments, switches: tuple[str, ...], device: torch.device) -> Arguments:
    features: Tensor = arguments["features"]
    options: dict[str, Arguments] = {
        "mask": {"mask": arguments.pop("mask", torch.arange(len(features), device=device) % 5 > 0)},
        "domains": {"domains": torch.arange(len(features), device=device) % 3},
        "one column": {"features": features[..., :1]},
        "relative": {"relative": True},
        "unbiased": {"unbiased": True},
        "extreme tau": {"tau": 0.01},
        "learnt tau": {"tau": torch.full((), 0.07, dtype=torch.float32, device=device)},
    } | {metric: {"metric": metric} for metric in METRICS}
    for switch in switches:
        if switch.endswith(" gammas"):
            arguments |= {"gammas": [2 / (1 + k) for k in range(int(switch.split()[0]))]}
        elif switch == "gammas in a tensor":
            arguments |= {"gammas": torch.tensor(arguments["gammas"], dtype=torch.float32, device=device)}
        else:
            arguments |= options[switch]
    return arguments


def usual_kind(op: str, backend: str, dtype: torch.dtype, width: int, entries: int = 0) -> Kind:
    """That of the calls which the trainer's methods make."""
    if op not in LOSSES:
        return _verdicts.kind_of(op, backend)
    return _verdicts.kind_of(op, backend, dtype, width, entries, USUAL_SWITCHES.get(op, ()))


def try_kernels(
    ops: Iterable[str], device: torch.device, dtype: torch.dtype, width: int, gather: Callable[[Any], list[Any]]
) -> dict[str, str]:
    """For each of `ops` that has a kernel on `device`: `PASSED`, or what went wrong with features of that kind.

    `gather` gives every rank's value. A kernel that fails on any rank is barred from "auto" on all of them, for the
    rest of the process.
    """
    verdicts = {}
    for op in ops:
        barred = [(backend, why) for (name, backend), why in _backends.barred.items() if name == op]
        backend = _backends.fastest(op, device) if op in _backends.SERVES else "torch"
        if barred:
            verdicts[op] = barred[0]
        elif backend != "torch":
            try:
                verdict = _backends.verdict_on(usual_kind(op, backend, dtype, width), device)
            except _backends.Undecided as error:
                verdict = f"its {backend} kernel could not be tried ({error})"
            if verdict is not None:
                verdicts[op] = backend, verdict
    for theirs in gather(verdicts):
        for op, (backend, verdict) in theirs.items():
            if verdict != PASSED:
                verdicts[op] = backend, verdict
                _backends.bar(op, backend, verdict)
    return {op: verdict for op, (_, verdict) in verdicts.items()}
