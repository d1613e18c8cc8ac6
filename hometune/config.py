"""The settings of each command, as parsed from its flags."""

from dataclasses import dataclass
from pathlib import Path

from hometune.common import Settings


@dataclass(frozen=True)
class Config(Settings):
    data: tuple[Path, ...] = ()
    check: bool = False
    skip_bad: bool = False
    compare: bool = False
    use: tuple[str, ...] = ()


@dataclass(frozen=True)
class AudioConfig(Config):
    test_data: tuple[Path, ...] = ()
    keep_data: tuple[Path, ...] = ()
    language: str = "en"


@dataclass(frozen=True)
class KeywordConfig(AudioConfig):
    words: tuple[str, ...] = ()
    wake: str = ""
    reject: tuple[str, ...] = ()
    background: tuple[Path, ...] = ()
    small: bool = False
    threshold: float | None = None
    mic: bool = False
    json: bool = False


@dataclass(frozen=True)
class SpeechConfig(AudioConfig):
    names: tuple[Path, ...] = ()
    format: str = "txt"

    @property
    def trains_baselines(self) -> bool:
        return self.compare or not (self.names or self.data)


@dataclass(frozen=True)
class ParakeetConfig(SpeechConfig):
    language: str = ""  # by default en with --names, and otherwise ru
    previous: str | None = None
    study: str | None = None
    layers: str | None = None
    full: bool = False


@dataclass(frozen=True)
class EvaluationConfig(SpeechConfig):
    models: tuple[str, ...] = ()
    language: str = ""  # by default, the one saved with the models


@dataclass(frozen=True)
class RecordConfig:
    names: tuple[Path, ...] = ()
    words: tuple[str, ...] = ()
    phrases: tuple[Path, ...] = ()
    speakers: str = "4"
    language: str = "en"
    model: str = ""
    out: Path | None = None
    no_serve: bool = False
