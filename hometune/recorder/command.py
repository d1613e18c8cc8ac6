"""`hometune record`: write the recording page, serve it on loopback, and open it."""

import contextlib
import http.server
import re
import threading
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hometune import common, files, recognizers
from hometune.common import InputError, SynthesisRequest
from hometune.config import RecordConfig
from hometune.data import lexicon, name_dataset, synthesis
from hometune.data.names import read_names
from hometune.data.text import clean_text, read_text
from hometune.evaluation.html_report import fill_template
from hometune.keywords import dataset as keyword_dataset
from hometune.keywords import vocabulary
from hometune.recorder import plan
from hometune.recorder.plan import Prompt

MAX_SPEAKER_COUNT, MAX_PHRASE_COUNT, MAX_PHRASE_LENGTH = 12, 5000, 300
PAGE_MARKER = '<meta name="generator" content="hometune recorder">'


def parse_speakers(text: str) -> list[str]:
    """Return the speakers' names, which are empty if `text` is their number."""
    names = (
        [""] * min(int(text), 99) if text.isdecimal() else list(filter(None, map(clean_text, re.split("[,;]", text))))
    )
    if not 1 <= len(names) <= MAX_SPEAKER_COUNT:
        raise InputError(f"--speakers {text}: expected 1 to {MAX_SPEAKER_COUNT} speakers.")
    return names


def read_phrase_files(paths: Sequence[Path], language: str) -> list[str]:
    lines = (clean_text(line) for path in paths for line in read_text(path, language, 2_000_000).split("\n"))
    phrases = list(dict.fromkeys(line for line in lines if common.split_words(line) and not line.startswith("#")))
    if not 1 <= len(phrases) <= MAX_PHRASE_COUNT:
        raise InputError(f"--phrases has {len(phrases)} phrases; the limit is 1 to {MAX_PHRASE_COUNT:,}.")
    if too_long := [phrase for phrase in phrases if len(phrase) > MAX_PHRASE_LENGTH]:
        raise InputError(f"--phrases: {too_long[0][:40]!r}... is longer than {MAX_PHRASE_LENGTH} characters.")
    return phrases


def plan_prompts(config: RecordConfig, speaker_count: int) -> list[list[Prompt]]:
    language = config.language
    if config.names:
        return plan.plan_names(read_names(config.names, language), language, speaker_count)
    if config.phrases:
        return plan.plan_phrases(read_phrase_files(config.phrases, language), language, speaker_count)
    words = vocabulary.parse_words(config.words, language)
    hard, frequent = keyword_dataset.find_negatives(words, lexicon.load_words(language, min_length=3), language)
    return plan.plan_keywords(
        words, (text for pair in zip(hard, frequent, strict=False) for text in pair), language, speaker_count
    )


def sort_by_difficulty(plans: list[list[Prompt]], model_name: str, language: str) -> list[list[Prompt]]:
    """Order each plan by the model's word errors on two synthetic voices, the most first."""
    recognizer = recognizers.load_model(
        recognizers.load_processor(model_name, language=language), common.select_device()
    )
    prompts, voices = (
        list({prompt for prompts in plans for prompt in prompts}),
        name_dataset.select_voices(language, True).test[:2],
    )
    requests = [
        SynthesisRequest(p.text, voice, tts_text=p.tts_text, language=language) for p in prompts for voice in voices
    ]
    error_counts = dict.fromkeys((prompt.text for prompt in prompts), 0)
    for clip, hypothesis in recognizer.transcribe(synthesis.synthesize_clips(requests)).items():
        error_counts[clip.text] += common.count_word_errors(clip, hypothesis)[0]
    return [sorted(prompts, key=lambda prompt: -error_counts[prompt.text]) for prompts in plans]


def create_server(page: bytes, preferred_port: int) -> http.server.ThreadingHTTPServer:
    """A browser stores takes per port, so a plan always asks for the same one."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path != "/" or self.headers.get("Host", "").split(":")[0] not in ("127.0.0.1", "localhost"):
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, *_: Any) -> None:
            pass

    with contextlib.suppress(OSError):
        return http.server.ThreadingHTTPServer(("127.0.0.1", preferred_port), Handler)
    common.log(f"Port {preferred_port} is in use. Takes that were recorded there are not visible on another port.")
    return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)


def record(config: RecordConfig) -> None:
    speakers = parse_speakers(config.speakers)
    plans = plan_prompts(config, len(speakers))
    plans = sort_by_difficulty(plans, config.model, config.language) if config.model else plans
    plan_id = common.compute_hash(speakers, plans)[:12]
    path = config.out or Path(f"recorder-{plan_id}.html")
    if path.exists() and (path.is_dir() or PAGE_MARKER.encode() not in path.read_bytes()):
        raise InputError(f"{path} exists and is not a recording page. Choose another file for --out.")
    scripts = [
        {"speaker": name, "prompts": [p._asdict() for p in prompts]}
        for name, prompts in zip(speakers, plans, strict=True)
    ]
    data = {"id": plan_id, "language": config.language, "scripts": scripts}
    page = fill_template(Path(__file__).with_name("page.html"), data).encode()
    files.write_bytes(path, page)
    common.log(
        f"Wrote {path}: {len(plans)} scripts of up to {max(map(len, plans))} phrases. Give each speaker another."
    )
    if not config.no_serve:
        with create_server(page, 20_000 + int(plan_id, 16) % 10_000) as server, contextlib.suppress(KeyboardInterrupt):
            print(url := f"http://127.0.0.1:{server.server_port}/", flush=True)
            common.log("Press Ctrl-C when done, and give the saved archives as --data or --test-data.")
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
            server.serve_forever()
