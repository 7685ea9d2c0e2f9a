"""Where work runs: in this process, in local processes that are reused, or as Slurm jobs."""

import atexit
import gc
import multiprocessing
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from tqdm import tqdm

from fastdg._shared._errors import InputError
from fastdg._shared._settings import check_number
from fastdg.data.ranks import launched
from fastdg.data.workers import Crew
from fastdg.tuning.tasks import Tasks

T = TypeVar("T")
Work = Callable[[Tasks], T]  # It can be pickled.
SLURM_JOBS, SLURM_MINUTES = 8, 60
SUBMITIT_OWN = ("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")


class WorkerDiedError(OSError):
    """The process ended with no answer, as when the system has run out of memory."""


class Executor:
    """This one works in the caller's process, at once."""

    jobs = 1

    def __init__(self) -> None:
        self.tasks, self.crew = Tasks(), Crew()

    def alone(self, work: Work[T]) -> T:
        """For work that nothing runs beside, which may take the whole machine."""
        with self.crew.within():
            return work(self.tasks)

    def submit(self, work: Work[T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(self.alone(work))
        return future

    def close(self) -> None:
        """Stops whatever is still running."""
        self.crew.dismiss()


class Processes(Executor):
    """Each process has a pool to itself, so that one that dies takes no other's work with it."""

    def __init__(self, jobs: int) -> None:
        super().__init__()
        self.jobs, self.threads, self.closed = jobs, ThreadPoolExecutor(jobs), False
        self.workers = [self._start(slot) for slot in range(jobs)]
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(jobs):
            self.free.put(slot)

    def _start(self, slot: int) -> tuple[ProcessPoolExecutor, Future[int]]:
        share = max(1, torch.get_num_threads() // self.jobs)
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _become_worker, (slot, share, self.jobs))
        return pool, pool.submit(os.getpid)

    def submit(self, work: Work[T]) -> Future[T]:
        self.crew.dismiss()
        return self.threads.submit(self._run, work)

    def _run(self, work: Work[T]) -> T:
        slot = self.free.get()
        pool, started = self.workers[slot]
        try:
            if started.exception():
                raise RuntimeError(
                    "a worker process could not start; a script that uses jobs needs `if __name__ == '__main__':`"
                )
            return pool.submit(_work_here, work).result()
        except BrokenProcessPool:
            if not self.closed:
                self.workers[slot] = self._start(slot)
            raise WorkerDiedError("its process was killed, perhaps for want of memory") from None
        finally:
            self.free.put(slot)

    def close(self) -> None:
        super().close()
        self.closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for pool, started in self.workers:
            with suppress(BrokenProcessPool, OSError):  # It has ended already.
                os.kill(started.result(), signal.SIGTERM)
            pool.shutdown(cancel_futures=True)


class Slurm(Executor):
    """Each piece of work is a job. `settings` are submitit's, where `cluster` may also be "local" or "debug"."""

    def __init__(self, jobs: int, folder: Path, settings: Mapping[str, Any]) -> None:
        try:
            import submitit
        except ImportError as error:
            raise ImportError("running on Slurm needs submitit: pip install 'fastdg[slurm]'") from error
        super().__init__()
        self.jobs, self.threads, self.lock = jobs, ThreadPoolExecutor(jobs), threading.Lock()
        self.running: set[Any] = set()
        self.died = submitit.core.utils.UncompletedJobError
        self.refused = submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError
        given = {key: value for key, value in settings.items() if key != "cluster"}
        named = {k if k in SUBMITIT_OWN or k.startswith("slurm_") else f"slurm_{k}": v for k, v in given.items()}
        try:
            self.cluster = submitit.AutoExecutor(folder, cluster=settings.get("cluster", "slurm"))
            self.cluster.update_parameters(**{"name": "fastdg", "timeout_min": SLURM_MINUTES} | named)
        except (RuntimeError, NameError, AssertionError) as error:
            raise InputError(f"cannot use Slurm: {' '.join(str(error).split())}") from error

    def submit(self, work: Work[T]) -> Future[T]:
        return self.threads.submit(self._run, work)

    def alone(self, work: Work[T]) -> T:
        return self.submit(work).result()  # In a thread, so that an interrupt leaves its job for `close` to cancel.

    def _run(self, work: Work[T]) -> T:
        with self.lock:
            try:
                self.running.add(job := self.cluster.submit(_answer_or_error, work))
            except self.refused as cause:
                raise InputError(f"Slurm refused the job: {' '.join(str(cause).split())}") from cause
        try:
            answer, error = job.result()
        except self.died as cause:
            raise WorkerDiedError(f"job {job.job_id} ended with no answer; see {job.paths.stderr}") from cause
        finally:
            self.running.discard(job)
        if isinstance(error, self.died):  # submitit raises it inside the work.
            raise WorkerDiedError(f"job {job.job_id} reached its time limit, which timeout_min sets") from error
        if error is not None:
            raise error
        return cast(T, answer)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        with self.lock:
            for job in list(self.running):
                job.cancel(check=False)


def executor_for(jobs: int | None, slurm: Mapping[str, Any] | None, out: Path) -> Executor:
    if launched():
        raise InputError("this command starts its own processes, with --jobs; start it without torchrun")
    if jobs is not None:
        check_number("--jobs", jobs, whole=True, at_least=1)
    if slurm is not None:
        return Slurm(jobs or SLURM_JOBS, out / "slurm", slurm)
    return Processes(jobs) if jobs and jobs > 1 else Executor()


_HERE = Executor()  # a worker process's own


def _become_worker(slot: int, threads: int, jobs: int) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and ends its workers.
    vars(sys.stderr)["isatty"] = lambda: False  # Several processes' progress bars would overwrite each other.
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a worker that is ended would leak.
    gc.freeze()  # Torch leaves very many lasting objects, which each collection and the exit would walk again.
    atexit.register(gc.freeze)
    torch.set_num_threads(threads)
    _HERE.crew.jobs = jobs
    if sys.platform == "linux":  # Being spawned, it would spawn its loader's workers, and each would import torch.
        multiprocessing.set_start_method("fork", force=True)
    if torch.cuda.is_available():
        torch.cuda.set_device(slot % torch.cuda.device_count())


def _work_here(work: Work[T]) -> T:
    return _HERE.alone(work)


def _answer_or_error(work: Work[T]) -> tuple[T | None, Exception | None]:
    """submitit would turn an error into text."""
    try:
        with closing(Executor()) as here:
            return here.alone(work), None
    except Exception as error:
        traceback.print_exc()
        return None, error
