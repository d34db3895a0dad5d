"""Transcribe the rendered prompts back with Whisper, and measure the five words' formants.

    python -m prompts.check [--english] [NAME ...]

Needs torch, transformers, jiwer and praat-parselmouth.
"""

import re
import sys

import jiwer
import numpy as np
import parselmouth
import soundfile as sf
import soxr
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from agent.audio.features import SAMPLE_RATE, FloatArray
from prompts.render import PROMPTS_DIRECTORY, load_prompt_definitions

MODELS = {"urdu": "openai/whisper-small", "english": "openai/whisper-base"}


def normalise_text(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def format_formant_track(audio: FloatArray) -> str:
    """Return F1/F2 in Hz over the prompt's last 0.45 s, which contain the word."""
    sound = parselmouth.Sound(audio[-int(0.45 * SAMPLE_RATE) :].astype(float), SAMPLE_RATE)
    formants = sound.to_formant_burg(max_number_of_formants=3.5, maximum_formant=3800)
    return "  ".join(
        f"{formants.get_value_at_time(1, t):.0f}/{formants.get_value_at_time(2, t):.0f}"
        for t in np.arange(0.05, 0.41, 0.05)
    )


def main() -> None:
    language, directory = ("english", "audio/en") if "--english" in sys.argv else ("urdu", "audio")
    processor = WhisperProcessor.from_pretrained(MODELS[language])
    model = WhisperForConditionalGeneration.from_pretrained(MODELS[language])
    references, hypotheses = [], []
    for name in [arg for arg in sys.argv[1:] if arg != "--english"] or load_prompt_definitions():
        audio = sf.read(PROMPTS_DIRECTORY / directory / f"{name}.wav", dtype="float32")[0]
        wideband = soxr.resample(np.pad(audio, SAMPLE_RATE // 4), SAMPLE_RATE, 16000)
        features = processor(wideband, sampling_rate=16000, return_tensors="pt").input_features
        tokens = model.generate(features, language=language, task="transcribe", max_new_tokens=90)
        text = processor.batch_decode(tokens, skip_special_tokens=True)[0]
        references.append(normalise_text(load_prompt_definitions()[name][language]))
        hypotheses.append(normalise_text(text))
        print(f"{name}: {jiwer.cer(references[-1], hypotheses[-1]):.0%} {text}", flush=True)
        if name.startswith("word_"):
            print("   ", format_formant_track(audio))
    print(f"character error over all: {jiwer.cer(references, hypotheses):.1%}")


if __name__ == "__main__":
    main()
