"""`adapt`."""

import copy
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastdg._shared._errors import InputError, warn_of_losses
from fastdg._shared._random import generator_for
from fastdg._shared._text import as_csv
from fastdg.adapting.estimate import ENOUGH_LABELS, estimate_of, for_coverage, on_own_labels
from fastdg.adapting.finding import as_the_estimator_had
from fastdg.adapting.new_data import NewData, read_new
from fastdg.adapting.rehearsal import cases_for, judged_steps
from fastdg.adapting.shift import shift_of
from fastdg.adapting.source import Source, as_the_model_saw, training_of
from fastdg.adapting.steps import FEWEST_ROWS, LABELS, STEPS, Correction, Rows, corrected_by, worth_labelling
from fastdg.data.runtime import Runtime
from fastdg.encoding.encoder import Context
from fastdg.experiment.config import as_yaml
from fastdg.experiment.report.rendering import render
from fastdg.models import Classifier
from fastdg.models.adapted import corrected
from fastdg.objectives import metric_behind
from fastdg.outputs import (
    ADAPTED,
    BEST,
    CONFIG,
    MODEL,
    PYTHON_COPIES,
    REPORT,
    RESULTS,
    TO_LABEL,
    OutputFolder,
    read_json,
    require_free,
)
from fastdg.predicting import Predictor
from fastdg.predicting.coverage import calibrate
from fastdg.reading.task import Request, skipped_notes
from fastdg.train.storage import model_bytes

FITTED_ON = 20_000  # of the new rows, beside those with labels
JOB = "adapted run"


def adapt(
    run: str | os.PathLike[str],
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    labels: Any = None,
    data: Any = None,
    trust_code: bool = False,
    tell: Callable[[str], object] = lambda note: warn_of_losses([note], stacklevel=4),
    **reading: Any,
) -> dict[str, Any]:
    """Adapt a run's model, or a search's, to a new domain's data. Write the result to `out`, and return `adapt.json`.

    Each step is first rehearsed on held-out training domains, and is applied only if it helped and did no real harm.

    Args:
        inputs: as `Predictor.predict` takes them. Any labels that they have are used.
        labels: one for each input, with None or NaN where it is unknown, if the inputs do not hold them.
        data: the run's training data, if it has moved or was a DataFrame. For an estimator's run, its `X`.
        trust_code: the run names a Python file, which must be executed.
        tell: gets each note. By default, what is left out is a warning.
        reading: how to read the inputs, as `Predictor.predict` takes it.
    """
    origin, folder = Path(run).expanduser(), Path(out).expanduser()
    predictor = Predictor.load(origin, trust_code)
    origin = origin if (origin / MODEL).is_file() else origin / BEST
    _check(predictor, origin, folder)
    data, inputs = as_the_estimator_had(origin, data, inputs)
    given = {name: reading[name] for name in ("cache", "cache_dir") if reading.get(name) not in (None, True)}
    experiment, task = training_of(origin, data, inputs, trust_code, **given)
    reading |= {"cache": experiment.data.cache, "cache_dir": experiment.data.cache_dir}
    reading["class_numbers"] = experiment.data.class_numbers  # The new labels must be spelt as training's were.
    task = as_the_model_saw(task, predictor.encoder)
    if (task.encoder.shape, task.train.classes) != (predictor.encoder.shape, predictor.blueprint.classes):
        raise InputError(f"the training data is no longer encoded as it was for {origin}; train again")

    runtime = Runtime.alone(predictor.module, None, "float32", None)
    context = Context(Request(**reading, augment=False), runtime, later=True)
    with closing(runtime.loader):
        new = read_new(inputs, labels, predictor.encoder, task, context)
        notes = context.notes + skipped_notes(context.skipped)
        if len(task.train.domains.unique()) < 2:
            notes.append(
                "training had one domain, so the rehearsals show no shift, and the estimate may well be too good"
            )
        if not (read_json(origin / RESULTS) or {}).get("digests"):
            notes.append("an older release trained this run, so a change to its training data's values would go unseen")
        for note in notes:
            tell(note)
        source = Source(predictor.module.to(runtime.device), task.train, len(task.encoder.shape) == 1, runtime)
        vectors = source.vectors_of(new.samples)
    chosen, rows = _fitted_on(source, new, vectors)

    goal = source.goal
    metric = metric_behind(experiment.training.select or goal.metrics[0])
    gain_metric = "r2" if goal.has_units else "auroc" if goal.has_flags else metric
    gain_metric = gain_metric.replace("calibration_error", "accuracy")
    cases = cases_for(experiment, task, len(vectors), len(new.labelled))
    records = judged_steps(cases, gain_metric, source, rows)
    steps = _with_proven_labels(records, source, rows)
    correction, own = corrected_by(steps, source, rows), on_own_labels(source, rows, steps)
    held_out, calibrated_on = for_coverage(cases, steps, own)
    shift = shift_of(task, source, new, vectors, rows, correction.outputs(source, rows))
    summary = {
        "kind": "adapt",
        "run": str(run),
        "samples": len(vectors),
        "labels": len(new.labelled),
        "steps": [record for record in records if record["applied"]],
        "passed_over": [record for record in records if not record["applied"]],
        "gain_metric": gain_metric,
        "estimate": estimate_of(cases, steps, metric, source, rows, own, shift["unfamiliar"]["share"]),
        "shift": shift,
        "coverage_from": calibrated_on,
        "holds_new_rows": False,
        "notes": notes,
    }
    model, blueprint = copy.deepcopy(predictor.module).cpu(), predictor.blueprint
    if steps:
        model, blueprint = _module(model, source, correction), replace(blueprint, correction=source.normalisation)
    # Labels vouch for the new rows, if they have mended the model or measured its errors.
    is_known = (LABELS in steps or len(rows.labelled) >= ENOUGH_LABELS) and len(vectors) >= FEWEST_ROWS
    with closing(runtime.loader):
        calibrate(model.to(runtime.device), held_out, task.train, runtime, new.samples if is_known else None)
    to_label = [[new.name_of(sample)] for sample in chosen[worth_labelling(rows)].tolist()]

    with closing(OutputFolder(folder, JOB)) as output, output.together():
        written = output.write_json(ADAPTED, summary | {"to_label": output.unspoilt_name(TO_LABEL)})
        for name in (name for name in PYTHON_COPIES if (origin / name).is_file()):
            output.write(name, (origin / name).read_bytes())
        output.write(MODEL, model_bytes(model, blueprint, predictor.encoder))
        output.write(CONFIG, as_yaml(experiment.to_dict()))
        results = read_json(origin / RESULTS) or {}
        output.write_json(
            RESULTS, {key: results[key] for key in ("config", "classes")} | {"estimate": summary["estimate"]}
        )
        output.write(written["to_label"], as_csv([["name"], *to_label]))
        about = {name: step.about for name, step in STEPS.items()}
        output.write(REPORT, render("adapt.html", title=f"{run}, adapted", about=about, **written))
    return written


def _check(predictor: Predictor, origin: Path, folder: Path) -> None:
    if (origin / ADAPTED).exists():
        raise InputError(f"{origin} is adapted already; adapt the run that it came from, with all the new data")
    if predictor.blueprint.goal.has_positions:
        raise InputError("adapt takes classification, regression and multi-label models, and not one of tokens")
    if folder.resolve() == origin.resolve():
        raise InputError("adapt leaves the run as it is; choose another output folder")
    require_free(folder, JOB)


def _fitted_on(source: Source, new: NewData, vectors: Tensor) -> tuple[Tensor, Rows]:
    """Which samples the steps see. The labelled ones come first."""
    known = torch.randperm(len(new.labelled), generator=generator_for("labelled"))[:FITTED_ON]
    others = torch.randperm(len(vectors), generator=generator_for("new"))
    chosen = torch.cat([new.labelled[known], others[~torch.isin(others, new.labelled)][:FITTED_ON]])
    if not (vectors := vectors[chosen]).isfinite().all():
        raise InputError("the model's features of the new data hold NaN or infinity")
    labels = source.standardised(new.labels[known]) if len(known) else new.labels
    return chosen, Rows.of(source, vectors, torch.arange(len(known)), labels)


def _with_proven_labels(records: list[dict[str, Any]], source: Source, rows: Rows) -> list[str]:
    """The steps to apply. The new labels may show by themselves that they help, where no rehearsal could."""
    steps = [record["name"] for record in records if record["applied"]]
    more = [name for name in STEPS if name in (*steps, LABELS)]
    if more == steps or (without := on_own_labels(source, rows, steps)) is None:
        return steps
    losses = [one.losses() for one in (without, on_own_labels(source, rows, more)) if one]
    if (gains := losses[0] - losses[1]).mean() <= 3 * gains.std() / len(gains) ** 0.5:
        return steps
    record = next(record for record in records if record["name"] == LABELS)
    record |= {"applied": True, "reason": "it clearly helped on the new labels"}
    record |= {"rehearsed_gain": record["gain"], "gain": float(gains.mean())}
    return more


def _module(original: Classifier, source: Source, correction: Correction) -> Classifier:
    outputs, width = len(correction.bias), source.vectors.shape[1]
    with torch.random.fork_rng(devices=[]):
        model = corrected(original, source.takes_vectors, source.normalize, width, outputs)
    weight = correction.weight if source.axes is None else correction.weight @ source.axes.T
    model.head.load_state_dict(
        {"weight": torch.cat([correction.factor * torch.eye(outputs), weight], 1), "bias": correction.bias}
    )
    if correction.alignment is not None:
        model.get_buffer("featurizer.corrected.alignment").copy_(correction.alignment)
    for name, buffer in original.named_buffers(recurse=False):
        model.register_buffer(name, buffer)
    return model
