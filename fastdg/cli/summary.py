"""What `fastdg train` prints before, during and after a run."""

from typing import Any

from fastdg._shared._text import aligned, printable
from fastdg.experiment.figures import beside_the_guess, in_digits, written
from fastdg.experiment.job import Job
from fastdg.objectives import OBJECTIVES, merit, metric_behind
from fastdg.train.trainer import Record

MOST_DOMAINS, WORST_SHOWN = 20, 5  # A split with more domains than the first shows only its worst.


def opening(job: Job) -> str:
    run, config = job.run, job.run.config
    parts = [
        f"{_what_trains(job)} on {config['data']}: {len(run.data)} training samples",
        run.data.goal.in_words(len(run.data.classes)),
        config["device"],
        config["precision"],
    ]
    if run.ranks.world > 1:
        parts.append(f"{run.ranks.world} ranks")
    loop = job.learner.trainer and job.learner.trainer.loop
    resuming = f"; resuming in the {loop.stage.name} stage" if loop else ""
    return printable(", ".join(parts)) + (f"{resuming}\n{_recipe(job)}" if job.learner.takes_methods else "")


def _what_trains(job: Job) -> str:
    config = job.run.config
    if job.learner.takes_methods:
        return f"{config['method']} with {config['backbone']}"
    return f"a {job.learner.title}" + (f" above {config['backbone']}" if config["freeze_backbone"] else "")


def _recipe(job: Job) -> str:
    training, model, encoder = job.experiment.training, job.experiment.model, job.task.encoder
    text = f"learning rate {training.lr:g}" + (f" ({training.head_lr:g} for the head)" if training.head_lr else "")
    text += ", batch norm frozen" if training.freeze_batch_norm else ""
    text += f", {model.adapter} above the frozen backbone" if model.freeze_backbone else ""
    steps, encoder = encoder.first_network(job.learner.blueprint).normalisation, encoder.of_inputs()
    if not steps or encoder.in_words():  # Text has no normalisation, and each column of a table has its own.
        return text

    def numbers(values: list[float]) -> str:
        shown = " ".join(f"{value / (encoder.pixel_max or 1):.3g}" for value in values[:3])
        return f"{shown} ..." if len(values) > 3 else shown

    roots = "the roots of their shares, then " if steps.get("hellinger") else ""
    return f"{text}; inputs normalised by {roots}mean {numbers(steps['mean'])} and std {numbers(steps['std'])}"


def epoch(record: Record) -> str:
    figures = (f"{name} {in_digits(value)}" for name, value in record.items() if isinstance(value, float))
    return printable(f"{record['stage']} {record['epoch']}: {', '.join(figures)}")


def closing(results: dict[str, Any]) -> str:
    config, guesses = results["config"], results["constant_guess"]
    metric = metric_behind(config["select"])
    rows: list[tuple[object, ...]] = [("split", "domain", "samples", metric, "constant guess")]
    for split, scores in results["splits"].items():
        domains = list(scores["domains"].items()) if scores else []
        guessed = {name: own[metric] for name, own in guesses.get(split, {}).get("domains", {}).items()}
        if len(domains) > MOST_DOMAINS:
            samples = sum(own["samples"] for _, own in domains)
            worst = sorted(domains, key=lambda item: (item[1][metric] is None, merit(metric, item[1][metric])))
            label = f"(all {len(domains):,}; the worst follow)"
            domains = [(label, {"samples": samples, metric: scores[metric]}), *worst[:WORST_SHOWN]]
            guessed[label] = guesses[split].get(metric)
        rows += [
            (split, name, own["samples"], written(own[metric], metric), written(guessed.get(name), metric))
            for name, own in domains
        ]
    figures = [
        f"{split} {name.replace('_', ' ')} {written(value, name)}{beside_the_guess(guesses[split].get(name), name)}"
        for name in dict.fromkeys([config["select"], OBJECTIVES[config["objective"]].metrics[0]])
        for split in ("val", "test")
        if (value := results[f"{split}_{name}"]) is not None
    ]
    others = (key for key in ("worst_group_accuracy", "match_overlap", "match_recall") if results.get(key) is not None)
    figures += [f"{key.replace('_', ' ')} {written(results[key], key)}" for key in others]
    kept = f"epoch {results['best_epoch']}: " if results["best_epoch"] else ""
    text = f"{aligned(rows, left=2)}\n\n{kept}{', '.join(figures)}"
    official = (results["splits"]["test"] or {}).get("wilds", {})
    overall = [f"{k} {in_digits(v)}" for k, v in official.items() if ":" not in k and isinstance(v, float)]
    return f"{text}\nWILDS's test scores: {', '.join(overall)}" if overall else text
