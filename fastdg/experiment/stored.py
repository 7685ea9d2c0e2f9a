"""The experiment that a run's folder holds."""

import json
from pathlib import Path
from typing import Any

from fastdg.experiment.config import Config, read_config
from fastdg.experiment.schema import Model, Training
from fastdg.experiment.section import options_of
from fastdg.methods import METHODS
from fastdg.models.small import BUILT_IN
from fastdg.train.rundir import CONFIG, METRICS, RESULTS, read_checkpoint


def stored_config(folder: Path) -> Config:
    """Empty where there is no run. Runs of fastdg 0.1.0 have no config.yaml, and give what their other files know."""
    if (folder / CONFIG).is_file() and (folder / METRICS).exists():
        return read_config(folder / CONFIG)
    flat = (stored_results(folder) or {}).get("config", {})
    if saved := read_checkpoint(folder):
        flat = flat | saved["identity"]
    return _nested(flat) if "backbone" in flat else {}  # A run of `fit` names no backbone.


def stored_results(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / RESULTS).is_file():
        return None
    try:
        results: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error})") from error
    return results


def _nested(flat: dict[str, Any]) -> Config:
    def those_of(schema: type) -> dict[str, Any]:
        return {name: flat[name] for name in options_of(schema) if name in flat}

    data = {"image_size": flat["image_size"], "augment": flat["augment"]}
    if flat["image_size"] and not flat.get("stored_size"):
        data["full_decode"] = True
    if "data" in flat:  # Only a finished run says where its data was.
        data["source"] = flat["data"]
    # These are the domains that the parts had. They were chosen by domain only if they share none.
    train, test = flat["train_domains"], flat["test_domains"]
    if test and not set(train) & set(test) and flat["val"] != "given":
        data |= {"train_domains": train, "test_domains": test}
    model = those_of(Model) | {"kind": flat["model"]}
    if flat["backbone"] in BUILT_IN:  # which has no weights, whatever HDUVA's other encoders were asked for
        del model["pretrained"]
    method = {"name": flat["method"], **those_of(METHODS[flat["method"]])} if flat["method"] in METHODS else {}
    training = {name: value for name, value in those_of(Training).items() if name != "device"}
    return {"data": data, "model": model, "method": method, "training": training}
