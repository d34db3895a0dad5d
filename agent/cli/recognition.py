"""Commands that enrol, verify and identify speakers from audio files."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from agent.cli.common import (
    AnyPhoneFlag,
    AudioDirectory,
    EngineName,
    JsonFlag,
    Phones,
    ReplaceFlag,
    SpeakerId,
    get_actor,
    open_repository,
    show_progress,
)
from agent.identifiers import parse_id


def enrol_speaker(
    speaker_id: SpeakerId,
    folder: AudioDirectory,
    phone: Phones = None,
    any_phone: AnyPhoneFlag = False,
    replace: ReplaceFlag = False,
    engine: EngineName = None,
) -> None:
    """Enrol from recordings. You vouch for the speaker's identity and consent."""
    from agent.audio.files import read_utterances
    from agent.service.enrolment import enrol_recordings
    from agent.service.provisioning import Invitation

    invitation, utterances = (
        Invitation.from_input(speaker_id, phone or (), any_phone),
        read_utterances(folder),
    )
    result = enrol_recordings(open_repository(engine), get_actor(), invitation, utterances, replace)
    if result.watchlist_call_id:
        print(
            "not_enrolled (watchlist): this voice matches the fraud call "
            f"{result.watchlist_call_id}. "
            "It is stored but suspended: review it, then run `speakers resume` or delete it."
        )
        raise typer.Exit(1)
    print(
        f"Enrolled from {result.used_count} utterances"
        + (f"; {result.unused_count} not used." if result.unused_count else ".")
    )


def verify_speaker(
    speaker_id: SpeakerId,
    folder: AudioDirectory,
    as_json: JsonFlag = False,
    engine: EngineName = None,
) -> None:
    """Judge recordings as a call would. Exit 0 on accept, else 1."""
    from agent.audio.files import read_utterances
    from agent.policy.decision import Outcome
    from agent.service.verification import verify_recordings

    claimed_id, utterances = parse_id(speaker_id), read_utterances(folder)
    decision = verify_recordings(open_repository(engine), get_actor(), claimed_id, utterances)
    if as_json:
        print(json.dumps(asdict(decision) | {"word_scores": dict(decision.word_scores)}))
    elif decision.score is None:
        print(f"{decision.outcome} ({decision.reason})")
    else:
        score_text = f"score {decision.score:.2f}, threshold {decision.threshold:.2f}"
        print(f"{decision.outcome} ({decision.reason}): {score_text}")
    raise typer.Exit(0 if decision.outcome is Outcome.ACCEPT else 1)


def identify_speaker(
    folder: AudioDirectory,
    closed_set: Annotated[
        bool, typer.Option("--closed-set", help="The speaker is surely enrolled: name the best.")
    ] = False,
    top: Annotated[int, typer.Option(min=1, help="How many matches to list.")] = 3,
    as_json: JsonFlag = False,
    engine: EngineName = None,
) -> None:
    """Name the best-matching speakers, or nobody. Exit 0 if one is named, else 1."""
    from agent.audio.files import read_utterances
    from agent.service.identification import identify_recordings, load_gallery

    utterances, repository = read_utterances(folder), open_repository(engine)
    with show_progress("Loading voices", None) as advance:
        gallery = load_gallery(repository, tuple(utterances), advance)
    matches, threshold = identify_recordings(repository, get_actor(), gallery, utterances, top)
    best_id = (
        matches[0].speaker if matches and (closed_set or matches[0].score >= threshold) else None
    )
    if as_json:
        match_dicts = [asdict(match) for match in matches]
        print(json.dumps({"speaker": best_id, "threshold": threshold, "matches": match_dicts}))
    else:
        print(best_id or "nobody")
        for match in matches:
            print(f"  {match.speaker}  score {match.score:.2f}, threshold {threshold:.2f}")
    raise typer.Exit(0 if best_id else 1)


COMMANDS = {"enrol": enrol_speaker, "verify": verify_speaker, "identify": identify_speaker}
