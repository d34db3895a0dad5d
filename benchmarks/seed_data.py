"""Fast population of a store, for benchmarks that need many speakers and decisions."""

import random
from collections import Counter
from collections.abc import Sequence

from agent.recognition.enrolment import build_voiceprint
from agent.recognition.utterance_set import UtteranceSet
from agent.records import CallRecord
from agent.service import provisioning
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.service.utterance_storage import encode_audio, pack_embeddings, pack_fingerprints
from agent.store import calls, enrolments, schema, speakers
from agent.store.inserts import insert_rows, upsert_rows
from agent.store.store import DAY_S, Store

_RESULT_WEIGHTS = {
    ("accept", "voice_match"): 800,
    ("reject", "voice_mismatch"): 50,
    ("reject", "abandoned"): 40,
    ("reject", "unknown_id"): 30,
    ("reject", "locked"): 5,
    ("reject", "replay"): 1,
    ("unsure", "no_speech"): 30,
    ("unsure", "too_noisy"): 14,
    ("enrolled", "voice_stored"): 30,
}


def enrol_copies(
    repository: ModelRepository,
    ids: Sequence[str],
    utterances: UtteranceSet,
    history: UtteranceSet | None = None,
) -> None:
    """Enrol and cache one voiceprint under all `ids`. `history` simulates ten past calls."""
    store, audio, fingerprints = (
        repository.store,
        encode_audio(utterances),
        pack_fingerprints(utterances),
    )
    past_fingerprints = history and {
        word: [*items] * 2 for word, items in pack_fingerprints(history).items()
    }
    embeddings = pack_embeddings(utterances.embeddings)
    with store.write() as connection:
        for speaker_id in ids:
            ref = provisioning.register_speaker(
                store, connection, Invitation(speaker_id, any_phone=True), False
            )
            enrolments.save_enrolment(store, connection, ref, audio, fingerprints, "benchmark")
            enrolments.save_embeddings(
                store, connection, ref, utterances.engine.version, embeddings
            )
            if past_fingerprints:
                enrolments.save_fingerprints(
                    store, connection, ref, enrolments.FAILED_CALL, past_fingerprints
                )
        enrolled = speakers.fetch_speakers(
            connection, [store.get_ref(speaker_id) for speaker_id in ids]
        )
    voiceprint = build_voiceprint(repository.engine, utterances.embeddings)
    for speaker in enrolled.values():
        repository.cache_voiceprint(speaker, voiceprint)


def add_decisions(store: Store, template: CallRecord, ids: Sequence[str], count: int) -> None:
    """Insert `count` synthetic decisions over the past year, each with two audit rows."""
    rng, now, refs = random.Random(0), store.clock(), [store.get_ref(i) for i in ids]
    row = calls.to_row(template)
    counts: Counter[tuple[int, str, str, int]] = Counter()
    with store.write() as connection:
        for start in range(0, count, 5000):
            rows = []
            results = rng.choices(
                [*_RESULT_WEIGHTS], [*_RESULT_WEIGHTS.values()], k=min(5000, count - start)
            )
            for n, (outcome, reason) in enumerate(results, start):
                timestamp = now - 364 * DAY_S * (1 - n / count)
                mean_score = {"voice_match": 5.5, "voice_mismatch": 0.5}.get(reason)
                score = mean_score and round(rng.gauss(mean_score, 0.8), 2)
                timestamps = dict.fromkeys(
                    ("started_at", "changed_at", "ended_at", "decided_at"), timestamp
                )
                identifiers = {
                    "id": f"{n:016x}",
                    "sip_call_id": f"{n:024x}",
                    "ref": rng.choice(refs),
                }
                result = {"outcome": outcome, "reason": reason, "score": score}
                rows.append(row | timestamps | identifiers | result)
                counts[int(timestamp // 3600), outcome, reason, calls.get_score_bin(score)] += 1
            connection.execute(schema.calls.insert(), rows)
            audit_fields = {"actor": "benchmark", "action": "view_call", "detail": ""}
            insert_rows(
                connection,
                schema.audit,
                [
                    {
                        "id": f"{n}{str(r['id'])[1:]}",
                        "at": r["started_at"],
                        "ref": r["ref"],
                        **audit_fields,
                    }
                    for r in rows
                    for n in (1, 2)
                ],
            )
        columns = [column.name for column in schema.tallies.c]
        upsert_rows(
            connection,
            schema.tallies,
            [dict(zip(columns, (*k, n), strict=True)) for k, n in counts.items()],
        )
