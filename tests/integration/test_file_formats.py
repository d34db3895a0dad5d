"""Audio and settings files in the formats that users supply, including malformed ones."""

import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
import soundfile as sf
import soxr

from agent.audio.files import read_audio, read_utterances
from agent.audio.prompts import PromptSet
from agent.errors import InputError
from agent.service.enrolment import enrol_recordings
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.service.verification import verify_recordings
from agent.settings import Settings, load_settings
from agent.store.store import Store
from tests.support import (
    WORDS,
    enrol_speaker,
    find_program,
    generate_noise,
    get_prompts,
    load_audio,
    write_audio,
)

WORD_SAMPLES = load_audio("man")["a"][0]
AUDIO_FORMATS = {
    "8-bit": ("wav", "PCM_U8", 8000),
    "24-bit": ("wav", "PCM_24", 48000),
    "32-bit": ("wav", "PCM_32", 16000),
    "float": ("wav", "FLOAT", 44100),
    "a-law": ("wav", "ALAW", 8000),
    "u-law": ("wav", "ULAW", 8000),
    "gsm": ("WAV", "GSM610", 8000),
    "flac": ("flac", "PCM_16", 22050),
    "mp3": ("Mp3", "MPEG_LAYER_III", 44100),
    "small mp3": ("mp3", "MPEG_LAYER_III", 8000),
    "opus": ("opus", "OPUS", 48000),
    "left": ("wav", "PCM_16", 11025),
    "right": ("wav", "PCM_16", 16000),
    "beside a louder hum": ("wav", "PCM_16", 8000),
    "out of phase": ("wav", "PCM_16", 8000),
}


def write_in_format(path, samples, format_name):
    suffix, subtype, sample_rate = AUDIO_FORMATS[format_name]
    audio = soxr.resample(np.pad(samples, 2400), 8000, sample_rate)
    noise = generate_noise(20, -60)[: len(audio)]
    channels = {"left": [audio, noise], "right": [noise, audio], "out of phase": [audio, -audio]}
    channels["beside a louder hum"] = [0.3 * np.sin(0.047 * np.arange(len(audio))), audio]
    path = path.with_suffix(f".{suffix}")
    sf.write(
        path,
        np.stack(channels.get(format_name, [audio]), 1),
        sample_rate,
        subtype,
        format="OGG" if format_name == "opus" else suffix,
    )
    return path


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = ModelRepository(Store(Settings(data_dir=tmp_path_factory.mktemp("files"))))
    enrol_speaker(repository, "1234")
    return repository


@pytest.mark.parametrize("format_name", AUDIO_FORMATS)
@pytest.mark.parametrize(("speaker", "outcome"), [("man", "accept"), ("other-man", "reject")])
def test_decision_is_independent_of_audio_format(
    repository, tmp_path, format_name, speaker, outcome
):
    for word, recordings in load_audio(speaker, 6, 7).items():
        for index, samples in enumerate(recordings, 9):
            write_in_format(tmp_path / f"{word.upper()}_{index:02}", samples, format_name)
    for unrelated_name in ("Thumbs.db", "notes.txt", "._a_9.wav", "whole call.wav", "copy_1.wav"):
        (tmp_path / unrelated_name).write_text("not a take")
    assert (
        verify_recordings(repository, "test", "1234", read_utterances(tmp_path)).outcome == outcome
    )


@pytest.mark.parametrize("format_name", ["24-bit", "a-law", "gsm", "flac", "mp3"])
@pytest.mark.parametrize("kept_ratio", [0.01, 0.6])
def test_truncated_file_error_names_file(tmp_path, format_name, kept_ratio):
    path = write_in_format(tmp_path / "a_1", np.tile(WORD_SAMPLES, 4), format_name)
    path.write_bytes(path.read_bytes()[: int(kept_ratio * path.stat().st_size)])
    with pytest.raises(InputError, match=r"a_1\.\w+ is .*cut off"):
        read_audio(path)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(0), "is empty"),
        (np.zeros(8000), "is silent"),
        (np.zeros(8000 * 3600, np.int16), "is too long"),
    ],
    ids=["empty", "silent", "an hour"],
)
def test_unusable_file_error_names_file_and_cause(tmp_path, samples, message):
    sf.write(tmp_path / "a_1.wav", samples, 8000, "ALAW")
    with pytest.raises(InputError, match=rf"a_1\.wav {message}"):
        read_audio(tmp_path / "a_1.wav")


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "opus", "au"])
def test_streamed_file_without_length_is_read(tmp_path, extension):
    sf.write(tmp_path / "in.wav", WORD_SAMPLES, 8000)
    command = [
        find_program("ffmpeg"),
        "-v",
        "error",
        "-i",
        tmp_path / "in.wav",
        "-f",
        extension,
        "-",
    ]
    (tmp_path / f"a_1.{extension}").write_bytes(subprocess.check_output(command))
    assert abs(len(read_audio(tmp_path / f"a_1.{extension}")) - len(WORD_SAMPLES)) < 2400


@pytest.mark.parametrize("declared_size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_with_a_placeholder_size_is_read_to_its_end(tmp_path, declared_size):
    sf.write(path := tmp_path / "a_1.wav", WORD_SAMPLES, 8000)
    expected, data = read_audio(path), bytearray(path.read_bytes())
    data[4:8] = data[40:44] = declared_size.to_bytes(4, "little")
    path.write_bytes(data)
    np.testing.assert_array_equal(read_audio(path), expected)


def compute_ogg_crc(page: bytes) -> int:
    crc = 0
    for byte in page:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return crc


def test_ogg_opus_without_an_end_of_stream_flag_is_read(tmp_path):
    path = write_in_format(tmp_path / "a_1", WORD_SAMPLES, "opus")
    expected, data = read_audio(path), bytearray(path.read_bytes())
    last_page = memoryview(data)[data.rindex(b"OggS") :]
    last_page[5], last_page[22:26] = 0, bytes(4)
    last_page[22:26] = compute_ogg_crc(last_page).to_bytes(4, "little")
    path.write_bytes(data)
    np.testing.assert_allclose(read_audio(path)[: len(expected)], expected, atol=1e-3)


@pytest.mark.parametrize("format_name", ["8-bit", "24-bit", "float", "a-law", "u-law", "flac"])
def test_wav_and_flac_samples_equal_those_of_libsndfile(tmp_path, format_name):
    samples, sample_rate = sf.read(
        path := write_in_format(tmp_path / "a_1", WORD_SAMPLES, format_name), dtype="float32"
    )
    np.testing.assert_array_equal(
        read_audio(path), soxr.resample(samples - samples.mean(), sample_rate, 8000)
    )


def test_file_shorter_than_one_output_sample_is_empty(tmp_path):
    sf.write(tmp_path / "a_1.wav", [0.5, -0.5], 48000)
    with pytest.raises(InputError, match="is empty"):
        read_audio(tmp_path / "a_1.wav")


def test_g721_is_refused_because_its_bit_order_is_ambiguous(tmp_path):
    sf.write(tmp_path / "a_1.wav", WORD_SAMPLES, 8000, "G721_32")
    with pytest.raises(InputError, match="bit order"):
        read_audio(tmp_path / "a_1.wav")


def test_decoding_stops_at_the_sample_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("agent.audio.files.MAX_SAMPLE_COUNT", 100_000)
    sf.write(tmp_path / "a_1.flac", np.zeros((384_000, 8), np.int16), 384_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over 100,000 samples"):
            read_audio(tmp_path / "a_1.flac")
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


FFMPEG_OPTIONS = {
    "mp3": "-ar 44100 -q:a 4",
    "MP3": "-ar 44100 -q:a 4 -write_xing 0",  # Variable bit rate, with no length header.
    "m4a": "-ar 44100 -movflags faststart",
    "aac": "-ar 16000",
    "webm": "-c:a libopus",
    "opus": "-b:a 16k -application voip",
    "WAV": "-c:a gsm_ms",
    "Wav": "-c:a g722 -ar 16000",
    "wav49": "-c:a gsm_ms -f wav",
    "gsm": "-f gsm",
    "ulaw": "-f mulaw",
    "alaw": "-f alaw",
    "sln": "-f s16le",
}


def encode_with_ffmpeg(directory, recordings, suffix):
    """Encode `recordings` with the ffmpeg command, independently of the decoder under test."""
    inputs, outputs = [], []
    for index, (name, samples) in enumerate(recordings.items()):
        sf.write(directory / f".{name}.wav", samples, 8000)
        inputs += ["-i", directory / f".{name}.wav"]
        outputs += [
            "-map",
            str(index),
            *FFMPEG_OPTIONS[suffix].split(),
            directory / f"{name}.{suffix}",
        ]
    subprocess.run([find_program("ffmpeg"), "-v", "error", *inputs, *outputs], check=True)


@pytest.mark.parametrize("suffix", FFMPEG_OPTIONS)
def test_decision_is_independent_of_encoder(repository, tmp_path, suffix):
    enrol_speaker(repository, "2222", "vowels/v03", replace=True)
    recordings = load_audio("vowels/v03", 6, 7)
    samples_by_name = {
        f"{w}_{n}": np.pad(t, 2400) for w in recordings for n, t in enumerate(recordings[w], 1)
    }
    encode_with_ffmpeg(tmp_path, samples_by_name, suffix)
    decisions = [
        verify_recordings(repository, "test", i, read_utterances(tmp_path))
        for i in ("2222", "1234")
    ]
    assert [decision.reason for decision in decisions] == ["voice_match", "voice_mismatch"]


def test_g722_in_wav_is_read(tmp_path):
    encode_with_ffmpeg(tmp_path, {"a_1": WORD_SAMPLES}, "Wav")
    samples = read_audio(tmp_path / "a_1.Wav")
    assert (len(samples), samples.std()) == pytest.approx(
        (len(WORD_SAMPLES), WORD_SAMPLES.std()), rel=0.05
    )


@pytest.mark.parametrize(
    "leading_audio", [generate_noise(0.3, -10), np.zeros(2400)], ids=["loud", "silent"]
)
def test_mp3_without_length_header_is_read_fully(tmp_path, leading_audio):
    """A length estimated from the first frame's size would be far too short or too long."""
    samples = np.concatenate([leading_audio, np.zeros(16000), WORD_SAMPLES])
    encode_with_ffmpeg(tmp_path, {"a_1": samples}, "MP3")
    assert 0 <= len(read_audio(tmp_path / "a_1.MP3")) - len(samples) < 800


@pytest.mark.parametrize("tail", [b"\0", bytes(700), b"TAG\xe9".ljust(128), b"APETAGEX".ljust(900)])
def test_trailing_mp3_tags_and_padding_are_ignored(tmp_path, tail):
    path = write_in_format(tmp_path / "a_1", WORD_SAMPLES, "small mp3")
    expected = read_audio(path)
    path.write_bytes(path.read_bytes() + tail)
    np.testing.assert_allclose(read_audio(path)[:6000], expected[:6000], atol=1e-4)


@pytest.mark.parametrize(
    ("extension", "wrong_extension"),
    [("MP3", "wav"), ("m4a", "wav"), ("WAV", "gsm"), ("opus", "mp3")],
)
def test_format_is_detected_despite_wrong_extension(tmp_path, extension, wrong_extension):
    encode_with_ffmpeg(
        tmp_path,
        {"a_1": np.concatenate([generate_noise(0.3, -10), np.zeros(8000), WORD_SAMPLES])},
        extension,
    )
    expected = read_audio(tmp_path / f"a_1.{extension}")
    renamed_path = (tmp_path / f"a_1.{extension}").rename(tmp_path / f"a_1.{wrong_extension}")
    np.testing.assert_array_equal(read_audio(renamed_path), expected)


@pytest.mark.parametrize("extension", ["m4a", "webm", "mp3"])
def test_truncation_at_any_offset_is_reported(tmp_path, extension):
    encode_with_ffmpeg(tmp_path, {"a_1": np.tile(WORD_SAMPLES, 4)}, extension)
    data = (path := tmp_path / f"a_1.{extension}").read_bytes()
    for size in range(1, int(0.8 * len(data)), 199):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=r"a_1\.\w+ is .*cut off"):
            read_audio(path)


def test_source_of_converted_file_is_ignored(tmp_path):
    directory = write_audio(tmp_path / "takes", load_audio("man", 1, 1))
    (directory / "A_1.m4a").write_text("never opened")
    assert len(read_utterances(directory)["a"]) == 1
    (directory / "a_1.wav").unlink()
    with pytest.raises(InputError, match=r"A_1\.m4a is cut off, damaged"):
        read_utterances(directory)


def test_playlist_with_audio_extension_is_rejected(tmp_path):
    sf.write(tmp_path / "other.wav", WORD_SAMPLES, 8000)
    (tmp_path / "a_1.m4a").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(InputError, match=r"a_1\.m4a"):
        read_audio(tmp_path / "a_1.m4a")


def test_stereo_file_with_distinct_channels_is_rejected(tmp_path):
    left_channel, right_channel = np.pad(WORD_SAMPLES, (0, 8000)), np.pad(WORD_SAMPLES, (8000, 0))
    sf.write(tmp_path / "a_1.wav", np.stack([left_channel, 0.8 * right_channel], 1), 8000)
    with pytest.raises(InputError, match="different sound on each channel"):
        read_audio(tmp_path / "a_1.wav")


def test_missing_word_or_duplicate_utterance_is_reported(tmp_path):
    directory = write_audio(tmp_path / "takes", load_audio("man", 1, 1))
    shutil.copy(directory / "a_1.wav", directory / "A_01.WAV")
    with pytest.raises(InputError, match="are the same utterance"):
        read_utterances(directory)
    (directory / "A_01.WAV").unlink()
    (directory / "u_1.wav").unlink()
    with pytest.raises(InputError, match=r"found: a, e, i, o\)"):
        read_utterances(directory)


def test_custom_prompts_override_defaults_and_are_normalised(tmp_path):
    write_in_format(tmp_path / "Greeting", WORD_SAMPLES / 10, "opus")
    (tmp_path / "notes.txt").write_text("recorded on Monday")
    write_in_format(tmp_path / "Greeting 2", WORD_SAMPLES[:800], "flac")
    prompt_audio = PromptSet(WORDS, tmp_path).audio
    assert abs(len(prompt_audio["greeting"]) - len(WORD_SAMPLES)) < 800
    assert 0.07 < prompt_audio["greeting"].std() < 0.11
    np.testing.assert_array_equal(prompt_audio["accept"], get_prompts().audio["accept"])
    write_in_format(tmp_path / "greting_known", WORD_SAMPLES, "flac")
    with pytest.raises(InputError, match="did you mean greeting_known"):
        PromptSet(WORDS, tmp_path)


def test_every_prompt_has_text_and_normalised_level():
    import tomllib

    from agent.audio.prompts import BUILTIN_DIRECTORY

    script = tomllib.loads((BUILTIN_DIRECTORY / "prompts.toml").read_text("utf-8"))
    assert set(script) == set(get_prompts().audio)
    assert all({"urdu", "english", "phonemes"} <= set(prompt) for prompt in script.values())
    assert all(0.075 < audio.std() < 0.11 for audio in get_prompts().audio.values())


def test_settings_precedence_is_flags_then_environment_then_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pehchan.toml").write_text(
        '\ufefflines = 8\r\nEngine = "Paper"\r\nkeep_days = 9\r\ntrunks = ["10.0.0.0/8"]'
    )
    monkeypatch.setenv("PEHCHAN_LINES", "12")
    monkeypatch.setenv("PEHCHAN_KEEP_DAYS", "30")
    monkeypatch.setenv("PEHCHAN_SERVICE_HOST", "set by Kubernetes")
    settings = load_settings(lines=16, engine=None)
    assert (settings.lines, settings.keep_days, settings.engine, len(settings.trunks)) == (
        16,
        30,
        "paper",
        1,
    )


@pytest.mark.parametrize(
    ("toml", "variables", "message"),
    [
        ("alowed_hosts = []", {}, "'alowed_hosts': did you mean allowed_hosts"),
        ("", {"PEHCHAN_REDIS_ULR": "x"}, "did you mean PEHCHAN_REDIS_URL"),
        ("", {"PEHCHAN_FALSE_ACCEPT_RATE": "0.1"}, "false_accept_rate"),
        ('on_accept = "sip:a@b>\\r\\nX: y"', {}, "on_accept"),
        ("lines = ", {}, "not TOML"),
        pytest.param("words = " + "[" * 5000 + "]" * 5000, {}, "nested too deeply", id="arrays"),
        pytest.param("words" + ".a" * 5000 + " = 1", {}, "nested too deeply", id="tables"),
        pytest.param("#" * 1_000_001, {}, "over the limit of 1 MB", id="size"),
        ('prompts_dir = ""', {}, "prompts_dir: the path is empty"),
        ('data_dir = " "', {}, "data_dir: the path is empty"),
        ('key_file = "~no-such-user/key"', {}, "key_file: .* unknown user"),
        ('key_file = "a\\u0000"', {}, "key_file: .* NUL"),
    ],
)
def test_invalid_setting_error_names_setting(tmp_path, monkeypatch, toml, variables, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pehchan.toml").write_text(toml)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        load_settings()


def test_human_agent_target_falls_back_to_unsure_then_reject():
    transfer_targets = {
        "on_reject": "sip:no@desk",
        "on_unsure": "sip:maybe@desk",
        "on_person": "sip:p@desk",
    }
    agent_targets = [
        Settings(**dict([*transfer_targets.items()][:count])).agent_uri for count in range(4)
    ]
    assert agent_targets == [None, *transfer_targets.values()]


@pytest.mark.parametrize("gap_s", [0, 4])
def test_overlong_recording_error_names_file(tmp_path, gap_s):
    audio_by_word = load_audio("man", 6, 6)
    words = [np.pad(recordings[0], (0, 8000 * gap_s)) for recordings in audio_by_word.values()]
    directory = write_audio(
        tmp_path / "call", audio_by_word | {"a": [np.resize(np.concatenate(words), 176000)]}
    )
    with pytest.raises(InputError, match=r"a_1\.wav is too long: it must hold one word"):
        read_utterances(directory)


def test_word_after_long_leading_silence_is_detected(repository, tmp_path):
    delayed_audio = {
        w: [generate_noise(22, -60) + np.pad(t[0], (80000, 96000 - len(t[0])))]
        for w, t in load_audio("man", 6).items()
    }
    recordings = read_utterances(write_audio(tmp_path / "call", delayed_audio))
    assert verify_recordings(repository, "test", "1234", recordings).outcome == "accept"


def test_files_of_unconfigured_words_do_not_replace_voiceprint(repository):
    other_words = {
        str(n): recordings for n, recordings in enumerate(load_audio("woman", 1, 5).values(), 1)
    }
    with pytest.raises(InputError, match="asks for the words a, e, i, o, u, but the files hold 1"):
        enrol_recordings(
            repository, "test", Invitation("1234", any_phone=True), other_words, should_replace=True
        )
    assert verify_recordings(repository, "test", "1234", load_audio("man", 6)).outcome == "accept"
