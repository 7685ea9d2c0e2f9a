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
from fastdg.encoding.image import ImageEncoder
from fastdg.encoding.sentences import TOKENS
from fastdg.encoding.table import TableEncoder
from fastdg.models import Classifier
from fastdg.models.blueprint import Blueprint
from fastdg.models.trees import Trees
from fastdg.outputs import is_export, replacing, require_replaceable, with_parents
from fastdg.predicting.columns import FromColumns, encoded, inputs_of, made_up_rows, real_rows
from fastdg.predicting.formats import FORMATS, Axes, Inputs, Texts
from fastdg.predicting.pixels import FromDecoded

FORMAT_VERSION = 2  # of the metadata
# Each is a batch size and, for text, a number of tokens.
TRACED = (2, 8)
CHECKED = ((1, 512), (3, 1), (7, 13))
ON_A_THRESHOLD = 0.03  # of the rows; rounding may send a row that lies on a split down its other side
TOLERANCE = 1e-3  # as a share of the largest logit, or of a regression target's deviation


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
) -> Checked:
    """`model` takes what `encoder` prepares. Unless the file gives its answers, raise and leave `out` as it was.

    Both are changed, so pass copies. `source` has real rows of a table, if it can still be read.
    """
    format_name = _format_for(out, asked)
    file_format, metadata = FORMATS[format_name], encoder.for_export()
    _keep_what_predicts(model.cpu())
    with torch.no_grad():
        graph = (
            _of_table(model, encoder, source) if isinstance(encoder, TableEncoder) else _of(model, encoder, blueprint)
        )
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
    difference = max(_difference(run, *check, model) for check in graph.checks)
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


def _of_table(model: Classifier, encoder: TableEncoder, source: Any) -> _Graph:
    made_up, real = made_up_rows(encoder), real_rows(encoder, source)
    strings = {column.name: known for column in encoder.columns if (known := column.known_strings())}
    checks = [
        (inputs_of(encoder, rows), {name: rows[name].texts() for name in strings}, model(encoded(encoder, rows)))
        for rows in filter(None, (made_up.at([0]), made_up, real))
    ]
    module, traced = FromColumns(encoder, model).cpu().eval().requires_grad_(False), checks[1][0]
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
    run: Callable[[Inputs, Texts], Tensor], inputs: Inputs, texts: Texts, expected: Tensor, model: Classifier
) -> float:
    failure = f"the export was not kept: for a batch of {len(expected)}, it"
    with _quietly(f"{failure} fails"), torch.no_grad():
        found = run(inputs, texts)
    if found.shape != expected.shape:
        raise InputError(f"{failure} gives the shape {list(found.shape)}, and the model {list(expected.shape)}")
    is_regression = hasattr(model, "label_scaling")
    scale = model.get_buffer("label_scaling")[1] if is_regression else expected.abs().max()
    rounding = 4 * torch.finfo(expected.dtype).eps * expected.abs()  # A target's mean may dwarf its deviation.
    errors = (found - expected).abs()
    has_trees = any(isinstance(part, Trees) for part in model.modules())
    if (~(errors <= TOLERANCE * scale + rounding)).any(1).sum() > has_trees * round(ON_A_THRESHOLD * len(errors)):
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
