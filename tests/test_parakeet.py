"""Parakeet's real tokenizer with a few random weights. results/ holds the runs of the real model."""

import copy
import csv
import dataclasses
import uuid
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import (
    create_random_parakeet,
    make_clip,
    read_results,
    run_cli,
    transcribe_with_stock_parakeet,
    write_noise,
    write_recordings,
)
from hypothesis import given
from hypothesis import strategies as st

import hometune
from hometune import common
from hometune.common import SAMPLE_RATE
from hometune.config import ParakeetConfig
from hometune.data import audio
from hometune.parakeet import ablations, dataset, training
from hometune.parakeet.model import script


@pytest.fixture(autouse=True)
def small_dataset(monkeypatch, stub_tts):
    monkeypatch.setattr(dataset, "QUICK_DICTATION_COUNTS", (42, 3, 6))


def round_trip(parakeet, text):
    return script.decode_tokens(parakeet.processor, script.tokenize_text(parakeet.processor, text))


@given(
    st.lists(
        st.sampled_from(["iPhone", "15", "за", "2,5", "100", "1100", "да", "20%", "A4,", "кто-то", "Мой."]), max_size=8
    )
)
def test_labels_decode_back_to_their_text(parakeet, words):
    assert round_trip(parakeet, " ".join(words)) == " ".join(words)


def test_characters_outside_the_vocabulary_are_mapped_or_named(parakeet):
    assert round_trip(parakeet, "«Ёж» — всё; it’s") == "Еж - все, it's"
    assert parakeet.find_text_problem("«Ёж» — всё") is None
    assert parakeet.find_text_problem("5 ₽ + 日本") == "the model cannot write '日', '本'"


@pytest.mark.parametrize("language", ["ru", "en"])
def test_built_in_phrases_are_writable_and_held_out(parakeet, language):
    voices = [common.Voice("stub", "a")]
    splits = [dataset.request_dictation(language, split, voices, 400, 0) for split in common.Splits._fields]
    assert not any(parakeet.find_text_problem(request.text) for split in splits for request in split)
    phrases = [{request.phrase for request in split} for split in splits]
    assert sum(map(len, phrases)) == len(set.union(*phrases))
    assert language != "ru" or len(phrases[2]) >= 100


@pytest.mark.parametrize("frozen_layer_count", [0, 5])
def test_encoder_and_decoding_equal_the_stock_model(parakeet, tiny_parakeet_directory, frozen_layer_count, monkeypatch):
    from transformers import ParakeetForTDT

    monkeypatch.setenv("HOMETUNE_CACHE", str(uuid.uuid4()))  # Neither case may read the other's transcripts.
    stock, cut = (
        ParakeetForTDT.from_pretrained(tiny_parakeet_directory),
        parakeet.replace_weights({}, frozen_layer_count),
    )
    clips = [make_clip(seed=seed, seconds=seconds) for seed, seconds in enumerate([0.3, 1.28, 2.507])]
    for clip, actual in zip(clips, cut.encode_clips(clips), strict=True):
        expected = stock.get_audio_features(**parakeet.processor(clip.load(), sampling_rate=SAMPLE_RATE))
        torch.testing.assert_close(
            actual, expected.pooler_output[0, : expected.attention_mask.sum()], rtol=1e-3, atol=1e-3
        )
    texts = list(cut.transcribe(clips).values())
    assert all(texts) and texts == transcribe_with_stock_parakeet(
        tiny_parakeet_directory, [clip.load() for clip in clips]
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "mean_volume", "mean_batch", "none"])
def test_accelerate_keeps_the_loss_and_the_gradients(reduction):
    stock = create_random_parakeet(21).requires_grad_(True)
    accelerated, labels = hometune.accelerate(copy.deepcopy(stock)), torch.tensor([[5, 6, 7], [8, 2, 2], [9, 9, 2]])
    inputs = {
        "input_features": torch.randn(3, 120, 128),
        "attention_mask": torch.arange(120) < torch.tensor([[120], [33], [70]]),
    }
    inputs |= {
        "labels": labels,
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=20),
        "reduction": reduction,
    }
    outputs = [model(**inputs) for model in (accelerated, stock)]
    assert outputs[0].logits is None
    torch.testing.assert_close(outputs[0].loss, outputs[1].loss, rtol=1e-4, atol=0)
    actual, expected = (
        torch.cat([part.flatten() for part in torch.autograd.grad(output.loss.sum(), list(model.parameters()))])
        for output, model in zip(outputs, (accelerated, stock), strict=True)
    )
    assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_dropping_backward_branches_keeps_the_output_and_reaches_the_lowest_layer(parakeet):
    student, clips, reached = (
        training.make_student(parakeet, script.ALL_LAYERS),
        [make_clip(seed=0), make_clip(seed=1)],
        [],
    )
    with torch.no_grad():
        expected = parakeet.get_frozen_encoder().encode_audio(student, clips, 0)
    for seed in range(6):
        torch.manual_seed(seed)
        student.zero_grad()
        output = parakeet.get_frozen_encoder().encode_audio(student, clips, 0)
        torch.testing.assert_close(output, expected)
        output.square().sum().backward()
        reached.append(
            [
                layer.lora_B.weight.grad is not None
                for layer in common.get_lora_layers(student.encoder.layers[0]).values()
            ]
        )
    assert all(map(any, zip(*reached, strict=True)))
    assert not all(map(all, reached))


def test_all_layers_are_tuned_only_at_a_high_base_wer(parakeet):
    unfamiliar = [make_clip("Нет такого слова.", seed) for seed in range(2)]
    hypotheses = training.cache_top_layers(parakeet).transcribe(unfamiliar, is_exact=False)
    familiar = [dataclasses.replace(clip, text=text) for clip, text in hypotheses.items()]
    assert training.select_recipe(parakeet, unfamiliar, ParakeetConfig()) == script.ALL_LAYERS
    assert training.select_recipe(parakeet, familiar, ParakeetConfig()) == script.TOP_LAYERS
    assert training.select_recipe(parakeet, unfamiliar, ParakeetConfig(layers="top")) == script.TOP_LAYERS


def test_full_fine_tuning_changes_all_but_the_blank_and_batch_norm(parakeet):
    original, clips = copy.deepcopy(parakeet.model.state_dict()), [make_clip("Да, 15."), make_clip("", 1)]
    tuned = training.train_student("", parakeet, clips, script.FULL, common.Settings(steps=3)).state_dict()
    unchanged = {name.rsplit(".", 1)[1] for name in original if torch.equal(original[name], tuned[name])}
    assert unchanged == {"running_mean", "running_var", "num_batches_tracked"}
    assert not tuned["decoder.embedding.weight"][-1].any()
    torch.testing.assert_close(parakeet.model.state_dict(), original, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("outputs", "expected_alpha"),
    [
        ({0.4: ("a x x", "d e"), 0.6: ("a b x", "d e"), 1.0: ("a b c", "d e")}, 1.0),
        ({0.4: ("a x x", "d e"), 0.6: ("a b x", "d e"), 1.0: ("a b c", "d x")}, 0.6),
        ({0.4: ("a x x", "d e"), 0.6: ("a b c", "d e"), 1.0: ("a b c", "d e")}, 0.6),
        ({0.4: ("a x x", "d x"), 0.6: ("a b x", "d x"), 1.0: ("a b c", "d x")}, 0.4),
    ],
)
def test_best_candidate_has_the_lowest_wer_without_a_regression(outputs, expected_alpha):
    clips = [
        make_clip(text, seed, kind=kind, synthetic=True)
        for text, kind in (("a b c", ""), ("d e", script.REPLAY))
        for seed in range(12)
    ]

    def transcribe(_, alpha):
        return {clip: outputs.get(alpha, ("x", "d e"))[clip.kind == script.REPLAY] for clip in clips}

    assert (
        script.select_best_candidate(script.score_candidates("", None, script.ALPHAS, transcribe, clips)).alpha
        == expected_alpha
    )


def test_built_in_experiment_then_a_second_version(tiny_parakeet_directory, capsys):
    from peft import PeftModel
    from transformers import ParakeetForTDT

    flags = ["--model", tiny_parakeet_directory, "--quick", "--steps", 3]
    assert run_cli("13", *flags, "--out", "first") == 0
    results = read_results("first")
    labels = [
        "base model",
        *(f"clean, alpha {alpha}" for alpha in (0.4, 0.6, 1)),
        "augmented, alpha 0.6",
        "augmented, alpha 1",
    ]
    assert [row[0] for row in results["tables"][0]["rows"]] == labels
    assert any("adaptation to that engine" in note for note in results["notes"])
    assert not set(results["voices"]["test"]) & {*results["voices"]["train"], *results["voices"]["rehearsal"]}

    flags += [
        "--data",
        write_recordings(Path("data"), "abcdef", 3),
        "--keep-data",
        write_recordings(Path("keep/test"), "x", 2, 50),
    ]
    assert run_cli("13", *flags, "--previous", "first", "--lr", 0.02, "--out", "second") == 0
    assert "change from previous" in read_results("second")["tables"][0]["columns"]
    with open("second/transcripts.csv", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["set"] == "test recordings"]
    texts = transcribe_with_stock_parakeet("second/model", [audio.load_audio(Path(row["audio"])) for row in rows])
    assert texts == [row["best candidate"].lstrip("'") for row in rows] != [row["base model"] for row in rows]
    merged = PeftModel.from_pretrained(
        ParakeetForTDT.from_pretrained(tiny_parakeet_directory), "second/adapter", torch_device="cpu"
    )
    torch.testing.assert_close(
        merged.merge_and_unload().state_dict(), safetensors.torch.load_file("second/model/model.safetensors")
    )

    capsys.readouterr()
    assert run_cli("13", "--use", "second", write_noise(Path("long.wav"), 0, seconds=40)) == 0
    assert capsys.readouterr().out.strip()


def test_few_speakers_get_one_model_each(tiny_parakeet_directory):
    flags = ["--model", tiny_parakeet_directory, "--quick", "--steps", 2, "--layers", "top", "--out", "run"]
    assert run_cli("13", *flags, "--data", write_recordings(Path("data"), "ab")) == 0
    assert "12 clips" in read_results("run")["tables"][0]["notes"][0]


@pytest.mark.parametrize("study", ablations.STUDIES)
def test_each_study_gives_a_table_and_a_plot(tiny_parakeet_directory, study):
    assert (
        run_cli("13", "--model", tiny_parakeet_directory, "--quick", "--steps", 1, "--study", study, "--out", "run")
        == 0
    )
    assert len(read_results("run")["tables"][0]["rows"]) >= 3
    assert Path(f"run/{study}.png").exists()
