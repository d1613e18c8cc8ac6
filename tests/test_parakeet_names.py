"""`13 --names`: labels, the loss, boosting and added symbols, on Parakeet's real tokenizer."""

from pathlib import Path

import pytest
import torch
from helpers import make_clip, read_results, run_cli, transcribe_with_stock_parakeet, write_recordings
from safetensors.torch import load_file

from hometune import common
from hometune.common import InputError
from hometune.data import audio
from hometune.evaluation.metrics import NameMatcher
from hometune.parakeet import boosting, model, names
from hometune.parakeet.model import script


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("We left from Oskaline today.", "We left for Moscow line, today.", "We left from Oskaline, today."),
        ("Ask iPhone, about fifteen.", "Ask iphone about 15?", "Ask iPhone about 15?"),
        ("Use C++ and Node.js.", "Use C plus plus and node JS.", "Use C++ and Node.js."),
        ("Call Yahoo! now.", "Call yahoo, now.", "Call Yahoo! now."),
        ("Meet Ada Brenvik, please.", "Meet Ada, Brunswick please.", "Meet Ada Brenvik please."),
        ("Позвони Кельморе.", "Позвони кельмари.", "Позвони Кельморе."),
        ("Go Oskaline.", "", "Go Oskaline"),
    ],
)
def test_label_is_the_base_hypothesis_except_at_names(reference, hypothesis, expected):
    matcher = NameMatcher(["Oskaline", "iPhone", "C++", "Node.js", "Yahoo!", "Ada Brenvik", "Кельмора"])
    assert names.splice_names(reference, hypothesis, matcher) == expected


def test_only_the_tokens_of_a_name_get_its_margin(parakeet):
    emissions = [
        names.Emission(token, 0, 1) for token in script.tokenize_text(parakeet.processor, "Ask sore vein, yes.")
    ]
    clip = make_clip("Ask Zorvane yes.", kind="name")
    example = names.make_example(parakeet, clip, emissions, NameMatcher(["Zorvane"]))
    supervised = [t for t, m in zip(example.tokens, example.margins, strict=True) if m == names.LONG_NAME_MARGIN]
    assert script.decode_tokens(parakeet.processor, example.tokens) == "Ask Zorvane, yes."
    assert script.decode_tokens(parakeet.processor, supervised) == "Zorvane"


def test_loss_is_zero_on_an_unchanged_model_and_equals_the_stock_loss_on_names(parakeet, monkeypatch, float32_only):
    for constant in ("CONTEXT_MARGIN", "LONG_NAME_MARGIN"):
        monkeypatch.setattr(names, constant, 0.0)
    monkeypatch.setattr(names, "SHORTLIST_SIZE", 9000)
    clips = [make_clip("Ask Zorvane.", 0, kind="name"), make_clip(seed=1, seconds=2.0)]
    with_name, other = names.build_examples(parakeet, clips, NameMatcher(["Zorvane"]))
    student, objective = names.make_student(parakeet), names.Objective(parakeet, [], [[300, 400]])
    assert objective(student, [other]).item() == pytest.approx(0, abs=1e-4)
    with torch.no_grad():
        encoded = parakeet.encode_clips([with_name.clip])[0][None]
        frame_mask = torch.ones(encoded.shape[:2], dtype=torch.bool)
        expected = script.compute_tdt_loss(parakeet.model, encoded, frame_mask, [with_name.tokens])
    expected *= 2 * (len(with_name.tokens) + 1) / names.FRAMES_PER_STEP
    assert objective(student, [other, with_name]).item() == pytest.approx(expected.item(), rel=2e-3)


def test_booster_prefers_the_continuation_of_a_name_and_leaves_blanks():
    booster, logits = boosting.Booster([[1, 2]], weight=4), torch.tensor([[3.0, 2, 0, 0], [3, 0, 0, 0], [3, 2, 0, 9]])
    assert booster.choose_tokens(logits, logits.argmax(1), blank=3).tolist() == [1, 0, 3]
    logits = torch.tensor([[3.0, 0, 0, 0]] * 3)
    assert booster.choose_tokens(logits, logits.argmax(1), blank=3).tolist() == [2, 0, 0]


def test_added_symbols_survive_saving_and_leave_other_tokens_alone(tiny_parakeet_directory, parakeet):
    from transformers import AutoProcessor

    text = "C++ и C# в AT&T: 5 ₽, a@b"
    extended = model.load_model(model.load_processor(str(tiny_parakeet_directory)).add_symbols([text]), "cpu")
    extended.save(Path("model"))
    processor, tokens = AutoProcessor.from_pretrained("model"), script.tokenize_text(extended.processor, text)
    assert processor.decode(tokens, skip_special_tokens=True, group_tokens=False) == text
    assert processor.tokenizer("Hello, мир").input_ids == parakeet.processor.tokenizer("Hello, мир").input_ids
    assert len(processor.tokenizer) == len(parakeet.processor.tokenizer)
    changed = (extended.model.joint.head.weight != parakeet.model.joint.head.weight).any(1).nonzero()[:, 0].tolist()
    assert changed == sorted(extended.symbol_ids.values()) and set(changed) < set(tokens)
    assert not model.load_processor("model").add_symbols([text]).symbol_ids
    with pytest.raises(InputError, match="room for 30"):
        parakeet.add_symbols(list(map(chr, range(0x2190, 0x21C0))))


@pytest.mark.parametrize(("language", "has_data"), [("en", False), ("ru", True)])
def test_names_train_alone_or_before_recordings(tiny_parakeet_directory, stub_tts, language, has_data):
    Path("names.txt").write_text("Zorvane\nC++ = see plus plus\n", encoding="utf-8")
    flags = ["--model", tiny_parakeet_directory, "--quick", "--steps", 3, "--lr", 0.02, "--language", language]
    flags += ["--test-data", write_recordings(Path("test"), "x", 3, 50)]
    flags += ["--data", write_recordings(Path("data"), "abcdef", 3), "--layers", "top"] if has_data else []
    assert run_cli("13", "--names", "names.txt", *flags, "--out", "run") == 0
    rows = [row[0] for row in read_results("run")["tables"][0]["rows"]]
    assert rows == ["base model", "boosting", "best candidate" if has_data else "fine-tuned"]
    waveforms = [audio.load_audio(Path("test/50.wav"))]
    (text,) = transcribe_with_stock_parakeet("run/model", waveforms)
    assert text in Path("run/transcripts.csv").read_text(encoding="utf-8-sig").replace('""', '"')
    weights = [load_file(Path(directory, "model.safetensors")) for directory in ("run/model", tiny_parakeet_directory)]
    changed = {name for name, value in weights[0].items() if not torch.equal(value, weights[1][name])}
    assert {"decoder.lstm.weight_ih_l0", "encoder.layers.7.self_attn.v_proj.weight"} <= changed
    assert ("encoder.layers.2.self_attn.v_proj.weight" in changed) == has_data
    assert common.split_words(text) and not Path("run/adapter").exists()
