import copy
import json
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import create_random_whisper, make_clip, randomize_adapters
from hypothesis import given
from hypothesis import strategies as st

import hometune
from hometune import common, hub
from hometune.common import InputError
from hometune.evaluation.gates import decide_verdict
from hometune.whisper import checks, long_form, model
from hometune.whisper.encoder import Precision, script

NO_NAMES = script.compile_name_pattern([])


def compute_gradients(loss, module):
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, list(common.get_trainable_parameters(module).values()))]
    )


@pytest.mark.parametrize("length", [5, 40], ids=["absorbed weights", "many queries"])
@pytest.mark.parametrize("adapter", ["none", "hometune", "peft"])
def test_accelerate_keeps_the_loss_and_the_gradients(length, adapter):
    import peft

    stock = create_random_whisper(d_model=32, decoder_attention_heads=2, max_source_positions=20, init_std=0.2)
    if adapter == "hometune":
        common.add_lora(stock, r"model\.decoder\..*", rank=2)
        randomize_adapters(stock)
    if adapter == "peft":
        stock = peft.get_peft_model(
            stock, peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        )
    accelerated, inputs = hometune.accelerate(copy.deepcopy(stock)), {"input_features": torch.randn(3, 80, 40)}
    inputs["labels"] = torch.randint(999, (3, length)).index_fill(1, torch.tensor([length - 1]), -100)
    actual, expected = accelerated.train()(**inputs), stock.train()(**inputs)
    assert actual.logits is None
    torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-4, atol=0)
    gradients, expected_gradients = compute_gradients(actual.loss, accelerated), compute_gradients(expected.loss, stock)
    assert (gradients - expected_gradients).norm() < 1e-3 * expected_gradients.norm()
    with torch.no_grad():
        torch.testing.assert_close(accelerated(**inputs).logits, stock(**inputs).logits, rtol=1e-3, atol=1e-3)


def test_accelerated_encoder_equals_the_stock_one_under_autocast():
    stock, mel = (
        create_random_whisper(d_model=32, encoder_attention_heads=2, max_source_positions=20, init_std=0.2),
        torch.randn(2, 80, 40),
    )
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        actual, expected = (
            m.model.encoder(mel).last_hidden_state for m in (hometune.accelerate(copy.deepcopy(stock)), stock)
        )
    assert (actual - expected).norm() < 0.03 * expected.norm()


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([5, 4097]))
def test_distillation_loss_equals_its_form_on_logits(seed, token_count, vocabulary_size):
    torch.manual_seed(seed)
    embeddings, (states, teacher_states) = torch.randn(vocabulary_size, 6), torch.randn(2, token_count, 6)
    logits, teacher_logits = states @ embeddings.T, teacher_states @ embeddings.T
    expected = (teacher_logits.softmax(-1) * (teacher_logits.log_softmax(-1) - logits.log_softmax(-1))).sum(-1)
    expected += script.LOGIT_VARIANCE_WEIGHT * (logits - teacher_logits).var(-1)
    actual = script.compute_distillation_loss(states, teacher_states, embeddings, embeddings.T.cov())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_shortlist_approximates_the_loss_over_the_whole_vocabulary(whisper, speech_clips, monkeypatch):
    pattern, student = script.compile_name_pattern(["kettle"]), common.clone_with_shared_weights(whisper.model)
    batch = [
        script.make_example(script.Window((clip,)), whisper.tokenizer, whisper.generation_config, pattern)
        for clip in speech_clips
    ]
    common.add_lora(student, script.LORA_PATTERN, 4)
    randomize_adapters(student, 0.003)
    gradients = []
    for size in (script.SHORTLIST_SIZE, 60_000):
        monkeypatch.setattr(script, "SHORTLIST_SIZE", size)
        objective = script.LoRAObjective(whisper.model, [], whisper.get_encode(Precision.EXACT), common.TensorCache())
        gradients.append(compute_gradients(objective(student, batch), student))
    assert torch.cosine_similarity(*gradients, 0) > 0.95 and not torch.equal(*gradients)


def test_subsampled_padding_approximates_the_full_window(whisper, speech_clips):
    windows = [script.Window((clip,)) for clip in speech_clips]
    approximate, exact = (
        whisper.get_encode(precision)(windows) for precision in (Precision.SUBSAMPLED, Precision.EXACT)
    )
    states, bias = (tensor.float() for tensor in approximate.values())
    assert states.shape[1] < 400
    torch.testing.assert_close(bias.exp().sum(-1), torch.full((2, 1), 1500.0), rtol=0.01, atol=0)
    assert torch.cosine_similarity(states[:, :50], exact["encoder_hidden_states"][:, :50], dim=-1).mean() > 0.98
    assert whisper.decode_encoder_output(approximate)[0] == whisper.decode_encoder_output(exact)[0]


@pytest.mark.parametrize(("name", "prompt"), [("tiny.en", ""), ("tiny.en", "Zorvane."), ("tiny", "")])
def test_decoding_and_labels_equal_stock_generate(speech_clips, name, prompt):
    from transformers import WhisperForConditionalGeneration

    whisper = model.load_model(model.load_processor(f"openai/whisper-{name}", "en"), torch.device("cpu"))
    stock, tokenizer = WhisperForConditionalGeneration.from_pretrained(whisper.name), whisper.tokenizer
    stock.generation_config, mel = (
        whisper.model.generation_config,
        script.compute_mel(whisper.processor, [script.Window((c,)).render() for c in speech_clips]),
    )
    options = {"prompt_ids": tokenizer.get_prompt_ids(prompt, return_tensors="pt")} if prompt else {}
    expected = [
        text.strip() for text in tokenizer.batch_decode(stock.generate(mel, **options), skip_special_tokens=True)
    ]
    assert [whisper.transcribe(speech_clips, prompt)[clip] for clip in speech_clips] == expected
    if not prompt:
        example = script.make_example(
            script.Window((make_clip(expected[0]),)), tokenizer, stock.generation_config, NO_NAMES
        )
        assert example.tokens == stock.generate(mel[:1], return_dict_in_generate=True).sequences[0].tolist()


def decode_tokens_with_margin(whisper, example, margin):
    return whisper.tokenizer.decode([t for t, m in zip(example.tokens, example.margins, strict=True) if m == margin])


def test_synthetic_clip_supervises_only_the_name_and_its_neighbors(whisper):
    window = script.Window((make_clip("Go ask Zorvane, about it.", kind="name", synthetic=True),))
    example = script.make_example(
        window, whisper.tokenizer, whisper.generation_config, script.compile_name_pattern(["Zorvane"]), True
    )
    assert decode_tokens_with_margin(whisper, example, script.LONG_NAME_MARGIN) == " Zorvane"
    assert decode_tokens_with_margin(whisper, example, script.NEIGHBOR_MARGIN) == " ask"
    assert (
        whisper.tokenizer.decode(example.tokens[1:-1], decode_with_timestamps=True)
        == "<|0.00|> Go ask Zorvane, about it.<|1.00|>"
    )


def test_silence_is_labeled_without_words(whisper):
    example = script.make_example(script.Window(()), whisper.tokenizer, whisper.generation_config, NO_NAMES, True)
    assert decode_tokens_with_margin(whisper, example, script.SILENCE_MARGIN) == " ...<|endoftext|>"


@given(st.lists(st.tuples(st.floats(0.1, 30), st.integers(1, 430)), min_size=1, max_size=12))
def test_packing_truncates_nothing(whisper, sizes):
    clips = [make_clip(" ".join(["go"] * word_count), seconds=seconds) for seconds, word_count in sizes]
    windows = script.pack_windows(clips, [12], whisper.tokenizer, random.Random(0))
    assert [clip for window in windows for clip in window.clips] == clips
    for window in windows:
        assert window.starts[-1] + window.clips[-1].seconds <= 30
        assert (
            len(script.make_example(window, whisper.tokenizer, whisper.generation_config, NO_NAMES, True).tokens) <= 448
        )


def test_every_symbol_of_a_training_text_can_be_written(whisper):
    text = 'Take 5 mg/day (a@b): "C#"'
    suppressed = script.make_student(
        whisper.model, whisper.tokenizer, [make_clip(text)]
    ).generation_config.suppress_tokens
    tokens = set(script.tokenize_text(whisper.tokenizer, text))
    assert tokens & set(whisper.model.generation_config.suppress_tokens)
    assert suppressed and not tokens & set(suppressed)


def test_unwritable_text_is_named(whisper):
    problems = [whisper.find_text_problem(text) for text in ("Zoë's C#", "Привет", "a <|en|>", "go " * 450)]
    assert problems[0] is None
    assert all(part in problem for part, problem in zip(["'П'", "<|en|>", "tokens"], problems[1:], strict=True))
    with pytest.raises(InputError, match="English-only"):
        model.load_processor("openai/whisper-tiny.en", "ru")


@pytest.mark.parametrize(("saved", "expected"), [("russian", "ru"), ("<|en|>", "en"), ("de", "de")])
def test_saved_language_may_be_a_name_a_token_or_a_code(tmp_path, saved, expected):
    shutil.copytree(
        hub.download_files("openai/whisper-tiny", hub.CONFIG_PATTERNS),
        "model",
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    path = tmp_path / "model" / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"language": saved}))
    assert model.load_processor("model").language == expected


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({}, 0.9),
        ({0.9: ("Ask Zorvane now.", "One two x x.")}, 0.7),
        ({0.9: ("Ask Zorvane Zorvane.", "One two three four.")}, 0.7),
        (dict.fromkeys([0.9, 0.7, 0.5], ("Ask Zorvane now.", "x")), 0.5),
        (dict.fromkeys([0.7, 0.5], ("Ask x now.", "One two three four.")), 0.9),
    ],
)
def test_lora_scale_is_the_largest_without_a_regression(outputs, expected):
    texts = {"name": "Ask Zorvane now.", "general": "One two three four."}
    clips = [make_clip(text, seed, kind=kind, synthetic=True) for kind, text in texts.items() for seed in range(12)]

    def transcribe_at(scale):
        return {clip: outputs.get(scale, tuple(texts.values()))[clip.kind == "general"] for clip in clips}

    assert script.select_lora_scale(transcribe_at, (0.9, 0.7, 0.5), clips, ["Zorvane"]) == expected


def test_long_recordings_decode_alike_in_a_batch_and_alone(whisper, speech_clips):
    waveforms = [
        script.Window(tuple(speech_clips), (0.6, 33.0)).render(),
        script.Window(tuple(speech_clips), (0.6, 29.0)).render(),
    ]
    batched = long_form.generate_segments(whisper.model, whisper.processor, waveforms)
    assert batched == [long_form.generate_segments(whisper.model, whisper.processor, [each])[0] for each in waveforms]
    assert batched[0][-1].end > 33 and "kettle" in batched[1][0].text


def test_repetitive_speech_does_not_loop(whisper, speech_clips):
    word = common.synthesize_speech("go", speech_clips[0].source["voice"])
    waveform = np.concatenate([*[np.pad(word, (0, 3000))] * 12, np.zeros(8000, np.float32), speech_clips[1].load()])
    words = common.split_words(" ".join(segment.text for segment in whisper.decode_chunks([waveform])[0]))
    assert "milk" in words and len(words) < 40


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hallucinated_word_count": 30}, "silence"),
        ({"timestamp_hits": [0] * 20}, "timestamp"),
        ({"error_counts": [30] * 3}, "long-form WER"),
        ({"error_counts": [0, 0, 40], "skip_count": 1}, "skipped passage"),
    ],
)
def test_each_long_form_figure_is_a_gate(change, reason):
    base = checks.CheckResults(10, [1] * 20, [0] * 3, [100] * 3, 0)
    assert decide_verdict(checks.build_gates(base, base)) == ("ship", [])
    decision, (explanation,) = decide_verdict(checks.build_gates(base._replace(**change), base))
    assert decision == "do not ship" and reason in explanation
