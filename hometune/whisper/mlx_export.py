"""Export Whisper in the layout that mlx-whisper loads: OpenAI's names, with channels-last convolutions."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from hometune import common, files
from hometune.whisper.export import to_openai_name
from hometune.whisper.model import Whisper, load_model

DIMENSIONS = {
    "n_mels": "num_mel_bins",
    "n_audio_ctx": "max_source_positions",
    "n_audio_state": "d_model",
    "n_audio_head": "encoder_attention_heads",
    "n_audio_layer": "encoder_layers",
    "n_vocab": "vocab_size",
    "n_text_ctx": "max_target_positions",
    "n_text_state": "d_model",
    "n_text_head": "decoder_attention_heads",
    "n_text_layer": "decoder_layers",
}


def write_mlx(whisper: Whisper, directory: Path) -> None:
    model = load_model(whisper, torch.device("cpu")).model
    dimensions = {name: getattr(model.config, attribute) for name, attribute in DIMENSIONS.items()}
    files.write_json(directory / "config.json", {"model_type": "whisper", **dimensions})
    weights = {
        to_openai_name(name).replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"): w.mT.half() if w.ndim == 3 else w.half()
        for name, w in model.model.state_dict().items()
        if name != "encoder.embed_positions.weight"  # The runtime computes these sinusoids.
    }
    common.save_tensors(directory / "weights.safetensors", weights)


def load_mlx(whisper: Whisper, directory: Path) -> Callable[[np.ndarray], str]:
    import mlx_whisper.audio
    import mlx_whisper.load_models

    model = mlx_whisper.load_models.load_model(str(directory))
    options = {"language": whisper.language, "without_timestamps": True, "fp16": False}

    def transcribe(waveform: np.ndarray) -> str:
        mel = mlx_whisper.audio.log_mel_spectrogram(np.pad(waveform, (0, 480_000))[:480_000], model.dims.n_mels)
        return model.decode(mel, suppress_tokens=list(whisper.generation_config.suppress_tokens or []), **options).text

    return transcribe
