"""Tracing a saved model, and holding the written file to the model's own answers."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fastdg._shared._errors import InputError
from fastdg.encoding.encoder import Encoder
from fastdg.encoding.graph import Check, Exportable, Inputs, Texts
from fastdg.models import Classifier
from fastdg.models.blueprint import Blueprint, Frozen
from fastdg.models.trees import Trees
from fastdg.objectives import OBJECTIVES
from fastdg.outputs import is_export, replacing, require_replaceable, with_parents
from fastdg.predicting.formats import FORMATS

FORMAT_VERSION = 3  # of the metadata
# Of a row's largest logit, or of a regression's deviation. Two runtimes' sums part further in a deep backbone.
TOLERANCE, DEEP_TOLERANCE = 1e-4, 1e-3
ON_A_THRESHOLD = 0.03  # of the rows, whose float32 features another runtime may send down the other side of a split

Predict = Callable[[Any], Tensor]  # the outputs behind `predict`'s answers, for inputs as an encoder has read them


class Checked(NamedTuple):
    batch_sizes: list[int]
    difference: float  # the largest, in the outputs' own units
    real_rows: int  # among those batches


class _InFloat64(nn.Module):
    """A regression's output has one type, whatever its target."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(*inputs)
        return outputs.double()


def export(
    model: Classifier,
    blueprint: Blueprint,
    objective: str,
    encoder: Encoder,
    out: Path,
    asked: str | None,
    source: Any,
    predict: Predict,
) -> Checked:
    """`model` takes what `encoder` prepares. Unless the file answers as `predict` does, raise and leave `out` alone.

    Both are changed, so pass copies. `source` has real rows of a table or an array, if it can still be read.
    """
    format_name = _format_for(out, asked)
    file_format, metadata = FORMATS[format_name], encoder.for_export()
    _keep_what_predicts(model.cpu())
    with torch.no_grad():
        graph = encoder.graph(model, blueprint.normalisation, source)
        wanted = [graph.module(*one.inputs.values()) if one.raw is None else predict(one.raw) for one in graph.checks]
    graph.module = (_InFloat64(graph.module) if OBJECTIVES[objective].has_units else graph.module).cpu().eval()
    file_format.require(sum(weight.nbytes for weight in graph.module.state_dict().values()))
    if not all(expected.isfinite().all() for expected in wanted):
        raise InputError("the model gives NaN or infinity, so it is not exported")
    metadata |= {"format_version": FORMAT_VERSION, "objective": objective, "classes": model.classes}
    metadata["inputs"] = {name: _described(name, graph) for name in graph.traced}
    if hasattr(model, "class_offsets"):
        metadata["class_offsets"] = model.get_buffer("class_offsets").tolist()
    if graph.strings:
        metadata["strings"] = graph.strings

    with _quietly(f"{blueprint.backbone} cannot be exported as {format_name}"):
        contents = file_format.write(_trace(graph), graph.axes, metadata)
        run = file_format.open(contents)
    difference = max(_difference(run, *pair, model, encoder) for pair in zip(graph.checks, wanted, strict=True))
    require_replaceable(out, "an earlier export", is_export)
    with with_parents(out), replacing(out) as file:
        file.write(contents)
    sizes = [*map(len, wanted)]
    return Checked(sizes, difference, sum(n for n, check in zip(sizes, graph.checks, strict=True) if check.is_real))


def _format_for(out: Path, asked: str | None) -> str:
    named = out.suffix.lower().removeprefix(".")
    if out.is_dir():
        raise IsADirectoryError(f"--out must name a file, and {out} is a folder")
    if named in FORMATS:
        if asked not in (None, named):
            raise InputError(f"--format is {asked}, but --out ends in {out.suffix}")
        return named
    if asked is None:
        raise InputError("give --format, or an --out that ends in .onnx or .pt2")
    if out.exists():  # It might be the run's own weights, or the data.
        raise FileExistsError(f"{out} exists, and only a file that ends in .{asked} is replaced")
    return asked


def _keep_what_predicts(model: Classifier) -> None:
    """HDUVA's decoder and other encoders serve only training. An archive cannot hold channels-last weights."""
    for name in dict(model.named_children()).keys() - {"featurizer", "head"}:
        delattr(model, name)
    for weight in (*model.parameters(), *model.buffers()):
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    model.requires_grad_(False)


def _described(name: str, graph: Exportable) -> dict[str, object]:
    x = graph.traced[name]
    shape = graph.usual_shapes.get(name) or [graph.axes[name].get(axis, size) for axis, size in enumerate(x.shape)]
    return {"dtype": str(x.dtype).removeprefix("torch."), "shape": shape}


def _trace(graph: Exportable) -> ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for name, x in graph.traced.items():
        shapes[x] = dict.fromkeys(graph.axes[name], Dim.DYNAMIC)
    return torch.export.export(graph.module, tuple(graph.traced.values()), dynamic_shapes=shapes, strict=False)


def _difference(
    run: Callable[[Inputs, Texts], Tensor], check: Check, expected: Tensor, model: Classifier, encoder: Encoder
) -> float:
    failure = f"the export was not kept: for a batch of {len(expected)}, it"
    with _quietly(f"{failure} fails"), torch.no_grad():
        found = run(check.inputs, check.texts)
    if found.shape != expected.shape:
        raise InputError(f"{failure} gives the shape {list(found.shape)}, and the model {list(expected.shape)}")
    mean, deviation = model.output_scaling()
    scale = deviation * ((expected - mean) / deviation).abs().amax(1, keepdim=True).clamp(min=1)
    rounding = 4 * torch.finfo(expected.dtype).eps * expected.abs()  # A target's mean may dwarf its deviation.
    parts = [*model.modules(), *encoder.networks()]
    is_frozen, has_trees = (any(isinstance(part, kind) for part in parts) for kind in (Frozen, Trees))
    tolerance = DEEP_TOLERANCE if is_frozen or len(encoder.shape) != 1 else TOLERANCE
    errors = (found - expected).abs()
    allowed = round(ON_A_THRESHOLD * len(errors)) if has_trees and (is_frozen or encoder.sums_in_float32()) else 0
    if (~(errors <= tolerance * scale + rounding)).any(1).sum() > allowed:
        raise InputError(f"{failure} differs from the model by {float(errors.max()):.3g}")
    return float(errors.max())


@contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Without the exporters' advice to PyTorch's developers, and with their errors as one line."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):  # A failed trace prints its graph.
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # The tracer, the converter and the runtime each raise their own kinds.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"{failure}: {' '.join(str(cause).split())[:300]}") from error
    finally:
        logging.disable(disabled)
