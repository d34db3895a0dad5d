"""Loading of the built-in prompts and the operator's overrides."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

import prompts
from agent.audio.dtmf import generate_beep
from agent.audio.echo import EchoReference
from agent.audio.features import HOP_LENGTH, FloatArray
from agent.audio.files import list_audio_files, read_audio
from agent.audio.pcm import SILENT_FRAME, split_frames
from agent.errors import InputError
from agent.settings import Settings, parse_language_code

BUILTIN_DIRECTORY = Path(prompts.__file__).parent
URDU, ENGLISH = "ur", "en"
TARGET_LEVEL_DB = -20
_MAX_PAUSE_FRAMES = 18
_GAP_FRAMES = [SILENT_FRAME] * 2  # between two prompts


def normalise_prompt(audio: FloatArray) -> FloatArray:
    """Return `audio` trimmed, with long pauses shortened, normalised to TARGET_LEVEL_DB."""
    frames = np.pad(audio, (0, -len(audio) % HOP_LENGTH)).reshape(-1, HOP_LENGTH)
    power = np.square(frames).mean(axis=1)
    is_active = power > power.max() * 10 ** (-36 / 10)
    mask = (
        np.convolve(is_active, np.ones(_MAX_PAUSE_FRAMES + 1))[_MAX_PAUSE_FRAMES // 2 :][
            : len(frames)
        ]
        > 0
    )
    first, last = np.flatnonzero(is_active)[[0, -1]]
    mask[: max(0, first - 1)] = mask[last + 3 :] = False
    gain = min(
        10 ** (TARGET_LEVEL_DB / 20) / np.sqrt(power[is_active].mean()), 0.9 / np.abs(audio).max()
    )
    return np.asarray(frames[mask].ravel() * gain, np.float32)


class PromptSet:
    """The prompts of one language. Missing prompts fall back to Urdu."""

    def __init__(
        self,
        words: Sequence[str],
        custom: Path | None = None,
        language: str = URDU,
        fallback: PromptSet | None = None,
    ) -> None:
        builtin = BUILTIN_DIRECTORY / "audio" / ("" if language == URDU else language)
        loaded = (
            {p.stem: read_audio(p) for p in list_audio_files(builtin)} if builtin.is_dir() else {}
        )
        word_prompts = [f"word_{word}" for word in words]
        overrides = (
            _load_overrides(custom, {*loaded, *word_prompts, *(fallback.audio if fallback else ())})
            if custom
            else {}
        )
        loaded |= overrides
        for name in word_prompts:
            if name in loaded:
                loaded[name] = np.concatenate([loaded[name], generate_beep()])
            elif not fallback:
                raise InputError(f"setting words: prompts_dir needs a recording named {name}.wav")
        self.audio: dict[str, FloatArray] = (fallback.audio if fallback else {}) | loaded
        self.custom, self.missing_names = set(overrides), self.audio.keys() - loaded.keys()
        self.echo_references = {word: EchoReference(self.audio[f"word_{word}"]) for word in words}
        self.frames = {name: split_frames(audio) for name, audio in self.audio.items()}
        digest = hashlib.sha256(b"".join(self.frames["consent"])).hexdigest()[:8]
        self.consent_version: str = (
            f"{URDU if 'consent' in self.missing_names else language}:{digest}"
        )


class PromptCatalogue:
    """A PromptSet for each built-in language and each subdirectory of `prompts_dir`."""

    def __init__(
        self, words: Sequence[str], root: Path | None = None, required: Iterable[str] = ()
    ) -> None:
        directories: dict[str, Path] = {}
        self.ignored_directories: list[str] = []  # names that are not language codes
        for directory in (
            sorted(p for p in root.iterdir() if p.is_dir()) if root and root.is_dir() else ()
        ):
            try:
                code = parse_language_code(directory.name)
            except ValueError:
                self.ignored_directories.append(directory.name)
                continue
            if directories.setdefault(code, directory) != directory:
                raise InputError(
                    f"{directories[code]} and {directory.name} are the same language: remove one"
                )
        if URDU in directories and root and list_audio_files(root):
            raise InputError(
                f"{root} and its subdirectory {directories[URDU].name} are both Urdu: keep one"
            )
        urdu = PromptSet(words, directories.get(URDU, root))
        others = sorted({ENGLISH, *directories} - {URDU})
        self.prompt_sets = {URDU: urdu} | {
            c: PromptSet(words, directories.get(c), c, urdu) for c in others
        }
        for code in {*required} - self.prompt_sets.keys():
            raise InputError(f"language {code} needs a directory of that name in prompts_dir")

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        required = [*settings.languages, *settings.dialled_languages.values()]
        return cls(settings.words, settings.prompts_dir, required)

    def get_frames(self, language: str, names: Sequence[str]) -> list[bytes]:
        """Return the PCM frames of `names`. A prefix (`en/language_2`) overrides `language`."""
        parts = (name.rpartition("/") for name in names)
        sequences = (self.prompt_sets[prefix or language].frames[name] for prefix, _, name in parts)
        return [frame for sequence in sequences for frame in _GAP_FRAMES + sequence][
            len(_GAP_FRAMES) :
        ]


def _load_overrides(directory: Path, names: set[str]) -> dict[str, FloatArray]:
    names_by_path = {
        path: re.sub("[- ]", "_", path.stem.strip().lower()) for path in list_audio_files(directory)
    }
    paths: dict[str, Path] = {}
    for path, name in names_by_path.items():
        if name in names:
            if paths.setdefault(name, path) != path:
                raise InputError(f"{paths[name]} and {path.name} are the same prompt: remove one")
        # A near match is a typo only if the prompt that it resembles has no file.
        elif matches := difflib.get_close_matches(name, names - {*names_by_path.values()}, 1, 0.85):
            raise InputError(f"{path} is not a prompt's name: did you mean {matches[0]}?")
    return {name: normalise_prompt(read_audio(path)) for name, path in paths.items()}
