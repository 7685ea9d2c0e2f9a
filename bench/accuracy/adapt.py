"""`fastdg.adapt` on real data: `python -m bench.accuracy.adapt gains|harm|scale DATA`.

Each held-out domain is split in two. One half is shown to `adapt`, and the other, which it never sees, is scored.
"""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fastdg
from bench import machine, report, results
from bench.accuracy.sets import data_sets
from bench.jobs import in_a_fresh_process
from bench.timing.rows import peer

Row = list[str]
SHOWN = 1200


class Trained:
    """A search's linear model without one domain, and that domain's rows in random order."""

    def __init__(self, data: dict[str, Any], domain: object, folder: str) -> None:
        data, self.folder = data | {"test_domains": [domain]}, folder
        self.found = fastdg.search(fastdg.Experiment(data), f"{folder}/found", learners=["linear"])
        if data["source"].endswith(".npz"):
            arrays = np.load(data["source"])
            own = arrays["domain"] == domain
            x, y = arrays["x"][own], arrays["y"][own]
        else:
            frame = pd.read_csv(data["source"], dtype=str, keep_default_na=False)
            x = frame[frame.pop(data.get("domain_column", "domain")) == domain]
            y = x.pop(data.get("label_column", "label")).to_numpy()
        self.is_regression = self.found["objective"] == "regression"
        order = np.random.default_rng(0).permutation(len(y))
        self.x, self.y = x, y.astype(float if self.is_regression else str)
        self.shown, self.unseen = order[: min(len(y) // 2, SHOWN)], order[len(y) // 2 :][: 2 * SHOWN]

    def rows(self, some: np.ndarray) -> Any:
        return self.x[some] if isinstance(self.x, np.ndarray) else self.x.iloc[some]

    def answers(self, run: str, some: np.ndarray, **options: Any) -> pd.DataFrame:
        return fastdg.Predictor.load(f"{self.folder}/{run}").predict(self.rows(some), **options)

    def score(self, run: str, some: np.ndarray) -> float:
        """Accuracy, or R² against the whole domain's variance."""
        answers = self.answers(run, some).iloc[:, 1].to_numpy()
        if self.is_regression:
            return float(1 - np.square(answers - self.y[some]).mean() / self.y.var())
        return float((answers.astype(str) == self.y[some]).mean())

    def adapted(self, shown: np.ndarray, labelled: Any = ()) -> dict[str, Any]:
        labels = [self.y[row] if place in labelled else None for place, row in enumerate(shown)]
        return fastdg.adapt(f"{self.folder}/found", self.rows(shown), f"{self.folder}/adapted", labels=labels)

    def gain(self, some: np.ndarray) -> float:
        return self.score("adapted", some) - self.score("found", some)

    def coverage(self) -> float:
        answers, true = self.answers("adapted", self.unseen, coverage=0.9), self.y[self.unseen]
        if self.is_regression:
            return float(((answers["low"] <= true) & (true <= answers["high"])).mean())
        return statistics.fmean(one in some.split("|") for one, some in zip(true, answers["set"], strict=True))


def each_domain(args: argparse.Namespace, name: str, most: int = 4) -> Iterator[Trained]:
    data = data_sets(args.data)[name][0]
    if data["source"].endswith(".npz"):
        domains = np.unique(np.load(data["source"])["domain"]).tolist()
    else:
        sizes = pd.read_csv(data["source"], dtype=str)[data.get("domain_column", "domain")].value_counts()
        domains = sizes.index.tolist()
    for domain in domains[:most]:
        with tempfile.TemporaryDirectory() as folder:
            yield Trained(data, domain, folder)


def _peer(one: Trained, source: str, method: str) -> float:
    """Above a logistic regression, on up to 3,000 training rows."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    skada, arrays = peer("skada"), np.load(source)
    others = np.flatnonzero(arrays["domain"] != next(iter(one.found["best"]["test"]["domains"])))
    others = np.random.default_rng(0).permutation(others)[:3000]
    classes, y = np.unique(arrays["y"][others].astype(str), return_inverse=True)
    x, new = arrays["x"][others].astype(float), one.rows(one.shown).astype(float)
    plain = LogisticRegression(max_iter=300).fit(x, y)
    unseen, true = one.rows(one.unseen).astype(float), one.y[one.unseen]
    before = (classes[plain.predict(unseen)] == true).mean()
    if method == "by hand":
        for domain in np.unique(domains := arrays["domain"][others]):
            x[domains == domain] = StandardScaler().fit_transform(x[domains == domain])
        answers = LogisticRegression(max_iter=300).fit(x, y).predict(StandardScaler().fit(new).transform(unseen))
        return float((classes[answers] == true).mean() - before)
    adapter = {"CORAL": skada.CORALAdapter(), "subspaces": skada.SubspaceAlignmentAdapter(n_components=64)}[method]
    model = skada.make_da_pipeline(adapter, LogisticRegression(max_iter=300))
    model.fit(np.vstack([x, new]), np.r_[y, np.full(len(new), -1)], sample_domain=np.r_[[1] * len(x), [-1] * len(new)])
    return float((classes[model.predict(unseen)] == true).mean() - before)


def gains(args: argparse.Namespace) -> Iterator[Row]:
    titles = ["Unlabelled, on the rows shown", "Unlabelled", "20 random labels", "20 labels from `to_label.csv`"]
    titles += ["SKADA's CORAL", "SKADA's subspace alignment", "Standardising each domain by hand"]
    columns, head, source = [], ["Gain in points"], data_sets(args.data)["pacs_resnet18"][0]["source"]
    for one in each_domain(args, "pacs_resnet18"):
        head.append(f"{next(iter(one.found['best']['test']['domains']))} ({one.score('found', one.unseen):.1%})")
        one.adapted(one.shown)
        found, best = [one.gain(one.shown), one.gain(one.unseen)], pd.read_csv(f"{one.folder}/adapted/to_label.csv")
        for labelled in (range(20), set(best["name"][:20])):
            one.adapted(one.shown, labelled)
            found.append(one.gain(one.unseen))
        columns.append([*found, *(_peer(one, source, method) for method in ("CORAL", "subspaces", "by hand"))])
    yield [*head, "Mean"]
    for title, row in zip(titles, np.array(columns).T, strict=True):
        yield [title, *(f"{100 * gain:+.1f}" for gain in (*row, row.mean()))]


def harm(args: argparse.Namespace) -> Iterator[Row]:
    yield [
        "Data",
        "Domains",
        "Whole",
        "Skewed",
        "One class",
        "50 rows",
        "Estimate's error",
        "Expectation's error",
        "90% sets cover",
    ]
    for name in args.sets:
        found = []
        for one in each_domain(args, name, 4 if name.startswith("pacs") else args.domains):
            strata = np.digitize(one.y, np.quantile(one.y, [0.25, 0.5, 0.75])) if one.is_regression else one.y
            places, rng = np.unique(strata, return_inverse=True)[1], np.random.default_rng(1)
            chances = rng.permutation(np.geomspace(1, 0.1, places.max() + 1))
            masks = [rng.random(len(places)) < chances[places], places == places[one.shown[0]]]
            estimate = one.adapted(one.shown)["estimate"]
            errors = [
                _error(one, run, about) for run, about in (("adapted", estimate), ("found", one.found["expectation"]))
            ]
            row, coverage = [one.gain(one.unseen)], one.coverage()
            pairs = [(one.shown[mask[one.shown]], one.unseen[mask[one.unseen]]) for mask in masks]
            for shown, unseen in (*pairs, (one.shown[:50], one.unseen)):
                one.adapted(shown)
                row.append(one.gain(unseen))
            found.append([*row, *errors, coverage])
        *changes, ours, theirs, covered = np.mean(found, 0)
        yield [
            name,
            str(len(found)),
            *(f"{100 * one:+.1f}" for one in changes),
            f"{float(f'{ours:.3g}'):g}",
            f"{float(f'{theirs:.3g}'):g}",
            f"{covered:.0%}",
        ]


def _error(one: Trained, run: str, estimate: dict[str, Any]) -> float:
    answers, true = one.answers(run, one.unseen).iloc[:, 1].to_numpy(), one.y[one.unseen]
    if one.is_regression:
        return float(abs(np.sqrt(np.square(answers - true).mean()) - estimate["value"]))
    right = pd.Series(answers.astype(str) == true)
    return float(
        abs(
            (right.mean() if estimate["metric"] == "accuracy" else right.groupby(true).mean().mean())
            - estimate["value"]
        )
    )


def _adapted_at_scale(folder: str) -> tuple[float, int, int]:
    started = time.perf_counter()
    steps = fastdg.adapt(f"{folder}/run", f"{folder}/new.npy", f"{folder}/adapted")["steps"]
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, len(steps)


def scale(args: argparse.Namespace) -> Iterator[Row]:
    """Ten classes, each of which moves in its own way in each domain."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(10, 384)) * 0.2

    def domain(rows: int) -> tuple[np.ndarray, np.ndarray]:
        labels, moved = rng.integers(10, size=rows), (centres + rng.normal(size=centres.shape) * 0.4).astype(np.float32)
        return moved[labels] + rng.standard_normal((rows, 384), np.float32), labels

    with tempfile.TemporaryDirectory() as folder:
        x, y = map(np.concatenate, zip(*(domain(5000) for _ in range(4)), strict=True))
        np.savez(f"{folder}/old.npz", x=x, y=y, domain=np.repeat(np.arange(4), 5000))
        np.save(f"{folder}/new.npy", domain(100_000)[0])
        fastdg.Experiment(f"{folder}/old.npz", method="erm").run(f"{folder}/run")
        seconds, kilobytes, steps = in_a_fresh_process(_adapted_at_scale, folder)
    yield ["New vectors", "Training vectors", "Steps applied", "Time", "Peak memory"]
    yield ["100,000 of 384", "20,000", str(steps), f"{seconds:.0f} s", f"{kilobytes / 2**20:.2f} GiB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["gains", "harm", "scale"])
    parser.add_argument("data", type=Path, nargs="?")
    usual = "pacs_resnet18 pacs_dinov2 amazon_words sentences heart bike hotels houses bank air lifting"
    parser.add_argument("--sets", nargs="+", default=usual.split())
    parser.add_argument("--domains", type=int, default=2, help="of each set but PACS, the largest")
    args, rows = parser.parse_args(), []
    for row in globals()[args.name](args):
        print(row, flush=True)
        rows.append(row)
    results.save(results.FOLDER / f"grid-adapt-{args.name}.json", machine.stamp() | {"head": rows[0], "rows": rows[1:]})
    report.main()


if __name__ == "__main__":
    main()
