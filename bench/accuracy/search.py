"""`fastdg search` beside what a user would try instead: `python -m bench.accuracy.search NAME DATA`.

`tables` needs CatBoost, and AutoGluon in the Python that `--autogluon` names. Each peer gets the time that ours took.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from PIL import Image
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score

from bench import machine, report, results
from bench.accuracy.sets import TABLES, data_sets
from bench.jobs import seconds_of_command
from bench.timing.rows import peer
from fastdg import Experiment
from fastdg.data.runtime import has_bfloat16

OTHERS = ("crisis", "sentences", "tox21", "amazon_words")
SIGLIP = "google/siglip-base-patch16-224"
AUTOGLUON = """
import sys, pandas as pd
from autogluon.tabular import TabularPredictor
folder, seconds, metric = sys.argv[1:]
predictor = TabularPredictor("label", eval_metric=metric, path=folder + "/models", verbosity=0)
predictor.fit(pd.read_csv(folder + "/train.csv"), time_limit=float(seconds))
test = pd.read_csv(folder + "/test.csv")
answers = predictor.predict_proba(test).iloc[:, 1] if metric == "roc_auc" else predictor.predict(test)
answers.to_csv(folder + "/answers.csv", index=False)
"""
SCORES = {"auroc": roc_auc_score, "r2": r2_score, "accuracy": accuracy_score}


def searched(data: dict[str, Any], metric: str, *flags: object) -> tuple[float, float, str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data.yaml").write_text(yaml.safe_dump({"data": data}))
        seconds = seconds_of_command("search", "--config", f"{folder}/data.yaml", *flags, "--out", f"{folder}/found")
        summary = json.loads(Path(folder, "found/search.json").read_text())
    winner = summary["winner"]
    return summary["best"]["test"][metric], seconds, winner["method"] + f" on {winner['backbone']}" * winner["frozen"]


def trained(data: dict[str, Any], metric: str, learner: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        return float(Experiment(data, {"learner": learner}, "erm", {"seed": seed}).run(out)["splits"]["test"][metric])


def _spread(scores: list[float]) -> str:
    return f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"


def _frames(data: dict[str, Any]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Without ids and the domain, and with dates as numbers."""
    frame = pd.read_csv(data["source"], low_memory=False, na_values=["#DIV/0!"])
    if "date" in frame:
        frame["date"] = pd.to_datetime(frame["date"]).astype("int64")
    tested = frame.pop("domain").isin(data["test_domains"])
    frame = frame.drop(columns=["id", "Clothing ID"], errors="ignore")
    return frame[~tested], frame[tested]


def _boosted(library: str, train: pd.DataFrame, test: pd.DataFrame, metric: str) -> np.ndarray:
    """With its defaults, which end well within the time. Text is 100 components of its TF-IDF."""
    x, rows = pd.concat([train, test]).drop(columns="label"), len(train)
    for name in x.select_dtypes(exclude="number"):
        if (texts := x.pop(name).fillna("")).nunique() < 500:
            x[name] = texts.astype("category")
            continue
        counts = TfidfVectorizer(min_df=2).fit(texts[:rows]).transform(texts)
        topics = TruncatedSVD(100, random_state=0).fit(counts[:rows]).transform(counts)
        x = x.join(pd.DataFrame(topics, x.index).add_prefix(f"{name} "))
    x.columns = [f"x{place}" for place in range(x.shape[1])]
    kind = "Regressor" if metric == "r2" else "Classifier"
    if library == "lightgbm":
        model = getattr(peer(library), f"LGBM{kind}")(verbose=-1)
    else:
        options = {"cat_features": [*x.select_dtypes("category")], "verbose": 0, "allow_writing_files": False}
        model = getattr(peer(library), f"CatBoost{kind}")(**options)
    model.fit(x[:rows], train["label"])
    return np.ravel(model.predict_proba(x[rows:])[:, 1] if metric == "auroc" else model.predict(x[rows:]))


def _autogluon(python: str, train: pd.DataFrame, test: pd.DataFrame, metric: str, seconds: float) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(f"{folder}/train.csv", index=False)
        test.drop(columns="label").to_csv(f"{folder}/test.csv", index=False)
        subprocess.run([python, "-c", AUTOGLUON, folder, str(seconds), metric.replace("auroc", "roc_auc")], check=True)
        return np.asarray(pd.read_csv(f"{folder}/answers.csv").iloc[:, 0])


def tables(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Table", "Metric", "`fastdg search`", "LightGBM", "CatBoost", "AutoGluon", "Our winner"]
    sets, scores = data_sets(args.data), []
    for name, metric in TABLES.items():
        with tempfile.TemporaryDirectory() as cache:  # so that text is embedded every time
            score, seconds, winner = searched(sets[name][0] | {"cache_dir": cache}, metric)
        found, (train, test) = [(score, seconds)], _frames(sets[name][0])
        for library in ("lightgbm", "catboost", "autogluon"):
            started = time.perf_counter()
            if library == "autogluon":
                answers = _autogluon(args.autogluon, train, test, metric, seconds)
            else:
                answers = _boosted(library, train, test, metric)
            found.append((SCORES[metric](test["label"], answers), time.perf_counter() - started))
        scores.append([score for score, _ in found])
        yield [name, metric, *(f"{score:.3f} ({seconds:.0f} s)" for score, seconds in found), winner]
    yield ["Mean", "", *(f"{mean:.3f}" for mean in np.mean(scores, 0)), ""]


def others(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Data", "Metric", "`fastdg search`", "`train --learner linear`", "`train --method erm`", "Our winner"]
    for name in OTHERS:
        data, metric = data_sets(args.data)[name]
        score, _, winner = searched(data, metric)
        singles = [[trained(data, metric, learner, seed) for seed in range(2)] for learner in ("linear", "network")]
        yield [name, metric, f"{score:.3f}", *map(_spread, singles), winner]


def pacs(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Features", "Held out", "`fastdg search`", "`train --method erm`", "Our winner"]
    for name in ("pacs_resnet18", "pacs_dinov2"):
        file, ours, plain = args.data / f"{name}.npz", [], []
        for domain in np.unique(np.load(file)["domain"]).tolist():
            score, _, winner = searched(data := {"source": str(file), "test_domains": [domain]}, "accuracy")
            ours.append(score)
            plain.append([trained(data, "accuracy", "network", seed) for seed in range(3)])
            yield [name, domain, f"{score:.3f}", _spread(plain[-1]), winner]
        yield [name, "Mean", f"{statistics.mean(ours):.3f}", _spread(np.mean(plain, 0).tolist()), ""]


def images(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Held out", "Accuracy", "Time", "Our winner"]
    scores = []
    with tempfile.TemporaryDirectory() as cache:
        for domain in sorted(folder.name for folder in args.data.iterdir()):
            data = {"source": str(args.data), "test_domains": [domain], "cache_dir": cache}
            score, seconds, winner = searched(data, "accuracy")
            scores.append(score)
            yield [domain, f"{score:.1%}", f"{seconds:.0f} s" + ", from an empty cache" * (len(scores) == 1), winner]
    yield ["Mean", f"{statistics.mean(scores):.1%}", "", ""]


def by_hand(args: argparse.Namespace) -> Iterator[list[str]]:
    """What someone who already knew the best backbone would write, in bfloat16 where the processor has it."""
    yield ["Held out", "Accuracy", "Time"]
    started, transformers, files = time.perf_counter(), peer("transformers"), sorted(args.data.glob("*/*/*"))
    dtype = torch.bfloat16 if has_bfloat16(torch.device("cpu")) else torch.float32
    model = transformers.SiglipVisionModel.from_pretrained(SIGLIP, dtype=dtype)
    processor, parts = transformers.AutoImageProcessor.from_pretrained(SIGLIP), []
    with torch.inference_mode():
        for start in range(0, len(files), 8):
            batch = processor(
                [Image.open(file).convert("RGB") for file in files[start : start + 8]], return_tensors="pt"
            )
            parts.append(model(batch["pixel_values"].to(dtype)).pooler_output.float())
    x, (domains, labels), scores = torch.cat(parts).numpy(), np.array([file.parts[-3:-1] for file in files]).T, []
    for domain in np.unique(domains):
        fitted = LogisticRegression(max_iter=1000).fit(x[domains != domain], labels[domains != domain])
        scores.append(fitted.score(x[domains == domain], labels[domains == domain]))
        yield [str(domain), f"{scores[-1]:.1%}", f"{time.perf_counter() - started:.0f} s"]
        started = time.perf_counter()
    yield ["Mean", f"{statistics.mean(scores):.1%}", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["tables", "others", "pacs", "images", "by-hand"])
    parser.add_argument("data", type=Path, help="the folder of data sets, or for `images` a PACS image folder")
    parser.add_argument("--autogluon", default="python", metavar="PYTHON")
    args, rows = parser.parse_args(), []
    for row in globals()[args.name.replace("-", "_")](args):
        print(row, flush=True)
        rows.append(row)
    results.save(
        results.FOLDER / f"grid-search-{args.name}.json", machine.stamp() | {"head": rows[0], "rows": rows[1:]}
    )
    report.main()


if __name__ == "__main__":
    main()
