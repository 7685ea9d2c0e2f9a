"""`fastdg check`: try every back end on this machine against the float64 reference."""

import argparse
import multiprocessing
import platform
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module, metadata

import torch

from fastdg._shared import _backends, _trials, _verdicts
from fastdg._shared._cases import CASES, WIDTHS, OpCase, Verdict, backends_of, judge


def try_afresh(op: str, device: torch.device, backend: str) -> str | None:
    """Hold the trials that a first call would, and those whose verdicts the cache has. Returns the first failure."""
    shapes = [(width, 0) for width in WIDTHS] + [(WIDTHS[-1], _verdicts.MANY)]
    usual = [_trials.usual_kind(op, backend, torch.float32, width, entries) for width, entries in shapes]
    stored = [kind for kind in _verdicts.stored_kinds(device) if (kind.op, kind.backend) == (op, backend)]
    failures, matmul = [], torch.backends.cuda.matmul
    for kind in dict.fromkeys(usual + stored):
        before = matmul.fp32_precision
        try:
            if kind.tf32 != _verdicts.takes_tf32():
                matmul.fp32_precision = "tf32" if kind.tf32 else "ieee"
            verdict = _trials.run(kind, device)
        except _backends.Undecided as error:
            verdict = f"it could not be tried ({error})"
        finally:
            matmul.fp32_precision = before
        if verdict != _verdicts.PASSED:
            call = ", ".join([f"{kind.entries} x {kind.width}", kind.dtype, *["TF32"] * kind.tf32, *kind.switches])
            failures.append(f"at {call}: {verdict}")
    _backends.forget()
    return failures[0] if failures else None


def attempt(case: OpCase, device: str, backend: str, name: str = "") -> Verdict:
    """Try one back end at each width: the first failure, or else the verdict at the last width."""
    try:
        if reason := _backends.why_not(backend, torch.device(device), case.op.__name__):
            return "unavailable", reason
        has_trials = device == "cuda" and backend in ("native", "triton")
        if has_trials and (failure := try_afresh(name, torch.device("cuda", torch.cuda.current_device()), backend)):
            return "FAILED", failure
        for width in WIDTHS:
            arguments = case.arguments(width, device)
            status, detail = judge(case.answer(arguments, backend), case.expected(arguments))
            if status != "ok":
                return status, f"at width {width}: {detail}"
        return status, detail
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}"


def attempts(cases: Mapping[str, OpCase], devices: list[str]) -> Iterator[tuple[str, str, str, Verdict]]:
    """Try each op, device and back end in a worker process, which compiled code may kill without ending the check."""
    pending = [(name, device, backend) for name in cases for device in devices for backend in backends_of(name)]
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            usable = True
            while pending and usable:
                name, device, backend = pending.pop(0)
                try:
                    verdict = worker.submit(attempt, cases[name], device, backend, name).result()
                    usable = verdict[0] != "FAILED" or device == "cpu"  # a CUDA error would fail all that follows
                except BrokenProcessPool:
                    verdict, usable = ("FAILED", "it crashed the process"), False
                yield name, device, backend, verdict


def versions() -> dict[str, str]:
    """Versions of Python and of the installed packages that decide what runs."""
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("fastdg", "triton", "numpy", "faiss-cpu", "faiss-gpu"):
        if installed := next(iter(metadata.distributions(name=package)), None):
            found[package] = installed.version
    return found


def launches(device: torch.device) -> str:
    """How the losses' kernels are launched on `device`."""
    if reason := _backends.why_not("triton", device):
        return f"none, because {reason}"
    try:
        reason = import_module("fastdg.kernels._plan").why_not_replayed(device)
    except Exception as error:
        return f"unknown ({type(error).__name__}: {error})"
    return f"ordinary ones, which are slower for small batches, because {reason}" if reason else "replayed from plans"


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="try this device only (default: all there are)")
    args = parser.parse_args(words)
    print(", ".join(f"{package} {version}" for package, version in versions().items()))
    if reason := _backends.why_not("native", torch.device("cpu")):
        print(f"The C++ extension is not built or does not load, so PyTorch paths serve in its place: {reason}")
    has_cuda = torch.cuda.is_available()
    print(f"CUDA: {torch.cuda.get_device_name() if has_cuda else 'no device, so no GPU code is tried'}")
    if has_cuda and args.device != "cpu":
        print(f"Triton's launches: {launches(torch.device('cuda', torch.cuda.current_device()))}")
    print()
    if args.device == "cuda" and not has_cuda:
        return 2

    statuses = []
    devices = [args.device] if args.device else ["cpu", "cuda"] if has_cuda else ["cpu"]
    for name, device, backend, (status, detail) in attempts(CASES, devices):
        print(f"{name:<16}{device:<6}{backend:<8}{status:<13}{detail}", flush=True)
        statuses.append(status)
    print(
        f"\n{statuses.count('ok')} ok, {statuses.count('FAILED')} failed, {statuses.count('unavailable')} unavailable"
    )
    return int("FAILED" in statuses)
