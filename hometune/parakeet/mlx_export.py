"""Export Parakeet in the layout that parakeet-mlx loads: NVIDIA NeMo's names, with channels-last convolutions."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hometune import common, files
from hometune.parakeet.model import Parakeet, load_model

NEMO_NAMES = {
    r"subsampling\.layers": "pre_encode.conv",
    r"subsampling\.linear": "pre_encode.out",
    r"conv\.norm": "conv.batch_norm",
    r"\.([qkv])_proj": r".linear_\1",
    r"\.o_proj": ".linear_out",
    "relative_k_proj": "linear_pos",
    r"\.bias_([uv])": r".pos_bias_\1",
    r"^decoder\.embedding": "decoder.prediction.embed",
    r"^decoder\.lstm\.weight_ih_l(\d+)": r"decoder.prediction.dec_rnn.lstm.\1.Wx",
    r"^decoder\.lstm\.weight_hh_l(\d+)": r"decoder.prediction.dec_rnn.lstm.\1.Wh",
    r"^decoder\.lstm\.bias_.h_l(\d+)": r"decoder.prediction.dec_rnn.lstm.\1.bias",  # The two biases are summed.
    r"^decoder\.decoder_projector": "joint.pred",
    "^encoder_projector": "joint.enc",
    r"^joint\.head": "joint.joint_net.2",
}


def convert_weights(model: Any) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name, weight in model.state_dict().items():
        for pattern, replacement in NEMO_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if weight.is_floating_point():
            weight = weight.movedim(1, -1) if weight.ndim > 2 else weight
            weights[name] = weights[name] + weight if name in weights else weight
    return weights


def convert_config(config: Any, processor: Any) -> dict[str, Any]:
    encoder, extractor, size = config.encoder_config, processor.feature_extractor, config.decoder_hidden_size
    return {
        "target": "nemo.collections.asr.models.rnnt_bpe_models.EncDecRNNTBPEModel",
        "model_defaults": {"tdt_durations": list(config.durations)},
        "preprocessor": {
            "sample_rate": common.SAMPLE_RATE,
            "normalize": "per_feature",
            "window_size": extractor.win_length / common.SAMPLE_RATE,
            "window_stride": extractor.hop_length / common.SAMPLE_RATE,
            "window": "hann",
            "features": encoder.num_mel_bins,
            "n_fft": extractor.n_fft,
            "dither": 0.0,
        },
        "encoder": {
            "feat_in": encoder.num_mel_bins,
            "n_layers": encoder.num_hidden_layers,
            "d_model": encoder.hidden_size,
            "n_heads": encoder.num_attention_heads,
            "ff_expansion_factor": encoder.intermediate_size // encoder.hidden_size,
            "subsampling": "dw_striding",
            "subsampling_factor": encoder.subsampling_factor,
            "subsampling_conv_channels": encoder.subsampling_conv_channels,
            "self_attention_model": "rel_pos",
            "conv_kernel_size": encoder.conv_kernel_size,
            "pos_emb_max_len": encoder.max_position_embeddings,
            "use_bias": encoder.attention_bias,
            "xscaling": encoder.scale_input,
        },
        "decoder": {
            "blank_as_pad": True,
            "vocab_size": config.blank_token_id,
            "prednet": {"pred_hidden": size, "pred_rnn_layers": config.num_decoder_layers},
        },
        "joint": {
            "num_classes": config.blank_token_id,
            "num_extra_outputs": len(config.durations),
            "vocabulary": processor.tokenizer.convert_ids_to_tokens(list(range(config.blank_token_id))),
            "jointnet": {
                "activation": config.hidden_act,
                "encoder_hidden": encoder.hidden_size,
                "pred_hidden": size,
                "joint_hidden": size,
            },
        },
        "decoding": {
            "model_type": "tdt",
            "durations": list(config.durations),
            "greedy": {"max_symbols": config.max_symbols_per_step},
        },
    }


def write_mlx(parakeet: Parakeet, directory: Path) -> None:
    model = load_model(parakeet, torch.device("cpu")).model
    files.write_json(directory / "config.json", convert_config(model.config, parakeet.processor))
    common.save_tensors(directory / "model.safetensors", convert_weights(model))


def load_mlx(_: Parakeet, directory: Path) -> Callable[[np.ndarray], str]:
    import mlx.core
    import parakeet_mlx.audio

    model = parakeet_mlx.from_pretrained(str(directory.resolve()), dtype=mlx.core.float32)

    def transcribe(waveform: np.ndarray) -> str:
        return model.generate(parakeet_mlx.audio.get_logmel(mlx.core.array(waveform), model.preprocessor_config))[
            0
        ].text

    return transcribe
