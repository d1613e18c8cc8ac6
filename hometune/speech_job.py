"""The inputs that the Whisper and Parakeet commands share: names and recordings."""

from collections.abc import Callable

from hometune import common
from hometune.common import InputError, Table
from hometune.config import SpeechConfig
from hometune.data import inflection, name_dataset, synthesis
from hometune.data.names import Name, read_names
from hometune.data.recordings import Constraints, read_recordings, summarize_recordings


class SpeechJob:
    def __init__(
        self,
        config: SpeechConfig,
        max_seconds: float,
        find_text_problem: Callable[[str], str | None],
        default_names: list[Name],
    ) -> None:
        self.config, self.device = config, common.select_device(config.device)
        self.names = read_names(config.names, config.language) if config.names else default_names
        self.name_texts = [name.text for name in self.names]
        self.name_forms = [form for text in self.name_texts for form in inflection.list_forms(text)]
        if problems := [
            f"--names: {text!r}: {reason}" for text in self.name_texts if (reason := find_text_problem(text))
        ]:
            raise InputError("\n".join(problems))
        if self.names or not config.data:
            synthesis.check_language(config.language)
        self.recordings = read_recordings(config, Constraints(max_seconds, find_text_problem, self.name_texts))

    def measure_speech(self, stride: int = 1) -> tuple[float, float, float]:
        """Return the approximate seconds of synthetic speech, of training recordings in all folds, and of tests."""
        train = sum(clip.seconds for splits in self.recordings.folds for clip in splits.train)
        test = sum(c.seconds for name, clips in self.recordings.get_sets().items() if name != "train" for c in clips)
        return name_dataset.estimate_seconds(len(self.names), self.config.quick, stride), train, test

    def preview_names(self) -> Table:
        default_directory = common.RUNS_DIRECTORY / f"check-{common.compute_hash(self.names)[:12]}"
        directory, voice = (
            self.config.out or default_directory,
            name_dataset.select_voices(self.config.language, True).train[0],
        )
        paths = synthesis.save_previews({n.text: n.sounds_like or n.text for n in self.names}, voice, directory)
        rows = [[name.text, name.sounds_like, path.name] for name, path in zip(self.names, paths, strict=True)]
        note = f"The clips are in {paths[0].parent}. If one sounds wrong, write its line as 'Name = sounds like'."
        return Table("Names", ["name", "sounds like", "clip"], rows, [note])

    def summarize_inputs(self) -> tuple[list[Table], list[str]]:
        previews = [self.preview_names()] if self.names else []
        return [*previews, *summarize_recordings(self.recordings, lists_speakers=True)], self.recordings.notes
