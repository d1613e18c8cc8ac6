"""Export Whisper for faster-whisper and whisper.cpp, and load each export in its runtime."""

import re
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tokenizers
import torch

from hometune.data import audio
from hometune.whisper.model import Whisper, load_model

GGML_FILE_NAME = "ggml-model.bin"
# From the tensor names of transformers to OpenAI's, applied in this order.
OPENAI_NAMES = {
    r"\.layers\.": ".blocks.",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def write_ct2(whisper: Whisper, directory: Path) -> None:
    """faster-whisper ignores the model's `suppress_tokens`, and suppresses each symbol that its tokenizer encodes as
    one token. So the exported tokenizer encodes a lone symbol that the model was trained to write as no token.
    """
    from ctranslate2.converters import TransformersConverter
    from faster_whisper.tokenizer import Tokenizer

    TransformersConverter(whisper.name, copy_files=["preprocessor_config.json"]).convert(str(directory), force=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(whisper.name, "tokenizer.json")))
    required = set(Tokenizer(tokenizer, False).non_speech_tokens) - set(whisper.generation_config.suppress_tokens or [])
    # It indexes the first token of " -", " '" and the music symbols, which therefore have to stay.
    symbols = [
        text for token in sorted(required) if (text := tokenizer.decode([token])).isascii() and text not in (" -", " '")
    ]
    if symbols:
        pattern = tokenizers.Regex(rf"\A(?:{'|'.join(map(re.escape, symbols))})\z")
        tokenizer.normalizer = tokenizers.normalizers.Replace(pattern, "")
    tokenizer.save(str(directory / "tokenizer.json"))


def load_ct2(whisper: Whisper, directory: Path) -> Callable[[np.ndarray], str]:
    from faster_whisper import WhisperModel

    model = WhisperModel(str(directory), device="cpu", cpu_threads=torch.get_num_threads())
    options = {"language": whisper.language, "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda waveform: "".join(segment.text for segment in model.transcribe(waveform, **options)[0])


def get_token_bytes(whisper: Whisper) -> list[bytes]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_values = {character: value for value, character in bytes_to_unicode().items()}
    tokens = whisper.tokenizer.convert_ids_to_tokens(list(range(whisper.tokenizer.eos_token_id)))
    return [bytes(byte_values[character] for character in token) for token in tokens]


def to_openai_name(name: str) -> str:
    for pattern, replacement in OPENAI_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def write_ggml(whisper: Whisper, directory: Path) -> None:
    """No package ships this converter. The file holds sizes, mel filters, tokens and tensors."""

    def pack_int32(*values: int) -> bytes:
        return struct.pack(f"<{len(values)}i", *values)

    model = load_model(whisper, torch.device("cpu")).model
    config, filters, tokens = model.config, whisper.processor.feature_extractor.mel_filters.T, get_token_bytes(whisper)
    encoder = (config.max_source_positions, config.d_model, config.encoder_attention_heads, config.encoder_layers)
    decoder = (config.max_target_positions, config.d_model, config.decoder_attention_heads, config.decoder_layers)
    with (directory / GGML_FILE_NAME).open("wb") as file:
        file.write(b"lmgg" + pack_int32(config.vocab_size, *encoder, *decoder, config.num_mel_bins, 1))  # 1: float16
        file.write(pack_int32(*filters.shape) + filters.astype("<f4").tobytes())
        file.write(pack_int32(len(tokens)) + b"".join(pack_int32(len(token)) + token for token in tokens))
        for name, weight in ((to_openai_name(key), value) for key, value in model.model.state_dict().items()):
            is_half = weight.ndim > 1 and "positional" not in name
            values = weight[:, None] if re.search(r"conv\d\.bias", name) else weight
            file.write(pack_int32(values.ndim, len(name), is_half, *values.shape[::-1]) + name.encode())
            file.write(values.numpy().astype("<f2" if is_half else "<f4").tobytes())


def load_ggml(whisper: Whisper, directory: Path) -> Callable[[np.ndarray], str]:
    from pywhispercpp.model import Model

    options: dict = {"language": whisper.language, "no_timestamps": True, "temperature_inc": 0.0}
    options |= {"print_progress": False, "redirect_whispercpp_logs_to": None, "n_threads": torch.get_num_threads()}
    model, padding = Model(str(directory / GGML_FILE_NAME), **options), audio.make_silence(1)  # It skips under 1 s.
    return lambda waveform: " ".join(part.text for part in model.transcribe(audio.concatenate([waveform, padding])))
