"""An experiment that is ready to train."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastdg import migrations
from fastdg._shared._errors import InputError, as_input_errors
from fastdg.data.decoded import file_digest
from fastdg.data.runtime import Runtime, has_bfloat16
from fastdg.encoding.encoder import Context, state_of
from fastdg.encoding.kinds import Encoded, encoded
from fastdg.experiment import recipes, tensorboard
from fastdg.experiment.columns import leak_warnings, profile, with_importance
from fastdg.experiment.config import as_yaml
from fastdg.experiment.evidence import evidence_of, standard_error
from fastdg.experiment.figures import figure, title_of
from fastdg.experiment.imported import of_imported
from fastdg.experiment.members import member_of
from fastdg.experiment.report.page import run_page
from fastdg.experiment.section import Section, options_of
from fastdg.experiment.setup import Setup
from fastdg.learners import LEARNERS, Network
from fastdg.learners.boosting import ForestParts
from fastdg.methods import METHODS
from fastdg.models.backbones import is_file
from fastdg.models.small import BUILT_IN, FOR_VECTORS
from fastdg.objectives import merit, metric_behind
from fastdg.outputs import EVIDENCE, REPORT, RESULTS, read_json
from fastdg.reading.sources import read, what_is_unlearnable
from fastdg.reading.task import Request, Task, skipped_notes
from fastdg.train.checkpoint import RunFolder, read_checkpoint
from fastdg.train.run import Callback, Run
from fastdg.train.settings import Settings
from fastdg.train.storage import python_files
from fastdg.train.timing import advice

# The other settings of the data only say where it is and which samples to take, and its digests show what came of them.
ENCODING_SETTINGS = ["image_size", "decimal", "day_first", "categorical_columns", "missing_values", "text_encoder"]
ENCODING_SETTINGS += ["tables", "full_decode", "plain_preprocessing"]
OF_LEARNERS = {"forest": tuple(options_of(ForestParts)), "blend": ("members", "weights")}


@dataclass
class Job:
    """`run.open` claims a folder, `finish` trains and writes to it, and `close` gives it up."""

    experiment: Setup  # resolved
    task: Encoded
    run: Network
    notes: list[str]
    board: tensorboard.TensorBoard | None = None

    def finish(self) -> dict[str, Any]:
        """Train what is left, write the run's files and return its results."""
        run = self.run
        self.experiment = self.experiment.updated(training={"precision": run.config["precision"]})  # if it resumed
        run.write(lambda folder: folder.write_config(as_yaml(self.experiment.to_dict())))
        for name, contents in python_files(run.blueprint, self.task.encoder).items():
            run.write(partial(RunFolder.write, name=name, contents=contents))
        if self.experiment.training.tensorboard and run.directory is not None:
            self.board = tensorboard.TensorBoard(run.directory.path)
            run.callbacks.append(self.board)
        results = run.train_and_score(lambda: run.blueprint, self.task.encoder, self.task.test)
        results["learnt"] = run.learnt
        results["columns"] = with_importance(profile(self.task), self.task, run)
        results["warnings"] = [
            *_at_chance(run, results),
            *leak_warnings(results["columns"]),
            *_on_left_out(self.task),
            *advice(results["timing"]),
        ]
        run.write(lambda folder: self._report(folder, results))
        run.write(lambda folder: folder.write_results(results))
        run.ranks.finished()
        return results

    def _report(self, folder: RunFolder, results: dict[str, Any]) -> None:
        split, seen = list(self.run.observed.items())[-1]
        scores = results["splits"][split]
        if split == "train" and (held_out := self.run.held_out) is not None:
            split, seen, scores = "held_out", held_out, held_out.scores()
        with folder.together():
            evidence = folder.write_json(EVIDENCE, evidence_of(seen, split, scores, self.task))
            page = run_page(self.run, results, evidence, seen, state_of(self.task.encoder), self.task.columns)
            folder.write(REPORT, page)

    def finished_in(self, folder: Path) -> dict[str, Any] | None:
        """The results of this same run, if it has nothing left to do there. Another run raises an OtherRunError."""
        stored, run = read_json(folder / RESULTS), self.run
        results = stored and migrations.results(stored)
        saved = None if results and results["digests"] else read_checkpoint(folder)
        if saved:
            run.require_continues(saved["identity"], "the checkpoint")
        elif results:
            run.require_continues(
                results["config"] | (results["digests"] or migrations.identity(results["config"])), "its results"
            )
        if not results or results["config"]["epochs"] != run.settings.epochs:
            return None
        if saved and self.task.test:  # No digest covers its test data, so its score must bear it out.
            run.model.load_state_dict(saved["best_weights"])
            run.method.after_training()
            score = run.selection.observe(run.model, self.task.test).scores([usual := run.selection.usual])[usual]
            if not math.isclose(score or 0, (results["splits"]["test"] or {}).get(usual) or 0, rel_tol=1e-4):
                return None
        return results

    def close(self) -> None:
        self.run.close()
        if self.board is not None:
            self.board.close()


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
    files = {key: name for key, name in model.items() if key.endswith("backbone") and is_file(str(name))}

    sources = experiment.method.source()
    for key, file in files.items():
        sources |= {f"the source of the {key}": file_digest(file)} | of_imported(file)

    def make_member(text: str, part: Encoded, learnt: dict[str, Any]) -> Network:
        return prepare(member_of(experiment, text).updated(model=learnt), part).run

    run = LEARNERS[model.learner](
        task,
        model,
        experiment.method.build(),
        Settings(**{one.name: experiment.training[one.name] for one in fields(Settings) if one.name != "optimizer"}),
        runtime,
        hduva=hduva,
        sources=sources,
        val_share=experiment.training.val_share,
        callbacks=callbacks,
        described=_described(experiment, task) | (hduva or {}),
        **({"make_member": make_member} if model.learner == "blend" else {}),
    )
    experiment = experiment.updated(training={"precision": run.config["precision"]})
    notes = task.notes + skipped_notes(task.skipped) + recipes.model_notes(model)
    if run.runtime.precision == torch.bfloat16 and not has_bfloat16(runtime.device):
        notes.append(f"{runtime.device} has no bfloat16 of its own, so this run is far slower than one in float32")
    if task.unlabelled and not run.method.aligns:
        users = ", ".join(name for name, kind in METHODS.items() if kind.aligns)
        what = run.method.flag if run.takes_methods else f"a {run.title}"
        notes.append(f"{what} cannot use --unlabelled, and trains without it; {users} and fastdg adapt can")
    if task.layout:
        notes.insert(0, f"the folders are read as {task.layout}")
    if not was_chosen and experiment.method.name == "erm" and run.takes_methods:
        notes.append("MatchDG needs two domains, and classes or a target to match within, so the method is erm")
    return Job(experiment, task, run, notes)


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
        **{name: model[name] for name in (*OF_LEARNERS.get(model.learner, ()), "calibration", "threshold")},
        "pretrained": bool(model.pretrained) and model.backbone not in BUILT_IN,
        "lora": model.lora,
        "with_unlabelled": bool(task.unlabelled) and experiment.method.kind.aligns,
        "tag": experiment.training.tag,
    }


def _at_chance(run: Run, results: dict[str, Any]) -> list[str]:
    """By the metric that selects."""
    if (seen := run.observed.get("val")) is None:
        return []
    metric = metric_behind(run.selection.select)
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
