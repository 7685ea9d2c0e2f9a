"""An experiment that is ready to train."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastdg import migrations
from fastdg._shared._errors import InputError, as_input_errors
from fastdg.data.dataset import DomainDataset
from fastdg.data.decoded import file_digest
from fastdg.data.runtime import Runtime, has_bfloat16
from fastdg.encoding.encoder import Context, state_of
from fastdg.encoding.kinds import Encoded, encoded
from fastdg.experiment import recipes, tensorboard
from fastdg.experiment.applying import OF_A_LOOP, what_applies
from fastdg.experiment.columns import leak_warnings, profile, with_importance
from fastdg.experiment.config import as_yaml
from fastdg.experiment.evidence import evidence_of, standard_error
from fastdg.experiment.figures import figure, title_of
from fastdg.experiment.imported import of_imported
from fastdg.experiment.members import member_of
from fastdg.experiment.report.page import run_page
from fastdg.experiment.section import Section, options_of
from fastdg.experiment.setup import Setup
from fastdg.learners import LEARNERS
from fastdg.learners.calibration import outputs_of
from fastdg.learners.learner import Assignment, Learner
from fastdg.methods import METHODS
from fastdg.models.backbones import is_file
from fastdg.models.small import BUILT_IN, FOR_VECTORS
from fastdg.objectives import merit, metric_behind
from fastdg.outputs import EVIDENCE, REPORT, RESULTS, read_json
from fastdg.predicting.coverage import Answered, calibrate
from fastdg.predicting.predictor import Predictor
from fastdg.reading.sources import read, what_is_unlearnable
from fastdg.reading.task import Request, Task, skipped_notes
from fastdg.train.checkpoint import RunFolder, SharedFolder, read_checkpoint
from fastdg.train.evaluation import Observed
from fastdg.train.run import Run
from fastdg.train.settings import Settings
from fastdg.train.sharing import SharedStages
from fastdg.train.storage import model_bytes, python_files
from fastdg.train.timing import advice
from fastdg.train.trainer import Callback

# The other settings of the data only say where it is and which samples to take, and its digests show what came of them.
ENCODING_SETTINGS = ["image_size", "decimal", "day_first", "categorical_columns", "missing_values", "text_encoder"]
ENCODING_SETTINGS += ["tables", "full_decode", "plain_preprocessing", "clip_numbers", "crop_long_images"]


@dataclass
class Job:
    """`open` claims a folder, `finish` trains and writes to it, and `close` gives it up."""

    experiment: Setup  # resolved
    task: Encoded
    learner: Learner
    notes: list[str]
    held_out: Observed | None = None  # a search's answers for its rows, from models that had not seen them
    folder: SharedFolder | None = None
    board: tensorboard.TensorBoard | None = None
    stored: dict[str, Any] | None = None  # the results, where a learner with no checkpoint had finished before
    observed: dict[str, Observed] = field(default_factory=dict)  # by split

    @property
    def run(self) -> Run:
        return self.learner.run

    def sharing(self) -> "Job":
        """It takes its earlier stages from the cache, or leaves them there."""
        trainer, cache = self.learner.trainer, Request(**self.experiment.data).the_cache
        if trainer and cache and self.run.ranks.world == 1 and (later := trainer.method.later_settings()) is not None:
            trainer.shared = SharedStages(cache, self.run, later, partial(state_of, self.task.encoder))
        return self

    def open(self, path: Path, resume: bool) -> None:
        run = self.run
        self.folder = SharedFolder(path, "run", resume, run.ranks)
        run.digests = run.ranks.on_first(lambda: run.digests)  # of the model as it is before any fitting
        if self.learner.trainer is not None:
            self.learner.trainer.keep_in(self.folder, resume)
        elif resume:
            self.stored = run.ranks.on_first(lambda: self.finished_in(path))

    def finish(self) -> dict[str, Any]:
        """Train what is left, write the run's files and return its results."""
        run, learner, trainer, shared = self.run, self.learner, self.learner.trainer, self.folder
        assert shared is not None
        if self.stored:
            run.ranks.finished()
            return self.stored
        self.experiment = self.experiment.updated(training={"precision": run.config["precision"]})  # if it resumed
        shared.write(lambda folder: folder.write_config(as_yaml(what_applies(self.experiment))))
        for name, contents in python_files(learner.blueprint, self.task.encoder).items():
            shared.write(partial(RunFolder.write, name=name, contents=contents))
        if self.experiment.training.tensorboard and shared.own is not None and trainer is not None:
            self.board = tensorboard.TensorBoard(shared.path)
            trainer.callbacks.append(self.board)
        with shared.saving_model(
            lambda: model_bytes(run.model, learner.blueprint, self.task.encoder), lambda: trainer and trainer.best
        ):
            learner.train()
            self._keep_errors()
        self.observed = run.observed_splits(self.observe, self.task.test)  # Nothing of the test data is scored before.
        results = run.results(self.observed, trainer.results() if trainer else {"compiled": {}, "best_epoch": None})
        results["learnt"] = learner.learnt
        results["columns"] = with_importance(profile(self.task), self.task, run)
        results["warnings"] = [
            *_at_chance(self.observed.get("val"), results),
            *leak_warnings(results["columns"]),
            *_on_left_out(self.task),
            *(trainer.method.context.warnings if trainer else ()),
            *advice(results["timing"]),
        ]
        shared.write(lambda folder: self._report(folder, results))
        shared.write(lambda folder: folder.write_results(results))
        run.ranks.finished()
        return results

    def observe(self, data: DomainDataset) -> Observed:
        run = self.run
        with run.runtime.seeded(run.settings.seed, "evaluation"):
            predictor = Predictor(self.task.encoder, run.model, self.learner.blueprint)
            return predictor.observe(data, run.runtime.for_evaluation())

    def _keep_errors(self) -> None:
        """For `--coverage`."""
        seen, run = self.held_out, self.run
        if seen is None and run.val and self.task.context.request.val_domains and not run.data.goal.has_positions:
            seen = self.observe(run.val)
        if seen is not None and (outputs := outputs_of(seen)).shape[1]:
            calibrate(run.model, Answered(outputs, seen.data.labels, seen.data.domains), self.task.train, run.runtime)

    def _report(self, folder: RunFolder, results: dict[str, Any]) -> None:
        split, seen = list(self.observed.items())[-1]
        scores = results["splits"][split]
        if split == "train" and self.held_out is not None:
            split, seen, scores = "held_out", self.held_out, self.held_out.scores()
        with folder.together():
            evidence = folder.write_json(EVIDENCE, evidence_of(seen, split, scores, self.task))
            folder.write(REPORT, run_page(self.learner, self.observed, results, evidence, seen))

    def finished_in(self, folder: Path) -> dict[str, Any] | None:
        """The results of this same run, if it has nothing left to do there. Another run raises an OtherRunError."""
        stored, run, trainer = read_json(folder / RESULTS), self.run, self.learner.trainer
        results = stored and migrations.results(stored)
        saved = None if results and results["digests"] else read_checkpoint(folder)
        unused = {} if trainer else {name: run.chosen[name] for name in OF_A_LOOP if name in run.chosen}
        if saved:
            run.require_continues(saved["identity"] | unused, "the checkpoint")
        elif results:
            digests = results["digests"] or migrations.identity(results["config"])
            run.require_continues(results["config"] | digests | unused, "its results")
        if not results or (trainer and results["config"]["epochs"] != run.settings.epochs):
            return None
        if saved and trainer and self.task.test:  # No digest covers its test data, so its score must bear it out.
            run.model.load_state_dict(saved["best_weights"])
            trainer.method.after_training()
            score = self.observe(self.task.test).scores([usual := run.usual])[usual]
            if not math.isclose(score or 0, (results["splits"]["test"] or {}).get(usual) or 0, rel_tol=1e-4):
                return None
        return results

    def close(self) -> None:
        self.learner.close()
        for opened in (self.folder, self.board):
            if opened is not None:
                opened.close()


def runtime_for(training: Section) -> Runtime:
    return Runtime.choose(nn.Identity(), training.device, training.precision, training.workers)


def encode(experiment: Setup, task: Task, runtime: Runtime) -> Encoded:
    """`task` as it was read, for this experiment's model."""
    experiment = recipes.before_encoding(experiment, task)
    runtime = replace(runtime, micro_batch=experiment.training.micro_batch)
    return encoded(task, experiment.model, Context(Request(**experiment.data), runtime, opens_images=True))


@as_input_errors()
def prepare(experiment: Setup, task: Task | None = None, callbacks: Iterable[Callback] = ()) -> Job:
    """Everything that a user's mistake can stop, the quickest checks first. It trains and writes nothing.

    `task` saves reading the data again, and encoding it too if that has been done. It is not changed.
    """
    if experiment.training.tensorboard:
        tensorboard.writer_class()
    runtime, was_chosen = runtime_for(experiment.training), bool(experiment.method.name)
    task = task or read(Request(**experiment.data))
    if why := what_is_unlearnable(task):
        raise InputError(why)
    experiment = recipes.before_encoding(experiment, task)
    task = task if isinstance(task, Encoded) else encode(experiment, task, runtime)
    experiment = recipes.resolve(experiment, task)
    runtime = _with_precision_for(experiment, runtime)

    model, hduva = experiment.model, recipes.hduva_settings(experiment.model)
    settings = [*model.items(), *experiment.method.settings.items()]
    files = {key: name for key, name in settings if key.endswith("backbone") and is_file(str(name))}

    sources = experiment.method.source()
    for key, file in files.items():
        sources |= {f"the source of the {key}": file_digest(file)} | of_imported(file)

    given = Assignment(
        task=task,
        model=model,
        method=experiment.method.build(),
        training=Settings(
            **{one.name: experiment.training[one.name] for one in fields(Settings) if one.name != "optimizer"}
        ),
        val_share=experiment.training.val_share,
        runtime=runtime,
        hduva=hduva,
        described=_described(experiment, task) | (hduva or {}),
        member=lambda text, part, learnt: prepare(member_of(experiment, text).updated(model=learnt), part).learner,
    )
    learner = LEARNERS[model.learner](given)
    run = learner.run
    run.digests_of_inputs = lambda: task.digests | sources
    if learner.trainer is not None:
        learner.trainer.add_callbacks(callbacks)
    experiment = experiment.updated(training={"precision": run.config["precision"]})
    notes = task.notes + skipped_notes(task.skipped) + recipes.model_notes(model)
    if learner.trainer is not None:
        notes += learner.trainer.method.context.notes + learner.trainer.method.context.warnings
    if run.runtime.precision == torch.bfloat16 and not has_bfloat16(runtime.device):
        notes.append(f"{runtime.device} has no bfloat16 of its own, so this run is far slower than one in float32")
    if task.unlabelled and not given.method.aligns:
        users = ", ".join(name for name, kind in METHODS.items() if kind.aligns)
        what = given.method.flag if learner.takes_methods else f"a {learner.title}"
        notes.append(f"{what} cannot use --unlabelled, and trains without it; {users} and fastdg adapt can")
    if task.layout:
        notes.insert(0, f"the folders are read as {task.layout}")
    if not was_chosen and experiment.method.name == "erm" and learner.takes_methods:
        notes.append("MatchDG needs two domains, and classes or a target to match within, so the method is erm")
    return Job(experiment, task, learner, notes)


def _with_precision_for(experiment: Setup, runtime: Runtime) -> Runtime:
    """What "auto" can tell before the model exists. Untailored, it is bfloat16 for any model on a GPU."""
    if not runtime.automatic:
        return runtime
    if not experiment.data.tailor_defaults:
        return replace(runtime.for_evaluation(), automatic=False)
    is_plain = experiment.model.freeze_backbone or experiment.model.backbone in FOR_VECTORS
    return replace(runtime, precision=torch.float32) if is_plain else runtime


def _described(experiment: Setup, task: Encoded) -> dict[str, Any]:
    """For `config` in results.json."""
    data, model = experiment.data, experiment.model
    return {
        "data": str(data.source),
        "test_domains": task.test.present_domains(),
        "val_domains": data.val_domains and sorted(map(str, data.val_domains)),
        **{name: data[name] for name in ENCODING_SETTINGS},
        "augment": data.augment and getattr(task.train.x, "augment", False),
        "model": model.kind,
        **{name: model[name] for name in ("learner", "backbone", "mean", "std", "freeze_backbone", "adapter")},
        **{name: model[name] for name in (*options_of(LEARNERS[model.learner].Settings), "calibration", "threshold")},
        "pretrained": bool(model.pretrained) and model.backbone not in BUILT_IN,
        "lora": model.lora,
        "with_unlabelled": bool(task.unlabelled) and experiment.method.kind.aligns,
        "tag": experiment.training.tag,
    }


def _at_chance(seen: Observed | None, results: dict[str, Any]) -> list[str]:
    """By the metric that selects."""
    if seen is None:
        return []
    metric = metric_behind(results["config"]["select"])
    score, guess = results["splits"]["val"][metric], results["constant_guess"]["val"].get(metric)
    if score is None or guess is None or metric == "calibration_error":
        return []
    error = standard_error(seen, torch.arange(len(seen.data)), metric) or 0.0
    if merit(metric, score) - merit(metric, guess) > 2 * error:
        return []
    return [
        f"validation ended at chance: {title_of(metric)} {figure(score, metric)} on {len(seen.data)} samples, where a "
        f"constant guess gets {figure(guess, metric)}; see with fastdg data that the data is read as you mean it, and "
        "then check the rate (--lr)"
    ]


def _on_left_out(task: Encoded) -> list[str]:
    return [
        f"the score leaves out {len(some):,} {why}" + (", which leaves no test data" if not task.test else "")
        for why, some in task.skipped.items()
        if why.startswith("test samples")
    ]
