"""The site model: its effect on scores, its snapshots, and its use in evaluation."""

from pathlib import Path

import numpy as np
import pytest
import soxr

from agent.evaluation.trials import find_trials, score_trials
from agent.policy.scoring import OperatingPoint
from agent.recognition.engines import load_engine
from agent.recognition.engines.base import MIN_SITE_SPEAKERS, l2_normalise
from agent.recognition.engines.neural import MAX_PENALTY, VOICE_SIZE
from agent.recognition.site_adaptation import (
    CrossValidatedScorer,
    build_models,
    fit_site_model,
    stack_rounds,
)
from agent.service import speakers
from agent.service.enrolment import enrol_recordings
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.store import schema, site_models
from benchmarks.make_trials import TrialRenderer
from benchmarks.simulation.channel import CHANNELS
from tests.scripted import run_call
from tests.support import WORDS, enrol_speaker, find_corpus, load_audio

ENGINE, THRESHOLD = load_engine("neural"), OperatingPoint(0.001).compute_threshold()


def generate_enrolments(count, dimension=VOICE_SIZE, seed=0):
    """Return random speakers. The fewer `dimension`s they vary in, the higher impostors score."""
    rng = np.random.default_rng(seed)
    voices = np.zeros((count, 5, 1, VOICE_SIZE))
    voices[..., :dimension] = l2_normalise(rng.standard_normal((count, 5, 1, dimension)))
    noise = l2_normalise(rng.standard_normal((count, 5, 3, VOICE_SIZE)))
    embeddings = np.zeros((count, 5, 3), ENGINE.embedding_dtype)
    embeddings["voice"] = l2_normalise(voices + 0.6 * noise)
    return [dict(zip(WORDS, by_word, strict=True)) for by_word in embeddings]


def score_pairs(site, enrolments):
    engine = ENGINE.adapt_to_site(fit_site_model(ENGINE, site))
    models = build_models(engine, enrolments)
    return np.array([engine.score_models(models, stack_rounds(item)) for item in enrolments])


def test_a_few_hostile_enrolments_barely_move_scores():
    site, others = generate_enrolments(120), generate_enrolments(10, seed=1)
    shift = score_pairs(site + others[:6], others) - score_pairs(site, others)
    assert np.abs(shift).max() < 0.3


def test_one_voice_on_many_ids_counts_once():
    site = generate_enrolments(20)
    assert fit_site_model(ENGINE, site[:3] * 10) is None
    repeated = fit_site_model(ENGINE, site + site[:1] * 50)
    np.testing.assert_array_equal(repeated, fit_site_model(ENGINE, site))


@pytest.mark.parametrize(
    ("count", "dimension", "expected"), [(140, 5, MAX_PENALTY), (120, VOICE_SIZE, 0), (50, 6, 0)]
)
def test_penalty_needs_a_heavy_tail_and_enough_speakers(count, dimension, expected):
    assert fit_site_model(ENGINE, generate_enrolments(count, dimension))[1] == expected


def test_evaluation_excludes_both_speakers_of_a_trial_from_the_site_model():
    enrolments = generate_enrolments(14)
    scorer = CrossValidatedScorer(ENGINE, {str(n): item for n, item in enumerate(enrolments)})
    score = scorer.score_probe("0", stack_rounds(enrolments[0]))[1]
    assert score == pytest.approx(score_pairs(enrolments[2:], enrolments[:2])[0, 1], abs=1e-4)


def test_mixing_two_impostors_over_two_rounds_gains_no_more_than_the_better_one():
    target, first, second = generate_enrolments(3)
    for impostor in (first, second):
        for word in WORDS:
            impostor[word]["voice"] = l2_normalise(
                impostor[word]["voice"] + 0.3 * target[word]["voice"][::-1]
            )
    mixed = np.stack([stack_rounds(first)[0], stack_rounds(second)[0]])
    model = build_models(ENGINE, [target])
    offset = ENGINE.score_models(model, stack_rounds(generate_enrolments(1, seed=1)[0])).item()
    single_gain = ENGINE.score_models(model, stack_rounds(first)).item() - offset
    assert ENGINE.score_models(model, mixed).item() - offset < 1.45 * single_gain


def enrol_other_speakers(repository, indices):
    """Enrol the synthetic voices at other speeds, each of which sounds like another speaker."""
    for index in indices:
        voice, speed = ("woman", "other-man", "man")[index % 3], (0.82, 1.2, 0.68)[index // 3]
        recordings = {
            word: [soxr.resample(clip, 8000 * speed, 8000) for clip in clips]
            for word, clips in load_audio(voice, 1, 3).items()
        }
        invitation = Invitation(f"20{index:02}", any_phone=True)
        enrol_recordings(repository, "test", invitation, recordings)


@pytest.fixture
def site(repository):
    """A repository with one speaker fewer than a site model needs."""
    repository.store.settings = repository.store.settings.model_copy(
        update={"synthetic_check": False}
    )
    enrol_speaker(repository, "1234")
    enrol_other_speakers(repository, range(MIN_SITE_SPEAKERS - 2))
    return repository


def list_snapshot_refs(store):
    with store.read() as connection:
        rows = connection.execute(schema.site_model_speakers.select()).all()
        model_ids = {row.id for row in connection.execute(schema.site_models.select())}
    return {i: {row.ref for row in rows if row.model_id == i} for i in model_ids}


def test_snapshot_is_shared_by_hosts_and_erased_with_a_speaker(site):
    store = site.store
    assert run_call(site, ["1234#"], load_audio("man", 6)).record.details.site_model is None
    enrol_other_speakers(site, range(MIN_SITE_SPEAKERS - 2, MIN_SITE_SPEAKERS + 1))
    record = run_call(site, ["1234#"], load_audio("man", 7)).record
    snapshot_id = record.details.site_model
    assert (record.outcome, len(list_snapshot_refs(store)[snapshot_id])) == ("accept", 10)
    assert ModelRepository(store).site_adaptation.get_engine((*WORDS,)).snapshot_id == snapshot_id
    assert run_call(site, ["1234#"], load_audio("other-man", 6)).verdict[0] == "reject"

    speakers.delete_speaker(store, "test", "2000")
    assert not list_snapshot_refs(store)
    record = run_call(site, ["1234#"], load_audio("man", 8)).record
    assert record.details.site_model not in (None, snapshot_id)
    assert store.get_ref("2000") not in list_snapshot_refs(store)[record.details.site_model]


def test_snapshot_is_not_saved_if_a_speaker_was_erased_during_the_fit(repository):
    store = repository.store
    enrol_speaker(repository, "1234")
    with store.read() as connection:
        sample = site_models.sample_enrolments(connection, 10)
    speakers.delete_speaker(store, "test", "1234")
    with store.write() as connection:
        site_models.save_snapshot(store, connection, "kind", b"data", sample)
    assert not list_snapshot_refs(store)


def test_false_accept_rate_holds_over_two_rounds_on_a_shared_microphone(tmp_path):
    corpus = Path(find_corpus("one-microphone"))
    TrialRenderer(corpus, tmp_path, CHANNELS["same-phone"], seed=7).render_targets(call_count=3)
    scores = score_trials(ENGINE, find_trials(tmp_path), THRESHOLD, synthetic_check=False)
    is_accepted = scores.outcomes == "accept"
    assert is_accepted[~scores.genuine].mean() <= 0.001
    assert is_accepted[scores.genuine].mean() >= 0.95
