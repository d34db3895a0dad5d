"""Simulate disfluent callers against the real dialogue and endpointer, in virtual time.

    python -m benchmarks.callers CORPUS [--half untouched] [--enrolments] [--habits NAME ...]

Each speaker enrols on a quiet channel, then makes consecutive calls with one behaviour, each on a
new handset. The utterances selected from each call are also scored as impostor trials against
every other speaker. With --enrolments, the behaviour applies to the enrolment too.
`Wrong` is the percentage of calls in which a filler, music or another voice was scored as a word.
`Wait` is the endpoint delay after the last word, in ms: the median and the 95th percentile.
Only `--half tuning` uses the interfering speakers, noises and coughs the endpointer was tuned on.
"""

import argparse
import io
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from agent import logs
from agent.audio.features import FloatArray
from agent.audio.files import list_audio_files, read_utterances
from agent.audio.prompts import PromptCatalogue
from agent.policy.decision import Outcome
from agent.recognition.utterance_set import UtteranceSet
from agent.recognition.verifier import compute_passing_scores
from agent.service import provisioning, speakers
from agent.service.claims import claim_by_id
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store import enrolments as enrolment_store
from agent.store import schema
from agent.store.store import Store
from benchmarks.simulation.caller_behaviour import (
    BEHAVIOURS,
    DEGRADED_ENROLMENTS,
    BackgroundSounds,
    CallerBehaviour,
    SimulatedCaller,
    SpeakerRecordings,
    load_background_sounds,
)
from testbed import simulated_call
from testbed.simulated_call import SimulationResult
from training.corpus import read_recording

WORDS = "aeiou"  # digits are also prompted under these names
ENROLMENT_ROUNDS = 5


@dataclass(frozen=True)
class SimulatedCall:
    result: SimulationResult
    has_wrong_segment: bool


class CallSimulator:
    def __init__(
        self,
        directory: Path,
        voices: Sequence[SpeakerRecordings],
        background: BackgroundSounds,
        seed: int,
    ) -> None:
        settings: dict[str, Any] = {"data_dir": directory, "host_failures_per_hour": 10**6}
        self.repository = ModelRepository(Store(Settings(**settings)))
        self.voices = {str(1000 + n): voice for n, voice in enumerate(voices)}
        self._catalogue, self._background, self._rng = (
            PromptCatalogue(WORDS),
            background,
            np.random.default_rng(seed),
        )
        self.models: dict[str, FloatArray] = {}

    def enrol_speakers(self, behaviour: CallerBehaviour) -> list[SimulationResult]:
        store, calls, self.models = self.repository.store, [], {}
        for speaker_id, voice in self.voices.items():
            provisioning.invite_speaker(
                store, "benchmark", Invitation(speaker_id, any_phone=True), True
            )
            speakers.delete_speaker(store, "benchmark", speaker_id)
            code = provisioning.invite_speaker(
                store, "benchmark", Invitation(speaker_id, any_phone=True)
            )
            enrolment = {word: utterances[:ENROLMENT_ROUNDS] for word, utterances in voice.items()}
            call = self._simulate_call([f"*{speaker_id}#{code}#1"], [enrolment], behaviour)
            calls.append(call.result)
            if calls[-1].record.outcome is Outcome.ENROLLED:
                enrolled = claim_by_id(store, speaker_id).speakers
                self.models[speaker_id] = self.repository.load_voiceprints(enrolled)[0].model
        return calls

    def simulate_calls(
        self, speaker_id: str, behaviour: CallerBehaviour, call_count: int
    ) -> Iterator[tuple[SimulatedCall, list[str]]]:
        """Yield each call, and the IDs of the enrolled speakers who do not speak in it."""
        store, others = self.repository.store, [i for i in self.voices if i != speaker_id]
        speakers.unlock_speaker(store, "benchmark", speaker_id)
        for call_index in range(call_count):
            accomplices = self._rng.choice(others, behaviour.voice_count - 1, replace=False)
            voices = [
                _get_probe_utterances(self.voices[i], call_index)
                for i in (speaker_id, *accomplices)
            ]
            impostor_targets = [i for i in self.models if i != speaker_id and i not in accomplices]
            yield self._simulate_call([f"{speaker_id}#"], voices, behaviour), impostor_targets
            with store.write() as connection:  # the corpus is small, so utterances are reused
                table = schema.fingerprints
                connection.execute(
                    table.delete().where(table.c.kind != enrolment_store.ENROLMENT_CALL)
                )

    def count_false_accepts(self, call: SimulationResult, claims: Sequence[str]) -> int:
        engine = self.repository.get_adapted_engine(WORDS)
        utterances = UtteranceSet(engine, WORDS)
        for word, utterance in call.utterances:
            utterances.add_utterance(word, utterance)
        if not (utterances.rounds and claims):
            return 0
        models = np.stack([self.models[claim] for claim in claims])
        scores = compute_passing_scores(partial(engine.score_models, models), utterances.probe)
        return int((scores >= self.repository.get_operating_point().compute_threshold()).sum())

    def _simulate_call(
        self, dtmf_inputs: list[str], voices: list[SpeakerRecordings], behaviour: CallerBehaviour
    ) -> SimulatedCall:
        caller = SimulatedCaller(voices, behaviour, self._background, self._rng)
        seed = int(self._rng.integers(2**31))
        result = simulated_call.simulate_call(
            self.repository,
            self._catalogue,
            dtmf_inputs,
            caller.answer_prompt,
            caller.generate_background(),
            seed,
        )
        is_correct = all(caller.is_spoken_word(w, u.samples) for w, u in result.utterances)
        return SimulatedCall(result, not is_correct)


def _get_probe_utterances(voice: SpeakerRecordings, offset: int) -> SpeakerRecordings:
    probes = {word: utterances[ENROLMENT_ROUNDS:] for word, utterances in voice.items()}
    return {
        word: [*utterances, *utterances][offset % len(utterances) :]
        for word, utterances in probes.items()
    }


def measure_behaviour(
    simulator: CallSimulator, behaviour: CallerBehaviour, call_count: int
) -> list[str]:
    """Return the table cells for one behaviour."""
    target_calls: list[SimulationResult] = []
    locked_count = false_accepts = trial_count = wrong_count = 0
    for speaker_id in simulator.voices:
        for call, impostor_targets in simulator.simulate_calls(speaker_id, behaviour, call_count):
            if speaker_id in simulator.models and behaviour.voice_count == 1:
                target_calls.append(call.result)
                wrong_count += call.has_wrong_segment
            false_accepts += simulator.count_false_accepts(call.result, impostor_targets)
            trial_count += len(impostor_targets)
        lockout = speakers.get_profile(simulator.repository.store, "benchmark", speaker_id).lockout
        locked_count += lockout.locked and behaviour.voice_count == 1
    outcomes = Counter(call.record.outcome for call in target_calls)
    percentages = [
        f"{100 * outcomes[o] / max(1, len(target_calls)):.1f}" for o in list(Outcome)[:3]
    ]
    latencies_ms = [
        1000 * c.endpoint_delay_s for c in target_calls if c.record.outcome is Outcome.ACCEPT
    ] or [np.nan]
    reasons = Counter(
        str(c.record.reason) for c in target_calls if c.record.outcome is not Outcome.ACCEPT
    )
    return [
        *percentages,
        f"{100 * wrong_count / max(1, len(target_calls)):.1f}",
        str(locked_count),
        f"{false_accepts} of {trial_count}",
        "{:.0f}, {:.0f}".format(*np.percentile(latencies_ms, [50, 95])),
        ", ".join(f"{reason} {frequency}" for reason, frequency in reasons.most_common()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "--speech", choices=["vowels", "digits", "one-microphone"], default="vowels"
    )
    parser.add_argument("--music", type=Path, help="a directory of hold music, mono at 8 kHz")
    parser.add_argument("--half", choices=["tuning", "untouched"], help="default: all speakers")
    parser.add_argument("--enrolments", action="store_true")
    parser.add_argument("--habits", nargs="+")
    parser.add_argument("--calls", type=int, default=6, help="a speaker and habit")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logs.configure_logging(io.StringIO())
    directories = sorted((args.corpus / args.speech).iterdir())
    directories = {"tuning": directories[::2], "untouched": directories[1::2], None: directories}[
        args.half
    ]
    voices = [
        dict(zip(WORDS, read_utterances(directory).values(), strict=True))
        for directory in directories
    ]
    background = load_background_sounds(args.corpus, is_held_out=args.half != "tuning")
    if args.music:
        music = [read_recording(path) for path in list_audio_files(args.music)]
        background = replace(background, music=music)
    behaviours = DEGRADED_ENROLMENTS if args.enrolments else BEHAVIOURS
    columns = "Habit, Enrolled, Accept %, Reject %, Unsure %, Wrong %, Locked, Impostors, Wait, Why"
    print("|", columns.replace(", ", " | "), "|")
    with tempfile.TemporaryDirectory() as directory:
        simulator = CallSimulator(Path(directory), voices, background, args.seed)
        enrolments = simulator.enrol_speakers(CallerBehaviour())
        for name in args.habits or behaviours:
            if args.enrolments:
                enrolments = simulator.enrol_speakers(behaviours[name])
            failed_durations_s = [
                e.duration_s for e in enrolments if e.record.outcome is not Outcome.ENROLLED
            ]
            enrolled = f"{len(simulator.models)} of {len(voices)}"
            enrolled += (
                f" (the rest ended in {np.median(failed_durations_s):.0f} s)"
                if failed_durations_s
                else ""
            )
            cells = (
                measure_behaviour(simulator, behaviours[name], args.calls)
                if simulator.models
                else []
            )
            print("|", " | ".join([name, enrolled, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
