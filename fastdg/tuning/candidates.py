"""What a search tries, given what the user fixed."""

from collections.abc import Sequence

from fastdg.experiment import Experiment
from fastdg.learners import LEARNERS
from fastdg.learners.boosting import WIDE
from fastdg.learners.learner import has_features
from fastdg.tuning.outlines import Outline
from fastdg.tuning.spaces import LINEAR, OTHER_LEARNERS, with_learner

FOREST, RANDOM_FOREST, TABLE, BLEND = "forest", "forest --random-splits", "table network", "blend"
WITH_LORA = "erm --lora"
FITTED_DIRECTLY = [name for name in OTHER_LEARNERS if name != BLEND]
FAMILIES = (*FITTED_DIRECTLY, RANDOM_FOREST, TABLE, WITH_LORA)  # beside the networks that methods train
WIDEST_TABLE = 1000  # encoded columns


def usual_learners(experiment: Experiment) -> list[str] | None:
    """None where the user chose the network or its method, which nothing else may then replace."""
    model = experiment.model
    if "learner" in model:
        return {"network": None, BLEND: list(LEARNERS)}.get(model.learner, [model.learner])
    is_trained = (model.backbone and not model.freeze_backbone) or model.get("freeze_backbone") is False or model.lora
    if experiment.method.name or is_trained or model.kind != "erm" or model.pretrained is False or "adapter" in model:
        return None
    return list(LEARNERS)


def all_variants(
    experiment: Experiment, methods: dict[str, Experiment], learners: Sequence[str] | None
) -> tuple[dict[str, Experiment], str]:
    """All that may be tried, and the name of plain ERM among it."""
    plain = Experiment(experiment.data, experiment.model, "erm", experiment.training)
    erm = next((name for name in methods if methods[name] == plain), "erm" if "erm" not in methods else "plain erm")
    variants = methods | {erm: plain} if learners is None or "network" in learners else {}
    variants |= {name: with_learner(plain, name) for name in FITTED_DIRECTLY if name in (learners or ())}
    if FOREST in (learners or ()) and "random_splits" not in experiment.model:
        variants[RANDOM_FOREST] = variants[FOREST].updated(model={"random_splits": True})
    if "network" in (learners or ()) and usual_learners(Experiment(model=plain.model)) and erm in methods:
        variants[TABLE] = plain.updated(model={"adapter" if has_features(plain.model) else "backbone": "table"})
    return variants | {LINEAR: with_learner(plain, LINEAR)}, erm


def families_in(outline: Outline, variants: Sequence[str], erm: str, first_method: str) -> list[str]:
    """From the likeliest to win. Trees suit a table's columns, and a network the many features of a backbone."""
    network = outline.resolved.get(erm)
    is_new = network is not None and network.model.backbone not in ("table", "cnn")
    table = [TABLE] if is_new and outline.width <= WIDEST_TABLE else []
    order = [FOREST, first_method, *table, RANDOM_FOREST] if outline.width <= WIDE else [first_method, *table, FOREST]
    return [name for name in dict.fromkeys([*order, *FITTED_DIRECTLY, WITH_LORA]) if name in variants]
