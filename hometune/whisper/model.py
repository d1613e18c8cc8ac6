"""Load a Whisper model, validate texts for it, and transcribe with it."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import hometune
from hometune import cache, common, hub
from hometune.common import Clip, InputError
from hometune.transcription import Segment
from hometune.whisper import decode, encoder, long_form
from hometune.whisper.encoder import Precision, script

REQUIRED_FILES = ["config.json", "generation_config.json", "*processor_config.json", "tokenizer.json"]
MAX_PROMPT_TOKENS = script.MAX_TOKENS // 2
BATCH_SIZE = 8


@dataclass(frozen=True)
class Whisper:
    name: str
    processor: Any
    generation_config: Any
    language: str
    model: Any = None  # None until `load_model`
    base: Whisper | None = None  # of a fine-tuned decoder, which shares that model's encoder and cache
    update_key: str = ""  # hash of the fine-tuned weights

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer

    @property
    def is_multilingual(self) -> bool:
        return bool(getattr(self.generation_config, "is_multilingual", False))

    @functools.cached_property
    def key(self) -> str:
        """Hashing a large model takes seconds, and only the cache needs it."""
        if self.base:
            return common.compute_hash(self.base.key, self.update_key, self.model.generation_config.suppress_tokens)
        return hub.hash_model(hub.get_model_directory(self.name, REQUIRED_FILES))

    @functools.cached_property
    def tensor_cache(self) -> common.TensorCache:
        return self.base.tensor_cache if self.base else cache.DiskTensorCache(self.key, self.model.device)

    def get_encode(self, precision: Precision) -> Any:
        return functools.partial(encoder.encode_audio, self.model, self.processor, self.tensor_cache, precision)

    def merge_student(self, student: Any, lora_scale: float = 1.0) -> Whisper:
        """Return this model with the weights of `student`, as they would be saved."""
        if not lora_scale:
            return self
        merged = common.clone_with_shared_weights(student)
        common.set_lora_strength(merged, lora_scale)
        common.merge_lora(merged)
        weights = [p.detach().cpu().numpy().tobytes() for p in common.get_trainable_parameters(student).values()]
        return dataclasses.replace(self, model=merged, base=self, update_key=common.compute_hash(lora_scale, *weights))

    def decode_encoder_output(self, encoder_output: dict[str, Tensor], prompt: str = "") -> list[str]:
        prefix = self.tokenizer.get_prompt_ids(prompt).tolist()[:MAX_PROMPT_TOKENS] if prompt else []
        prefix += script.get_prefix_tokens(self.generation_config, self.language)
        outputs = decode.decode_greedy(self.model, encoder_output, prefix)
        return [self.tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in outputs]

    def transcribe(
        self, clips: Sequence[Clip], prompt: str = "", precision: Precision = Precision.EXACT
    ) -> dict[Clip, str]:
        """Decode each clip alone in its window, greedily, as an app would."""

        def decode_batch(batch: Sequence[Clip]) -> list[str]:
            windows = [script.Window((clip,)) for clip in batch]
            return self.decode_encoder_output(self.get_encode(precision)(windows), prompt)

        return cache.transcribe_with_cache(
            clips, decode_batch, [self.key, self.language, prompt, precision.name], BATCH_SIZE
        )

    def decode_chunks(self, waveforms: Sequence[np.ndarray]) -> list[list[Segment]]:
        return long_form.decode_chunks(self.model, self.processor, waveforms)

    def find_text_problem(self, text: str) -> str | None:
        """Return why the model cannot be trained to write `text`, or None."""
        if special_token := re.search(r"<\|.*?\|>", text):
            return f"the model cannot write {special_token[0]!r}, which it reads as a special token"
        for character in text:
            if character.isalpha() and not self.is_multilingual and "LATIN" not in unicodedata.name(character, ""):
                return f"the model cannot write {character!r}; it is English-only"
            if character == "\ufffd" or unicodedata.category(character) == "Cc":
                return f"the model cannot write {character!r}"
        if (token_count := len(script.tokenize_text(self.tokenizer, text))) > script.MAX_TOKENS - 8:
            return f"the text is {token_count} tokens long; the model's limit is {script.MAX_TOKENS - 8}"
        return None


def load_processor(name: str, language: str | None = None) -> Whisper:
    """Load and validate everything but the weights. The default language is the one saved with the model."""
    from transformers import GenerationConfig, WhisperProcessor
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    directory = hub.get_model_directory(name, ["config.json"], with_weights=False)
    hub.check_model_type(directory, "whisper", name)
    hub.get_model_directory(name, REQUIRED_FILES, with_weights=False)
    config = hub.load_pretrained(GenerationConfig, directory)
    language = (language or getattr(config, "language", None) or "en").lower().strip("<|>")
    whisper = Whisper(
        name, hub.load_pretrained(WhisperProcessor, directory), config, TO_LANGUAGE_CODE.get(language, language)
    )
    is_multilingual = hub.read_config(directory).get("vocab_size", 0) > 51_864
    keys = ["decoder_start_token_id", "no_timestamps_token_id", "eos_token_id"]
    keys += ["is_multilingual", "lang_to_id", "task_to_id"] if is_multilingual else []
    if missing := [key for key in keys if not getattr(config, key, None)]:
        advice = "Replace it with that of the openai/whisper model of the same size."
        raise InputError(f"The generation_config.json of {name} is outdated: it lacks {', '.join(missing)}. {advice}")
    if not is_multilingual and whisper.language != "en":
        raise InputError(f"{name} is English-only. For --language {language}, try --model openai/whisper-tiny.")
    if is_multilingual and f"<|{whisper.language}|>" not in config.lang_to_id:
        raise InputError(f"Whisper has no language '{language}'. Give a code such as en, ru or de.")
    return whisper


def load_model(whisper: Whisper, device: torch.device) -> Whisper:
    from transformers import WhisperForConditionalGeneration

    directory = hub.get_model_directory(whisper.name, REQUIRED_FILES)
    model = hub.load_pretrained(WhisperForConditionalGeneration, directory, dtype=torch.float32, use_safetensors=True)
    model.generation_config.suppress_tokens = model.generation_config.suppress_tokens or []
    if whisper.is_multilingual:  # Saved with the model, so that it does not detect the language of each clip.
        model.generation_config.update(language=whisper.language, task="transcribe", allow_custom_entries=True)
        model.generation_config.forced_decoder_ids = None
    return dataclasses.replace(whisper, model=hometune.accelerate(model.to(device).eval().requires_grad_(False)))
