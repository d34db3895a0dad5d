"""The actions and events of a dialogue, and the loop that runs it.

A dialogue is a generator. `result = yield from SomeAction(...)` yields the action to
`run_dialogue`, which executes it and resumes the generator with the result.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from agent.audio.utterance import Utterance
from agent.policy.decision import Reason


class Action[T]:
    def __iter__(self) -> Steps[T]:
        result: T = yield self
        return result


type Steps[T] = Generator[Action[Any], Any, T]


# Transport events. Playback and capture events refer to the latest Play or CaptureWord.


@dataclass(frozen=True)
class DtmfDigit:
    digit: str


@dataclass(frozen=True)
class PlaybackEnded:
    """The prompts, and the beep of a CaptureWord, have ended."""


@dataclass(frozen=True)
class WordCaptured:
    utterance: Utterance


@dataclass(frozen=True)
class CaptureFailed:
    error: Reason


@dataclass(frozen=True)
class Ringing:
    """The transfer target is ringing and has not answered yet."""


@dataclass(frozen=True)
class TransferResult:
    is_successful: bool


@dataclass(frozen=True)
class Disconnected:
    is_internal_error: bool = False


type Event = (
    DtmfDigit
    | PlaybackEnded
    | WordCaptured
    | CaptureFailed
    | Ringing
    | TransferResult
    | Disconnected
)


# Transport commands. All are non-blocking.


@dataclass(frozen=True)
class Play(Action[None]):
    """Replace the current playback. With no prompts, stop playback."""

    prompts: tuple[str, ...] = ()


@dataclass(frozen=True)
class CaptureWord(Action[None]):
    """Prompt for `word`, beep, and capture the utterance."""

    word: str


@dataclass(frozen=True)
class SetLanguage(Action[None]):
    """Play subsequent prompts in `language`."""

    language: str


@dataclass(frozen=True)
class Transfer(Action[None]):
    uri: str


@dataclass(frozen=True)
class HangUp(Action[None]):
    pass


# Not a `type` statement, because isinstance uses it.
Command = Play | CaptureWord | SetLanguage | Transfer | HangUp


@dataclass(frozen=True)
class WaitForEvent(Action[Event | None]):
    """Return the next event, or None at `deadline`."""

    deadline: float


@dataclass(frozen=True)
class Sleep(Action[None]):
    """Sleep until `deadline`. Events are queued until the next WaitForEvent."""

    deadline: float


class Transport(Protocol):
    def send(self, command: Command) -> None: ...

    def receive(self, timeout_s: float) -> Event | None: ...


def run_dialogue(
    steps: Steps[None],
    transport: Transport,
    clock: Callable[[], float],
    sleep: Callable[[float], None],
) -> None:
    def execute_action(action: Action[Any]) -> Event | None:
        if isinstance(action, WaitForEvent):
            while (remaining_s := action.deadline - clock()) > 0:
                if event := transport.receive(remaining_s):
                    return event
        elif isinstance(action, Sleep):
            sleep(max(0, action.deadline - clock()))
        elif isinstance(action, Command):
            transport.send(action)
        return None

    with suppress(StopIteration):
        action = next(steps)
        while True:
            action = steps.send(execute_action(action))
