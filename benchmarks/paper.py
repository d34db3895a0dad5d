"""Reproduce the paper's single-recording speaker identification experiments on our vowels.

    python -m benchmarks.paper CORPUS [--plot docs/paper.png]

Each speaker has 25 (or 18) training recordings, and five test calls of five words.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from agent.audio.features import FloatArray
from agent.evaluation.trials import find_trials, load_caller
from agent.recognition.engines.mfcc_knn import MFCC_COUNT, MfccKnnEngine, summarise_features
from benchmarks.trial_sets import ensure_rendered

Recordings = list[tuple[str, FloatArray]]
ALL_FEATURES = "Means, pitch, formants"
FEATURES: dict[str, Callable[[FloatArray], FloatArray]] = {
    "Raw frames": lambda frames: frames[::3, :MFCC_COUNT],
    "Mean MFCCs": lambda frames: summarise_features(frames)[None, :MFCC_COUNT],
    ALL_FEATURES: lambda frames: summarise_features(frames)[None],
}
CLASSIFIERS: dict[str, Callable[[], Any]] = {
    "3-NN": lambda: KNeighborsClassifier(3),
    "Naive Bayes": GaussianNB,
    "Neural net": lambda: MLPClassifier(
        (64,), learning_rate_init=0.01, max_iter=150, random_state=0
    ),
}


def load_recordings(trials: Path) -> tuple[Recordings, Recordings, Recordings]:
    """Return the training sets of 25 and 18 recordings per speaker, and the test set."""
    engine, trial_paths = MfccKnnEngine(), find_trials(trials)

    def read_rounds(directory: Path, round_count: int) -> Recordings:
        caller = load_caller(engine, directory)
        for _ in range(round_count):
            caller.capture_round()
        return [
            (directory.parent.name, engine.extract_features(s.utterance.samples))
            for words in caller.utterances.rounds
            for s in words
        ]

    enrolments = [read_rounds(directory, 5) for directory in trial_paths.enrolments]
    tests = [
        recording
        for call in trial_paths.calls
        if call.name <= "call05"
        for recording in read_rounds(call, 1)
    ]
    return [t for e in enrolments for t in e], [t for e in enrolments for t in e[:18]], tests


def compute_accuracy(classifier: Any, feature: str, train: Recordings, test: Recordings) -> float:
    """Return the percentage of recordings identified. Raw frames use a majority vote."""
    rows = [FEATURES[feature](frames) for _, frames in train]
    labels = np.repeat([name for name, _ in train], [len(r) for r in rows])
    model = make_pipeline(StandardScaler(), classifier).fit(np.concatenate(rows), labels)
    rows = [FEATURES[feature](frames) for _, frames in test]
    votes = np.split(model.predict(np.concatenate(rows)), np.cumsum([len(r) for r in rows])[:-1])
    predictions = [
        max(sorted({*frame_votes}), key=frame_votes.tolist().count) for frame_votes in votes
    ]
    return 100 * float(np.mean([a == b for a, (b, _) in zip(predictions, test, strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("docs/paper.png"))
    parser.add_argument("--work", type=Path, default=Path("build/trials"))
    args = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    figure = Figure((12, 6.5), layout="constrained")
    for row, name in zip(figure.subplots(2, 3), ("vowels-same", "vowels-other"), strict=True):
        train_25, train_18, test = load_recordings(
            ensure_rendered(args.corpus, args.work, name, 11)
        )
        sizes = {"18 recordings": train_18, "25 recordings": train_25}
        by_feature = {
            c: [compute_accuracy(factory(), f, train_25, test) for f in FEATURES]
            for c, factory in CLASSIFIERS.items()
        }
        by_size = {
            c: [compute_accuracy(factory(), ALL_FEATURES, s, test) for s in sizes.values()]
            for c, factory in CLASSIFIERS.items()
        }
        by_k = {
            k: compute_accuracy(KNeighborsClassifier(k), ALL_FEATURES, train_25, test)
            for k in range(1, 16, 2)
        }
        for axes, groups, table in ((row[0], FEATURES, by_feature), (row[2], sizes, by_size)):
            for index, (classifier, values) in enumerate(table.items()):
                bars = axes.bar(
                    np.arange(len(groups)) + 0.28 * (index - 1),
                    values,
                    0.26,
                    label=classifier,
                    hatch=["", "//", ".."][index],
                )
                axes.bar_label(bars, fmt="%.0f")
                print(
                    name,
                    classifier,
                    *(f"{g}: {v:.1f};" for g, v in zip(groups, values, strict=True)),
                )
            axes.set_xticks(range(len(groups)), [group.replace(", ", ",\n", 1) for group in groups])
        row[1].plot([*by_k], [*by_k.values()], "o-")
        row[1].set(xlabel="k", xticks=[*by_k])
        print(name, *(f"k={k}: {value:.1f};" for k, value in by_k.items()))
        for axes in row:
            axes.set(
                ylim=(0, 105), ylabel="Named rightly (%)", title=f"{name.replace('-', ', ')} phone"
            )
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(args.plot, dpi=80)


if __name__ == "__main__":
    main()
