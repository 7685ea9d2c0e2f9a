"""What a search asks of its machine: time, memory, processes and room on the disk."""

import gc
import weakref
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path

import pytest
import torch
from commands import refused, run

import fastdg
from fastdg.data import workers
from fastdg.data.loading import Loader
from fastdg.predicting import export
from fastdg.tuning import executors, outlines, runs, trials

SLOW = """
import fastdg, submitit

class Slow(fastdg.Method):
    def losses(self, batch, outputs):  # as submitit's handler does, at the signal that Slurm sends before the limit
        raise submitit.core.utils.UncompletedJobError("Job not requeued because: timed-out and not checkpointable.")
"""


def test_a_trial_that_reaches_slurms_time_limit_is_passed_over(experiment):
    pytest.importorskip("submitit")
    Path("slow.py").write_text(SLOW)
    options = {"trials": 2, "selection": "in-domain", "slurm": {"cluster": "debug"}, "jobs": 1}
    summary = fastdg.search(experiment, "s", methods=["erm", "slow.py:Slow"], **options)
    assert [trial["status"] for trial in summary["trials"]] == ["complete", "complete", trials.KILLED]
    assert "time limit" in summary["trials"][2]["reason"] and Path("s/best/model.safetensors").exists()


def test_the_manual_gives_slurms_time_limit():
    assert f"{executors.SLURM_MINUTES} minutes" in (Path(__file__).parents[2] / "docs/guides/scale.md").read_text(
        "utf-8"
    )


def test_a_finished_model_is_freed_without_the_garbage_collector(experiment, monkeypatch):
    models, alive, prepare = weakref.WeakSet(), [], trials.prepare

    def counting(*arguments):
        job = prepare(*arguments)
        models.add(job.run.model)
        alive.append(len(models))
        return job

    for module in (outlines, trials, runs):
        monkeypatch.setattr(module, "prepare", counting)
    gc.disable()
    try:
        fastdg.search(experiment, "s", methods=["erm", "matchdg"], trials=3)
    finally:
        gc.enable()
    assert len(alive) > 12 and max(alive) == 1  # The first three are only planned.


@pytest.mark.parametrize(("cores", "asked", "each"), [(2, 2, 0), (16, 8, 4), (6, 8, 2)])
def test_two_jobs_share_the_workers_and_the_cores(cores, asked, each, monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    with workers.Crew(jobs=2).within():
        assert Loader(workers=asked).workers == each


def test_each_process_of_a_search_knows_how_many_jobs_there_are(experiment, monkeypatch):
    Path("asking.py").write_text("from fastdg.data.loading import Loader\ndef ask(_): return Loader(workers=1).workers")
    monkeypatch.syspath_prepend(Path.cwd())
    with closing(executors.Processes(2)) as executor:
        assert executor.submit(import_module("asking").ask).result() == 0


def test_workers_last_from_one_piece_of_work_to_the_next(monkeypatch):
    started, start = [], workers.Workers.__init__
    monkeypatch.setattr(workers.Workers, "__init__", lambda *a, **k: started.append(1) or start(*a, **k))
    data = fastdg.DomainDataset(torch.utils.data.TensorDataset(torch.arange(8.0)), [0, 1] * 4, [0] * 4 + [1] * 4)

    def read(fold):
        with closing(Loader(workers=1)) as loader:
            return torch.cat(list(loader.in_order(data.subset(fold), 2))).tolist()

    with closing(executors.Executor()) as executor:
        for fold in torch.arange(8).chunk(2):
            assert executor.submit(lambda tasks, fold=fold: read(fold)).result() == fold.tolist()
    assert len(started) == 1


@contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("out", ["new/f.npz", "new/model.pt2", "new/deeper/model.onnx"])
def test_a_write_that_fails_is_named_and_leaves_nothing(experiment, out):
    experiment.run("run")
    command = "embed d.npz --backbone mlp --no-cache" if out.endswith("npz") else "export run"
    with files_of_at_most(500):
        line = refused(f"{command} --out {out}")
    assert f"cannot write {out}: File too large" in line
    assert sorted(path.name for path in Path().iterdir()) == ["d.npz", "run"]


def test_an_export_that_is_killed_while_it_works_has_written_nothing(experiment, monkeypatch):
    experiment.run("run")
    before, seen, check = set(Path().rglob("*")), [], export._difference
    monkeypatch.setattr(export, "_difference", lambda *a: seen.append(set(Path().rglob("*"))) or check(*a))
    run("export run --out new/model.pt2")
    assert seen[-1] == before


def test_a_journal_that_cannot_grow_is_named_and_keeps_its_whole_lines(experiment):
    experiment.save("e.yaml")
    command = "search --config e.yaml --methods erm --trials 3 --jobs 1 --out"
    run(f"{command} whole")
    with files_of_at_most(Path("whole/trials.jsonl").stat().st_size - 1000):
        assert "cannot write s/trials.jsonl: File too large" in refused(f"{command} s")
    kept = Path("s/trials.jsonl").read_text()
    assert kept.endswith("}\n")
    run(f"{command} s")
    assert Path("s/trials.jsonl").read_text().startswith(kept)
