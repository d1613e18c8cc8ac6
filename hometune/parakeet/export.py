"""Export Parakeet for onnx-asr and sherpa-onnx, and load each export in its runtime.

Both expect the inputs and outputs of NVIDIA NeMo's export, in which time is the last axis.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from hometune import files, onnx_export
from hometune.common import SAMPLE_RATE
from hometune.parakeet.model import Parakeet, load_model, script

PREDICTOR_OUTPUTS = ["outputs", "prednet_lengths", "output_states_1", "output_states_2"]


class Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.projector = model.encoder, model.encoder_projector

    def forward(self, mel: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """mel [batch, mel_bins, mel frames] -> [batch, joint_size, frames], and each clip's frame count"""
        frame_counts = (lengths + script.SUBSAMPLING_FACTOR - 1) // script.SUBSAMPLING_FACTOR
        states = (
            self.encoder.subsampling(mel.mT, torch.arange(mel.shape[2]) < lengths[:, None]) * self.encoder.input_scale
        )
        key_mask = (torch.arange(states.shape[1]) < frame_counts[:, None])[:, None, None]
        positions = self.encoder.encode_positions(states[:1])
        for layer in self.encoder.layers:
            states = layer(states, key_mask, positions)
        return self.projector(states).mT, frame_counts


class Predictor(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder = model.decoder

    def forward(self, tokens: Tensor, lengths: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        """tokens [batch, 1] and the LSTM state -> [batch, joint_size, 1], the lengths, and the new state"""
        output, state = self.decoder.lstm(self.decoder.embedding(tokens), (hidden, cell))
        return self.decoder.decoder_projector(output).mT, lengths.clone(), *state


class Joint(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.head = model.joint.head

    def forward(self, encoder_output: Tensor, predictor_output: Tensor) -> Tensor:
        """Both [batch, joint_size, 1] -> [batch, 1, 1, tokens + durations]"""
        return self.head((encoder_output + predictor_output).mT.relu())[:, None]


class PredictorAndJoint(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.predictor, self.joint = Predictor(model), Joint(model)

    def forward(self, encoder_output: Tensor, tokens: Tensor, lengths: Tensor, hidden: Tensor, cell: Tensor) -> tuple:
        predictor_output, *others = self.predictor(tokens, lengths, hidden, cell)
        return self.joint(encoder_output, predictor_output), *others


def make_predictor_inputs(model: Any) -> dict[str, tuple[Tensor, list[int]]]:
    state_shape = (model.decoder.lstm.num_layers, 2, model.decoder.lstm.hidden_size)
    return {
        "targets": (torch.zeros(2, 1, dtype=torch.int32), [0]),
        "target_length": (torch.ones(2, dtype=torch.int32), [0]),
        **{f"input_states_{number}": (torch.zeros(state_shape), [1]) for number in (1, 2)},
    }


def make_joint_input(model: Any) -> tuple[Tensor, list[int]]:
    return torch.zeros(2, model.joint.head.in_features, 1), [0]


def write_encoder(model: Any, path: Path, int8: bool) -> None:
    """Only the encoder is quantized: it has nearly all of the weights."""
    mel = torch.zeros(2, model.config.encoder_config.num_mel_bins, 200)
    inputs = {"audio_signal": (mel, [0, 2]), "length": (torch.tensor([200, 100]), [0])}
    float_path = path.with_name("float32.onnx") if int8 else path
    onnx_export.export_module(Encoder(model), inputs, ["outputs", "encoded_lengths"], float_path)
    if int8:
        from onnxruntime.quantization import quantize_dynamic

        graph_only = onnx.load(float_path, load_external_data=False)  # Given the weights, the quantizer copies them.
        del graph_only.graph.value_info[:]  # They conflict with the quantizer's shape inference.
        onnx.save(graph_only, float_path)
        logging.disable(logging.WARNING)  # It recommends a preprocessing step that does nothing for this graph.
        # Seven bits, since CPUs without VNNI overflow on eight.
        quantize_dynamic(float_path, path, ["MatMul"], per_channel=True, reduce_range=True)
        logging.disable(logging.NOTSET)
        for temporary_path in path.parent.glob("float32.onnx*"):
            temporary_path.unlink()


def write_tokens(parakeet: Parakeet, model: Any, path: Path) -> None:
    tokens = [*parakeet.processor.tokenizer.convert_ids_to_tokens(list(range(model.config.blank_token_id))), "<blk>"]
    path.write_text("".join(f"{token} {index}\n" for index, token in enumerate(tokens)), encoding="utf-8")


def write_onnx(parakeet: Parakeet, directory: Path, int8: bool = False) -> None:
    model, suffix = load_model(parakeet, torch.device("cpu")).model, ".int8.onnx" if int8 else ".onnx"
    write_tokens(parakeet, model, directory / "vocab.txt")
    write_encoder(model, directory / f"encoder-model{suffix}", int8)
    inputs = {"encoder_outputs": make_joint_input(model), **make_predictor_inputs(model)}
    onnx_export.export_module(
        PredictorAndJoint(model), inputs, PREDICTOR_OUTPUTS, directory / f"decoder_joint-model{suffix}"
    )
    sizes = {"features_size": model.config.encoder_config.num_mel_bins, "subsampling_factor": script.SUBSAMPLING_FACTOR}
    files.write_json(directory / "config.json", {"model_type": "nemo-conformer-tdt", **sizes})


def load_onnx(_: Parakeet, directory: Path, int8: bool = False) -> Callable[[np.ndarray], str]:
    import onnx_asr

    options: dict = {"quantization": "int8" if int8 else None, "providers": ["CPUExecutionProvider"]}
    return onnx_asr.load_model("nemo-conformer-tdt", directory, **options).recognize


def get_sherpa_paths(directory: Path, int8: bool) -> dict[str, Path]:
    names = {"encoder": "encoder.int8.onnx" if int8 else "encoder.onnx", "decoder": "decoder.onnx"}
    return {
        part: directory / name for part, name in (names | {"joiner": "joiner.onnx", "tokens": "tokens.txt"}).items()
    }


def write_sherpa(parakeet: Parakeet, directory: Path, int8: bool = False) -> None:
    model, paths = load_model(parakeet, torch.device("cpu")).model, get_sherpa_paths(directory, int8)
    write_tokens(parakeet, model, paths["tokens"])
    write_encoder(model, paths["encoder"], int8)
    onnx_export.export_module(Predictor(model), make_predictor_inputs(model), PREDICTOR_OUTPUTS, paths["decoder"])
    inputs = {"encoder_outputs": make_joint_input(model), "decoder_outputs": make_joint_input(model)}
    onnx_export.export_module(Joint(model), inputs, ["outputs"], paths["joiner"])
    metadata = {
        "model_type": "EncDecRNNTBPEModel",
        "url": "parakeet-tdt",  # sherpa-onnx predicts durations only if this contains "tdt".
        "vocab_size": model.config.blank_token_id,
        "feat_dim": model.config.encoder_config.num_mel_bins,
        "normalize_type": "per_feature",
        "subsampling_factor": script.SUBSAMPLING_FACTOR,
        "pred_rnn_layers": model.decoder.lstm.num_layers,
        "pred_hidden": model.decoder.lstm.hidden_size,
    }
    onnx_export.set_metadata(paths["encoder"], metadata)


def load_sherpa(_: Parakeet, directory: Path, int8: bool = False) -> Callable[[np.ndarray], str]:
    import sherpa_onnx

    paths = {part: str(path) for part, path in get_sherpa_paths(directory, int8).items()}
    options = {"model_type": "nemo_transducer", "num_threads": torch.get_num_threads()}
    recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(**paths, **options)

    def transcribe(waveform: np.ndarray) -> str:
        stream = recognizer.create_stream()
        stream.accept_waveform(SAMPLE_RATE, waveform)
        recognizer.decode_stream(stream)
        return stream.result.text

    return transcribe
