import http.client
import json
import re
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
from commands import RELEASED, run
from standins import pretend_cuda

import fastdg

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def without_the_interpreter(monkeypatch):
    """The examples take hundreds of steps, which is too many for Triton's interpreter."""
    if pretend_cuda.installed():
        monkeypatch.setenv("FASTDG_BACKEND", "torch")


def run_example(name, needs, losses, tmp_path, monkeypatch):
    """Its variables. Each of the `losses`, as (owner, name), must have had a part in some gradient."""
    pytest.importorskip(needs)
    monkeypatch.chdir(tmp_path)
    weights = dict.fromkeys(losses, 0.0)

    def watched(key, loss):
        def call(*args, **options):
            value = loss(*args, **options)
            value.register_hook(lambda upstream: weights.update({key: weights[key] + upstream.item()}))
            return value

        return call

    for key in losses:
        monkeypatch.setattr(*key, watched(key, getattr(*key)))
    found = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert min(weights.values()) > 0 and found["accuracy"] > 0.85
    return found


@pytest.mark.filterwarnings("ignore")  # Lightning's advice on loader workers and the like.
def test_the_lightning_module_learns_under_both_losses(tmp_path, monkeypatch):
    losses = (fastdg.CORALLoss, "forward"), (fastdg.InfoNCELoss, "forward")
    run_example("lightning_module", "lightning", losses, tmp_path, monkeypatch)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "needs"),
    [("matchdg_loop", "sklearn"), ("matchdg_lightning", "lightning"), ("matchdg_hugging_face", "accelerate")],
)
def test_another_loop_runs_both_phases_of_matchdg(name, needs, tmp_path, monkeypatch):
    found = run_example(name, needs, [(fastdg, "match_infonce"), (fastdg, "match_distance")], tmp_path, monkeypatch)
    table, featurizer = found["table"], found.get("featurizer") or found["model"].featurizer
    assert (table % 500 == table[:, :1] % 500)[:, 1:].float().mean() > 0.2  # Random matches give 0.02.
    assert featurizer.cpu()(found["x"])[table].var(1).mean() < 0.07  # Without phase 2's penalty it is over 0.1.


def test_the_server_answers_on_loopback_and_refuses_what_is_no_row(tmp_path, monkeypatch):
    pytest.importorskip("flask")
    serving = pytest.importorskip("werkzeug.serving")
    run(f"train --data {RELEASED / 'table.csv'} --ignore-columns cost --learner linear --out {tmp_path}")
    monkeypatch.setattr("sys.argv", ["serve.py", str(tmp_path)])
    server = serving.make_server("127.0.0.1", 0, runpy.run_path(str(EXAMPLES / "serve.py"))["app"], threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def post(body):
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
        return connection.getresponse()

    rows = pd.read_csv(RELEASED / "table.csv")[:8]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(post, (rows[i : i + 1].to_json(orient="records") for i in range(8)))
    expected = fastdg.Predictor.load(tmp_path).predict(rows)["probability"].tolist()
    assert [json.load(answer)[0]["probability"] for answer in answers] == pytest.approx(expected, abs=1e-5)
    assert [post(json.dumps(body)).status for body in (str(RELEASED / "table.csv"), [{"other": 1}])] == [400, 400]
    server.shutdown()
    assert len((EXAMPLES / "serve.py").read_text().splitlines()) < 30


def test_the_text_example_learns_with_a_tiny_encoder(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted(set(re.findall("[a-z]+", (EXAMPLES / "text_mixup.py").read_text()))),
    ]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["text_mixup.py", str(tmp_path)])
    assert runpy.run_path(str(EXAMPLES / "text_mixup.py"))["accuracy"] > 0.85


def test_the_graph_example_tells_rings_from_chains(tmp_path, monkeypatch):
    pytest.importorskip("rdkit"), pytest.importorskip("torch_geometric")
    rows = [
        f"{'C' * (1 + i % 5)}{('O', 'c1ccccc1')[i % 2]},{i % 7},{('train', 'test')[i >= 280]},{i % 2},{1 - i % 2}"
        for i in range(300)
    ]
    (table := tmp_path / "t.csv").write_text("\n".join(["smiles,scaffold,split,NR-ring,SR-chain", *rows]))
    monkeypatch.setattr("sys.argv", ["", str(table), "3"])
    monkeypatch.syspath_prepend(EXAMPLES)
    assert runpy.run_path(str(EXAMPLES / "tox21_graphs.py"))["auroc"] > 0.9


def saved_with_a_tokeniser(model, folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *"()=.,_:"]
    pytest.importorskip("transformers").BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def test_the_next_token_example_learns_with_a_tiny_model(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=14, n_embd=64, n_layer=1, n_head=2, n_positions=64, tie_word_embeddings=False
    )
    monkeypatch.setattr("sys.argv", ["", saved_with_a_tokeniser(transformers.GPT2LMHeadModel(config), tmp_path)])
    monkeypatch.syspath_prepend(EXAMPLES)
    found = runpy.run_path(str(EXAMPLES / "next_token.py"))
    assert found["after"] > found["before"] + 0.1


def test_the_back_translation_example_matches_each_sentence_with_its_own(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    translator = transformers.T5Config(vocab_size=14, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    encoder = transformers.BertConfig(vocab_size=14, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    models = transformers.T5ForConditionalGeneration(translator), transformers.BertModel(encoder)
    rows = [f"{('good', 'bad')[i % 2]},{i % 2},{'ab'[i // 20]}" for i in range(40)]
    (table := tmp_path / "t.csv").write_text("\n".join(["text,label,domain", *rows]))
    folders = [saved_with_a_tokeniser(model, tmp_path / str(place)) for place, model in enumerate(models)]
    monkeypatch.setattr("sys.argv", ["", str(table), *folders])
    assert runpy.run_path(str(EXAMPLES / "back_translation.py"))["history"][-1]["match_overlap"] == 1
