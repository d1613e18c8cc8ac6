"""Train names into Parakeet's weights from synthetic speech, so that plain greedy decoding writes them.

LoRA on the top encoder layers learns where a name begins, and the predictor learns to finish its spelling. Clips with
names get the TDT loss with a margin on the names' tokens. All other clips, and text without audio, are distilled.
"""

import difflib
import itertools
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from hometune import common
from hometune.common import Clip, Settings
from hometune.data import lexicon, name_dataset
from hometune.evaluation.metrics import NameMatcher
from hometune.parakeet import training
from hometune.parakeet.decode import Emission
from hometune.parakeet.model import DECODING_BATCH_SIZE, Parakeet, script
from hometune.parakeet.tdt_loss import compute_tdt_loss

RECIPE = script.Recipe(layer_count=3, rank=32, learning_rate=1.5e-3)
EPOCH_COUNT, MIN_STEP_COUNT, FRAMES_PER_STEP = 1.5, 200, 320
AUGMENTATION_LEVELS = ("off", "mild", "strong")
SHORTLIST_SIZE = 1024  # tokens in the softmax, of 8,193
SHORT_NAME_MARGIN, LONG_NAME_MARGIN, CONTEXT_MARGIN = 1.5, 3.0, -1.0  # logits
KL_WEIGHT, ENCODER_WEIGHT, PREDICTOR_WEIGHT = 2.0, 3.0, 3.0  # of the distillation terms, relative to the TDT loss
PREFIX_WEIGHT = 0.25  # relative to KL_WEIGHT
TEXT_BATCH_SIZE, TEXT_LENGTH = 8, 16  # sequences and tokens, for the distillation of the predictor
ALPHAS = (1.0, 0.8, 0.6)


class Example(NamedTuple):
    clip: Clip
    emissions: list[Emission]  # of the base model
    tokens: list[int]  # empty for a clip without names
    margins: list[float]  # one per token

    def get_base_tokens(self) -> list[int]:
        return [emission.token for emission in self.emissions]


def splice_names(reference: str, hypothesis: str, matcher: NameMatcher) -> str:
    """Return the base model's `hypothesis`, with the words of `reference` only where that has a name.

    The label thus keeps the model's own punctuation, capitals and number format.
    """
    name_spans = [match.span() for match in matcher.pattern.finditer(reference)]
    words, is_name, inner_indices = [], [], []  # An inner word continues a name.
    for match in re.finditer(r"\S+", reference):
        ends = [end for start, end in name_spans if start < match.end() and match.start() < end]
        words.append(reference[match.start() : max([match.start() + len(match[0].rstrip(".,?!")), *ends])].split()[0])
        is_name.append(bool(ends))
        inner_indices += [len(words)] if ends and max(ends) > match.end() else []
    model_words, spliced = hypothesis.split(), list[str]()
    expected, actual = ([word.lower().strip(".,?!") for word in side] for side in (words, model_words))
    for tag, start, end, model_start, model_end in difflib.SequenceMatcher(None, expected, actual).get_opcodes():
        blocks = [(start, end, model_words[model_start:model_end])]
        if tag == "equal":
            blocks = [(index, index + 1, [word]) for index, word in enumerate(blocks[0][2], start)]
        for first, last, replaced in blocks:
            if any(is_name[first:last]):
                text, ending = " ".join(words[first:last]), " ".join(replaced)[-1:]
                is_complete = text[-1] in ".,?!" or last in inner_indices
                replaced = [text + ending if ending in ".,?!" and not is_complete else text]
            spliced += replaced
    return " ".join(spliced)


def make_example(base: Parakeet, clip: Clip, emissions: list[Emission], matcher: NameMatcher) -> Example:
    example = Example(clip, emissions, [], [])
    if clip.kind != name_dataset.NAME:
        return example
    label = splice_names(clip.text, base.decode_text(emissions), matcher)
    names = list(matcher.pattern.finditer(label))
    for word in re.finditer(r"\S+", label):
        tokens = script.tokenize_text(base.processor, word[0])
        margins = [CONTEXT_MARGIN] * len(tokens)
        for name in (name for name in names if name.start() < word.end() and word.start() < name.end()):
            count = min(len(tokens), len(script.tokenize_text(base.processor, label[word.start() : name.end()])))
            is_long = len(name[0]) >= name_dataset.LONG_NAME_LENGTH
            margins[:count] = [LONG_NAME_MARGIN if is_long else SHORT_NAME_MARGIN] * count
        example.tokens.extend(tokens)
        example.margins.extend(margins)
    return example


def build_examples(base: Parakeet, clips: Sequence[Clip], matcher: NameMatcher) -> list[Example]:
    """Each clip is used in one acoustic condition, because the frozen layers cost more than the training."""
    levels = zip(clips, itertools.cycle(AUGMENTATION_LEVELS))
    versions = sorted((script.augment_clip(clip, level, 0) for clip, level in levels), key=lambda clip: clip.seconds)
    teacher, examples = cache_frozen_layers(base), []
    common.log(f"Running the base model on {len(versions)} clips")
    for batch in tqdm(list(itertools.batched(versions, DECODING_BATCH_SIZE, strict=False)), leave=False, disable=None):
        outputs = teacher.encode_clips(batch, is_exact=False)
        base.tensor_cache.fetch([f"{clip.key} output" for clip in batch], lambda: (o.half() for o in outputs))  # noqa: B023
        emissions = teacher.decode_outputs(outputs)
        examples += [make_example(base, *pair, matcher) for pair in zip(batch, emissions, strict=True)]
    return examples


def cache_frozen_layers(base: Parakeet) -> Parakeet:
    return base.replace_weights({}, RECIPE.count_frozen_layers(base.model))


def pad_rows(rows: Sequence[Sequence[float]], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return [batch, length] with zeros as padding. The length is bucketed, and leaves room for a start token."""
    length = common.round_up(max(map(len, rows)) + 1, 8) - 1
    return torch.tensor([[*row] + [0] * (length - len(row)) for row in rows], dtype=dtype, device=device)


def run_predictor(model: Any, tokens: Tensor) -> Tensor:
    """tokens [batch, length] -> [batch, length + 1, joint_size], after the start token and after each token"""
    return model.decoder(F.pad(tokens, (1, 0), value=model.config.blank_token_id))


def list_path_cells(examples: Sequence[Example], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return (clip, frame, position) [3, cells] on the base model's greedy paths, and 1 for those to distill."""
    cells = set()
    for index, example in enumerate(examples):
        cells |= {(index, emission.frame, position) for position, emission in enumerate(example.emissions)}
        for frame in range(script.count_frames(example.clip)):
            cells.add((index, frame, sum(emission.frame < frame for emission in example.emissions)))
    padding = (0, -len(cells) % 64)
    weights = torch.tensor([float(not examples[index].tokens) for index, _, _ in sorted(cells)])
    return F.pad(torch.tensor(sorted(cells)).T, padding).to(device), F.pad(weights, padding).to(device)


class Head(NamedTuple):
    """The joint network's output layer, for a shortlist of tokens that ends with the blank, and for the durations."""

    weight: Tensor
    bias: Tensor
    shortlist: Tensor
    token_count: int

    def compute_divergence(self, states: Tensor, teacher_states: Tensor) -> Tensor:
        """Return KL(teacher, student) of the tokens plus that of the durations. States are [cells, joint_size]."""
        logits = (F.linear(each.relu(), self.weight, self.bias) for each in (states, teacher_states))
        divergences = [
            F.kl_div(actual.log_softmax(1), expected.log_softmax(1), reduction="none", log_target=True)
            for actual, expected in zip(*(each.tensor_split([self.token_count], 1) for each in logits), strict=True)
        ]
        return torch.cat(divergences, 1).sum(1)


@dataclass
class Objective:
    base: Parakeet
    name_tokens: list[int]
    word_tokens: list[list[int]]  # of general words in each built-in language

    def compute_predictor_loss(self, student: Any) -> Tensor:
        """Distill the predictor on random words, and on random tokens for the other languages. It needs no audio."""
        word_indices = torch.randint(len(self.word_tokens), (TEXT_BATCH_SIZE, TEXT_LENGTH)).tolist()
        rows = [
            [token for index in row for token in self.word_tokens[index]][: TEXT_LENGTH - 1] for row in word_indices
        ]
        tokens = torch.tensor(rows)
        tokens[0] = torch.randint(student.config.blank_token_id, tokens.shape[1:])
        output, target = (run_predictor(model, tokens.to(student.device)) for model in (student, self.base.model))
        return script.compute_distillation_loss(output, target, torch.ones_like(target[..., 0], dtype=torch.bool))

    def select_head(self, target: Tensor, batch: Sequence[Example], cells: Tensor, labels: Tensor) -> Head:
        """The shortlist has the tokens that come closest to the top logit anywhere on the base model's paths."""
        teacher, (rows, frames, positions) = self.base.model, cells
        config, tokens = teacher.config, pad_rows([e.get_base_tokens() for e in batch], torch.long, labels.device)
        logits = teacher.joint.head((target[rows, frames] + run_predictor(teacher, tokens)[rows, positions]).relu())
        scores = (logits - logits[:, : config.vocab_size].amax(1, keepdim=True)).amax(0)
        required = [*self.name_tokens, *range(config.blank_token_id, len(scores))]  # with the blank and the durations
        scores = scores.index_fill(0, torch.cat([labels.flatten(), labels.new_tensor(required)]), torch.inf)
        size = min(len(scores), SHORTLIST_SIZE + common.round_up(len(self.name_tokens), 64))
        shortlist, head = scores.topk(size).indices.sort().values, teacher.joint.head
        return Head(head.weight[shortlist], head.bias[shortlist], shortlist, size - len(config.durations))

    def __call__(self, student: Any, batch: Sequence[Example]) -> Tensor:
        device, clips = student.device, [example.clip for example in batch]
        encoded = self.base.get_frozen_encoder().encode_audio(student, clips, RECIPE.count_frozen_layers(student))
        targets = self.base.tensor_cache.fetch(
            [f"{clip.key} output" for clip in clips], lambda: cache_frozen_layers(self.base).encode_clips(clips, False)
        )
        frame_counts = list(map(script.count_frames, clips))
        target = F.pad(pad_sequence(targets, True).float(), (0, 0, 0, encoded.shape[1] - max(frame_counts)))
        labels = pad_rows([example.tokens or example.get_base_tokens() for example in batch], torch.long, device)
        predicted, base_predicted = run_predictor(student, labels), run_predictor(self.base.model, labels)
        cells, cell_weights = list_path_cells(batch, device)
        head, (rows, frames, positions) = self.select_head(target, batch, cells, labels), cells

        def distill(*states: Tensor) -> Tensor:
            """Pair the frames of the clips without names with the predictor's `states`: clips and positions."""
            divergence = head.compute_divergence(
                encoded[rows, frames] + predicted[states], target[rows, frames] + base_predicted[states]
            )
            return KL_WEIGHT * divergence @ cell_weights

        total = distill(rows, positions.clamp(max=labels.shape[1]))
        prefixes = [
            (row, i + 1)
            for row, e in enumerate(batch)
            for i, margin in enumerate(e.margins[1:])
            if min(margin, e.margins[i]) > 0
        ]
        if prefixes:  # Other audio after the start of a name, so that a name that began by mistake is not finished.
            sampled = torch.tensor(prefixes)[torch.randint(len(prefixes), rows.shape)]
            total = total + PREFIX_WEIGHT * distill(*sampled.T.to(device))
        if indices := [index for index, example in enumerate(batch) if example.tokens]:
            label_indices = (labels[indices, :, None] == head.shortlist).int().argmax(-1)
            margins = pad_rows([example.margins for example in batch], torch.float32, device)[indices]
            margins = F.pad(margins, (0, labels.shape[1] - margins.shape[1]))
            counts = [frame_counts[index] for index in indices], [len(batch[index].tokens) for index in indices]
            inputs = (encoded[indices], predicted[indices], head, label_indices, *counts)
            total = total + compute_tdt_loss(*inputs, head.token_count - 1, student.config.durations, margins).sum()
        frame_mask = script.make_padding_mask(frame_counts, encoded)
        encoder_loss = script.compute_distillation_loss(encoded, target, frame_mask)
        regularizer = ENCODER_WEIGHT * encoder_loss + PREDICTOR_WEIGHT * self.compute_predictor_loss(student)
        return 2 * total / FRAMES_PER_STEP + regularizer  # A token lasts about two frames.


def make_student(base: Parakeet) -> Any:
    """The embedding stays frozen: that of the blank is the start token, which other runtimes take to be zeros."""
    student = training.make_student(base, RECIPE)
    for parameter in [*student.decoder.lstm.parameters(), *student.decoder.decoder_projector.parameters()]:
        parameter.data, parameter.requires_grad = parameter.data.clone(), True  # No longer shared with `base`.
    student.decoder.lstm.train()  # cuDNN differentiates an LSTM only in train mode. It has no dropout.
    return student


def train_student(base: Parakeet, examples: Sequence[Example], matcher: NameMatcher, settings: Settings) -> Any:
    rng, schedule = random.Random(settings.seed), list[list[Example]]()
    step_count = 1
    while len(schedule) < step_count:
        shuffled = rng.sample(examples, len(examples))
        batches = common.batch_by_length(shuffled, lambda e: script.count_padded_frames(e.clip), FRAMES_PER_STEP)
        schedule += rng.sample(batches, len(batches))
        step_count = settings.steps or max(
            round(EPOCH_COUNT * len(batches)), MIN_STEP_COUNT // (4 if settings.quick else 1)
        )
    words = [word for language in lexicon.TOKENIZERS for word in lexicon.load_words(language, min_length=2)[:20_000]]
    name_tokens = {token for form in matcher.names for token in script.tokenize_text(base.processor, form)}
    word_tokens = [script.tokenize_text(base.processor, word) for word in words if not matcher.find_names(word)]
    objective = Objective(base, sorted(name_tokens), word_tokens)

    torch.manual_seed(settings.seed)
    student = make_student(base)
    parameters, learning_rate = list(common.get_trainable_parameters(student).values()), RECIPE.learning_rate
    optimizer = torch.optim.AdamW(parameters, settings.lr or learning_rate, (0.9, 0.98), weight_decay=0, fused=True)
    for step in common.iterate_steps("the names", optimizer, step_count, settings):
        objective(student, schedule[step]).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return student
