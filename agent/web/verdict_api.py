"""The API routes that redeem a call's verdict."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query
from pydantic import AwareDatetime

from agent.policy.decision import Outcome
from agent.records import CallRecord
from agent.service import verdicts
from agent.web.api import VerdictClient, reject_unknown_input, serialise_call
from agent.web.auth import StoreDep
from agent.web.models import Verdict

router = APIRouter(prefix="/v1", dependencies=[Depends(reject_unknown_input)])
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="A retry with the same key and API key gets the same verdict.",
    ),
]


def _serialise_verdict(call: CallRecord, claimed_id: str | None) -> dict[str, Any]:
    verified_id = claimed_id if call.outcome == Outcome.ACCEPT else None
    return serialise_call(call) | {"speaker_id": verified_id, "claimed_id": claimed_id}


@router.post("/verdicts/{reference}", response_model=Verdict)
def redeem_verdict(
    store: StoreDep, actor: VerdictClient, reference: str, idempotency_key: IdempotencyKey = None
) -> Any:
    """Return the decision for a transfer's `pehchan-ref`, once and within `verdict_minutes`."""
    return _serialise_verdict(
        *verdicts.redeem_verdict(store, actor, reference.lower(), idempotency_key)
    )


@router.post("/verdicts", response_model=Verdict)
def redeem_pbx_verdict(
    store: StoreDep,
    actor: VerdictClient,
    pbx_call: Annotated[str, Query(min_length=1, description="From X-Pehchan-Call.")],
    since: Annotated[AwareDatetime, Query(description="When the PBX's call began.")],
    idempotency_key: IdempotencyKey = None,
) -> Any:
    """Return the decision for the PBX's call ID, once. The status is 409 if it is ambiguous."""
    return _serialise_verdict(
        *verdicts.redeem_pbx_verdict(store, actor, pbx_call, since.timestamp(), idempotency_key)
    )
