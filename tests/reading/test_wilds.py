"""Each set is tiny and made up, in the layout that the package's source reads."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fastdg
from fastdg.cli import main
from fastdg.reading.task import Request
from fastdg.reading.wilds import read_wilds

NETS = Path(__file__).parents[2] / "examples/nets"


@pytest.fixture(autouse=True)
def wilds(monkeypatch, make):
    monkeypatch.setitem(sys.modules, "outdated", None)  # With it, one of wilds's imports asks PyPI for news.
    pytest.importorskip("wilds")


def release(name, version):
    (folder := Path(f"w/{name}_v{version}")).mkdir(parents=True, exist_ok=True)
    (folder / f"RELEASE_v{version}.txt").touch()
    return folder


def read(name, **options):
    return fastdg.read_data(f"wilds:{name}", data_dir="w", **options)


def sizes(task):
    return [len(part) for part in task.parts().values()]


class Always(torch.nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, x):
        return self.output.expand(len(x), *self.output.shape)


def scores_of_always(first_class, data):
    output = torch.eye(len(data.classes))[first_class]
    return fastdg.evaluate(fastdg.Classifier(Always(output), torch.nn.Identity()), data)["wilds"]


def trained(name, flags):
    assert main(f"train --data wilds:{name} --data-dir w --epochs 1 --out run {flags}".split()) == 0
    return json.loads(Path("run/results.json").read_text())["splits"]["test"]


def test_camelyon17_keeps_its_official_splits_and_hospitals(make):
    with pytest.raises(FileNotFoundError, match="download=True"):
        read("camelyon17")
    rows = [(i, f"{i % 5:03}", i % 2, i % 5, int(i == 10)) for i in range(20)]
    make(*(f"w/camelyon17_v1.0/patches/patient_{p}_node_0/patch_patient_{p}_node_0_x_{i}_y_0.png" for i, p, *_ in rows))
    lines = (f"{i},{p},0,{i},0,{tumor},{centre},{centre},{split}\n" for i, p, tumor, centre, split in rows)
    header = ",patient,node,x_coord,y_coord,tumor,slide,center,split\n"
    (release("camelyon17", "1.0") / "metadata.csv").write_text(header + "".join(lines))
    task = read("camelyon17", image_size=8, skip_bad_images=True)
    assert sizes(task) == [11, 4, 4] and [part.present_domains() for part in task.parts().values()] == [
        [0, 3, 4],
        [1],
        [2],
    ]
    assert task.test.x[2].shape == (3, 8, 8) and task.notes[0].startswith("1 samples of splits other")
    assert (large := read("camelyon17", image_size=224).test.x).open_cache().rows.shape == (19, 3, 96, 96)
    assert large[0].shape == (3, 224, 224)
    scores = trained("camelyon17", "--backbone cnn --image-size 8 --method erm")
    assert scores["wilds"]["acc_avg"] == scores["accuracy"]


def test_iwildcam_has_locations_as_domains(make):
    splits = ["train", "train", "val", "test", "id_val", "id_test"]
    make(*(f"w/iwildcam_v2.0/train/{i}.jpg" for i in range(6)))
    lines = (f"{split},{i},{i},{i % 2},2013-06-05 05:44:19.000,{i}.jpg\n" for i, split in enumerate(splits))
    header = "split,location_remapped,sequence_remapped,y,datetime,filename\n"
    (release("iwildcam", "2.0") / "metadata.csv").write_text(header + "".join(lines))
    task = read("iwildcam", image_size=8, skip_bad_images=True)
    assert [part.present_domains() for part in task.parts().values()] == [[0, 1], [2], [3]] and not task.skipped
    assert scores_of_always(0, task.train)["F1-macro_all"] == pytest.approx(1 / 3)


def test_fmow_reads_times_of_both_forms_and_scores_its_worst_region(make):
    make(*(f"w/fmow_v1.1/images/rgb_img_{i}.png" for i in range(6)))
    times = [
        "2002-02-28T07:12:45Z",
        "2011-02-07T02:48:56.643Z",
        "2014-01-01T00:00:00Z",
        *["2017-05-05T10:00:00.1Z"] * 3,
    ]
    columns = {"split": ["train", "train", "val", "seq", "test", "test"], "timestamp": times}
    columns |= {"category": ["airport", "airport_hangar"] * 3, "country_code": ["FRA", "KEN"] * 3}
    pd.DataFrame(columns).to_csv(release("fmow", "1.1") / "rgb_metadata.csv")
    Path("w/fmow_v1.1/country_code_mapping.csv").write_text("alpha-3,region\nFRA,Europe\nKEN,Africa\n")
    task = read("fmow", image_size=8)
    assert [part.present_domains() for part in task.parts().values()] == [[2002, 2011], [2014], [2017]]
    assert read("fmow", image_size=224).test.x.open_cache().rows.shape == (5, 3, 224, 224)
    assert scores_of_always(0, task.test).items() >= {"acc_avg": 0.5, "acc_worst_region": 0}.items()


def test_rxrx1_leaves_out_the_second_site(make):
    parts = [("HUVEC-01", "train"), ("HUVEC-02", "val"), ("HUVEC-03", "test")]
    rows = [(e, "HUVEC", split, 1, f"B0{y}", site, y) for e, split in parts for y in (0, 1) for site in (1, 2)]
    make(*(f"w/rxrx1_v1.0/images/{e}/Plate1/{well}_s{site}.png" for e, _, _, _, well, site, _ in rows))
    names = ["experiment", "cell_type", "dataset", "plate", "well", "site", "sirna_id"]
    pd.DataFrame(rows, columns=names).to_csv(release("rxrx1", "1.0") / "metadata.csv")
    task = read("rxrx1", image_size=8)
    assert sizes(task) == [2, 4, 4] and task.test.present_domains() == ["HUVEC-03"]
    assert scores_of_always(1, task.test)["acc_avg"] == 0.5


def test_amazon_has_reviewers_as_domains():
    stars, users = [1, 2, 3, 4, 5, 5, 5, 5, 1, 5], [*"aabbccddee"]
    columns = {"reviewerID": users, "asin": "p", "category": "Books", "reviewYear": 2014, "overall": stars}
    folder = release("amazon", "2.1")
    pd.DataFrame(columns | {"reviewText": "fine"}).to_csv(
        folder / "reviews.csv", index=False, quoting=csv.QUOTE_NONNUMERIC
    )
    (folder / "splits").mkdir()
    pd.DataFrame({"split": [0, 0, 0, 0, 1, -1, 3, 3, 3, 3]}).to_csv(folder / "splits/user.csv", index=False)
    task = read("amazon")
    assert sizes(task) == [4, 1, 4] and task.test.present_domains() == ["d", "e"] and task.test.x[0] == "fine"
    assert scores_of_always(4, task.test)["10th_percentile_acc"] == pytest.approx(0.55)


def test_civilcomments_scores_each_identity():
    names = "male female LGBTQ christian muslim other_religions black white identity_any severe_toxicity obscene threat"
    columns = {name: [0, 1, 1, 0] * 3 for name in f"{names} insult identity_attack sexual_explicit".split()}
    columns |= {
        "toxicity": [0, 0.9] * 6,
        "comment_text": ["", "rude"] * 6,
        "split": np.repeat(["train", "val", "test"], 4),
    }
    pd.DataFrame(columns).to_csv(release("civilcomments", "1.0") / "all_data_with_identities.csv")
    task = read("civilcomments")
    assert sizes(task) == [4, 4, 4] and task.train.x[0] == "" and task.train.present_domains() == [0, 1]
    assert scores_of_always(0, task.test).items() >= {"acc_avg": 0.5, "acc_wg": 0}.items()


def test_poverty_is_a_regression_on_eight_bands():
    countries = ["kenya", "ghana"] * 1004 + ["benin"] * 4 + ["mali"] * 6  # 2,000 of the first are set aside.
    rng, folder = np.random.default_rng(0), release("poverty", "1.1")
    columns = {"country": countries, "wealthpooled": rng.normal(size=2018), "urban": np.arange(2018) % 2 == 0}
    pd.DataFrame(columns).to_csv(folder / "dhs_metadata.csv")
    (folder / "images").mkdir()
    for position in torch.cat(
        [part.positions for part in read_wilds("wilds:poverty", Request(data_dir="w")).parts().values()]
    ).tolist():
        np.savez(folder / f"images/landsat_poverty_img_{position}.npz", x=rng.normal(size=(8, 8, 8)))
    scores = trained("poverty", "--method erm")
    assert scores["wilds"]["r_all"] == pytest.approx(scores["pearson"], abs=1e-4) and "r_wg" in scores["wilds"]


@pytest.mark.filterwarnings("ignore")
def test_molpcba_trains_a_graph_network_and_never_deletes_a_folder():
    pytest.importorskip("torch_geometric")
    folder, rng = Path("w/ogbg_molpcba"), np.random.default_rng(0)
    (folder / "split/scaffold").mkdir(parents=True)
    (folder / "raw").mkdir()
    (folder / "RELEASE_v1.txt").touch()
    with pytest.raises(FileNotFoundError, match="not whole"):
        read("ogb-molpcba")
    labels = np.where(rng.random((18, 128)) < 0.2, np.nan, rng.random((18, 128)) < 0.5)
    files = {
        "raw/edge": [[0, 1]] * 18, "raw/num-node-list": [2] * 18, "raw/num-edge-list": [1] * 18,
        "raw/graph-label": labels,
        "raw/node-feat": rng.integers(5, size=(36, 9)), "raw/edge-feat": rng.integers(2, size=(18, 3)),
        "split/scaffold/train": range(6), "split/scaffold/valid": range(6, 12), "split/scaffold/test": range(12, 18),
    }  # fmt: skip
    for name, values in files.items():
        pd.DataFrame(values).to_csv(folder / f"{name}.csv.gz", header=False, index=False)
    np.save(folder / "raw/scaffold_group.npy", np.arange(18) // 3)
    scores = trained("ogb-molpcba", f"--backbone {NETS}/graph.py --no-pretrained")
    assert scores["wilds"]["ap"] == pytest.approx(scores["average_precision"]) and list(scores["domains"]) == ["4", "5"]


def test_py150_trains_a_language_model_and_scores_classes_and_methods(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.GPT2Tokenizer, "from_pretrained", lambda name: range(12))
    config = transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lambda name: config)
    folder, parts = release("py150", "1.0"), ["train", "IDval", "OODval", "IDtest", "OODtest"]
    (names := folder / "metadata/repo_file_names").mkdir(parents=True)
    (folder / "processed").mkdir()
    pd.DataFrame({"id": range(5), "repo_name": [f"user/{part}" for part in parts]}).to_csv(names / "repo_ids.csv")
    for part in parts:
        (names / f"{part}.txt").write_text(f"user/{part}/a.py\n" * 4)
        (folder / f"processed/{part}_input.json").write_text(json.dumps([[2, 3, 4, 5, 1]] * 4))
        (folder / f"processed/{part}_input_tok_type.json").write_text(json.dumps([[3, 0, 2, 1, -100]] * 4))
    assert read("py150").test.labels[0].tolist() == [3, 4, 5, -100]
    scores = trained("py150", f"--backbone {NETS}/language.py --no-pretrained --lr 0.03 --epochs 20")
    assert scores["wilds"]["Acc (Class-Method)"] == scores["wilds"]["Acc (Overall)"] == scores["accuracy"] == 1
