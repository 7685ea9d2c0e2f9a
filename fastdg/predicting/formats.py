"""Writing a traced model in each format, and running the file that was written."""

import io
import json
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from fastdg._shared._errors import InputError
from fastdg.encoding.graph import Axes, Inputs, Texts
from fastdg.objectives import OBJECTIVES, Objective

METADATA_FILE = "fastdg.json"  # in a .pt2
ONNX_BYTES = 2**31  # Protocol Buffers' limit for one file


class Format(Protocol):
    def require(self, weight_bytes: int) -> None:
        """Raise unless a model of this size can be written here."""

    def write(self, program: ExportedProgram, axes: Axes, metadata: dict[str, Any]) -> bytes: ...

    def open(self, contents: bytes) -> Callable[[Inputs, Texts], Tensor]: ...


class Onnx:
    """Each entry of the metadata is a JSON property of the model."""

    def require(self, weight_bytes: int) -> None:
        for library in ("onnx", "onnxscript", "onnxruntime"):
            try:
                import_module(library)
            except ImportError as error:
                raise ImportError(f"ONNX needs {library} (pip install 'fastdg[export]')") from error
        if weight_bytes >= ONNX_BYTES:
            raise InputError(f"one ONNX file holds 2 GiB, and the weights take {weight_bytes / 2**30:.1f}; use pt2")

    def write(self, program: ExportedProgram, axes: Axes, metadata: dict[str, Any]) -> bytes:
        from onnx import compose, helper
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass

        converted = torch.onnx.export(program, dynamo=True, verbose=False)
        assert converted is not None
        ClearMetadataAndDocStringPass()(converted.model)  # Each node has a stack trace, with the user's paths.
        # The prefix keeps the exporter's names apart from those of the user's columns.
        model = compose.add_prefix(converted.model_proto, "fastdg/", rename_functions=False, inplace=True)
        strings = metadata.pop("strings", {})
        _name_inputs(model, axes, strings)
        _name_outputs(model.graph, OBJECTIVES[metadata["objective"]], axes)
        metadata["inputs"] |= {name: {"dtype": "string", "shape": ["batch"]} for name in strings}
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        return bytes(model.SerializeToString())

    def open(self, contents: bytes) -> Callable[[Inputs, Texts], Tensor]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4  # It raises as well.
        session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])

        def run(inputs: Inputs, texts: Texts) -> Tensor:
            feed = {name: np.array(texts[name], object) if name in texts else x.numpy() for name, x in inputs.items()}
            return torch.from_numpy(session.run(None, feed)[0])

        return run


def _name_inputs(model: Any, axes: Axes, strings: dict[str, dict[str, int]]) -> None:
    from onnx import TensorProto, helper

    for value, (name, free) in zip(model.graph.input, axes.items(), strict=True):
        if known := strings.get(name):
            table = {"keys_strings": [*known], "values_int64s": [*known.values()], "default_int64": known[""]}
            node = helper.make_node("LabelEncoder", [name], [value.name], domain="ai.onnx.ml", **table)  # type: ignore[arg-type]
            value.type.tensor_type.elem_type = TensorProto.STRING
        else:
            node = helper.make_node("Identity", [name], [value.name])
        model.graph.node.insert(0, node)
        value.name = name
        for axis, title in free.items():
            value.type.tensor_type.shape.dim[axis].dim_param = title
    if strings:
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def _name_outputs(graph: Any, objective: Objective, taken: Axes) -> None:
    from onnx import helper

    inner = graph.output.pop()
    inner.type.tensor_type.shape.dim[0].dim_param = "batch"
    ops = {"logits": "Identity", "probabilities": "Softmax" if objective.has_classes else "Sigmoid"}
    for name, op in (ops if objective.has_classes or objective.has_flags else {"output": "Identity"}).items():
        while name in taken:
            name += "_"
        graph.node.append(helper.make_node(op, [inner.name], [name]))
        graph.output.append(helper.make_value_info(name, inner.type))


class Pt2:
    """`torch.export`'s archive, with the metadata as an extra file."""

    def require(self, weight_bytes: int) -> None:
        """PyTorch alone writes it, at any size."""

    def write(self, program: ExportedProgram, axes: Axes, metadata: dict[str, Any]) -> bytes:
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has the user's paths.
        torch.export.save(program, file := io.BytesIO(), extra_files={METADATA_FILE: json.dumps(metadata)})
        return file.getvalue()

    def open(self, contents: bytes) -> Callable[[Inputs, Texts], Tensor]:
        module = torch.export.load(io.BytesIO(contents)).module()
        return lambda inputs, texts: module(*inputs.values())


FORMATS: dict[str, Format] = {"onnx": Onnx(), "pt2": Pt2()}
