"""Load a Parakeet TDT model, validate texts for it, and transcribe with it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import hometune
from hometune import cache, common, hub, recipes, retries, transcription
from hometune.common import Clip, InputError
from hometune.data import audio
from hometune.parakeet import symbols
from hometune.parakeet.boosting import Booster
from hometune.parakeet.decode import Emission, decode_greedy
from hometune.transcription import Segment

script = recipes.load_script(recipes.PARAKEET)
REQUIRED_FILES = ["config.json", "*processor_config.json", "tokenizer.json"]
MAX_SECONDS = 120.0  # A clip's lattice grows with the square of its length.
SECONDS_PER_FRAME = 0.08
DECODING_BATCH_SIZE = 32  # Each step reads all weights of the joint network, for one clip or for many.
LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk".split()


@dataclass(frozen=True)
class Parakeet:
    name: str
    processor: Any
    language: str = "en"  # The model detects the language itself; this one selects text rules.
    model: Any = None  # None until `load_model`
    frozen_layer_count: int = 0  # These layers equal the base model's, so their output is cached.
    base: Parakeet | None = None
    changed_weights: Mapping[str, Tensor] = field(default_factory=dict)  # relative to `base`
    symbol_ids: Mapping[str, int] = field(default_factory=dict)  # of the characters that were added to the vocabulary

    @functools.cached_property
    def key(self) -> str:
        """Hashing a large model takes seconds, and only the cache needs it."""
        if not self.base:
            return hub.hash_model(hub.get_model_directory(self.name, REQUIRED_FILES))
        hashes = [common.compute_hash(name, w.cpu().numpy().tobytes()) for name, w in self.changed_weights.items()]
        return common.compute_hash(self.base.key, hashes)

    @functools.cached_property
    def tensor_cache(self) -> common.TensorCache:
        return cache.DiskTensorCache(self.key, self.model.device)

    @functools.cached_property
    def mixed_precision_model(self) -> Any:
        """The model with its encoder's matrices in the compute dtype, so that autocast does not cast them each time."""
        dtype, modules = common.get_compute_dtype(self.model.device), self.model.encoder.named_modules(prefix="encoder")
        if self.base:
            shared = self.base.mixed_precision_model
            weights = {name: w.to(shared.get_parameter(name).dtype) for name, w in self.changed_weights.items()}
            return common.clone_with_shared_weights(shared, weights)
        matrices = {f"{name}.weight": m.weight.to(dtype) for name, m in modules if isinstance(m, nn.Linear | nn.Conv1d)}
        return common.clone_with_shared_weights(self.model, matrices)

    def get_frozen_encoder(self, is_exact: bool = False) -> Any:
        base = self.base or self
        return script.FrozenEncoder(
            base.model if is_exact else base.mixed_precision_model, self.processor, base.tensor_cache, is_exact
        )

    def replace_weights(self, weights: Mapping[str, Tensor], frozen_layer_count: int) -> Parakeet:
        model = common.clone_with_shared_weights(self.model, weights)
        return dataclasses.replace(
            self, model=model, frozen_layer_count=frozen_layer_count, base=self, changed_weights=weights
        )

    def as_base(self) -> Parakeet:
        """Return this fine-tuned model as the start of another training, with a cache of its own."""
        rebased = dataclasses.replace(self, frozen_layer_count=0, base=None, changed_weights={})
        vars(rebased)["key"] = self.key
        return rebased

    @torch.no_grad()
    def encode_clips(self, clips: Sequence[Clip], is_exact: bool = True) -> list[Tensor]:
        """Return the joint network's input [frames, joint_size] for each clip."""
        model = self.model if is_exact else self.mixed_precision_model
        if self.frozen_layer_count:
            frozen = self.get_frozen_encoder(is_exact)
        else:  # Nothing is cached, so the weights need no hash.
            frozen = script.FrozenEncoder(model, self.processor, common.TensorCache(), is_exact)
        outputs: dict[Clip, Tensor] = {}
        for batch in common.batch_by_length(clips, script.count_padded_frames, script.FRAMES_PER_INFERENCE_BATCH):
            outputs.update(zip(batch, frozen.encode_audio(model, batch, self.frozen_layer_count), strict=True))
        return [outputs[clip][: script.count_frames(clip)] for clip in clips]

    def decode_outputs(self, outputs: list[Tensor], booster: Booster | None = None) -> list[list[Emission]]:
        return decode_greedy(self.model, pad_sequence(outputs, batch_first=True), list(map(len, outputs)), booster)

    def decode_text(self, emissions: Sequence[Emission]) -> str:
        return script.decode_tokens(self.processor, [emission.token for emission in emissions])

    def transcribe(
        self, clips: Sequence[Clip], is_exact: bool = True, boosted_texts: Sequence[str] = (), boost_weight: float = 0
    ) -> dict[Clip, str]:
        """Decode greedily: in float32, as an app would, or else in mixed precision."""
        sequences = [script.tokenize_text(self.processor, text) for text in boosted_texts]

        def decode_batch(batch: Sequence[Clip]) -> list[str]:
            booster = Booster(sequences, boost_weight) if sequences else None
            return list(map(self.decode_text, self.decode_outputs(self.encode_clips(batch, is_exact), booster)))

        precision = is_exact or common.get_compute_dtype(self.model.device)
        model_key = [self.key, self.frozen_layer_count, precision, self.symbol_ids, sequences, boost_weight]
        return cache.transcribe_with_cache(clips, decode_batch, model_key, DECODING_BATCH_SIZE)

    def decode_words(self, emissions: Sequence[Emission]) -> list[Segment]:
        """A word lasts from the frame of its first token to the end of its last token's duration."""
        groups: list[list[Emission]] = []
        for emission in emissions:
            if not groups or self.processor.tokenizer.convert_ids_to_tokens(emission.token).startswith("▁"):
                groups.append([])
            groups[-1].append(emission)
        words = []
        for group in groups:
            # Punctuation is often emitted late, in the pause that follows.
            last = next((each for each in reversed(group) if common.split_words(self.decode_text([each]))), group[-1])
            start, end = group[0].frame, last.frame + max(1, last.duration)
            words.append(Segment(start * SECONDS_PER_FRAME, end * SECONDS_PER_FRAME, self.decode_text(group)))
        return [word for word in words if word.text]

    def decode_chunks(self, waveforms: Sequence[np.ndarray]) -> list[list[Segment]]:
        return retries.decode_with_retries(self.decode_segments, self.decode_segments, waveforms)

    def decode_segments(self, waveforms: Sequence[np.ndarray]) -> list[list[Segment]]:
        outputs = self.encode_clips(list(map(audio.make_clip, waveforms)))
        return [transcription.group_words(self.decode_words(emissions)) for emissions in self.decode_outputs(outputs)]

    def find_missing_characters(self, text: str) -> list[str]:
        subwords = self.processor.tokenizer.backend_tokenizer.model
        characters = dict.fromkeys(script.normalize_text(text).replace(" ", ""))
        return [character for character in characters if subwords.token_to_id(character) is None or character == "▁"]

    def find_text_problem(self, text: str) -> str | None:
        """A missing symbol is no problem, because `add_symbols` gives it a token."""
        unknown = [character for character in self.find_missing_characters(text) if not symbols.is_symbol(character)]
        return f"the model cannot write {', '.join(map(repr, unknown))}" if unknown else None

    def add_symbols(self, texts: Sequence[str]) -> Parakeet:
        """Return this model with a vocabulary that has every character of `texts`. Call it before `load_model`."""
        if not (missing := sorted(self.find_missing_characters(" ".join(texts)))):
            return self
        processor, symbol_ids = symbols.assign_token_ids(self.processor, missing)
        return dataclasses.replace(self, processor=processor, symbol_ids=symbol_ids)

    def save(self, directory: Path) -> None:
        self.model.save_pretrained(directory)
        self.processor.save_pretrained(directory)


def describe_equivalents(clips: Sequence[Clip]) -> list[str]:
    used = sorted({character for clip in clips for character in clip.text} & set(script.EQUIVALENTS))
    changes = ", ".join(f"{character} as {script.EQUIVALENTS[character] or 'nothing'}" for character in used)
    return [f"The vocabulary lacks some characters, so the labels have {changes}."] if used else []


def load_processor(name: str, language: str | None = None) -> Parakeet:
    """Load and validate everything but the weights."""
    from transformers import ParakeetProcessor

    if language and language not in LANGUAGES:
        raise InputError(f"Parakeet has no language '{language}'. It has: {', '.join(LANGUAGES)}.")
    directory = hub.get_model_directory(name, ["config.json"], with_weights=False)
    hub.check_model_type(directory, "parakeet_tdt", name)
    hub.get_model_directory(name, REQUIRED_FILES, with_weights=False)
    blank, size = (
        hub.read_config(directory).get(key, default)
        for key, default in (("blank_token_id", 8192), ("vocab_size", 8193))
    )
    if blank != size - 1:
        raise InputError(f"The config.json of {name} has blank_token_id {blank}; expected {size - 1}, the last token.")
    return Parakeet(name, hub.load_pretrained(ParakeetProcessor, directory), language or "en")


def load_model(parakeet: Parakeet, device: torch.device) -> Parakeet:
    from transformers import ParakeetForTDT

    directory = hub.get_model_directory(parakeet.name, REQUIRED_FILES)
    model = hub.load_pretrained(ParakeetForTDT, directory, dtype=torch.float32, use_safetensors=True)
    symbols.initialize_symbols(model, parakeet.symbol_ids)
    return dataclasses.replace(parakeet, model=hometune.accelerate(model.to(device).eval().requires_grad_(False)))
