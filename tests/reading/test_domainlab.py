import json
from pathlib import Path

import pytest

import fastdg
from fastdg.cli import domainlab, main

COLOURS = "--te_d 0 1 2 --tr_d 3 7 --task=mnistcolor10 --trainer=matchdg --nname=conv_bn_pool_2 --epochs_ctr=1 --epos=3"
HDUVA = "--model=hduva --gamma_y=7e5 --nname_encoder_x2topic_h=lenet --nname_encoder_sandwich_x2h4zd=conv_bn_pool_2"


@pytest.fixture
def vlcs(make):
    folders = ("caltech/auto", "caltech/stuhl", "sun/vehicle", "sun/sofa", "labelme/drive", "labelme/sit")
    make(*(f"vlcs/{folder}/{i}.jpg" for folder in folders for i in range(2)))
    return "--task=mini_vlcs --dpath vlcs --bs=2 --model=erm --trainer=matchdg --epochs_ctr=1 --epos=2 --image-size 64"


def train(flags):
    assert main(["train", *flags.split()]) == 0
    (run,) = Path("runs").iterdir()
    return run, json.loads((run / "results.json").read_text())


@pytest.mark.parametrize("model", ["--model=erm", HDUVA])
def test_the_mnist_commands_learn_and_reload(make, mnist, model):
    run, results = train(
        f"{COLOURS} {model} --dpath {mnist} --bs=4 --tau 0.1 --gamma_reg=0.3 --epos_per_match_update 5"
    )
    expected = {
        "test_domains": [0, 1, 2],
        "train_domains": [3, 7],
        "contrastive_epochs": 1,
        "epochs": 2,
        "batch_size": 4,
    }
    assert results["config"].items() >= (expected | {"tau": 0.1, "penalty": 0.3, "match_every": 5}).items()
    assert results["train_accuracy"] > 0.5 and ("kl_topic" in (run / "metrics.jsonl").read_text()) == (model == HDUVA)
    test = fastdg.read_data("mnistcolor10", data_dir=mnist, test_domains=[0, 1, 2]).test
    assert fastdg.evaluate(fastdg.load(run), test)["accuracy"] == results["test_accuracy"]


def test_a_network_from_a_file_is_kept_with_the_run_and_debug_only_tags_it(vlcs):
    Path("net.py").write_text("""
from torch import nn
def build_feat_extract_net(dim_y, remove_last_layer):
    assert remove_last_layer
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.AdaptiveAvgPool2d(1))
""")
    run, results = train(f"{vlcs} --te_d=1 --debug --npath=net.py")
    assert run.name == "mini_vlcs-matchdg-debug-1" and results["config"]["test_domains"] == ["sun"]
    Path("net.py").unlink()
    assert fastdg.load(run, trust_code=True).head.in_features == 5


def test_weights_that_cannot_be_fetched_name_the_way_out(vlcs, monkeypatch, capsys):
    timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")

    def offline(*args, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", offline)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    for network in ("--nname=alexnet", f"--npath={Path(__file__).parents[2] / 'examples/nets/resnet.py'}"):
        assert main(["train", *vlcs.split(), "--te_d=caltech", network]) == 2
        assert "--no-pretrained" in capsys.readouterr().err
    assert train(f"{vlcs} --te_d=caltech --nname=squeezenet1_1 --no-pretrained")[1]["config"]["pretrained"] is False


def test_a_domain_is_a_name_or_else_an_index(make):
    make(*(f"d/{domain}/{label}/{i}.png" for domain in ("0", "2", "x", "y") for label in "ab" for i in range(2)))
    assert train("--task d --te_d 2 3 --nname cnn --epos 1")[1]["config"]["test_domains"] == ["2", "y"]


def test_our_own_flags_pass_untouched():
    words = ["train", "--data", "x", "--model", "hduva", "--tau", "0.1", "--epochs", "2"]
    assert domainlab.translate(words) == words


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--es 100", "--es"),
        ("--task=mini_vlcs --san_check", "--san_check"),
        ("--trainer=hyperscheduler", "hyperscheduler"),
        ("--model=diva", "diva"),
        ("--trainer=matchdg --epos=3 --epochs_ctr=3", "both phases"),
        ("--bs 2 --batch-size 4", "--bs sets --batch-size"),
        ("--nname a --npath b.py", "--npath"),
    ],
)
def test_what_we_lack_is_refused_by_name(flags, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["train", *flags.split()]))
    assert words in capsys.readouterr().err
