"""What a program needs beside the graph: the outputs' meaning, and the steps that come before the inputs."""

import json
from typing import Any

from fastdg.experiment.export.formats import Inputs
from fastdg.models.blueprint import Blueprint
from fastdg.models.huggingface import Tokenise

FORMAT_VERSION = 1
IN_THE_GRAPH = ("mean", "std", "hellinger")


def metadata_for(blueprint: Blueprint, tokenise: Tokenise | None, inputs: Inputs) -> dict[str, Any]:
    # Normalising is in the graph. If its numbers were here too, somebody would apply them twice.
    steps = {key: value for key, value in (blueprint.preprocessing or {}).items() if key not in IN_THE_GRAPH}
    shape = ["tokens"] if tokenise else blueprint.input_shape
    metadata = {
        "format_version": FORMAT_VERSION,
        "objective": blueprint.objective,
        "classes": blueprint.classes,
        "inputs": {
            name: {"dtype": str(x.dtype).removeprefix("torch."), "shape": ["batch", *shape]}
            for name, x in inputs.items()
        },
        "preprocessing": steps,
    }
    if tokenise is None:
        return metadata
    steps["max_tokens"] = tokenise.limit
    if hasattr(tokenise.tokeniser, "backend_tokenizer"):
        return metadata | {"tokenizer": _stand_alone(tokenise)}
    # This tokeniser is written in Python, so only transformers can run it.
    return metadata | {"tokenizer_files": (blueprint.hugging_face or {})[blueprint.backbone or ""]}


def _stand_alone(tokenise: Tokenise) -> dict[str, Any]:
    """A `tokenizer.json` that pads and cuts as `tokenise` does."""
    tokenise(["a"])  # transformers leaves each call's padding and truncation set in the tokeniser beneath it.
    settings: dict[str, Any] = json.loads(tokenise.tokeniser.backend_tokenizer.to_str())
    return settings
