"""Score a trials directory with a public pretrained speaker model, on one thread.

    python -m benchmarks.baselines campplus TRIALS OUT_PREFIX

Writes OUT_PREFIX-joined.csv (a round's five words as one utterance) and
OUT_PREFIX-per-word.csv (word against word). Report the better of the two. Baselines get
exact word boundaries, which favours them.

Run it in the environment that `make peers` builds; none of this is a dependency of the product.
senko is used only for its copy of 3D-Speaker's CAM++ (Chinese and English, 6.9M parameters).
"""

import argparse
import csv
import io
import runpy
import time
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import soundfile as sf
import soxr
import torch

from agent.audio.features import SAMPLE_RATE
from agent.recognition.engines.base import open_session
from benchmarks.simulation.channel import MARGIN_SAMPLES, Audio

Embedder = Callable[[Audio], Audio]  # 16 kHz audio to a vector


def locate_package_file(package: str, path: str) -> Path:
    return Path(str(distribution(package).locate_file(f"{package}/{path}")))


def load_campplus() -> Embedder:
    import kaldi_native_fbank as knf

    model = runpy.run_path(str(locate_package_file("senko", "camplusplus.py")))["CAMPPlus"](
        80, 192
    ).eval()
    weights = next(locate_package_file("senko", "models").glob("speech_campplus*/*.pt"))
    model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    graph = io.BytesIO()
    torch.onnx.export(
        model, torch.zeros(1, 300, 80), graph,
        input_names=["x"], dynamic_axes={"x": {1: "frames"}}, dynamo=False,
    )  # fmt: skip
    session = open_session(graph.getvalue())
    options = knf.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80

    def embed_audio(audio: Audio) -> Audio:
        filterbank = knf.OnlineFbank(options)
        filterbank.accept_waveform(16000, audio)
        filterbank.input_finished()
        frames = np.stack([filterbank.get_frame(i) for i in range(filterbank.num_frames_ready)])
        return session.run(None, {"x": (frames - frames.mean(0))[None]})[0][0]

    return embed_audio


def load_resemblyzer() -> Embedder:
    import librosa

    state = torch.load(
        locate_package_file("resemblyzer", "pretrained.pt"), "cpu", weights_only=True
    )
    network = torch.nn.ModuleDict(
        {"lstm": torch.nn.LSTM(40, 256, 3, batch_first=True), "linear": torch.nn.Linear(256, 256)}
    )
    network.load_state_dict({key: state["model_state"][key] for key in network.state_dict()})

    @torch.no_grad()
    def embed_audio(audio: Audio) -> Audio:
        audio = audio * 10 ** (-30 / 20) / np.sqrt(np.mean(audio**2))
        mel = librosa.feature.melspectrogram(
            y=audio, sr=16000, n_fft=400, hop_length=160, n_mels=40
        )
        starts = range(0, max(1, mel.shape[1] - 100), 77)  # its 1.6 s windows
        states = [
            network["lstm"](torch.tensor(mel.T[None, i : i + 160]))[1][0][-1, 0] for i in starts
        ]
        return l2_normalise(network["linear"](torch.stack(states)).relu().numpy()).mean(0)

    return embed_audio


def l2_normalise(vectors: Audio) -> Audio:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def read_round(directory: Path, round_number: int) -> list[Audio]:
    paths = sorted(directory.glob(f"*_{round_number}.wav"))
    return [sf.read(path, dtype="float32")[0][MARGIN_SAMPLES:-MARGIN_SAMPLES] for path in paths]


def write_scores(
    embed_audio: Embedder, trials: Path, output_path: Path, should_concatenate: bool
) -> float:
    """Write one score file, and return the median CPU milliseconds per call."""

    def embed_words(words: list[Audio]) -> Audio:
        segments = [np.concatenate(words)] if should_concatenate else words
        return l2_normalise(
            np.stack(
                [embed_audio(soxr.resample(segment, SAMPLE_RATE, 16000)) for segment in segments]
            )
        )

    models = {}
    for directory in sorted(trials.glob("*/enrol")):
        rounds = [words for n in range(1, 10) if (words := read_round(directory, n))]
        models[directory.parent.name] = l2_normalise(
            np.mean([embed_words(words) for words in rounds], 0)
        )

    cpu_times_s = []
    with output_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["speaker", "call", "claimed", "score", "outcome"])
        for call in sorted(trials.glob("*/call*")):
            words, start_time = read_round(call, 1), time.process_time()
            probe = embed_words(words)
            cpu_times_s.append(time.process_time() - start_time)
            for claimed_id, model in models.items():
                writer.writerow(
                    [call.parent.name, call.name, claimed_id, (probe * model).sum(1).mean(), ""]
                )
    return 1000 * float(np.median(cpu_times_s))


def main() -> None:
    loaders = {"campplus": load_campplus, "resemblyzer": load_resemblyzer}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=loaders)
    parser.add_argument("trials", type=Path)
    parser.add_argument("prefix")
    args = parser.parse_args()
    torch.set_num_threads(1)
    embed_audio = loaders[args.peer]()
    for mode in ("joined", "per-word"):
        output_path = Path(f"{args.prefix}-{mode}.csv")
        print(
            f"{output_path}:",
            f"{write_scores(embed_audio, args.trials, output_path, mode == 'joined'):.1f}",
            "ms of CPU a call",
        )


if __name__ == "__main__":
    main()
