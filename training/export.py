"""ONNX export of the released models, with 8-bit quantisation of the costliest layers."""

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx
import torch

from agent.audio.features import BAND_COUNT, FloatArray
from agent.recognition.engines.base import import_onnxruntime
from training.backend import InferenceModel


class _CalibrationReader:
    """Supplies the inputs from which ONNX Runtime estimates each layer's activation range."""

    def __init__(self, inputs: Mapping[str, FloatArray]) -> None:
        self._inputs = inputs
        self._rows = iter(range(min(map(len, inputs.values()))))

    def get_next(self) -> dict[str, FloatArray] | None:
        return next(({k: v[n : n + 1] for k, v in self._inputs.items()} for n in self._rows), None)


def _quantize_layers(
    model: bytes, examples: Mapping[str, FloatArray], name_filter: str, path: Path
) -> None:
    """Statically quantise the convolutions whose names contain `name_filter`."""
    quantization, onnx_model = import_onnxruntime("quantization"), onnx.load_from_string(model)
    quantization.quantize_static(
        onnx_model,
        path,
        _CalibrationReader(examples),
        quant_format=quantization.QuantFormat.QOperator,
        op_types_to_quantize=["Conv", "Add", "Relu"],
        per_channel=True,
        # 7-bit weights: without VNNI, accumulating 8-bit products can overflow.
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_quantize=[node.name for node in onnx_model.graph.node if name_filter in node.name],
    )


def export_detector(
    model: torch.nn.Module, pulses: FloatArray, grain: FloatArray, path: Path
) -> None:
    exported, examples = io.BytesIO(), {"pulses": pulses, "grain": grain}
    example = tuple(torch.tensor(array[:1]) for array in examples.values())
    torch.onnx.export(model, example, exported, input_names=[*examples], dynamo=False)
    _quantize_layers(exported.getvalue(), examples, "/of_", path)


def export_speaker_model(model: InferenceModel, examples: FloatArray, path: Path) -> None:
    exported = io.BytesIO()
    torch.onnx.export(
        model,
        (torch.zeros(1, 60, BAND_COUNT),),
        exported,
        input_names=["features"],
        output_names=["vector"],
        dynamic_axes={"features": {1: "hops"}},
        do_constant_folding=True,
        dynamo=False,
    )
    with tempfile.TemporaryDirectory() as directory:
        intermediate = Path(directory, "partly.onnx")
        _quantize_layers(exported.getvalue(), {"features": examples}, "/blocks/", intermediate)
        import_onnxruntime("quantization").quantize_dynamic(
            intermediate, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
        )
