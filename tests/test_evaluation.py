import dataclasses

import pytest
from helpers import make_clip
from hypothesis import given
from hypothesis import strategies as st

from hometune import common
from hometune.common import Estimate, Splits
from hometune.data import truecasing
from hometune.data.splits import Recordings
from hometune.diffusion import report as image_report
from hometune.evaluation import metrics, speech_report
from hometune.evaluation.cross_validation import iterate_folds
from hometune.evaluation.gates import decide_verdict
from hometune.evaluation.results import BASE, PREVIOUS, EvaluationResults, EvaluationSet, Role, build_sets
from hometune.keywords import report as keyword_report


@pytest.mark.parametrize(
    ("text", "hypothesis", "language", "expected"),
    [
        ("WELL I MET ANNA IN PARIS", "Well, I met Hannah in Paris.", "en", "Well, I met anna in Paris."),
        ("is it ready", "Is it ready?", "en", "Is it ready?"),
        ("yes, in may!", "Yes in May.", "en", "Yes, in May!"),
        ("Open GitHub now", "open Github, now.", "en", "Open GitHub, now."),
        ("send an e-mail at 2.30", "", "en", "Send an e-mail at 2.30."),
        ("да это москва", "Да, это Москва.", "ru", "Да, это Москва."),
        ("ILIK SU İÇTİM", "", "tr", "Ilık su içtim."),
        ("ince bir kitap", "", "tr", "İnce bir kitap."),
        ("ho visto i gatti", "", "it", "Ho visto i gatti."),
        ("我们周末去爬山", "我们周末去爬山.", "zh", "我们周末去爬山"),
        ("好的我们走吧", "好的，我们走吧。", "zh", "好的，我们走吧。"),
        ("पानी ठंडा है", "पानी ठंडा है।", "hi", "पानी ठंडा है।"),
    ],
)
def test_truecasing_follows_the_model_and_the_language(text, hypothesis, language, expected):
    assert truecasing.restore_text(text, hypothesis, language) == expected


texts = st.lists(st.sampled_from(["a", "B", "it's", "2.5", "x-y", "Да", "no,", "end.", "7", "山"]), max_size=8).map(
    " ".join
)


@given(texts, texts)
def test_truecasing_never_changes_the_words(text, hypothesis):
    assert common.split_words(truecasing.restore_text(text, hypothesis)) == common.split_words(text)


@pytest.mark.parametrize(
    ("reference", "base", "tuned", "capitals", "punctuation"),
    [
        ("hello anna go home", "Hello, Anna. Go home.", "Hello anna go home.", (1, 3), (1, 3)),
        ("Ask the smith.", "Ask, the Smith.", "Ask the smith.", (2, 2), (1, 1)),
        ("हाँ चलो", "हाँ, चलो।", "हाँ चलो", (0, 0), (0, 2)),
    ],
)
def test_lost_style_is_counted_unless_the_reference_agrees(reference, base, tuned, capitals, punctuation):
    clip = make_clip(reference)
    assert [metric.count(clip, tuned) for metric in metrics.make_style_metrics({clip: base})] == [capitals, punctuation]


def test_names_count_whole_and_in_their_listed_case():
    matcher, clip = (
        metrics.NameMatcher(["Ann", "Ann Lee", "C#", "iPhone"]),
        make_clip("ann lee likes c# and ANN IPHONE"),
    )
    assert matcher.count_recalled(clip, "Ann Lee likes C and Anna Iphone") == (1, 4)
    assert matcher.count_insertions(clip, "Ann's, Ann, C#") == (1, 1)


def test_products_and_numbers_count_only_when_exact():
    clip = make_clip("Купи iPhone и Zoom за 2,5 или 15.")
    assert metrics.make_exact_match_metric("", metrics.find_product_names).count(clip, "Купи Iphone и Zoom") == (1, 2)
    assert metrics.NUMBER_RECALL.count(clip, "за 2,5 или 15,7") == (1, 2)


def test_each_test_clip_belongs_to_the_fold_that_held_out_its_speaker():
    first, second, kept = (make_clip(seed=seed) for seed in range(3))
    noisy, folds = (
        dataclasses.replace(first, key="noisy"),
        [Splits([], [], [first]), Splits([], [], [second]), Splits([], [], [])],
    )
    tests = [splits.test for _, splits in iterate_folds(folds, Splits([], [], []), [first, noisy, second, kept])]
    assert tests == [[first, noisy], [second], [kept]]


TARGET_TEXT = "Well, ask Zorvane for 15 iPads, one two three four five six seven eight Nine."
GENERAL_TEXT = "One, two, three, Four."


def make_clips(text, first_seed, count=120, **options):
    return [make_clip(text, first_seed + index, speaker=f"s{index % 10}", **options) for index in range(count)]


def create_shippable_results(targets_names=False, test_count=120, keep_count=120, is_synthetic=False):
    """The base model misses half of the names and many words. The fine-tuned one is perfect."""
    test, keep = (
        make_clips(TARGET_TEXT, 0, test_count, synthetic=is_synthetic),
        make_clips(GENERAL_TEXT, 200, keep_count),
    )
    synthetic = [make_clips(text, seed, 40, synthetic=True) for text, seed in ((TARGET_TEXT, 400), (GENERAL_TEXT, 500))]
    sets = build_sets(Recordings([Splits([], [], test)], {"general": keep}), *synthetic)
    sets.append(EvaluationSet("noisy", make_clips(TARGET_TEXT, 600, 40), Role.NOISY))
    products = metrics.make_exact_match_metric("product recall", lambda text: ["iPads"])
    results = EvaluationResults(sets, ["Zorvane"], targets_names, [products, metrics.NUMBER_RECALL])
    base = {clip: clip.text.replace("five six seven eight", "x") for clip in results.get_clips()}
    base |= {clip: base[clip].replace("Zorvane", "x") for clip in test[::3]}
    base |= dict.fromkeys(results.get_clips(Role.NOISY), "x " * 40)  # Insertions take its WER past 100%.
    results.rows = {BASE: base, "tuned": {clip: clip.text for clip in base}}
    return results


def get_decision(results):
    return decide_verdict(results.build_gates("tuned"))[0]


DAMAGE = {
    "WER": lambda text: text + " x" * 60,
    "name recall": lambda text: text.replace("Zorvane", "Sorvane"),
    "false insertions": lambda text: text.replace("three", "Zorvane"),
    "product recall": lambda text: text.replace("iPads", "ipads"),
    "number recall": lambda text: text.replace("15", "fifteen"),
    "capitals kept": lambda text: text.lower().replace("zorvane", "Zorvane").replace("ipads", "iPads"),
    "punctuation kept": lambda text: text.replace(",", "").replace(".", ""),
    "empty outputs": lambda text: "",
}


@pytest.mark.parametrize("targets_names", [False, True])
@pytest.mark.parametrize("set_index", range(5))
def test_worsening_any_column_of_any_speech_table_prevents_ship(targets_names, set_index):
    results = create_shippable_results(targets_names)
    evaluation_set, perfect = results.sets[set_index], dict(results.rows["tuned"])
    assert get_decision(results) == "ship"
    columns = speech_report.build_set_table(results, evaluation_set).columns
    for column in {*columns, "empty outputs"} - {"model", "WER change"}:
        results.rows["tuned"] = perfect | {clip: DAMAGE[column](clip.text) for clip in evaluation_set.clips}
        decision, reasons = decide_verdict(results.build_gates("tuned"))
        assert decision == "do not ship", column
        assert any(column in reason and evaluation_set.name in reason for reason in reasons), column


def test_regression_for_one_speaker_or_against_the_previous_version_prevents_ship():
    results = create_shippable_results()
    perfect, clips = dict(results.rows["tuned"]), results.target.clips
    results.rows["tuned"] |= {clip: clip.text + " x" * 8 for clip in clips if clip.speaker == "s3"}
    assert "On speaker s3" in decide_verdict(results.build_gates("tuned"))[1][0]
    results.rows |= {PREVIOUS: perfect, "tuned": perfect | {clip: clip.text + " x" for clip in clips}}
    assert "previous version" in decide_verdict(results.build_gates("tuned"))[1][0]


@pytest.mark.parametrize("targets_names", [False, True])
@pytest.mark.parametrize("options", [{"is_synthetic": True}, {"test_count": 19}, {"keep_count": 0}, {"keep_count": 25}])
def test_ship_needs_enough_real_test_and_regression_data(targets_names, options):
    assert get_decision(create_shippable_results(targets_names, **options)) == "not enough evidence"


def test_templates_shared_with_training_are_not_enough_evidence():
    results = create_shippable_results()
    results.target = dataclasses.replace(results.target, shares_templates=True)
    assert get_decision(results) == "not enough evidence"


def test_no_gain_is_not_enough_evidence():
    results = create_shippable_results()
    results.rows["tuned"] = dict(results.base)
    assert get_decision(results) == "not enough evidence"


KEYWORDS = [f"word{letter}" for letter in "abcdefghij"]


def create_keyword_results(tested_words=KEYWORDS):
    def make_set(words, first_seed, **options):
        return [
            clip
            for index, word in enumerate(words)
            for clip in make_clips(word, first_seed + 100 * index, 30, **options)
        ]

    test, keep = make_set([*tested_words, "other", "else"], 0), make_clips("talk", 5000, 10, seconds=360)
    results = keyword_report.KeywordResults(
        KEYWORDS, make_set(["worda", "other"], 7000, synthetic=True), Recordings([Splits([], [], test)], {"talk": keep})
    )
    for clip in [*results.synthetic, *test, *keep]:
        results.detections[clip] = keyword_report.Detection(clip.text, [clip.text] if clip.text in KEYWORDS else [])
    return results


@pytest.mark.parametrize(
    ("is_affected", "change"),
    [
        (lambda clip: clip.text == "wordj", {"words": []}),
        (lambda clip: clip.text == "wordj", {"best_word": "worda"}),
        (lambda clip: clip.speaker == "s1" and clip.text in KEYWORDS, {"words": []}),
        (lambda clip: clip.text == "other" and not clip.synthetic, {"words": ["worda"]}),
        (lambda clip: clip.text == "other" and clip.synthetic, {"words": ["worda"]}),
        (lambda clip: clip.synthetic, {"words": []}),
        (lambda clip: clip.text == "talk", {"words": ["worda"] * 3}),
    ],
)
def test_worsening_any_keyword_figure_prevents_ship(is_affected, change):
    results = create_keyword_results()
    assert decide_verdict(keyword_report.build_gates(results))[0] == "ship"
    results.detections |= {
        clip: each._replace(**change) for clip, each in results.detections.items() if is_affected(clip)
    }
    assert decide_verdict(keyword_report.build_gates(results))[0] == "do not ship"


def test_untested_keywords_are_named():
    decision, reasons = decide_verdict(keyword_report.build_gates(create_keyword_results(KEYWORDS[:1])))
    assert decision == "not enough evidence"
    assert "'wordb'" in reasons[0] and "'worda'" not in reasons[0]


@pytest.mark.parametrize(
    ("index", "worse"), [(0, Estimate(9, 5, 13)), (1, Estimate(90, 75, 99)), (2, Estimate(9, 5, 13))]
)
def test_worsening_any_image_figure_prevents_ship(index, worse):
    estimates = [Estimate(-20, -30, -10), Estimate(0, 0, 11), Estimate(80, 70, 90)]
    assert decide_verdict(image_report.build_gates(*estimates, 15))[0] == "ship"
    assert decide_verdict(image_report.build_gates(*estimates, 5))[0] == "not enough evidence"
    estimates[index] = worse
    assert decide_verdict(image_report.build_gates(*estimates, 15))[0] == "do not ship"
