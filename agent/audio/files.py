"""Decoding of audio files with FFmpeg, and of directories of `<word>_<index>.<ext>` files."""

import io
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import soxr

from agent.audio.features import (
    HOP_LENGTH,
    SAMPLE_RATE,
    FloatArray,
    compute_levels_db,
    compute_log_mel,
)
from agent.audio.utterance import MAX_UTTERANCE_MS
from agent.errors import InputError
from agent.policy.decision import Reason

MAX_SAMPLE_COUNT = 24_000_000  # in all channels: 60 s of stereo at 192 kHz is 23 million
HEADERLESS_FORMATS = {".ulaw": "mulaw", ".alaw": "alaw", ".sln": "s16le", ".gsm": "gsm"}
# FFmpeg also has playlist formats, which would open other files.
_CONTAINER_FORMATS = "wav,w64,flac,ogg,aiff,au,nistsphere,caf,mp3,aac,amr,mov,matroska"
# By default FFmpeg searches 16-bit WAV data for another codec, at eight times the cost of decoding.
_CONTAINER_OPTIONS = {"format_whitelist": _CONTAINER_FORMATS, "max_probe_packets": "1"}
_MIN_DECODED_RATIO = 0.9  # of the declared length, which includes a codec's padding
_RIFF_TOLERANCE_BYTES = 128  # some recorders count their header twice
# A recorder that cannot seek back to its header declares a placeholder of at least this.
_PLACEHOLDER_DURATION_S, _PLACEHOLDER_BYTES = 3600, 0x7FFF0000


@dataclass(frozen=True)
class MemoryFile:
    """An audio file that is not on disk. `label` replaces the path in error messages."""

    label: str
    suffix: str
    data: bytes

    def __str__(self) -> str:
        return self.label


type AudioFile = Path | MemoryFile


def _open_file(path: AudioFile) -> BinaryIO:
    return path.open("rb") if isinstance(path, Path) else io.BytesIO(path.data)


def decode_audio(path: AudioFile, max_duration_s: int) -> tuple[FloatArray, int]:
    """Return the samples, shaped (samples, channels), and the sample rate, or raise InputError."""
    suffix = path.suffix.lower()
    try:
        with _open_file(path) as file:
            header = file.read(8)
            file.seek(0)
            raw_format = None if header[:4] == b"RIFF" else HEADERLESS_FORMATS.get(suffix)
            options = {"sample_rate": str(SAMPLE_RATE)} if raw_format else _CONTAINER_OPTIONS
            with av.open(file, "r", format=raw_format, container_options=options) as container:
                stream = next(iter(container.streams.audio), None)
                if not (stream and stream.cctx and (sample_rate := stream.cctx.rate)):
                    raise ValueError("it has no audio stream that can be decoded")
                samples = _decode_stream(path, container, stream, max_duration_s)
                if _is_truncated(container, stream, len(samples) / sample_rate, header):
                    raise InputError(f"{path} is cut off: it holds less audio than its header says")
                return samples, sample_rate
    except (av.FFmpegError, ValueError) as error:
        cause = error.strerror if isinstance(error, av.FFmpegError) else error
        if isinstance(error, av.error.PatchWelcomeError):  # as for AMR's silence frames
            cause = "convert it to WAV"
        raise InputError(f"{path} is cut off, damaged or in an unknown coding: {cause}") from None


def _decode_stream(
    path: AudioFile,
    container: av.container.InputContainer,
    stream: av.AudioStream,
    max_duration_s: int,
) -> FloatArray:
    """Invalid data may follow the audio, as tags and padding do, but may not interrupt it."""
    if stream.cctx.name == "g726":
        raise ValueError("recorders differ in the bit order of G.721 and G.726: convert it to PCM")
    converter, sample_rate = av.AudioResampler("flt"), stream.cctx.rate
    pcm, channel_count, decode_error = bytearray(), 1, None
    for packet in container.demux(stream):
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError as error:
            decode_error, frames = error, []
        for frame in frames:
            if decode_error:
                raise decode_error
            channel_count = frame.layout.nb_channels
            pcm += b"".join(part.to_ndarray().tobytes() for part in converter.resample(frame))
            if len(pcm) // 4 > max_duration_s * sample_rate * channel_count:
                raise InputError(f"{path} is too long: the limit is {max_duration_s} s")
            if len(pcm) // 4 > MAX_SAMPLE_COUNT:
                raise InputError(
                    f"{path} has over {MAX_SAMPLE_COUNT:,} samples: "
                    "save it with fewer channels or at a lower sample rate"
                )
    return np.frombuffer(pcm, np.float32).reshape(-1, channel_count)


def _is_truncated(
    container: av.container.InputContainer, stream: av.AudioStream, decoded_s: float, header: bytes
) -> bool:
    """Return whether the file is shorter than it declares, which is no error to FFmpeg."""
    file_size = container.size or 0
    if header.startswith(b"RIFF"):  # FFmpeg derives a WAV file's duration from its real size
        declared_bytes = int.from_bytes(header[4:], "little")
        return file_size + _RIFF_TOLERANCE_BYTES < declared_bytes < _PLACEHOLDER_BYTES
    time_base = float(stream.time_base or 0)
    declared_s = (stream.duration or 0) * time_base
    if not declared_s and len(container.streams) == 1:
        declared_s = (container.duration or 0) / av.time_base - (stream.start_time or 0) * time_base
    required_bytes = _MIN_DECODED_RATIO * declared_s * (stream.cctx.bit_rate or 0) / 8
    if container.format.name in ("mp3", "aac", "amr") and required_bytes <= file_size:
        return False  # the duration may be FFmpeg's estimate from the size and the bit rate
    return decoded_s < _MIN_DECODED_RATIO * declared_s < _PLACEHOLDER_DURATION_S


PREFERRED_SUFFIXES = {".wav", ".flac", ".mp3", ".opus", ".ogg", ".au", ".aiff", ".aif"}
_PHONE_SUFFIXES = {".m4a", ".aac", ".3gp", ".amr", ".webm"}
AUDIO_SUFFIXES = {*PREFERRED_SUFFIXES, *_PHONE_SUFFIXES, *HEADERLESS_FORMATS, ".wav49"}
MAX_FILE_S, MAX_FILE_MB = 60, 100
MAX_FILE_COUNT = 500
WORD_COUNT = 5
_FILENAME_PATTERN = re.compile(r"([^\W_]+)[_\- ]+(\d+)")
_LEAD_FRAMES = 150
_CANDIDATE_RATIO = 0.25  # a channel within 6 dB of the most variable one may contain the word


class NoUtteranceError(InputError):
    """The file decodes correctly, but is silent or too long for one word."""

    def __init__(self, message: str, reason: Reason) -> None:
        super().__init__(message)
        self.reason = reason


def list_audio_files(directory: Path) -> list[Path]:
    """Return the audio files in `directory`, omitting originals that have a preferred-format copy.

    Hidden files, such as macOS's `._a_1.wav`, are skipped.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    paths = sorted(
        path
        for path in directory.iterdir()
        if path.suffix.lower() in AUDIO_SUFFIXES
        and not path.name.startswith(".")
        and path.is_file()
    )
    preferred = {path for path in paths if path.suffix.lower() in PREFERRED_SUFFIXES}
    converted = {path.stem.lower() for path in preferred}
    return [path for path in paths if path in preferred or path.stem.lower() not in converted]


def read_audio(path: AudioFile, max_duration_s: int = MAX_FILE_S) -> FloatArray:
    """Return mono samples at 8 kHz, or raise InputError."""
    if not (size := path.stat().st_size if isinstance(path, Path) else len(path.data)):
        raise InputError(f"{path} is empty")
    if size > MAX_FILE_MB * 10**6:
        raise InputError(f"{path} is too long: the limit is {MAX_FILE_MB} MB")
    channels, sample_rate = decode_audio(path, max_duration_s)
    if len(channels) * SAMPLE_RATE < sample_rate:  # no sample would remain after resampling
        raise InputError(f"{path} is empty, or cut off before any audio")
    if sample_rate < SAMPLE_RATE:
        raise InputError(f"{path}: sample rate {sample_rate} Hz is below {SAMPLE_RATE} Hz")
    if not np.abs(channels).max() < 100:
        raise InputError(f"{path} is damaged: its samples are NaN or far above full scale")
    samples = channels[:, _select_speech_channel(path, channels, sample_rate)]
    samples = samples - samples.mean()
    if np.abs(samples).max() < 4e-4:
        raise NoUtteranceError(f"{path} is silent", Reason.NO_SPEECH)
    return (
        samples if sample_rate == SAMPLE_RATE else soxr.resample(samples, sample_rate, SAMPLE_RATE)
    )


def _select_speech_channel(path: AudioFile, channels: FloatArray, sample_rate: int) -> int:
    """Return the channel whose power varies most. The loudest may be hum; a downmix may cancel."""
    size, channel_count = SAMPLE_RATE // 10, channels.shape[1]
    if channel_count == 1:
        return 0
    deltas = np.diff(soxr.resample(channels, sample_rate, SAMPLE_RATE), axis=0)  # high-pass filter
    if len(deltas) < 3 * size:
        return int(channels.std(axis=0).argmax())
    power = deltas[: len(deltas) // size * size].reshape(-1, size, channel_count).var(axis=1)
    power_std = power.std(axis=0)
    best = int(power_std.argmax())
    for candidate in np.flatnonzero(power_std > max(_CANDIDATE_RATIO * power_std[best], 1e-8)):
        if np.corrcoef(power[:, best], power[:, candidate])[0, 1] < 0.5:
            raise InputError(f"{path} has a different sound on each channel: keep the speaker's")
    return best


def parse_word(stem: str) -> str | None:
    """Return the word of a name like `a_1`, or None."""
    match = _FILENAME_PATTERN.fullmatch(stem.strip())
    return match[1].lower() if match else None


def find_utterance_files(directory: Path) -> dict[str, list[Path]]:
    """Return the paths for each of the five words in `directory`, sorted by index."""
    by_word: dict[str, dict[int, Path]] = defaultdict(dict)
    for path in list_audio_files(directory):
        if match := _FILENAME_PATTERN.fullmatch(path.stem.strip()):
            existing = by_word[match[1].lower()].setdefault(int(match[2]), path)
            if existing != path:
                raise InputError(f"{existing} and {path.name} are the same utterance: remove one")
    if sum(map(len, by_word.values())) > MAX_FILE_COUNT:
        raise InputError(f"{directory} has more than {MAX_FILE_COUNT} utterances")
    if len(by_word) > WORD_COUNT and set("aeiou") < set(by_word):
        by_word = {word: by_word[word] for word in "aeiou"}  # ignore unrelated files
    if len(by_word) != WORD_COUNT:
        found_words = ", ".join(sorted(by_word)) or "none"
        raise InputError(
            f"{directory} needs utterances of {WORD_COUNT} words, in files named like "
            f"a_1.wav (found: {found_words})"
        )
    return {word: [files[n] for n in sorted(files)] for word, files in sorted(by_word.items())}


def read_utterance(path: AudioFile, max_duration_s: int = MAX_FILE_S) -> FloatArray:
    """Return one word's samples, with leading silence trimmed to within the onset timeout."""
    samples, max_frames = read_audio(path, max_duration_s), MAX_UTTERANCE_MS // 10
    if len(samples) <= max_frames * HOP_LENGTH:
        return samples
    power = np.convolve(
        10 ** (compute_levels_db(compute_log_mel(samples)) / 10), np.hanning(15), "same"
    )
    speech_frames = np.flatnonzero(power > max(power.max() / 30, 10 * np.quantile(power, 0.1)))
    peak_frames = np.flatnonzero(power > power.max() / 4)
    if max(len(speech_frames), int(np.ptp(peak_frames))) > max_frames:
        raise NoUtteranceError(
            f"{path} is too long: it must hold one word, of {MAX_UTTERANCE_MS // 1000} s at most",
            Reason.TOO_LONG,
        )
    return samples[max(0, int(peak_frames[0]) - _LEAD_FRAMES) * HOP_LENGTH :]


def read_utterances(directory: Path) -> dict[str, list[FloatArray]]:
    return {
        word: [read_utterance(path) for path in paths]
        for word, paths in find_utterance_files(directory).items()
    }
