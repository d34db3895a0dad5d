"""HTTP verification beside a running SIP server, on one store."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from agent.policy.roles import Role
from testbed.http_client import AudioClient, encode_uploads
from testbed.server_process import ServerProcess
from tests.integration.test_api import create_client
from tests.support import (
    enrol_speaker,
    find_call,
    finish_calls,
    get_verdict,
    load_audio,
    start_call,
)


def test_http_and_sip_share_the_lock_and_the_replay_memory(tmp_path):
    with ServerProcess(tmp_path, lines=8) as server, ThreadPoolExecutor(3) as pool:
        client = AudioClient(create_client(server.store, Role.VERIFY))

        def verify_over_http(speaker_id, voice, index):
            uploads = encode_uploads(load_audio(voice, index, index))
            return find_call(
                server.store, client.verify_speaker(speaker_id, uploads)["call"]
            ).reason

        for speaker_id in ("1001", "1002", "1003"):
            enrol_speaker(server.repository, speaker_id)
        assert verify_over_http("1001", "man", 6) == "voice_match"
        replay = start_call(server, "1001", load_audio("man", 6, 6))
        target = start_call(server, "1002", load_audio("man", 7, 7))
        guesses = [start_call(server, "1003", load_audio("woman")) for _ in range(4)]
        http_reasons = pool.map(lambda _: verify_over_http("1003", "woman", 1), range(3))
        finish_calls(replay, target, *guesses)

        assert get_verdict(server, replay) == ("reject", "replay")
        assert get_verdict(server, target)[0] == "accept"
        assert verify_over_http("1002", "man", 7) == "replay"
        reasons = [*http_reasons, *(get_verdict(server, phone)[1] for phone in guesses)]
        assert Counter(reasons) == {"voice_mismatch": 5, "locked": 2}
