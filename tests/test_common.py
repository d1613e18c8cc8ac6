import copy
import re

import numpy as np
import pytest
import torch
from helpers import randomize_adapters
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hometune import common
from hometune.data import splits
from hometune.evaluation import reports

IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))


def create_adapted_network():
    model = create_network()
    common.add_lora(model, ".*", rank=2, alpha=6)
    randomize_adapters(model, std=1)
    return model


def test_new_adapter_is_the_identity_and_the_only_trainable_part():
    model = create_network()
    common.add_lora(model, ".*", rank=2)
    assert torch.equal(model(IMAGES), create_network()(IMAGES))
    assert {"lora_" in name for name in common.get_trainable_parameters(model)} == {True}


def test_lora_scale_equals_weight_interpolation():
    model, merged, interpolated = create_adapted_network(), create_adapted_network(), create_network()
    assert not torch.allclose(model(IMAGES), create_network()(IMAGES))
    common.set_lora_strength(model, 0)
    assert torch.equal(model(IMAGES), create_network()(IMAGES))
    common.set_lora_strength(model, 0.4)
    common.merge_lora(merged)
    interpolated.load_state_dict(common.interpolate_weights(create_network().state_dict(), merged.state_dict(), 0.4))
    assert not common.get_lora_layers(merged)
    torch.testing.assert_close(model(IMAGES), interpolated(IMAGES))


@pytest.mark.parametrize("lora_scale", [1.0, 0.5])
def test_saved_adapter_loads_in_peft(tmp_path, lora_scale):
    from peft import PeftModel

    model = create_adapted_network()
    common.set_lora_strength(model, lora_scale)
    common.save_lora(model, tmp_path)
    loaded = PeftModel.from_pretrained(copy.deepcopy(create_network()), tmp_path, torch_device="cpu")
    torch.testing.assert_close(loaded(IMAGES), model(IMAGES))


labels = st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from("0123456789xyz")), min_size=1, max_size=80)


@given(labels, st.integers(0, 99))
def test_splits_share_no_speaker_and_no_phrase(clips, seed):
    speakers, phrases = zip(*clips, strict=True)
    split = common.held_out_split(speakers, phrases, seed=seed)
    assert split.train
    for values in (speakers, phrases):
        sets = [{values[index] for index in part} for part in split]
        assert sum(map(len, sets)) == len(set.union(*sets))


@given(labels, st.integers(0, 99))
def test_each_fold_tests_one_held_out_speaker_on_held_out_phrases(clips, seed):
    speakers, phrases = zip(*clips, strict=True)
    folds = splits.leave_one_speaker_out(speakers, phrases, seed)
    assert set(folds) == set(speakers)
    for speaker, (train, development, test) in folds.items():
        assert {speakers[index] for index in test} <= {speaker}
        assert speaker not in {speakers[index] for index in train + development}
        assert not {phrases[index] for index in test} & {phrases[index] for index in train + development}


def test_split_drops_nothing_when_speakers_have_different_phrases():
    split = common.held_out_split([str(index % 10) for index in range(100)], list(map(str, range(100))))
    assert list(map(len, split)) == [70, 10, 20]


@pytest.mark.parametrize(
    ("reference", "hypothesis", "language", "expected"),
    [
        ("Hello, World!", "hello world", "en", (0, 2)),
        ("Ёлка", "елка", "ru", (0, 1)),
        ("it’s 'fine'", "It's fine.", "en", (0, 2)),
        ("мой", "мои", "ru", (1, 1)),
        ("сафари-парк", "Safari Park", "ru", (2, 2)),
        ("15", "fifteen", "en", (1, 1)),
        ("2,5", "2 5", "en", (2, 1)),
        ("", "you", "en", (1, 0)),
        ("", "", "en", (0, 0)),
        ("a b", "", "en", (2, 2)),
        ("KIRMIZI İNCİR", "kırmızı incir", "tr", (0, 2)),
        ("我们周末去爬山", "我们周末去爬衫。", "zh", (1, 7)),
        ("あしたは雨です", "あしたは 雪です", "ja", (1, 7)),
        ("แมวนอน", "แมวนอม", "th", (1, 6)),
        ("用iPhone拍", "用 iphone 拍", "zh", (0, 3)),
    ],
)
def test_word_errors_fold_case_and_punctuation_by_language(reference, hypothesis, language, expected):
    assert common.word_errors(reference, hypothesis, language) == expected


sentences = st.lists(st.sampled_from(["a", "b", "c", "да"]), max_size=8)


@given(sentences, sentences)
def test_word_errors_equal_the_edit_distance(reference, hypothesis):
    row = list(range(len(hypothesis) + 1))
    for index, word in enumerate(reference, 1):
        previous_row, row = row, [index]
        for column, other in enumerate(hypothesis):
            row.append(min(row[-1] + 1, previous_row[column + 1] + 1, previous_row[column] + (word != other)))
    assert common.word_errors(" ".join(reference), " ".join(hypothesis)) == (row[-1], len(reference))


@pytest.mark.parametrize(("speaker_count", "true_rate"), [(8, 0.15), (30, 0.15), (20, 0.01)])
def test_interval_coverage(speaker_count, true_rate):
    """Speakers differ in their error rate, and in how much a second model lowers it."""
    rng, groups, is_covered = np.random.default_rng(0), np.repeat(np.arange(speaker_count), 8), []
    for _ in range(1000):
        totals = rng.integers(4, 20, len(groups))
        before = rng.binomial(totals, rng.beta(4, 4 / true_rate - 4, speaker_count)[groups])
        after = rng.binomial(before, rng.uniform(0.6, 1.0, speaker_count)[groups])
        lists = [values.tolist() for values in (after, before, totals, groups)]
        rate, change = common.estimate_rate(*lists[1:]), common.estimate_change(*lists)
        is_covered.append([rate.low <= 100 * true_rate <= rate.high, change.low <= -20 * true_rate <= change.high])
    assert (np.mean(is_covered, axis=0) >= 0.92).all()
    assert rate.high - rate.low < 25


def test_perfect_score_on_few_clips_has_a_wide_interval():
    assert common.estimate_rate([1] * 10).low < 75
    assert common.estimate_change([0] * 10, [0] * 10, [5] * 10).high > 1.5


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from("abc")), min_size=1, max_size=12))
def test_intervals_contain_their_estimate_and_stay_in_range(rows):
    after, before, groups = zip(*rows, strict=True)
    rate, change = (
        common.estimate_rate(after, [2] * len(rows), groups),
        common.estimate_change(after, before, [2] * len(rows), groups),
    )
    assert 0 <= rate.low <= rate.value <= rate.high <= 100
    assert -100 <= change.low <= change.value <= change.high <= 100


@given(st.lists(st.integers(1, 30), max_size=30), st.integers(1, 60))
def test_length_buckets_keep_every_item_within_the_budget(lengths, budget):
    batches = common.batch_by_length(lengths, int, budget)
    assert sorted(length for batch in batches for length in batch) == sorted(lengths)
    assert all(len(batch) == 1 or len(batch) * max(batch) <= budget for batch in batches)


@pytest.mark.parametrize("column_count", [2, 7, 15])
def test_tables_fit_80_columns_without_breaking_a_number(column_count, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    cell = common.format_estimate(common.Estimate(-123.4, -130, -110, 5, 9), is_change=True)
    row = ["a rather long model name, alpha 0.6", *[cell] * column_count]
    reports.print_report([common.Table("Title", ["model", *["punctuation kept"] * column_count], [row])])
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 80
    assert re.findall(r"-\d\S*", output) == ["-123.4*"] * column_count
    assert output.count("punctuation") == column_count
