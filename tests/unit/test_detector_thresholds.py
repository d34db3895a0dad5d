"""The thresholds of the synthetic speech detector and of the watchlist."""

from pathlib import Path

import pytest

from agent.evaluation.trials import load_caller
from agent.policy.scoring import is_watchlist_match
from agent.recognition.engines import load_engine
from agent.recognition.synthetic_detection import FLAG_THRESHOLD, compute_spoof_score
from benchmarks.make_trials import TrialRenderer
from benchmarks.simulation.channel import CHANNELS
from tests.support import find_corpus

SEED = 31


def render_speaker(tmp_path: Path, corpus_set: str, speaker: str) -> Path:
    """Return a directory with one speaker's trials, as `benchmarks.trial_sets` renders them."""
    source_directory, output_directory = tmp_path / corpus_set, tmp_path / "trials"
    source_directory.mkdir()
    recordings = find_corpus(f"{corpus_set}/{speaker}")  # type: ignore[no-untyped-call]
    (source_directory / speaker).symlink_to(recordings)
    renderer = TrialRenderer(source_directory, output_directory, CHANNELS["same-phone"], SEED)
    if corpus_set == "moods":
        renderer.render_moods()
    else:
        renderer.render_sessions()
    return output_directory / speaker


@pytest.mark.parametrize(("corpus_set", "speaker"), [("bank-calls", "hv24"), ("moods", "f26")])
def test_highest_scoring_genuine_speakers_are_below_flag_threshold(
    tmp_path: Path, corpus_set: str, speaker: str
) -> None:
    engine = load_engine("neural")
    calls = render_speaker(tmp_path, corpus_set, speaker).glob("call-*")
    first_rounds = (load_caller(engine, call).capture_first_rounds(1) for call in calls)
    scores = [
        compute_spoof_score([item.utterance for item in utterances])
        for utterances in first_rounds
        if utterances
    ]
    assert len(scores) >= 5
    assert max(scores) <= FLAG_THRESHOLD


def test_watchlist_match_depends_on_list_size_and_claim_score() -> None:
    assert is_watchlist_match(3.75, None, 1) and not is_watchlist_match(3.7, None, 1)
    assert is_watchlist_match(3.75, None, 50) and not is_watchlist_match(3.75, None, 100)
    assert is_watchlist_match(3.15, 1.0, 10) and not is_watchlist_match(3.1, 1.0, 10)
    assert is_watchlist_match(3.3, 1.0, 100) and not is_watchlist_match(3.3, 1.0, 1000)
    assert not is_watchlist_match(5.0, 5.1, 1)
    assert not is_watchlist_match(3.75, None, 1, threshold_offset=0.5)
