"""Outgoing calls for the scripted caller, through a user agent in the pjsua2 program."""

import select
import socket
import time
from collections.abc import Callable
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from agent.audio.features import FloatArray
from agent.audio.pcm import from_pcm, split_frames
from agent.errors import InputError
from agent.ipc.messages import (
    AudioFrames,
    CallConfirmed,
    CallEnded,
    DialRequest,
    DtmfDigits,
    HangUpRequest,
    LogRecord,
    MessageSocket,
)
from agent.ipc.processes import start_sip_program
from agent.logs import write_record
from agent.sip_client.script import CallerScript

ANSWER_TIMEOUT_S, PROMPT_TIMEOUT_S, MAX_CALL_DURATION_S = 10, 40, 600
FRAMES_PER_MESSAGE = 100


def _get_local_host(uri: str) -> str:
    """Return this machine's address on the route to `uri`."""
    scheme, _, remainder = uri.partition(":")
    try:
        server = urlsplit("//" + remainder.partition(";")[0])
        if scheme != "sip" or not server.hostname:
            raise ValueError
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((server.hostname, server.port or 5060))
            return str(probe.getsockname()[0])
    except ValueError:
        raise InputError(f"{uri!r} is not a SIP address like sip:pehchan@127.0.0.1:5060") from None
    except OSError as error:
        raise InputError(f"cannot reach {uri}: {error.strerror}") from None


class Dialler:
    def __init__(self, sip_python: Path, uri: str, caller_number: str | None = None) -> None:
        self._uri, host = uri, _get_local_host(uri)
        self._user_agent, child_end = MessageSocket.create_pair(timeout_s=None)
        with closing(child_end):
            self._process = start_sip_program(
                sip_python, "user-agent", host, caller_number or "caller", stdin=child_end.fileno()
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._user_agent.close()
        self._process.wait()

    def place_call(self, script: CallerScript, on_prompt: Callable[[str], None]) -> None:
        """Follow `script` until it has an outcome or the call ends. Raise if it is not answered."""
        user_agent, is_confirmed, is_hanging_up = self._user_agent, False, False
        user_agent.send(DialRequest(self._uri))
        started_at = last_prompt_at = time.monotonic()
        while True:
            timeout_s = PROMPT_TIMEOUT_S if is_confirmed else ANSWER_TIMEOUT_S
            deadline = min(last_prompt_at + timeout_s, started_at + MAX_CALL_DURATION_S)
            if not is_hanging_up and (script.outcome or time.monotonic() > deadline):
                is_hanging_up = True
                user_agent.send(HangUpRequest())
            if not select.select([user_agent], [], [], 1)[0]:
                continue
            match message := user_agent.receive()[0]:
                case AudioFrames() if not is_hanging_up:
                    prompt_count = len(script.prompts)
                    script.process_audio(
                        from_pcm(message.to_pcm()), self._send_digits, self._send_audio
                    )
                    for prompt in script.prompts[prompt_count:]:
                        last_prompt_at = time.monotonic()
                        on_prompt(prompt)
                case CallConfirmed():
                    is_confirmed = True
                case LogRecord(level, event, fields):
                    write_record(level, event, fields)
                case CallEnded() if is_confirmed:
                    return
                case CallEnded(status_line=status):
                    raise InputError(f"{self._uri} did not answer ({status or 'no answer'})")
                case None:
                    raise InputError(f"pjsua2 exited with status {self._process.wait()}")

    def _send_digits(self, digits: str) -> None:
        self._user_agent.send(DtmfDigits(digits))

    def _send_audio(self, samples: FloatArray) -> None:
        for frames in batched(split_frames(samples), FRAMES_PER_MESSAGE, strict=False):
            self._user_agent.send(AudioFrames.from_pcm(b"".join(frames)))
