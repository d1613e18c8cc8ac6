"""Export a module to ONNX, and set the file's metadata."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

MAX_EMBEDDED_BYTES = 1_500_000_000  # An ONNX file holds at most 2 GB, so larger weights go into a second file.


def export_module(
    module: nn.Module, inputs: Mapping[str, tuple[Tensor, Sequence[int]]], output_names: Sequence[str], path: Path
) -> None:
    """`inputs` maps each name to an example and its dynamic axes, whose sizes in the example must exceed 1."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The exporter warns about its own internals.
        program = torch.onnx.export(
            module.eval(),
            tuple(example for example, _ in inputs.values()),
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_shapes=[dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values()],
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces with local paths.
    program.save(path, external_data=sum(4 * weight.numel() for weight in module.parameters()) > MAX_EMBEDDED_BYTES)


def set_metadata(path: Path, metadata: Mapping[str, object]) -> None:
    model = onnx.load(path, load_external_data=False)
    onnx.helper.set_model_props(model, {name: str(value) for name, value in metadata.items()})
    onnx.save(model, path)
