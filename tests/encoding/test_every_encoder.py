"""One suite for every kind of input: the same answer alone or in a batch, in testing, after saving, and exported."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

import fastdg
from fastdg.encoding.encoder import Context, state_of
from fastdg.encoding.kinds import ENCODERS, restored
from fastdg.encoding.table_graph import FromColumns
from fastdg.experiment.job import prepare

pytestmark = pytest.mark.usefixtures("sample_files")

PHOTOS = {"source": "photos", "image_size": 8}
OF_TABLES = {"ignore_columns": ["cost"], "text_encoder": "none"}
CASES = {  # Each one's data and model.
    "table": ({"source": "table.csv", **OF_TABLES}, {}),
    "german": ({"source": "german.csv", **OF_TABLES}, {}),
    "mixed": ({"source": "mixed.csv", "text_encoder": "hf:bert", "text_column": "review"}, {}),
    "molecule": ({"source": "molecules.csv"}, {}),
    "array": ({"source": "clock.npz"}, {}),
    "text": ({"source": "texts.csv"}, {"backbone": "hf:bert"}),
    "frozen text": ({"source": "texts.csv"}, {"backbone": "hf:bert", "freeze_backbone": True}),
    "image": (PHOTOS, {"backbone": "cnn"}),
    "frozen image": (PHOTOS, {"backbone": "net.py", "freeze_backbone": True}),
}
TESTED_WITH_THEIR_DATA_SETS = {"collated"}  # in test_wilds.py


@pytest.fixture(autouse=True)
def mixed_table(sample_files):
    texts, rng = pd.read_csv("texts.csv").rename(columns={"text": "review"}), np.random.default_rng(0)
    smiles = rng.choice(["CCO", "c1ccccc1N", "CC(=O)O"], len(texts))
    texts.assign(smiles=smiles, place=rng.normal(size=(len(texts), 3)).round(2).tolist()).to_csv(
        "mixed.csv", index=False
    )


def experiment_of(case, **data):
    if case in ("mixed", "molecule"):
        pytest.importorskip("rdkit")
    own, model = CASES[case]
    return fastdg.Experiment(own | {"test_domains": ["c"]} | data, model, "erm", {"epochs": 1, "device": "cpu"})


def inputs_of(case):
    """Those of the test domain."""
    source = CASES[case][0]["source"]
    if source == "photos":
        return sorted(map(str, Path("photos/c").rglob("*.jpg")))
    if source == "clock.npz":
        return np.load(source)["x"][20:]
    return pd.read_csv(source, sep=";" if case == "german" else ",", dtype=str, keep_default_na=False).query(
        "domain == 'c'"
    )


def decoded(path, predictor):
    image, encoder = Image.open(path), getattr(predictor.encoder, "inputs", predictor.encoder)
    image.draft("RGB", (encoder.draft_size,) * 2)
    return np.array(image.convert("RGB"))


def shares(answers):
    return answers.filter(like="probability_").to_numpy()


def kinds_in(state):
    if isinstance(state, dict):
        return {state.get("kind")}.union(*map(kinds_in, state.values()))
    return set().union(*map(kinds_in, state)) if isinstance(state, list) else set()


def test_every_encoder_has_a_case():
    states = [state_of(prepare(experiment_of(case)).task.encoder) for case in CASES]
    assert kinds_in(states) | TESTED_WITH_THEIR_DATA_SETS >= ENCODERS.keys()


@pytest.mark.filterwarnings("ignore::fastdg.predicting.predictor.InputWarning")
@pytest.mark.parametrize("case", CASES)
def test_one_answer_by_every_route(case):
    with closing(prepare(experiment_of(case))) as job:
        job.open(Path("run"), resume=False)
        job.finish()
    tested = job.observed["test"].predictions[:, 2:].exp().numpy()
    assert np.ptp(tested[:, 0]) > 1e-4  # or else any route would do

    predictor, inputs = fastdg.Predictor.load("run", trust_code=True), inputs_of(case)
    together = shares(predictor.predict(inputs, probabilities=True))
    np.testing.assert_allclose(together, tested, atol=1e-5)
    alone = [shares(predictor.predict(inputs[row : row + 1], probabilities=True))[0] for row in range(4)]
    np.testing.assert_allclose(alone, together[:4], atol=1e-5)

    predictor.export("model.pt2")
    preprocess = fastdg.load("run", trust_code=True).preprocess
    if predictor.encoder.kind == "table":
        context = Context(later=True)
        columns = FromColumns(predictor.encoder.columns, predictor.module)
        batch = columns.inputs_for(predictor.encoder.read(inputs, context).x)
    elif isinstance(inputs, pd.DataFrame):
        batch = preprocess(inputs["text"].tolist() if "text" in case else inputs)
    elif "image" in case:
        batch = torch.tensor(np.stack([decoded(path, predictor) for path in inputs])).permute(0, 3, 1, 2).float()
    else:
        batch = torch.stack([preprocess(sample) for sample in inputs])
    exported = torch.export.load("model.pt2").module()(*tree_leaves(batch))
    np.testing.assert_allclose(exported.softmax(1), together, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_its_state_is_json_and_the_test_domain_has_no_say_in_it(case):
    state = state_of(prepare(experiment_of(case, train_domains=["a"])).task.encoder)
    assert state_of(restored(json.loads(json.dumps(state, allow_nan=False)))) == state
    assert state == state_of(prepare(experiment_of(case, train_domains=["a"], test_domains=["b"])).task.encoder)
