"""Simulated caller behaviours, and the `call` command, over real SIP."""

import numpy as np

from agent.audio.files import read_utterances
from agent.sip_client.script import CallerScript, PromptTemplates
from benchmarks.simulation.caller_behaviour import (
    BEHAVIOURS,
    SimulatedCaller,
    load_background_sounds,
)
from testbed.rtp_endpoint import NetworkImpairments
from testbed.server_process import ServerProcess
from testbed.softphone import Softphone, UserAgentConfig
from tests.integration.test_endpointing import UNUSABLE_BEHAVIOURS, USABLE_BEHAVIOURS
from tests.support import (
    WORDS,
    enrol_speaker,
    find_corpus,
    finish_calls,
    get_prompts,
    get_verdict,
    load_audio,
    run_cli,
    write_audio,
)


def test_each_caller_behaviour_over_sip(tmp_path):
    """Word prompts are detected before their beep, so that a caller can start during it."""
    corpus_audio = dict(
        zip(WORDS, read_utterances(find_corpus("vowels/v03")).values(), strict=True)
    )
    test_recordings = {word: recordings[5:] for word, recordings in corpus_audio.items()}
    cues = {name: get_prompts().audio[name] for name in ("greeting", "accept", "reject", "unsure")}
    templates = PromptTemplates(
        cues | {f"word_{w}": get_prompts().audio[f"word_{w}"][-4500:-1280] for w in WORDS}
    )
    noises, phones = load_background_sounds(find_corpus(""), is_held_out=True), {}
    with ServerProcess(tmp_path, lines=12) as server:
        for index in range(len(USABLE_BEHAVIOURS) + len(UNUSABLE_BEHAVIOURS)):
            enrol_speaker(server.repository, str(1000 + index), "vowels/v03")
        for index, name in enumerate([*USABLE_BEHAVIOURS, *UNUSABLE_BEHAVIOURS]):
            caller = SimulatedCaller(
                [test_recordings], BEHAVIOURS[name], noises, np.random.default_rng(index)
            )
            responses = {word: [caller.answer_prompt(word) for _ in range(3)] for word in WORDS}
            padded_audio = {
                word: [
                    np.pad(a.samples, (int(8000 * max(0, a.start_s + 0.1)), 0))
                    for a in word_responses
                ]
                for word, word_responses in responses.items()
            }
            config = UserAgentConfig(
                wire=NetworkImpairments(background=caller.generate_background())
            )
            phones[name] = Softphone(
                server.address, CallerScript(templates, str(1000 + index), padded_audio), config
            )
        finish_calls(*phones.values())
        verdicts = {name: get_verdict(server, phone) for name, phone in phones.items()}
    assert {verdicts[name][0] for name in USABLE_BEHAVIOURS} == {"accept"}, str(verdicts)
    assert {verdicts[name][0] for name in UNUSABLE_BEHAVIOURS} <= {"accept", "unsure"}, str(
        verdicts
    )


def test_scripted_call_is_accepted_and_second_server_cannot_bind(tmp_path):
    data, voice = tmp_path / "data", write_audio(tmp_path / "call", load_audio("man", 6, 7))
    with ServerProcess(data) as server:
        enrol_speaker(server.repository, "0012")
        result = run_cli(data, "call", server.uri, "--id", "0012", "--voice", voice)
        assert (result.returncode, result.stdout) == (0, "accept\n")
        assert (
            "already in use" in run_cli(data, "serve", "--listen", server.settings["listen"]).stderr
        )
    call_id = server.find_events("decision")[0]["call"]
    assert "The voice matched" in run_cli(data, "calls", call_id).stdout
