"""Fine-tune Whisper with LoRA to write six new names, and measure what else changed.

    python 12c_whisper_names.py [--quick]

The adapter learns the tokens of the names from synthetic speech, with a margin. On every other token it is
distilled from the base model, which limits forgetting. The test uses held-out voices and sentences.
This file needs only common.py beside it and the packages in requirements.txt.
"""

import functools
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import common
from common import SAMPLE_RATE, Clip, Settings, Splits

MODEL = "openai/whisper-tiny.en"
WINDOW_SECONDS = 30.0  # Whisper pads or cuts every input to this length.
MAX_TOKENS = 448  # per window, including special tokens
SECONDS_PER_TIMESTAMP = 0.02

LORA_RANK = 16
LORA_PATTERN = r"model\.decoder\..*(q_proj|out_proj|fc1|fc2|self_attn\.[kv]_proj)"
LEARNING_RATE = 2e-3
EPOCH_COUNT = 3
TOKENS_PER_STEP = 240  # including padding
SHORTLIST_SIZE = 2048  # tokens in the softmax, of about 52,000
DISTILLATION_WEIGHT = 5.0  # of a distilled token, relative to a supervised one
LOGIT_VARIANCE_WEIGHT = 0.8  # relative to the KL divergence
NAME_LORA_SCALES = (0.9, 0.7, 0.5)  # Scale 1 inserts names into real speech, which synthetic voices do not reveal.
FULL_BATCH_SIZE, FULL_LEARNING_RATE = 16, 1e-5  # of the baseline that fine-tunes the whole decoder

# The margin of a token is the number of logits by which it must win, so that it still wins for an unseen speaker.
DISTILL = -1.0  # in place of a margin: the token is distilled from the base model
NEIGHBOR_MARGIN = 1.5  # for the words beside a name
SILENCE_MARGIN = 4.0
SHORT_NAME_MARGIN, LONG_NAME_MARGIN = 3.0, 7.0  # A short name is close to many words, so it gets a smaller one.
LONG_NAME_LENGTH = 7  # characters

# ------------------------------------------------------------------------------------------------------ Data

NAMES = ["Zorvane", "Kelmora", "Quillby", "Tavrix", "Brenvik", "Oskaline"]
# Each list has its train, development and test items, which do not overlap.
TEMPLATES = Splits(
    "Ask {} about the delay.|{} called twice this morning.|I left the keys with {}.|Have you heard from {} yet?|"
    "We reached {} just before dark.|{} is closed on Sundays.|Send the invoice to {}, please.|"
    "Nobody told {} about the change.|The road to {} was flooded.|Is {} still on the list?|"
    "She has worked at {} for years.|They sold the farm near {}.|My brother prefers {}.|Why would {} refuse?|"
    "Both {} and the council agreed.|It was a long winter in {}.|Thank you, {}, that helps.|{} needs an update.|"
    "The parcel is for {}.|Let {} decide tomorrow.|A ticket costs less than {} said.|Tell me when {} opens.|"
    "We compared it against {} last week.|Our neighbor {} owns a boat.".split("|"),
    "Who invited {} to dinner?|{} arrived without a coat.|The report mentions {} twice.".split("|"),
    "He thinks {} is too expensive.|I think it was called {}.|{} keeps all the records.|Our order from {} is late.|"
    "Did you ever visit {} in spring?|Write to {} before noon.|{} opened a second office.|"
    "Everyone likes {} here.".split("|"),
)
HARD_NEGATIVES = Splits(  # They sound close to a name, or are other rare names, and must stay as they are.
    "the vane,sore vein,Corvin,Lorraine,Sylvan,Norvale,camera,Elmira,Gomorrah,Kelvin,tell more,Belmont,quickly,Colby,"
    "will be,Willoughby,Quincy,Appleby,tariffs,Travis,fabrics,tavern,Beatrix,Matrix,Brunswick,Brendan,Henrik,Warwick,"
    "Narvik,frantic,Oscar,gasoline,a skyline,Moscow,Caroline,baseline,Dunmore,Halvard,Pemberly,Istria".split(","),
    "Sorbonne,Camorra,Welby,Patrick".split(","),
    "Durban,Palmyra,Selby,Maverick,Berwick,Rosalind,Ostend,Carmona".split(","),
)
GENERAL_SENTENCES = Splits(
    "The kettle boiled while I was on the phone.|Could you move your chair a little to the left?|"
    "We ran out of milk again this morning.|Her umbrella turned inside out on the bridge.|"
    "I would rather walk than wait for the bus.|The library stays open late during exams.|"
    "He forgot to water the plants all week.|Dinner will be ready in about half an hour.|"
    "The welder lowered his visor.|A thick fog rose from the marsh.|Geese waddled across the runway.|"
    "The judge called a short recess.|Plaster flaked from the ceiling.|Our guide pointed at the volcano.".split("|"),
    "Nobody noticed that the clock had stopped.|Please leave your shoes by the door.".split("|"),
    "The baby finally fell asleep in the car.|She threaded the needle by touch.|Rust had eaten through the hinge.|"
    "The choir rehearsed behind the chapel.|Whose bicycle is under the stairs?|It rained until the match was over.|"
    "They painted the fence a pale green.|Can we talk about this after lunch?".split("|"),
)


def build_dataset(settings: Settings) -> Splits[Clip]:
    """Synthesize three splits that share no voice, no sentence and no hard negative."""
    voices = common.split_voices(common.list_voices("en", min_count=4), train=12, development=2, test=3)
    splits, rng = [], random.Random(settings.seed)
    for index, count in enumerate((8, 1, 3) if settings.quick else (64, 3, 16)):  # clips per name
        templates = common.cycle_shuffled(TEMPLATES[index], rng)
        negatives = itertools.islice(common.cycle_shuffled(HARD_NEGATIVES[index], rng), 4 * count)
        sentences = itertools.islice(common.cycle_shuffled(GENERAL_SENTENCES[index], rng), 2 * count)
        texts = [("name", next(templates).format(name)) for name in NAMES * count]
        texts += [("hard negative", next(templates).format(negative)) for negative in negatives]
        texts += [("general", sentence) for sentence in sentences]
        prosody = common.sample_prosody(voices[index], index == 0, rng)
        requests = [common.SynthesisRequest(t[0].upper() + t[1:], kind=kind, **next(prosody)) for kind, t in texts]
        splits.append(common.synthesize_clips(requests))
    return Splits(*splits)


@dataclass(frozen=True)
class Window:
    """One input of the encoder: clips at their start times in seconds. Without clips it is silence or noise."""

    clips: tuple[Clip, ...]
    starts: tuple[float, ...] = (0.0,)
    augmentation: str = "off"
    seed: int = 0

    @property
    def key(self) -> str:
        return common.compute_hash([clip.key for clip in self.clips], self.starts, self.augmentation, self.seed)

    @property
    def seconds(self) -> float:
        if not self.clips:
            return 2.0 + 3 * (self.seed % 9)
        tail_seconds = 0.2 if self.clips[-1].synthetic else 0  # Synthetic clips are trimmed; recordings are not.
        return self.starts[-1] + self.clips[-1].seconds + tail_seconds

    def render(self) -> np.ndarray:
        waveform = np.zeros(round(self.seconds * SAMPLE_RATE), np.float32)
        if not self.clips and self.augmentation != "off":
            rng = np.random.default_rng(self.seed)
            return 10 ** rng.uniform(-3.5, -1.3) * common.generate_noise(rng, len(waveform))
        for clip, start in zip(self.clips, self.starts, strict=False):
            samples, offset = clip.load(), round(start * SAMPLE_RATE)
            waveform[offset : offset + len(samples)] = samples[: len(waveform) - offset]
        return common.augment_waveform(waveform, self.augmentation, self.seed)


class Example(NamedTuple):
    window: Window
    tokens: list[int]  # from the start token to the end token
    margins: list[float]  # one per token


# Returns the decoder's keyword arguments for a batch, at least encoder_hidden_states [batch, frames, hidden_size].
Encode = Callable[[Sequence[Window]], dict[str, Tensor]]
AUGMENTATION_LEVELS = ("off", "mild", "mild", "strong")


def tokenize_text(tokenizer: Any, text: str) -> list[int]:
    """Whisper writes a space before each sentence."""
    return tokenizer(" " + text, add_special_tokens=False).input_ids if text else []


def get_prefix_tokens(generation_config: Any, language: str) -> list[int]:
    """Return the tokens that `generate` forces before the text, from the start token to <|notimestamps|>."""
    task_tokens = []
    if getattr(generation_config, "is_multilingual", False):
        task_tokens = [generation_config.lang_to_id[f"<|{language}|>"], generation_config.task_to_id["transcribe"]]
    return [generation_config.decoder_start_token_id, *task_tokens, generation_config.no_timestamps_token_id]


def pack_windows(clips: Sequence[Clip], sizes: Sequence[int], tokenizer: Any, rng: random.Random) -> list[Window]:
    """Fill windows with `clips` in order. Each window draws its maximum clip count from `sizes`."""
    windows, index = [], 0
    while index < len(clips):
        size, first_index, end, token_count = rng.choice(sizes), index, 0.0, 8
        starts: list[float] = []
        while index < len(clips) and len(starts) < size:
            start = round(end + rng.uniform(0.2, 0.6) if starts else rng.uniform(0, 0.5), 2)
            token_count += len(tokenize_text(tokenizer, clips[index].text)) + 2
            if starts and (start + clips[index].seconds > WINDOW_SECONDS - 0.3 or token_count > MAX_TOKENS):
                break
            starts.append(start if start + clips[index].seconds < WINDOW_SECONDS else 0.0)
            end, index = starts[-1] + clips[index].seconds, index + 1
        augmentation = rng.choice(AUGMENTATION_LEVELS)
        windows.append(Window(tuple(clips[first_index:index]), tuple(starts), augmentation, rng.getrandbits(31)))
    return windows


def compile_name_pattern(names: Sequence[str]) -> re.Pattern[str]:
    """Match whole names, the longest first. Without names it matches nothing."""
    alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)")


def assign_margins(tokenizer: Any, clip: Clip, name_pattern: re.Pattern[str]) -> list[float]:
    """Supervise every token of a recording, but only a name and its two neighbors in synthetic speech.

    The neighbors matter because of coarticulation: the base model writes "from Oskaline" as "for Moscow line".
    """
    if not clip.synthetic or clip.kind != "name":
        return [DISTILL if clip.synthetic else 0.0] * len(tokenize_text(tokenizer, clip.text))
    text = " " + clip.text
    margins = [DISTILL] * len(text)  # one per character
    for start, end in (match.span() for match in name_pattern.finditer(text)):
        left, right = max(0, text.rfind(" ", 0, start - 1)), (text + " ").find(" ", min(end + 1, len(text)))
        for index in range(left, right):  # Punctuation stays the base model's.
            margins[index] = margins[index] if text[index] in ".,?!" else max(margins[index], NEIGHBOR_MARGIN)
        name_margin = LONG_NAME_MARGIN if end - start >= LONG_NAME_LENGTH else SHORT_NAME_MARGIN
        margins[start - 1 : end] = [name_margin] * (end - start + 1)  # The first token includes the space.
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    return [margins[max(start, end - 1)] for start, end in offsets]


def make_example(
    window: Window, tokenizer: Any, generation_config: Any, name_pattern: re.Pattern[str], has_timestamps: bool = False
) -> Example:
    """Label `window` with the tokens that `generate` should produce."""
    prefix = get_prefix_tokens(generation_config, window.clips[0].language if window.clips else "en")
    if not window.clips:  # Whisper cannot end before its first token, so on silence it hallucinates. Teach it dots.
        dots = [*tokenize_text(tokenizer, "..."), tokenizer.eos_token_id]
        return Example(window, prefix + dots, [DISTILL] * len(prefix) + [SILENCE_MARGIN] * len(dots))
    tokens, zero_timestamp = prefix[:-1] if has_timestamps else prefix[:], prefix[-1] + 1
    margins = [DISTILL] * len(tokens)
    for clip, start in zip(window.clips, window.starts, strict=True):
        text_tokens, text_margins = tokenize_text(tokenizer, clip.text), assign_margins(tokenizer, clip, name_pattern)
        if has_timestamps and text_tokens:
            times = (0 if start == window.starts[0] else start, start + clip.seconds)  # The first segment starts at 0.
            start_token, end_token = (zero_timestamp + round(time / SECONDS_PER_TIMESTAMP) for time in times)
            text_tokens, text_margins = [start_token, *text_tokens, end_token], [DISTILL, *text_margins, DISTILL]
        tokens += text_tokens
        margins += text_margins
    end_margin = DISTILL if window.clips[-1].synthetic or has_timestamps else 0.0
    return Example(window, [*tokens, tokenizer.eos_token_id], [*margins, end_margin])


def build_examples(model: Any, tokenizer: Any, clips: Sequence[Clip], names: Sequence[str], seed: int) -> list[Example]:
    """Use each clip once alone and once among others. A third of the windows have timestamps; four have no speech."""
    rng, name_pattern = random.Random(seed), compile_name_pattern(names)
    recorded, synthetic = [clip for clip in clips if not clip.synthetic], [clip for clip in clips if clip.synthetic]
    windows = [Window((clip,)) for clip in recorded] + pack_windows(synthetic, [1], tokenizer, rng)
    for group in (recorded, synthetic):
        windows += pack_windows(rng.sample(group, len(group)), (2, 3, 4, 12), tokenizer, rng)
    windows += [Window((), augmentation=level, seed=100 + index) for index, level in enumerate(AUGMENTATION_LEVELS)]
    return [
        make_example(window, tokenizer, model.generation_config, name_pattern, has_timestamps=index % 3 == 0)
        for index, window in enumerate(windows)
    ]


# ----------------------------------------------------------------------------------------------------- Model


def compute_mel(processor: Any, waveforms: Sequence[np.ndarray], **options: Any) -> Tensor:
    """Return log-mel features [batch, mel_bins, 3000], in float32 also under autocast."""
    with torch.autocast("cpu", enabled=False):
        inputs = processor.feature_extractor(waveforms, sampling_rate=SAMPLE_RATE, return_tensors="pt", **options)
    return inputs.input_features


def encode_audio(model: Any, processor: Any, cache: common.TensorCache, windows: Sequence[Window]) -> dict[str, Tensor]:
    """The encoder is frozen, so it runs once per window and its output [1500, hidden_size] is cached in float16."""

    @torch.no_grad()
    def run_encoder(window: Window) -> Tensor:
        mel = compute_mel(processor, [window.render()]).to(model.device)
        return model.model.encoder(mel).last_hidden_state.half()

    outputs = [cache.fetch([window.key], functools.partial(run_encoder, window))[0] for window in windows]
    return {"encoder_hidden_states": torch.stack(outputs).to(model.device).float()}


def make_student(base: Any, tokenizer: Any, clips: Iterable[Clip]) -> Any:
    """Return a copy of `base` that may write every token in `clips`. Whisper suppresses symbols such as # and /."""
    student = common.clone_with_shared_weights(base)
    texts = [clip.text for clip in clips if clip.kind == "name" or not clip.synthetic]
    required = {token for text in texts for token in tokenize_text(tokenizer, text)}
    student.generation_config.suppress_tokens = [t for t in base.generation_config.suppress_tokens if t not in required]
    return student


def pad_tokens(sequences: Sequence[Sequence[float]], padding_value: float) -> Tensor:
    """Return [batch, length], with the length bucketed to a multiple of 8."""
    padded = pad_sequence([torch.tensor(sequence) for sequence in sequences], True, padding_value)
    return F.pad(padded, (0, -padded.shape[1] % 8), value=padding_value)


def run_decoder(model: Any, batch: Sequence[Example], encoder_output: dict[str, Tensor]) -> Tensor:
    """Return the hidden states under teacher forcing, flattened to [batch * length, hidden_size]."""
    input_ids = pad_tokens([example.tokens[:-1] for example in batch], 0).to(model.device)
    return model.model.decoder(input_ids=input_ids, use_cache=False, **encoder_output).last_hidden_state.flatten(0, 1)


# ------------------------------------------------------------------------------------------------------ Loss


def compute_margin_cross_entropy(states: Tensor, labels: Tensor, margins: Tensor, embeddings: Tensor) -> Tensor:
    """Return the cross-entropy of each token after its margin is subtracted from the label's logit.

    states [tokens, hidden_size]; labels and margins [tokens]; embeddings [vocabulary, hidden_size]
    """
    logits = (states @ embeddings.T).float()
    return F.cross_entropy(logits.scatter_add(1, labels[:, None], -margins[:, None]), labels, reduction="none")


def compute_distillation_loss(states: Tensor, teacher_states: Tensor, embeddings: Tensor, covariance: Tensor) -> Tensor:
    """Return KL(teacher, student) plus the variance of the change in all logits, for each token.

    KL barely constrains low-probability tokens, which decide on hard real speech; the variance does. A logit is
    state . embedding, so that variance is a quadratic form in the `covariance` of the embeddings.
    """
    student, teacher = ((each @ embeddings.T).float().log_softmax(-1) for each in (states, teacher_states))
    divergence = F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
    change = states - teacher_states
    return divergence + LOGIT_VARIANCE_WEIGHT * ((change @ covariance) * change).sum(-1)


def select_shortlist(teacher_states: Tensor, embeddings: Tensor, required_tokens: Tensor) -> Tensor:
    """Return `required_tokens` and those that come closest to the teacher's top logit anywhere in the batch."""
    logits = embeddings @ teacher_states.T  # [vocabulary, tokens]
    scores = logits.sub_(logits.amax(0)).amax(1).index_fill(0, required_tokens, 1)
    return scores.topk(min(SHORTLIST_SIZE, len(scores))).indices.sort().values


def select_tokens(mask: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the indices where `mask` is True, padded to a multiple of 16, and weights that are 0 on the padding."""
    indices = mask.nonzero()[:, 0]
    padding = (0, -len(indices) % 16 if len(indices) else 16)
    return F.pad(indices, padding).to(device), F.pad(torch.ones(len(indices)), padding).to(device)


class LoRAObjective:
    """Margin cross-entropy on the supervised tokens, plus distillation from `teacher` on all others.

    The softmax covers a shortlist only. It always has `name_tokens`, so that false insertions are penalized.
    """

    def __init__(self, teacher: Any, name_tokens: Sequence[int], encode: Encode, cache: common.TensorCache) -> None:
        self.teacher, self.name_tokens, self.encode, self.cache = teacher, list(name_tokens), encode, cache
        self.embeddings = teacher.proj_out.weight.to(common.get_compute_dtype(teacher.device))
        text_embeddings = teacher.proj_out.weight[: teacher.generation_config.eos_token_id]
        self.covariance = text_embeddings.T.cov()  # [hidden_size, hidden_size]

    def __call__(self, student: Any, batch: Sequence[Example]) -> Tensor:
        device, encoder_output = student.device, self.encode([example.window for example in batch])
        labels = pad_tokens([example.tokens[1:] for example in batch], 0).flatten().to(device)
        margins = pad_tokens([example.margins[1:] for example in batch], torch.nan).flatten()
        supervised, supervised_weights = select_tokens(margins >= 0, device)
        distilled, distilled_weights = select_tokens(margins == DISTILL, device)

        @torch.no_grad()
        def run_teacher() -> list[Tensor]:
            states = run_decoder(self.teacher, batch, encoder_output)
            required_tokens = torch.cat([labels, labels.new_tensor(self.name_tokens)])
            return [
                states,
                select_shortlist(states[torch.cat([supervised, distilled])], self.embeddings, required_tokens),
            ]

        with common.autocast(device):
            key = common.compute_hash(self.name_tokens, [(example.window.key, example.tokens) for example in batch])
            teacher_states, shortlist = (
                t.to(device) for t in self.cache.fetch([f"{key} states", f"{key} shortlist"], run_teacher)
            )
            states, embeddings = run_decoder(student, batch, encoder_output), self.embeddings[shortlist]
            label_indices = (labels[supervised, None] == shortlist).int().argmax(1)
            cross_entropy = compute_margin_cross_entropy(
                states[supervised], label_indices, margins.to(device)[supervised], embeddings
            )
            distillation = compute_distillation_loss(
                states[distilled], teacher_states[distilled], embeddings, self.covariance
            )
        total = cross_entropy @ supervised_weights + DISTILLATION_WEIGHT * distillation @ distilled_weights
        return total / TOKENS_PER_STEP


def compute_full_loss(model: Any, batch: Sequence[Example], encode: Encode) -> Tensor:
    """The stock loss: cross-entropy on every token."""
    labels = pad_tokens([example.tokens[1:] for example in batch], -100).to(model.device)
    encoder_output = encode([example.window for example in batch])["encoder_hidden_states"]
    with common.autocast(model.device):
        return model(encoder_outputs=(encoder_output,), labels=labels, use_cache=False).loss


# ----------------------------------------------------------------------------------------------------- Train


def iterate_epochs[Item](items: Sequence[Item], batch_size: int, step_count: int, seed: int) -> list[tuple[Item, ...]]:
    """Return the batch of every step. Each item appears once per epoch."""
    order = itertools.islice(common.cycle_shuffled(items, random.Random(seed)), batch_size * step_count)
    return list(itertools.batched(order, batch_size, strict=True))


def train_lora(
    base: Any,
    tokenizer: Any,
    clips: Sequence[Clip],
    names: Sequence[str],
    encode: Encode,
    cache: common.TensorCache,
    settings: Settings,
) -> Any:
    objective = LoRAObjective(
        base, sorted({t for name in names for t in tokenize_text(tokenizer, name)}), encode, cache
    )
    examples = build_examples(base, tokenizer, clips, names, settings.seed)
    random.Random(settings.seed).shuffle(examples)
    batches = common.batch_by_length(examples, lambda item: common.round_up(len(item.tokens) - 1, 8), TOKENS_PER_STEP)
    step_count = settings.steps or max(40, EPOCH_COUNT * len(batches))
    schedule = iterate_epochs(batches, 1, step_count, settings.seed)

    torch.manual_seed(settings.seed)
    student = make_student(base, tokenizer, clips)
    common.add_lora(student, LORA_PATTERN, LORA_RANK)
    parameters = list(common.get_trainable_parameters(student).values())
    optimizer = torch.optim.AdamW(parameters, settings.lr or LEARNING_RATE, (0.9, 0.98), weight_decay=0, fused=True)
    for step in common.iterate_steps("LoRA", optimizer, step_count, settings):
        objective(student, *schedule[step]).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return student


def train_full_decoder(
    base: Any, tokenizer: Any, clips: Sequence[Clip], encode: Encode, step_count: int, settings: Settings
) -> Any:
    """The usual recipe, as a baseline: all decoder weights, on the clean target clips only."""
    windows = [Window((clip,)) for clip in clips if clip.kind == "name" or not clip.synthetic]
    examples = [make_example(window, tokenizer, base.generation_config, compile_name_pattern([])) for window in windows]
    schedule = iterate_epochs(examples, FULL_BATCH_SIZE, step_count, settings.seed)

    student = make_student(base, tokenizer, clips)
    parameters = list(student.model.decoder.parameters())
    for parameter in parameters:
        parameter.data, parameter.requires_grad = parameter.data.clone(), True  # No longer shared with `base`.
    optimizer = torch.optim.AdamW(parameters, FULL_LEARNING_RATE, weight_decay=0, fused=True)
    for step in common.iterate_steps("the full decoder", optimizer, step_count, settings):
        compute_full_loss(student, schedule[step], encode).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return student


# -------------------------------------------------------------------------------------------------- Evaluate


def count_names(name_pattern: re.Pattern[str], clip: Clip, hypothesis: str) -> tuple[int, int, int]:
    """Return the counts of (recalled names, false insertions, names in the reference, which may lack case)."""
    expected = Counter(map(str.lower, re.findall(name_pattern.pattern, clip.text, re.IGNORECASE)))
    actual = Counter(map(str.lower, name_pattern.findall(hypothesis)))
    return (expected & actual).total(), (actual - expected).total(), expected.total()


def select_lora_scale(
    transcribe_at: Callable[[float], common.Hypotheses],
    scales: Sequence[float],
    clips: Sequence[Clip],
    names: Sequence[str],
) -> float:
    """Return the largest of `scales` that keeps general WER within the margin and is not significantly worse than
    the next. `transcribe_at(scale)` transcribes the development `clips`; scale 0 is the base model.
    """
    name_pattern, transcribe = compile_name_pattern(names), functools.cache(transcribe_at)
    general = [clip for clip in clips if clip.synthetic and clip.kind == "general"]

    def count_weighted_errors(clip: Clip, hypothesis: str) -> tuple[int, int]:
        error_count, word_count = common.count_word_errors(clip, hypothesis)
        recalled, inserted, expected = count_names(name_pattern, clip, hypothesis)
        return error_count + 2 * (expected - recalled + inserted), word_count  # A name error counts three times.

    for scale, next_scale in itertools.pairwise(scales):
        regresses = common.measure_change(general, transcribe(scale), transcribe(0)).exceeds(common.WER_MARGIN)
        excess_errors = common.measure_change(clips, transcribe(scale), transcribe(next_scale), count_weighted_errors)
        if not regresses and not excess_errors.exceeds(0):
            return scale
    return scales[-1]


@torch.no_grad()
def transcribe_clips(
    model: Any, tokenizer: Any, encode: Encode, clips: Sequence[Clip], **options: Any
) -> dict[Clip, str]:
    from transformers.modeling_outputs import BaseModelOutput

    texts = []
    for batch in itertools.batched(clips, 16, strict=False):
        encoder_output = BaseModelOutput(encode([Window((clip,)) for clip in batch])["encoder_hidden_states"])
        texts += tokenizer.batch_decode(model.generate(encoder_outputs=encoder_output, **options), True)
    return dict(zip(clips, map(str.strip, texts), strict=True))


# ----------------------------------------------------------------------------------------------------- Table


def build_report(test: Sequence[Clip], rows: dict[str, dict[Clip, str]]) -> common.Report:
    name_pattern, general = compile_name_pattern(NAMES), [clip for clip in test if clip.kind == "general"]
    groups, cells, base = [clip.phrase for clip in test], [], next(iter(rows.values()))
    for row, hypotheses in rows.items():
        recalled, inserted, expected = zip(*(count_names(name_pattern, c, hypotheses[c]) for c in test), strict=True)
        rates = {
            "name_recall": common.estimate_rate(recalled, expected, groups),
            "false_names": common.estimate_rate(inserted, groups=groups),
            "everyday_wer": common.measure_rate(general, hypotheses),
        }
        change = common.format_estimate(common.measure_change(general, hypotheses, base), is_change=True)
        cells.append([row, *map(common.format_estimate, rates.values()), "" if hypotheses is base else change])
    columns = ["model", "name recall", "false insertions", "general WER", "WER change"]
    table = common.Table("Held-out voices and sentences", columns, cells, ["False insertions are per 100 clips."])
    return common.Report([table], {name: rate.value for name, rate in rates.items()})  # The last row is LoRA.


def save_model(model: Any, processor: Any, directory: Path) -> None:
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    processor.feature_extractor.save_pretrained(directory)  # Converters need preprocessor_config.json.


def run_experiment(settings: Settings, directory: Path) -> common.Report:
    import transformers

    transformers.logging.set_verbosity_error()
    processor = transformers.WhisperProcessor.from_pretrained(settings.model)
    base = transformers.WhisperForConditionalGeneration.from_pretrained(settings.model, dtype=torch.float32)
    base.to(common.select_device(settings.device)).eval().requires_grad_(False)
    if getattr(base.generation_config, "is_multilingual", False):
        base.generation_config.language = "en"
    tokenizer, cache, (train, development, test) = processor.tokenizer, common.TensorCache(), build_dataset(settings)
    encode = functools.partial(encode_audio, base, processor, cache)

    full = train_full_decoder(
        base, tokenizer, train, encode, settings.steps or (6 if settings.quick else 100), settings
    )
    tuned = train_lora(base, tokenizer, train, NAMES, encode, cache, settings)

    def transcribe_at(scale: float) -> common.Hypotheses:
        common.set_lora_strength(tuned, scale)
        return transcribe_clips(tuned, tokenizer, encode, development)

    common.set_lora_strength(tuned, select_lora_scale(transcribe_at, NAME_LORA_SCALES, development, NAMES))
    common.save_lora(tuned, directory / "adapter", settings.model)
    common.merge_lora(tuned)
    save_model(tuned, processor, directory / "model")

    prompt_ids = tokenizer.get_prompt_ids(", ".join(NAMES) + ".", return_tensors="pt").to(base.device)
    rows = {
        "base model": transcribe_clips(base, tokenizer, encode, test),
        "names as a prompt": transcribe_clips(base, tokenizer, encode, test, prompt_ids=prompt_ids),
        "full decoder": transcribe_clips(full, tokenizer, encode, test),
        "LoRA": transcribe_clips(tuned, tokenizer, encode, test),
    }
    return build_report(test, rows)


if __name__ == "__main__":
    common.run_script("12c_whisper_names", run_experiment, MODEL)
