"""Tracing a saved model, and holding the written file to the model's own answers."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from fastdg._shared._errors import InputError
from fastdg.data.dataset import unlabelled
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.image import ImageEncoder
from fastdg.encoding.sentences import TOKENS
from fastdg.encoding.table import TableEncoder
from fastdg.models import Classifier
from fastdg.models.blueprint import Blueprint, Frozen
from fastdg.models.trees import Trees
from fastdg.outputs import is_export, replacing, require_replaceable, with_parents
from fastdg.predicting.columns import REAL_ROWS, FromColumns, inputs_of, made_up_rows, real_rows
from fastdg.predicting.formats import FORMATS, Axes, Inputs, Texts
from fastdg.predicting.pixels import FromDecoded

FORMAT_VERSION = 3  # of the metadata
# Each is a batch size and, for text, a number of tokens.
TRACED = (2, 8)
CHECKED = ((1, 512), (3, 1), (7, 13))
# Of a row's largest logit, or of a regression's deviation. Two runtimes' sums part further in a deep backbone.
TOLERANCE, DEEP_TOLERANCE = 1e-4, 1e-3
ON_A_THRESHOLD = 0.03  # of the rows, whose float32 features another runtime may send down the other side of a split

Predict = Callable[[Any], Tensor]  # the outputs behind `predict`'s answers, for inputs as an encoder has read them


class Checked(NamedTuple):
    batch_sizes: list[int]
    difference: float  # the largest, in the outputs' own units
    real_rows: int  # among those batches


class _TakingTokens(nn.Module):
    """A text model whose inputs are two tensors, where its own is a dictionary."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        outputs: Tensor = self.model({"input_ids": input_ids, "attention_mask": attention_mask})
        return outputs


class _InFloat64(nn.Module):
    """A regression's output has one type, whatever its target."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(*inputs)
        return outputs.double()


class _Graph(NamedTuple):
    module: nn.Module
    traced: Inputs  # made up, since a file may keep them
    axes: Axes
    checks: list[tuple[Inputs, Texts, Tensor]]  # each with the outputs that are expected
    strings: dict[str, dict[str, int]]
    real_rows: int = 0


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
        if isinstance(encoder, TableEncoder):
            graph = _of_table(model, encoder, source, predict)
        else:
            graph = _with_real_rows(_of(model, encoder, blueprint), encoder, source, predict)
    if objective == "regression":
        graph = graph._replace(module=_InFloat64(graph.module).eval())
    file_format.require(sum(weight.nbytes for weight in graph.module.state_dict().values()))
    if not all(expected.isfinite().all() for *_, expected in graph.checks):
        raise InputError("the model gives NaN or infinity, so it is not exported")
    metadata |= {"format_version": FORMAT_VERSION, "objective": objective, "classes": model.classes}
    metadata["inputs"] = {name: _described(name, graph, encoder) for name in graph.traced}
    if hasattr(model, "class_offsets"):
        metadata["class_offsets"] = model.get_buffer("class_offsets").tolist()
    if graph.strings:
        metadata["strings"] = graph.strings

    with _quietly(f"{blueprint.backbone} cannot be exported as {format_name}"):
        contents = file_format.write(_trace(graph), graph.axes, metadata)
        run = file_format.open(contents)
    difference = max(_difference(run, *check, model, encoder) for check in graph.checks)
    require_replaceable(out, "an earlier export", is_export)
    with with_parents(out), replacing(out) as file:
        file.write(contents)
    return Checked([len(expected) for *_, expected in graph.checks], difference, graph.real_rows)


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


def _of(model: Classifier, encoder: Encoder, blueprint: Blueprint) -> _Graph:
    traced, *batches = (encoder.made_up(*sizes, blueprint.normalisation) for sizes in (TRACED, *CHECKED))
    module: nn.Module = model
    free = {0: "batch"}
    if isinstance(encoder, ImageEncoder):
        module, free = nn.Sequential(FromDecoded(encoder), model).eval(), {0: "batch", 2: "height", 3: "width"}
    elif "x" not in traced:
        module, free = _TakingTokens(model).eval(), {0: "batch", 1: "tokens"}
    checks = [(inputs, Texts(), module(*inputs.values())) for inputs in batches]
    return _Graph(module, traced, dict.fromkeys(traced, free), checks, {})


def _with_real_rows(graph: _Graph, encoder: Encoder, source: Any, predict: Predict) -> _Graph:
    """Of a model of arrays, if `source` can be read as its training data was."""
    if encoder.kind != "array" or source is None:
        return graph
    try:
        x = encoder.read(source, context := Context(later=True)).x
        if not hasattr(x, "shape"):
            return graph
        rows = x[np.unique(np.linspace(0, x.shape[0] - 1, REAL_ROWS if x.ndim == 2 else 8).astype(int))]
        inputs = torch.from_numpy(np.array(encoder.prepare(unlabelled(rows), context).x[:], np.float32, order="C"))
    except (InputError, OSError):
        return graph
    return graph._replace(checks=[*graph.checks, ({"x": inputs}, Texts(), predict(rows))], real_rows=len(inputs))


def _of_table(model: Classifier, encoder: TableEncoder, source: Any, predict: Predict) -> _Graph:
    made_up, real = made_up_rows(encoder, model), real_rows(encoder, source)
    strings = {column.name: known for column in encoder.columns if (known := column.known_strings())}
    checks = [
        (inputs_of(encoder, rows), {name: rows[name].texts() for name in strings}, predict(rows))
        for rows in filter(None, (made_up.at([0]), made_up, real))
    ]
    module = FromColumns(encoder, model).cpu().eval().requires_grad_(False)
    traced = inputs_of(encoder, made_up_rows(encoder))
    axes = {name: {0: "batch"} for name in traced}
    for name in (name for name, x in traced.items() if x.dim() == 2 and not x.is_floating_point()):
        axes[name][1] = "tokens" if name in TOKENS else f"terms of {name}"
    return _Graph(module, traced, axes, checks, strings, len(real or ()))


def _described(name: str, graph: _Graph, encoder: Encoder) -> dict[str, object]:
    x = graph.traced[name]
    shape = [graph.axes[name].get(axis, length) for axis, length in enumerate(x.shape)]
    if isinstance(encoder, ImageEncoder):  # Any size will do, and this one needs no resizing.
        shape = ["batch", *encoder.shape]
    return {"dtype": str(x.dtype).removeprefix("torch."), "shape": shape}


def _trace(graph: _Graph) -> ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for name, x in graph.traced.items():
        shapes[x] = dict.fromkeys(graph.axes[name], Dim.DYNAMIC)
    return torch.export.export(graph.module, tuple(graph.traced.values()), dynamic_shapes=shapes, strict=False)


def _difference(
    run: Callable[[Inputs, Texts], Tensor],
    inputs: Inputs,
    texts: Texts,
    expected: Tensor,
    model: Classifier,
    encoder: Encoder,
) -> float:
    failure = f"the export was not kept: for a batch of {len(expected)}, it"
    with _quietly(f"{failure} fails"), torch.no_grad():
        found = run(inputs, texts)
    if found.shape != expected.shape:
        raise InputError(f"{failure} gives the shape {list(found.shape)}, and the model {list(expected.shape)}")
    mean, deviation = model.get_buffer("label_scaling") if hasattr(model, "label_scaling") else (0, 1)
    scale = deviation * ((expected - mean) / deviation).abs().amax(1, keepdim=True).clamp(min=1)
    rounding = 4 * torch.finfo(expected.dtype).eps * expected.abs()  # A target's mean may dwarf its deviation.
    parts = [*model.modules(), *encoder.networks()]
    is_frozen, has_trees = (any(isinstance(part, kind) for part in parts) for kind in (Frozen, Trees))
    columns = encoder.columns if isinstance(encoder, TableEncoder) else []
    has_float32_sums = is_frozen or any(one.kind == "words" and vars(one)["precision"] == "float32" for one in columns)
    tolerance = DEEP_TOLERANCE if is_frozen or len(encoder.shape) != 1 else TOLERANCE
    errors = (found - expected).abs()
    allowed = round(ON_A_THRESHOLD * len(errors)) if has_trees and has_float32_sums else 0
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
