"""Bringing what older releases stored to today's formats, on opening. No other module knows an older one.

They go by their commits: c2c6c19 and then 5f28a95, which were both called 0.1.0, and 50fe503, which is 0.2.0.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdg.data.dataset import DomainDataset
from fastdg.data.images import SizedImages
from fastdg.data.loading import Loader, Pick
from fastdg.data.transfer import tensors_in
from fastdg.identity import what_matters
from fastdg.reading.column_files import holds_columns
from fastdg.reading.packed import image_shards
from fastdg.reading.task import Request, Task

Values = dict[str, Any]

# What a run that was begun needs, to go on as it was. 50fe503 stored these as one number, `data.encoding_version`.
AS_TODAY: Values = {"tables": "typed", "plain_preprocessing": False, "full_decode": False}
AS_TODAY |= dict.fromkeys(("group_repeats", "round_features", "tailor_defaults"), True)
AS_5F28A95: Values = dict.fromkeys(AS_TODAY, False) | {"tables": "basic", "plain_preprocessing": True}
AS_C2C6C19 = AS_5F28A95 | {"full_decode": True}
ENCODING_VERSIONS = {None: AS_TODAY, 1: AS_C2C6C19, 2: AS_5F28A95}
BY_CRC = " (by its CRC)"
FOREST = "trees tree_rate leaves leaf_rows column_share random_splits"
BY_HEADER = {"find_ids": "header"}  # Up to 50fe503, no near-copies were sought, and every counter was an id.
AS_50FE503_READ: Values = BY_HEADER | dict.fromkeys(("clip_numbers", "mix_currencies", "class_numbers"), True)
AS_50FE503_READ |= {"crop_long_images": True}
LATER_SETTINGS = {
    "data": (
        "id_column",
        "find_ids",
        "clip_numbers",
        "crop_long_images",
        "mix_currencies",
        "class_numbers",
        "decimal",
        "day_first",
        "encoding",
        "categorical_columns",
        "missing_values",
        "text_encoder",
        "unlabelled",
        *AS_TODAY,
    ),
    "model": ("learner", "lora", "calibration", "threshold", "members", "weights", "overshoot", *FOREST.split()),
    "method": ("candidates", "matches"),
    "training": ("val_share", "steps"),
}
AFTER_50FE503 = ("overshoot", "candidates", "matches", "day_first", "encoding")  # Each is None by default.
# By an encoder's kind: the fields that it has gained since, with the values that keep a stored model's answers.
ENCODERS_OF_50FE503: dict[str, Values] = {
    "image": {"tiff_reader": "pillow"},
    "number": {"notation": "plain"},
    "table": {"class_numbers": True},
    "date": {"last_year": 2068, "local": False, "other_formats": False},
    "array": {"tiff_reader": "pillow"},
}
ENCODERS_OF_50FE503 |= {kind: {"precision": "float32"} for kind in ("vector", "words")}
HDUVA = "topic_backbone domain_backbone gamma_y zy_dim zd_dim zx_dim topic_dim beta_y beta_d beta_x beta_t"
TRAINING = "epochs batch_size lr head_lr max_grad_norm seed select freeze_batch_norm average_weights precision"
TRAINING += " memory_gib checkpoint_minutes tag"
NOT_THE_METHODS = "method val train_domains test_domains device ranks data model backbone pretrained image_size augment"
NOT_THE_METHODS += " lora with_unlabelled"


def model(described: Values, tensors: dict[str, Tensor]) -> tuple[Values, dict[str, Tensor]]:
    described, tensors = _model_of_version_1(described, tensors)
    if described["format_version"] < 3 and described["preprocessing"] is not None:
        described["preprocessing"] = _encoder_of_50fe503(described["preprocessing"])
    if (encoder := described["preprocessing"]) and encoder.get("kind") == "table":
        described["preprocessing"] = {"class_numbers": None} | encoder
    if (errors := tensors.pop("held_out_errors", None)) is not None:  # One limit served every row, with no bounds.
        tensors |= {
            "coverage_errors": torch.stack([errors, errors]),
            "coverage_scales": torch.ones(2, 1, errors.shape[1]),
            "coverage_origin": torch.zeros(errors.shape[1]),
            "coverage_bounds": torch.tensor([[-torch.inf], [torch.inf]]),
            "coverage_reach": torch.full((2,), torch.inf),
            "coverage_heed": torch.zeros(()),
        }
    return _with_learner(described), tensors


def _with_learner(blueprint: Values) -> Values:
    """Up to 50fe503, a forest and a blend were named as backbones."""
    if blueprint.get("backbone") not in ("(forest)", "(blend)"):
        return blueprint
    members = blueprint.get("members") and [*map(_with_learner, blueprint["members"])]
    return blueprint | {"backbone": "linear", "learner": blueprint["backbone"][1:-1], "members": members}


def _without_unused(sections: dict[str, Values]) -> None:
    """Up to 50fe503, a run's config.yaml had settings that its learner took no notice of."""
    model, training = sections["model"], sections.get("training", {})
    others = {"forest": FOREST, "blend": "members weights"}
    unused = " ".join(names for learner, names in others.items() if learner != model["learner"]).split()
    unused += ["mean", "std"] if model["learner"] in others and not model.get("freeze_backbone") else []
    sections["model"] = {name: value for name, value in model.items() if name not in unused}
    if model["learner"] != "network":
        kept = ("seed", "select", "val_share", "device", "precision", "workers", "micro_batch", "tag")
        sections["training"] = {name: value for name, value in training.items() if name in kept}


def _encoder_of_50fe503(state: Values) -> Values:
    """With the settings that make today's encoder, and those within it, do as they did up to version 2."""
    state = ENCODERS_OF_50FE503.get(state["kind"], {}) | state
    state.pop("plain_backbone", None)  # What it decided is in the other fields.
    if "inputs" in state:
        if state["inputs"].get("plain_backbone"):
            state["may_round"] = False
        state["inputs"] = _encoder_of_50fe503(state["inputs"])
    if "columns" in state and state["kind"] == "table":
        state["columns"] = [*map(_encoder_of_50fe503, state["columns"])]
    return state


def _model_of_version_1(described: Values, tensors: dict[str, Tensor]) -> tuple[Values, dict[str, Tensor]]:
    """Version 1 had the reader's steps in place of an encoder, and a frozen backbone as a part of the model."""
    steps, adapter = described["preprocessing"], described.pop("adapter", None)
    if described["format_version"] > 1 or steps is None:
        return described, tensors
    normalisation = {key: steps[key] for key in ("mean", "std", "hellinger") if key in steps}
    encoder = _encoder(steps, described)
    if adapter is None:
        return described | {"preprocessing": encoder | normalisation}, tensors
    frozen = {key: described.get(key) for key in ("classes", "input_shape", "backbone", "hugging_face")}
    shape, name = [len(adapter["mean"])], adapter.pop("name")
    encoder = {
        "kind": "frozen",
        "inputs": encoder,
        "blueprint": frozen | {"normalisation": normalisation},
        "shape": shape,
    }
    renamed = {
        key.replace("featurizer.frozen.", "encoder.0.", 1).replace("featurizer.top.", "featurizer.", 1): tensor
        for key, tensor in tensors.items()
    }
    return described | {"input_shape": shape, "backbone": name, "preprocessing": encoder | adapter}, renamed


def _encoder(steps: Values, described: Values) -> Values:
    kind, shape = steps.get("kind", "array"), described["input_shape"]
    if kind == "table":
        columns = [{"kind": "number" if "scale" in column else "category", **column} for column in steps["columns"]]
        return {"kind": kind, "columns": columns}
    if kind == "smiles":
        return {"kind": "molecule", **{key: steps[key] for key in ("column", "radius", "bits")}}
    if kind == "text":
        files = described["hugging_face"][described["backbone"]]
        return {"kind": kind, "column": steps.get("column", "text"), "files": files}
    if kind == "image":
        size, stored = steps["size"], steps.get("stored_size")
        return {"kind": kind, "shape": [3, size, size], "pixel_max": 255.0, "size": size, "stored_size": stored}
    if kind == "collated":
        return {"kind": kind}
    own: Values = {key: steps[key] for key in ("layout", "offset") if key in steps}
    return {"kind": kind, "shape": shape, "pixel_max": steps.get("white"), **own}


def config(sections: dict[str, Values], version: int, begun: bool) -> dict[str, Values]:
    """`begun` says that it is of work which is to go on, and not a file of settings for new work."""
    data = sections.setdefault("data", {})
    if "encoding_version" in data:
        data |= ENCODING_VERSIONS.get(data.pop("encoding_version"), AS_5F28A95)
    elif version == 1 and (data.get("full_decode") or begun):
        data |= AS_C2C6C19 if data.get("full_decode") else AS_5F28A95
    if version < 3 and {"learner", "members", "trees"} <= sections.get("model", {}).keys():
        _without_unused(sections)
    if version < 3 and begun:
        data |= AS_50FE503_READ
    return sections


def whole_config(sections: dict[str, Values]) -> dict[str, Values]:
    """A run's config.yaml has every setting of its day, so one that it lacks is newer than the run."""
    data = sections["data"]
    path = Path(str(data.get("source"))).expanduser()
    if "class_numbers" not in data and ".parquet" in path.suffixes and path.is_file():
        inputs: Values = {name: data.get(name) for name in ("path_column", "feature_columns", "text_column")}
        # Only what is read as shards gave a ClassLabel's names.
        data["class_numbers"] = not (holds_columns(path) or image_shards(path, Request(**inputs)))
    return sections | {"data": {"mix_currencies": True, "crop_long_images": True} | data}


def config_of_run(flat: Values) -> dict[str, Values]:
    """c2c6c19 wrote no config.yaml, and its results or its checkpoint say what they can. A run of `fit` gives none."""
    if "backbone" not in flat or "learner" in flat:
        return {}
    data = {"image_size": flat["image_size"], "augment": flat["augment"], **AS_50FE503_READ}
    data |= AS_5F28A95 if flat.get("stored_size") or not flat["image_size"] else AS_C2C6C19
    if "data" in flat:  # Only a finished run says where its data was.
        data["source"] = flat["data"]
    # These are the domains that the parts had. They were chosen by domain only if they share none.
    train, test = flat["train_domains"], flat["test_domains"]
    if test and not set(train) & set(test) and flat["val"] != "given":
        data |= {"train_domains": train, "test_domains": test}
    model, training = ({name: flat[name] for name in names.split() if name in flat} for names in (HDUVA, TRAINING))
    training["compile"] = False
    model |= {"kind": flat["model"], "backbone": flat["backbone"]}
    if flat["backbone"] not in ("mlp", "cnn", "lenet", "conv_bn_pool_2"):  # These have no weights to ask for.
        model["pretrained"] = flat["pretrained"]
    known = {*model, *training, *NOT_THE_METHODS.split(), *identity({})}
    method = {name: value for name, value in flat.items() if name not in known and not name.startswith("the ")}
    return {"data": data, "model": model, "method": {"name": flat["method"], **method}, "training": training}


def checkpoint(contents: Values) -> Values:
    """Version 1 had one optimiser, kept torch's AveragedModel, and had the head's rate only among the optimiser's."""
    loop, saved = contents["loop"], contents["identity"]
    if contents["format_version"] == 1:
        groups = loop["optimizer"]["param_groups"]
        loop["groups"] = [{k: v for k, v in group.items() if type(v) in (int, float)} for group in groups]
        loop["optimizers"] = {"main": loop.pop("optimizer")["state"]}
        if average := loop["average"]:
            count = int(average.pop("n_averaged"))
            loop["average"] = {"weights": {k.removeprefix("module."): v for k, v in average.items()}, "count": count}
        if saved.get("pretrained") and saved["lr"] == 1e-4:
            rates = loop["optimizer_settings"]["the optimizer's lr"]
            if len(rates) == 2 or "model.head.weight" not in loop["weights"]:  # An earlier stage has no head.
                saved["head_lr"] = 3e-3
    return contents if contents["format_version"] > 2 else {"timing": {}} | contents | {"identity": identity(saved)}


def identity(saved: Values) -> Values:
    """A setting that is newer than it had its default. Its digests were CRCs of some of the encoded inputs."""
    later = [name for name in LATER_SETTINGS["data"] if name not in AS_TODAY | AS_50FE503_READ]
    defaults = dict.fromkeys(("val_domains", "mean", "std", *later)) | {"freeze_backbone": False}
    defaults |= {"adapter": "adapter", "objective": "classification", "ranks": 1}
    # A frozen backbone's features may differ in their last bits, from one machine or release to the next.
    kept = {k: v for k, v in saved.items() if not (k.endswith("'s inputs") and saved.get("freeze_backbone"))}
    return defaults | _marked(kept)


def _marked(values: Values) -> Values:
    return {name + BY_CRC * str(value).startswith("crc "): value for name, value in values.items()}


def results(stored: Values) -> Values:
    """With the `digests` that finished runs now record. Where it is None, only a checkpoint knows any."""
    return {"digests": None, "timing": {}, "warnings": [], "constant_guess": {}} | stored


def has_crcs(saved: Values) -> bool:
    return any(name.endswith(BY_CRC) for name in saved)


def as_it_would_record(saved: Values, model: nn.Module, parts: Mapping[str, DomainDataset | None]) -> Values:
    """The CRCs of this model and data, if `saved` has any to compare them with."""
    return _marked(fingerprint(model, parts)) if has_crcs(saved) else {}


def fingerprint(model: nn.Module, parts: Mapping[str, DomainDataset | None]) -> Values:
    shapes = [(name, list(value.shape)) for name, value in model.state_dict().items() if isinstance(value, Tensor)]
    result: Values = {"the model's layers": _crc(np.frombuffer(json.dumps(shapes).encode(), np.uint8))}
    for name, data in parts.items():
        if data:
            names = np.frombuffer(json.dumps([data.classes, data.present_domains()]).encode(), np.uint8)
            columns = [data.labels, data.domains.unique(return_inverse=True)[1], data.objects, data._strata]
            result[f"the {name} data's size"] = len(data)
            result[f"the {name} data's labels and domains"] = _crc(names, *(c for c in columns if c is not None))
            result[f"the {name} data's inputs"] = _inputs_crc(data)
    return result


def _inputs_crc(data: DomainDataset) -> str:
    count = 16
    if isinstance(data.x, Tensor | np.ndarray) and data.collate is None:
        count = len(data) if data.x.nbytes <= 1 << 28 else 4096
    if isinstance(data.x, SizedImages):
        data = data.with_inputs(SizedImages(data.x.images, data.x.size, None), data.collate)
    count = min(count, len(data))
    batches = Loader(workers=0).load(
        data, [Pick(some) for some in (torch.arange(count) * len(data) // count).split(256)]
    )
    return _crc(np.array([_crc(*(x.detach().to_dense() for x in tensors_in(batch))) for batch in batches]))


def _crc(*arrays: Any) -> str:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return f"crc {total:08x}"


def plan(stored: Values) -> Values:
    """A search's version 1 had one fingerprint, where a comparison's has one for each held-out domain."""
    if (version := stored.pop("format_version")) > 1:
        for sections in stored.get("variants", {}).values():
            config(sections, version, begun=True)
        return stored
    data = {"": stored["data"]} if "methods" in stored else stored["data"]
    variants = {name: config(sections, 1, begun=True) for name, sections in stored["variants"].items()}
    variants = {name: one | {"data": what_matters(one["data"])} for name, one in variants.items() if name != "linear"}
    return stored | {"variants": variants, "data": {name: identity(crcs) for name, crcs in data.items()}}


def kept_from(plan: Values) -> dict[str, Values] | None:
    """Of a search that an older release began: the settings that it chose itself, and that no user gives."""
    first: dict[str, Values] = next(iter(plan.get("variants", {}).values()), {"data": {}})
    if not any(old.items() <= first["data"].items() for old in (AS_5F28A95, AS_C2C6C19)):
        return None
    model = {name: value for name, value in first["model"].items() if name in ("backbone", "freeze_backbone")}
    return {"data": {name: first["data"][name] for name in AS_TODAY}, "model": model}


def reading_of(plan: Values) -> dict[str, Values]:
    """How the search in this plan finds its ids and takes its numbers, where that is not as a new one would."""
    first: dict[str, Values] = next(iter(plan.get("variants", {}).values()), {"data": {}})
    return {"data": {name: old for name, old in AS_50FE503_READ.items() if first["data"].get(name) == old}}


def given_as_keyed(given: dict[str, Values]) -> dict[str, Values]:
    """An experiment as it enters a trial's key, which what `config` wrote out does not change."""
    data = {name: value for name, value in given["data"].items() if (name, value) not in AS_50FE503_READ.items()}
    for number, settings in ENCODING_VERSIONS.items():
        if settings.items() <= data.items():
            data = {name: data[name] for name in data.keys() - settings.keys()} | {"encoding_version": number}
    return given | {"data": data}


def plan_fingerprint(task: Task, labels_only: bool) -> Values:
    """A plan had only the labels of text, and of a frozen backbone's features."""
    parts = {"training": task.train, "validation": task.val, "test": task.test}
    blank = torch.zeros(len(task.train.x), 1)
    return fingerprint(
        nn.Identity(), {k: v and v.with_inputs(blank) for k, v in parts.items()} if labels_only else parts
    )


def as_keyed(chosen: Values) -> Values:
    """A run's settings as they enter a trial's key. One that is newer than 50fe503 changes no key while it is unset."""
    kept = {name: value for name, value in chosen.items() if value is not None or name not in AFTER_50FE503}
    in_the_plan = AS_TODAY | AS_50FE503_READ  # A search is held to these as they were given.
    return {name: value for name, value in kept.items() if name not in in_the_plan}


def trial_key(given: dict[str, Values], resolved: dict[str, Values], *more: Any) -> str:
    """Under which 5f28a95 kept a trial's outcome. `more` is the rule, the plan's fingerprint and the trial's number."""

    def as_it_was(sections: dict[str, Values], complete: bool) -> dict[str, Values]:
        old = {title: values if title == "method" else what_matters(values) for title, values in sections.items()}
        old["data"] |= {name: sections["data"][name] for name in ("source", "data_dir") if name in sections["data"]}
        old = {t: {k: v for k, v in own.items() if k not in LATER_SETTINGS.get(t, ())} for t, own in old.items()}
        if complete or sections["data"]["full_decode"]:
            old["data"]["full_decode"] = sections["data"]["full_decode"]
        return old

    if given["model"].get("learner") == "linear":  # The baseline was a network with no layers of its own.
        frozen = given["model"] | {"freeze_backbone": True, "adapter": "linear"}
        given = given | {"model": frozen if resolved["model"]["freeze_backbone"] else {"backbone": "linear"}}
    contents = [as_it_was(given, complete=False), as_it_was(resolved, complete=True), *more]
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:20]
