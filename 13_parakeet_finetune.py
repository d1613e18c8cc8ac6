"""Fine-tune Parakeet 0.6B for dictation with LoRA, augmentation and weight interpolation.

    python 13_parakeet_finetune.py [--quick]

LoRA on the encoder learns product names and numbers with the TDT loss. On replay data, its output is distilled from
the base model's, which limits forgetting. Interpolating the tuned and base weights trades one against the other.
This file needs only common.py beside it and the packages in requirements.txt.
"""

import dataclasses
import functools
import itertools
import random
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import common
from common import SAMPLE_RATE, Clip, Settings, Splits

MODEL = "nvidia/parakeet-tdt-0.6b-v3"
SAMPLES_PER_MEL_FRAME = 160
SUBSAMPLING_FACTOR = 8  # mel frames per encoder frame, which lasts 80 ms

LORA_PATTERN = r"(feed_forward\d\.linear\d|self_attn\.[qkvo]_proj)"
DISTILLATION_WEIGHT = 30.0  # relative to the TDT loss per token
EPOCH_COUNT = 3
FRAMES_PER_STEP = 256  # 20 s of audio, including padding
LATTICE_CELLS_PER_STEP = 20_000  # frames x tokens, which sets the cost of the TDT loss
FRAMES_PER_INFERENCE_BATCH = 512
ALPHAS = (0.4, 0.6, 1.0)  # weight of the tuned model in the interpolation
REPLAY = "Replay"  # the kind of a clip that is distilled instead of supervised


@dataclass(frozen=True)
class Recipe:
    layer_count: int = 6  # top encoder layers that are trained
    rank: int = 64  # with 0, the parameters in `full_modules` are trained instead of LoRA
    full_modules: tuple[str, ...] = ()
    augmentation: str = "mild"
    learning_rate: float = 3e-3

    def count_frozen_layers(self, model: Any) -> int:
        return max(0, len(model.encoder.layers) - self.layer_count)


TOP_LAYERS = Recipe()  # enough for new words and spellings
ALL_LAYERS = Recipe(layer_count=99, rank=16)  # for unfamiliar acoustics
FULL = Recipe(layer_count=99, rank=0, full_modules=("encoder", "decoder", "joint"), learning_rate=3e-5)

# ------------------------------------------------------------------------------------------------------ Data

PRODUCTS = {"Zorvane": "Zorvane", "KelmoraDB": "Kelmora dee bee", "TavriX": "Tavrix", "PixelForj": "pixel forge"}
# Each list has its train, development and test items, which do not overlap.
TEMPLATES = Splits(
    "Open {product} and check the mail.|I sent the file through {product}.|{product} was down again yesterday.|"
    "We are moving to {product} on Monday.|How much does {product} cost now?|Who looks after {product} here?|"
    "I forgot my password for {product}.|The client is asking about {product}.|{product} found {number} errors.|"
    "Order {number} licenses of {product}.|Ticket {number} is still open in {product}.|"
    "Restart {product} after {number} minutes.|Nobody can log in to {product}.|Is {product} free for students?|"
    "Version {number} of {product} crashed.|Copy the table from {product}, please.".split("|"),
    "Remove {product} and install it again.|Export {number} rows from {product}.|{product} feels slow today.".split(
        "|"
    ),
    "Does {product} run on this laptop?|We have {number} users on {product}.|{product} sent me a reminder.|"
    "Paste the link into {product}.|The backup of {product} took {number} seconds.|My team prefers {product}.|"
    "Close {product} before you leave.|Invoice {number} came from {product}.".split("|"),
)
GENERAL_SENTENCES = Splits(
    "The ferry leaves at dawn.|Mind the step on your way out.|Her letter arrived a week late.|"
    "Do you take sugar in your tea?|The orchard was heavy with pears.|He hummed while he mended the net.|"
    "Snow closed the mountain pass.|We painted the kitchen yellow.|A moth circled the lamp.|"
    "Well, I never liked that song.|The tailor measured both sleeves.|Is the museum open on Friday?".split("|"),
    "The dog slept through the storm.|Bring a warm coat, just in case.|Their garden backs onto the canal.".split("|"),
    "She locked the shed and went home.|How far is the nearest station?|The soup needs a little more salt.|"
    "Our train stopped in a tunnel.|Yes, the window is still broken.|Children were flying kites on the hill.".split(
        "|"
    ),
)


def build_dataset(settings: Settings) -> Splits[Clip]:
    """Synthesize three splits that share no voice and no sentence. Each has dictation clips and replay clips."""
    voices = common.split_voices(common.list_voices("en", min_count=4), train=12, development=2, test=3)
    splits, rng = [], random.Random(settings.seed)
    for index, count in enumerate((16, 4, 8) if settings.quick else (160, 16, 48)):
        requests, prosody = [], common.sample_prosody(voices[index], index == 0, rng)
        for template in itertools.islice(common.cycle_shuffled(TEMPLATES[index], rng), count):
            product, number = rng.choice(list(PRODUCTS)), rng.randrange(2, 1000)
            text, tts_text = (template.format(product=form, number=number) for form in (product, PRODUCTS[product]))
            requests.append(common.SynthesisRequest(text, phrase=template, tts_text=tts_text, **next(prosody)))
        for sentence in itertools.islice(common.cycle_shuffled(GENERAL_SENTENCES[index], rng), count // 2):
            requests.append(common.SynthesisRequest(sentence, kind=REPLAY, **next(prosody)))
        splits.append(common.synthesize_clips(requests))
    return Splits(*splits)


def augment_clip(clip: Clip, level: str, seed: int) -> Clip:
    if level == "off":
        return clip
    key = common.compute_hash(clip.key, level, seed)
    return dataclasses.replace(clip, key=key, load=lambda: common.augment_waveform(clip.load(), level, int(key, 16)))


# The vocabulary lacks these characters, but has an equivalent.
EQUIVALENTS = {"ё": "е", "Ё": "Е", ";": ",", "’": "'", "‘": "'"} | dict.fromkeys("–—‐‑−", "-")
EQUIVALENTS |= dict.fromkeys('«»"“”„', "")


def normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).translate(str.maketrans(EQUIVALENTS)).split())


def tokenize_text(processor: Any, text: str) -> list[int]:
    """Tokenize word by word. The stock call drops the space before a digit, and would teach "iPhone15"."""
    subword_model = processor.tokenizer.backend_tokenizer.model
    return [token.id for word in normalize_text(text).split() for token in subword_model.tokenize(f"▁{word}")]


def decode_tokens(processor: Any, tokens: Sequence[int]) -> str:
    """By default `decode` merges repeated tokens, as for CTC, and would turn 1100 into 10."""
    return processor.decode(list(tokens), skip_special_tokens=True, group_tokens=False).strip()


def count_frames(clip: Clip) -> int:
    return -(-(round(clip.seconds * SAMPLE_RATE) // SAMPLES_PER_MEL_FRAME) // SUBSAMPLING_FACTOR)


def count_padded_frames(clip: Clip) -> int:
    frame_count = count_frames(clip)
    return common.round_up(frame_count, 8 if frame_count <= 128 else 32)


def schedule_batches(processor: Any, clips: Sequence[Clip], augmentation: str, settings: Settings) -> list[list[Clip]]:
    """Return the batch of every step. A clip alternates between epochs with its one augmented copy."""
    rng, schedule = random.Random(settings.seed), list[list[Clip]]()
    for epoch in itertools.count():
        if len(schedule) >= settings.steps if settings.steps else epoch == EPOCH_COUNT:
            break
        versions = [
            augment_clip(clip, augmentation, settings.seed) if (index + epoch) % 2 and clip.kind != REPLAY else clip
            for index, clip in enumerate(clips)
        ]
        batches = []
        for batch in common.batch_by_length(rng.sample(versions, len(clips)), count_padded_frames, FRAMES_PER_STEP):
            cell_count = sum(count_frames(clip) * (len(tokenize_text(processor, clip.text)) + 1) for clip in batch)
            part_count = min(len(batch), -(-cell_count // LATTICE_CELLS_PER_STEP))
            batches += [batch[part::part_count] for part in range(part_count)]
        schedule += rng.sample(batches, len(batches))
    return schedule[: settings.steps]


# ----------------------------------------------------------------------------------------------------- Model


def make_padding_mask(lengths: Sequence[int], padded: Tensor) -> Tensor:
    """Return [batch, frames] for `padded` [batch, frames, ...]: False on padding."""
    return (torch.arange(padded.shape[1]) < torch.tensor(lengths)[:, None]).to(padded.device)


def subsample_features(model: Any, processor: Any, clips: Sequence[Clip]) -> Tensor:
    """Return the input of the first encoder layer, [batch, frames, hidden_size]."""
    waveforms = [clip.load() for clip in clips]
    with torch.autocast("cpu", enabled=False):
        mel = processor.feature_extractor(waveforms, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    padded_length = SUBSAMPLING_FACTOR * max(map(count_padded_frames, clips))
    mel = F.pad(mel, (0, 0, 0, padded_length - mel.shape[1])).to(model.device)
    mel_mask = make_padding_mask([len(waveform) // SAMPLES_PER_MEL_FRAME for waveform in waveforms], mel)
    return model.encoder.subsampling(mel, mel_mask).float() * model.encoder.input_scale


def run_encoder_layers(encoder: Any, states: Tensor, clips: Sequence[Clip], layers: slice) -> Tensor:
    """Apply `encoder.layers[layers]` to states [batch, frames, hidden_size]."""
    # Only keys are masked: a fully masked attention row gives NaN on MPS.
    key_mask = make_padding_mask(list(map(count_frames, clips)), states)[:, None, None]
    positions = encoder.encode_positions(states)
    for layer in encoder.layers[layers]:
        states = layer(states, attention_mask=key_mask, position_embeddings=positions)
    return states


@dataclass(frozen=True)
class FrozenEncoder:
    """The base model's encoder, cut after any layer. Its output is cached, so frozen layers run once per clip."""

    model: Any
    processor: Any
    cache: common.TensorCache
    is_exact: bool = False  # float32 throughout, instead of mixed precision and a float16 cache

    def encode_frozen_layers(self, clips: Sequence[Clip], layer_count: int) -> Tensor:
        """Return the output of the first `layer_count` layers, [batch, frames, hidden_size]."""

        @torch.no_grad()
        def compute() -> list[Tensor]:
            states = subsample_features(self.model, self.processor, clips)
            states = run_encoder_layers(self.model.encoder, states, clips, slice(layer_count))
            states = states if self.is_exact else states.half()
            return [row[: count_frames(clip)].clone() for row, clip in zip(states, clips, strict=True)]

        keys = [common.compute_hash(clip.key, layer_count, self.is_exact) for clip in clips]
        with common.autocast(self.model.device, enabled=not self.is_exact):
            states = pad_sequence(self.cache.fetch(keys, compute), batch_first=True).to(self.model.device).float()
        return F.pad(states, (0, 0, 0, max(map(count_padded_frames, clips)) - states.shape[1]))

    def fill_cache(self, clips: Sequence[Clip], layer_count: int) -> None:
        """Encode `clips` in batches of similar length, which is faster than on first use."""
        unique = sorted({clip.key: clip for clip in clips}.values(), key=lambda clip: clip.key)
        for batch in common.batch_by_length(unique, count_padded_frames, FRAMES_PER_INFERENCE_BATCH):
            self.encode_frozen_layers(batch, layer_count)

    def encode_audio(self, model: Any, clips: Sequence[Clip], frozen_layer_count: int) -> Tensor:
        """Return the joint network's input [batch, frames, joint_size]: frozen layers, then those of `model`."""
        with common.autocast(model.device, enabled=not self.is_exact):
            if frozen_layer_count:
                states = self.encode_frozen_layers(clips, frozen_layer_count)
            else:
                states = subsample_features(model, self.processor, clips)
            states = run_encoder_layers(model.encoder, states, clips, slice(frozen_layer_count, None))
            return model.encoder_projector(states).float()


def make_student(base: Any, recipe: Recipe) -> Any:
    """Return a trainable model that shares its frozen tensors with `base`.

    It stays in eval mode: train mode enables LayerDrop and updates BatchNorm, which raises the loss.
    """
    if recipe.rank:
        student = common.clone_with_shared_weights(base)
        indices = "|".join(map(str, range(recipe.count_frozen_layers(base), len(base.encoder.layers))))
        common.add_lora(student, rf"encoder\.layers\.({indices})\.{LORA_PATTERN}|encoder_projector", recipe.rank)
        return student
    copies = {name: p.clone() for name, p in base.named_parameters() if name.startswith(recipe.full_modules)}
    student = common.clone_with_shared_weights(base, copies)
    for name in copies:
        student.get_parameter(name).requires_grad_(True)
    # The blank's embedding is the start token here, while other runtimes start from zeros. It must not change.
    is_trainable = (torch.arange(base.config.vocab_size) != base.config.blank_token_id)[:, None].to(base.device)
    student.decoder.embedding.weight.register_hook(lambda gradient: gradient * is_trainable)
    student.decoder.lstm.train()  # cuDNN differentiates an LSTM only in train mode. It has no dropout.
    return student


@torch.no_grad()
def interpolate_student(base: Any, student: Any, alpha: float) -> dict[str, Tensor]:
    """Return the changed weights of (1 - alpha) * base + alpha * student, under the base model's names."""
    adapters, base_weights = common.get_lora_layers(student), base.state_dict()
    updates = {f"{name}.weight": layer.compute_update() for name, layer in adapters.items()}
    tuned = {name: base_weights[name] + update for name, update in updates.items()}
    tuned |= {name: value for name, value in common.get_trainable_parameters(student).items() if "lora_" not in name}
    return common.interpolate_weights(base_weights, tuned, alpha)


# ------------------------------------------------------------------------------------------------------ Loss


def compute_tdt_loss(model: Any, encoder_output: Tensor, frame_mask: Tensor, labels: Sequence[list[int]]) -> Tensor:
    """Return the token-and-duration transducer loss per token. encoder_output is [batch, frames, joint_size]."""
    from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput

    blank, padding = model.config.blank_token_id, model.config.pad_token_id
    length = common.round_up(max(map(len, labels)) + 1, 8)
    tokens = torch.tensor([[blank, *row] + [padding] * (length - len(row) - 1) for row in labels], device=model.device)
    encoder_outputs = ParakeetEncoderModelOutput(pooler_output=encoder_output, attention_mask=frame_mask)
    with common.autocast(model.device):
        loss = model(encoder_outputs=encoder_outputs, decoder_input_ids=tokens, labels=tokens[:, 1:], reduction="sum")
    # The default reduction divides by the label length, which is infinite for a silent clip. Count the final blank.
    return loss.loss / sum(len(row) + 1 for row in labels)


def compute_distillation_loss(student_output: Tensor, teacher_output: Tensor, frame_mask: Tensor) -> Tensor:
    """Return the MSE between two encoder outputs, normalized by the variance of `teacher_output`.

    Outputs are [batch, frames, joint_size]. With the predictor and joint frozen, equal outputs give equal text.
    """
    weights = frame_mask[..., None] / frame_mask.sum()
    variance = ((teacher_output - (teacher_output * weights).sum((0, 1))).square() * weights).sum()
    return ((student_output - teacher_output).square() * weights).sum() / variance


def compute_batch_loss(frozen: FrozenEncoder, student: Any, batch: Sequence[Clip], recipe: Recipe) -> Tensor:
    encoder_output = frozen.encode_audio(student, batch, recipe.count_frozen_layers(student))
    frame_mask = make_padding_mask(list(map(count_frames, batch)), encoder_output)
    loss = encoder_output.new_zeros(())
    if rows := [index for index, clip in enumerate(batch) if clip.kind != REPLAY]:
        labels = [tokenize_text(frozen.processor, batch[index].text) for index in rows]
        loss = loss + len(rows) * compute_tdt_loss(student, encoder_output[rows], frame_mask[rows], labels)
    if rows := [index for index, clip in enumerate(batch) if clip.kind == REPLAY]:
        target = frozen.encode_audio(frozen.model, [batch[index] for index in rows], len(student.encoder.layers))
        frames = slice(target.shape[1])
        distillation = compute_distillation_loss(encoder_output[rows, frames], target, frame_mask[rows, frames])
        loss = loss + len(rows) * DISTILLATION_WEIGHT * distillation
    return loss / len(batch)


# ----------------------------------------------------------------------------------------------------- Train


def train_student(
    label: str, frozen: FrozenEncoder, student: Any, clips: Sequence[Clip], recipe: Recipe, settings: Settings
) -> None:
    if not recipe.rank:  # The full fine-tuning baselines use no replay data.
        clips = [clip for clip in clips if clip.kind != REPLAY]
    schedule = schedule_batches(frozen.processor, clips, recipe.augmentation, settings)
    scheduled = list(itertools.chain.from_iterable(schedule))
    common.log(f"Running the frozen layers on {len(set(scheduled))} clips")
    if frozen_layer_count := recipe.count_frozen_layers(student):
        frozen.fill_cache(scheduled, frozen_layer_count)
    frozen.fill_cache([clip for clip in scheduled if clip.kind == REPLAY], len(student.encoder.layers))

    parameters = list(common.get_trainable_parameters(student).values())
    optimizer = torch.optim.AdamW(parameters, recipe.learning_rate, (0.9, 0.98), weight_decay=0, fused=True)
    for step in common.iterate_steps(label, optimizer, len(schedule), settings):
        compute_batch_loss(frozen, student, schedule[step], recipe).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()


# -------------------------------------------------------------------------------------------------- Evaluate


@dataclass(frozen=True)
class Candidate:
    """A trained student at one interpolation weight, with its scores on development data."""

    label: str
    student: Any
    alpha: float
    wer: float
    regresses: bool  # whether general WER rose significantly, past the margin


def score_candidates(
    label: str,
    student: Any,
    alphas: Sequence[float],
    transcribe: Callable[[Any, float], common.Hypotheses],
    development: Sequence[Clip],
) -> list[Candidate]:
    """`transcribe(student, alpha)` returns hypotheses for the `development` clips. Alpha 0 is the base model."""
    target = [clip for clip in development if clip.kind != REPLAY]
    general = [clip for clip in development if clip.synthetic and clip.kind in ("general", REPLAY)]
    base_hypotheses, candidates = transcribe(student, 0), []
    for alpha in alphas:
        hypotheses = transcribe(student, alpha)
        regresses = common.measure_change(general, hypotheses, base_hypotheses).exceeds(common.WER_MARGIN)
        wer = common.measure_rate(target, hypotheses).value
        candidates.append(Candidate(f"{label}, alpha {alpha:g}", student, alpha, wer, regresses))
    return candidates


def select_best_candidate(candidates: Sequence[Candidate]) -> Candidate:
    """Return the lowest WER without a regression. If all regress, the smallest alpha changes least."""
    if safe := [candidate for candidate in candidates if not candidate.regresses]:
        return min(safe, key=lambda candidate: (candidate.wer, candidate.alpha))
    return min(candidates, key=lambda candidate: candidate.alpha)


@torch.no_grad()
def transcribe_clips(frozen: FrozenEncoder, model: Any, clips: Sequence[Clip]) -> dict[Clip, str]:
    """Greedy decoding with the stock `generate`."""
    hypotheses = {}
    for batch in common.batch_by_length(clips, count_padded_frames, FRAMES_PER_INFERENCE_BATCH):
        inputs = frozen.processor([clip.load() for clip in batch], sampling_rate=SAMPLE_RATE).to(model.device)
        for clip, tokens in zip(batch, model.generate(**inputs).sequences.tolist(), strict=True):
            hypotheses[clip] = decode_tokens(frozen.processor, tokens)
    return hypotheses


# ----------------------------------------------------------------------------------------------------- Table


def run_experiment(settings: Settings, directory: Path) -> common.Report:
    import transformers

    transformers.logging.set_verbosity_error()
    processor = transformers.ParakeetProcessor.from_pretrained(settings.model)
    base = transformers.ParakeetForTDT.from_pretrained(settings.model, dtype=torch.float32)
    base.to(common.select_device(settings.device)).eval().requires_grad_(False)
    frozen, (train, development, test) = FrozenEncoder(base, processor, common.TensorCache()), build_dataset(settings)

    def merge(student: Any, alpha: float) -> Any:
        return common.clone_with_shared_weights(base, interpolate_student(base, student, alpha))

    def transcribe(student: Any, alpha: float, clips: Sequence[Clip]) -> dict[Clip, str]:
        return transcribe_clips(frozen, merge(student, alpha), clips)

    candidates = []
    for label, augmentation in {"clean": "off", "augmented": TOP_LAYERS.augmentation}.items():
        learning_rate = settings.lr or TOP_LAYERS.learning_rate
        recipe = dataclasses.replace(TOP_LAYERS, augmentation=augmentation, learning_rate=learning_rate)
        torch.manual_seed(settings.seed)
        student = make_student(base, recipe)
        train_student(label, frozen, student, train, recipe, settings)
        transcribe_development = functools.partial(transcribe, clips=development)
        candidates += score_candidates(label, student, ALPHAS, transcribe_development, development)
    best = select_best_candidate(candidates)

    dictation, general = [clip for clip in test if clip.kind != REPLAY], [clip for clip in test if clip.kind == REPLAY]
    noisy = [augment_clip(clip, "strong", settings.seed + 1) for clip in dictation]
    rows = {"base model": transcribe_clips(frozen, base, test + noisy)}
    rows |= {each.label: transcribe(each.student, each.alpha, test + noisy) for each in candidates}
    cells, test_sets = [], {"test_wer": dictation, "noisy_wer": noisy, "everyday_wer": general}
    for label, hypotheses in rows.items():
        rates = [common.format_estimate(common.measure_rate(clips, hypotheses)) for clips in test_sets.values()]
        change = common.format_estimate(common.measure_change(general, hypotheses, rows["base model"]), is_change=True)
        cells.append([label, *rates, "" if hypotheses is rows["base model"] else change])
    columns = ["model", "dictation WER", "noisy WER", "general WER", "general WER change"]

    merge(best.student, best.alpha).save_pretrained(directory / "model")
    processor.save_pretrained(directory / "model")
    common.set_lora_strength(best.student, best.alpha)
    common.save_lora(best.student, directory / "adapter", settings.model)
    headline = {name: common.measure_rate(clips, rows[best.label]).value for name, clips in test_sets.items()}
    notes = [f"The best candidate on development data, saved as model/, is: {best.label}."]
    return common.Report([common.Table("Held-out voices and sentences", columns, cells)], headline, notes)


if __name__ == "__main__":
    common.run_script("13_parakeet_finetune", run_experiment, MODEL)
