"""Render the prompts, or the demo's synthetic voices, with Kokoro (Apache-2.0).

    python -m prompts.render KOKORO_VOICES [--english] [NAME ...]
    python -m prompts.render KOKORO_VOICES --voices

KOKORO_VOICES is the `voices` directory of the npm package kokoro-js. Needs huggingface_hub, and for
English espeak-ng.
"""

import argparse
import json
import re
import subprocess
import tomllib
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import soundfile as sf
import soxr
from huggingface_hub import hf_hub_download

from agent.audio.features import SAMPLE_RATE, FloatArray
from agent.audio.fingerprint import Fingerprint, compute_fingerprint, compute_similarity
from agent.audio.prompts import normalise_prompt
from agent.recognition.engines.base import open_session
from agent.recognition.replay_detection import search_references

PROMPTS_DIRECTORY = Path(__file__).parent
MODEL_ID = "onnx-community/Kokoro-82M-v1.0-ONNX"
PROMPT_VOICE, ENGLISH_VOICE = "hf_alpha", "af_heart"
DEMO_VOICES = {"woman": "hf_beta", "man": "hm_omega", "other-man": "am_onyx"}
DEMO_UTTERANCE_COUNT = 9
FADE_SAMPLES = 320


def load_prompt_definitions() -> dict[str, dict[str, Any]]:
    return tomllib.loads((PROMPTS_DIRECTORY / "prompts.toml").read_text("utf-8"))


class Kokoro:
    def __init__(self, voices: Path) -> None:
        self._voices = voices
        self._session = open_session(hf_hub_download(MODEL_ID, "onnx/model.onnx"))
        tokenizer = Path(hf_hub_download(MODEL_ID, "tokenizer.json")).read_text("utf-8")
        self._tokens = json.loads(tokenizer)["model"]["vocab"]

    def synthesise_speech(
        self, phonemes: str, voice: str, speed: float, pitch: float = 1, style_offset: int = 0
    ) -> FloatArray:
        for composed, base in zip("ãẽĩõũ", "aeiou", strict=True):
            phonemes = phonemes.replace(composed, base + "\N{COMBINING TILDE}")
        tokens = [self._tokens[phoneme] for phoneme in phonemes]
        styles = np.fromfile(self._voices / f"{voice}.bin", np.float32).reshape(-1, 1, 256)
        inputs = {
            "input_ids": np.array([[0, *tokens, 0]]),
            "style": styles[len(tokens) + style_offset],
            "speed": np.array([speed], np.float32),
        }
        return normalise_prompt(
            soxr.resample(self._session.run(None, inputs)[0][0], 24000 * pitch, SAMPLE_RATE)
        )


def phonemise_english(text: str) -> str:
    """Return the IPA for `text`, restoring the punctuation that espeak-ng drops, for pauses."""
    clauses = []
    for clause, punctuation in re.findall(r"([^.,;]+)([.,;]?)", text):
        command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", clause]
        clauses.append(subprocess.check_output(command, text=True).strip() + (punctuation or "."))
    return " ".join(clauses)


def _compute_replay_score(probe: Fingerprint, accepted: list[Fingerprint]) -> float:
    """Return a score that exceeds 1 if `probe` could be detected as a replay of `accepted`."""
    if not accepted:
        return 0
    fits = search_references(probe, accepted).align_references(range(len(accepted)))
    return float(
        max(
            compute_similarity(probe, accepted).max() / 0.18,
            (fits.correlation + fits.pitch_match).max() / 0.8,
        )
    )


def render_voices(kokoro: Kokoro) -> None:
    """Render the missing demo utterances, with random speed, pitch and style."""
    rng = np.random.default_rng(0)
    for (name, voice), word in product(DEMO_VOICES.items(), "aeiou"):
        (directory := PROMPTS_DIRECTORY / "voices" / name).mkdir(parents=True, exist_ok=True)
        paths = [directory / f"{word}_{n}.wav" for n in range(1, DEMO_UTTERANCE_COUNT + 1)]
        accepted = [
            compute_fingerprint(sf.read(path, dtype="float32")[0])
            for path in paths
            if path.exists()
        ]
        phonemes, max_score = load_prompt_definitions()[f"word_{word}"]["phonemes"].split()[-1], 1.0
        while missing := [path for path in paths if not path.exists()]:
            style = rng.uniform(0.8, 1.15), rng.uniform(0.98, 1.02), int(rng.integers(30))
            audio = kokoro.synthesise_speech(phonemes, voice, *style)
            if _compute_replay_score(compute_fingerprint(audio), accepted) > max_score:
                max_score += 0.02
                continue
            accepted.append(compute_fingerprint(audio))
            sf.write(missing[0], audio, SAMPLE_RATE, "ULAW")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kokoro_voices", type=Path)
    parser.add_argument("names", nargs="*", help="prompts to render (default: all)")
    parser.add_argument("--voices", action="store_true", help="render the demo's voices instead")
    parser.add_argument("--english", action="store_true", help="render them in English")
    args = parser.parse_intermixed_args()
    kokoro = Kokoro(args.kokoro_voices)
    if args.voices:
        render_voices(kokoro)
        return
    for name in args.names or load_prompt_definitions():
        prompt = load_prompt_definitions()[name]
        if args.english:
            audio = kokoro.synthesise_speech(
                phonemise_english(prompt["english"]), ENGLISH_VOICE, 0.95
            )
        else:
            audio = kokoro.synthesise_speech(
                prompt["phonemes"], PROMPT_VOICE, prompt.get("pace", 1)
            )
            if trim_samples := prompt.get("cut_ms", 0) * SAMPLE_RATE // 1000:
                audio = audio[:-trim_samples] * np.minimum(
                    1, np.arange(len(audio) - trim_samples)[::-1] / FADE_SAMPLES
                )
        (directory := PROMPTS_DIRECTORY / "audio" / ("en" if args.english else "")).mkdir(
            exist_ok=True
        )
        sf.write(directory / f"{name}.wav", audio, SAMPLE_RATE, "PCM_16")
        print(f"{name}: {len(audio) / SAMPLE_RATE:.2f} s, peak {np.abs(audio).max():.2f}")


if __name__ == "__main__":
    main()
