"""What 50fe503 stored as `encoding_version` and `plain_backbone` becomes ordinary settings."""

import pytest

from fastdg import migrations
from fastdg.encoding.kinds import restored
from fastdg.reading.task import Request


@pytest.mark.parametrize("version", [None, 1, 2])
def test_a_config_gets_the_settings_and_its_trials_keep_their_keys(version):
    stored = {"source": "x", "encoding_version": version}
    sections = migrations.config({"data": dict(stored)}, version=2, begun=True)
    request = Request(**sections["data"])
    assert (request.tables == "basic", request.plain_preprocessing) == (version is not None,) * 2
    assert (request.group_repeats, request.round_features, request.tailor_defaults) == (version is None,) * 3
    assert request.full_decode == (version == 1)
    assert migrations.given_as_keyed(sections)["data"] == stored
    assert (migrations.kept_from({"variants": {"erm": sections | {"model": {}}}}) is None) == (version is None)


@pytest.mark.parametrize("plain", [False, True])
def test_a_frozen_backbone_that_kept_to_float32_still_does(plain, monkeypatch):
    monkeypatch.delenv("FASTDG_FEATURES", raising=False)
    inputs, blueprint = {"kind": "array", "shape": [3], "plain_backbone": plain}, {"classes": [], "input_shape": [3]}
    state = {"kind": "frozen", "inputs": inputs, "blueprint": blueprint, "shape": [3]}
    assert (
        restored(migrations.model({"format_version": 2, "preprocessing": state}, {})[0]["preprocessing"]).exact == plain
    )
