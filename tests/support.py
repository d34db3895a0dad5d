"""Shared test helpers for audio, programs and servers."""

import os
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile as sf

from agent.audio.files import read_utterances
from agent.audio.prompts import BUILTIN_DIRECTORY, PromptCatalogue
from agent.records import AuditQuery
from agent.service import accounts, maintenance
from agent.service.enrolment import enrol_recordings
from agent.service.provisioning import Invitation
from agent.sip_client.script import CallerScript, build_templates
from agent.store import audit, calls
from agent.store.accounts import update_account
from testbed.rtp_endpoint import PCMU, decode_g711, encode_g711
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, build_environment, find_free_port
from testbed.softphone import Softphone, UserAgentConfig, run_phones

CORPUS = Path(os.environ.get("CORPUS", Path(__file__).parents[2] / "shared/corpus"))
WORDS = "aeiou"
PASSWORD = "correct horse battery"


class FakeClock:
    def __init__(self, now=1_800_000_000.0):
        self.now = now

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def find_corpus(subset):
    if not (CORPUS / subset).exists():
        pytest.skip(f"no speech corpus at {CORPUS}: set CORPUS to its directory")
    return CORPUS / subset


def find_program(name, directory=""):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{directory}")
    return path or pytest.skip(f"{name} is not installed")


def build_unshare_command(*namespaces):
    """Return a command prefix that runs a shell script as root in new `namespaces`, like "net"."""
    command = [
        find_program("unshare"),
        "--map-root-user",
        *(f"--{n}" for n in namespaces),
        "sh",
        "-c",
    ]
    if subprocess.run([*command, "true"]).returncode:
        pytest.skip("user namespaces are not allowed")
    return command


@cache
def _read_voice(name):
    return read_utterances(
        find_corpus(name) if "/" in name else BUILTIN_DIRECTORY / "voices" / name
    )


def load_audio(name, first=1, last=None):
    """Return utterances `first` to `last` of a TTS voice ("man") or a real one ("vowels/v03")."""
    return {word: recordings[first - 1 : last] for word, recordings in _read_voice(name).items()}


def write_audio(directory, by_word):
    directory.mkdir(parents=True)
    for word, recordings in by_word.items():
        for index, samples in enumerate(recordings, 1):
            sf.write(directory / f"{word}_{index}.wav", samples, 8000, "PCM_16")
    return directory


def generate_noise(seconds, level_db, seed=0):
    noise = np.random.default_rng(seed).standard_normal(int(8000 * seconds))
    return (noise * 10 ** (level_db / 20)).astype(np.float32)


def simulate_channel(voice):
    def apply_channel(samples):
        filtered = np.convolve(np.pad(samples, (1033, 1000)), [0.4, 0.25, -0.1])[:-2]
        return decode_g711(
            encode_g711(filtered + generate_noise(5, -58)[: len(filtered)], PCMU), PCMU
        )

    return {
        word: [apply_channel(samples) for samples in recordings]
        for word, recordings in voice.items()
    }


def read_rows(repository, table):
    with repository.store.read() as connection:
        return connection.execute(table.select()).all()


def read_audit(store, speaker_id=None, limit=100):
    return audit.search_entries(store, AuditQuery(speaker_id and store.get_ref(speaker_id)), limit)


def add_user(store, name, role):
    """Add a user who does not have to change the password."""
    accounts.add_account(store, "test", name, role, PASSWORD)
    with store.write() as connection:
        update_account(connection, name, must_change=False)


def update_settings(store, **settings):
    store.settings = store.settings.model_copy(update=settings)


def find_call(store, name):
    with store.read() as connection:
        return calls.find_call(connection, name)


def run_maintenance(store):
    """Confirm the clock, as on a continuously running server, and purge expired data."""
    maintenance.confirm_clock(store, "test")
    maintenance.purge_expired_data(store)


SILENCE = {word: [np.zeros(1, np.float32)] for word in WORDS}


def enrol_speaker(repository, speaker_id, voice="man", phones=(), replace=False):
    invitation = Invitation.from_input(speaker_id, phones, any_phone=not phones)
    enrol_recordings(repository, "test", invitation, load_audio(voice, 1, 5), replace)


@cache
def load_catalogue():
    return PromptCatalogue(WORDS)


def get_prompts(language="ur"):
    return load_catalogue().prompt_sets[language]


@cache
def get_cues(language="ur"):
    return build_templates(get_prompts(language))


def start_call(server, speaker_id=None, voice=None, code=None, language="ur", **options):
    """If `voice` is None, the phone runs no script."""
    script = CallerScript(get_cues(language), speaker_id, voice, code) if voice else None
    return Softphone(server.address, script, UserAgentConfig(**options))


def finish_calls(*phones, timeout_s=120):
    assert run_phones(phones, timeout_s), [
        phone.script and phone.script.prompts for phone in phones
    ]


def find_events(server, phone, event, **fields):
    return server.find_events(event, sip_call_id=phone.sip.call_id, **fields)


def run_until(server, phones, phone, event, count=1, **fields):
    is_reached = run_phones(
        phones, 100, lambda: len(find_events(server, phone, event, **fields)) >= count
    )
    assert is_reached, "".join(server.log_lines[-20:])


def list_missed_words(server, phone):
    """Return the call's capture errors, or none if the host stalled, which truncates a word."""
    events = find_events(server, phone, "word_missed")
    return [] if any(event["fault"] == "interrupted" for event in events) else events


def get_verdict(server, phone):
    """Wait for the call to end, and return the outcome and reason of its single decision."""
    server.wait_for_event("call_ended", sip_call_id=phone.sip.call_id)
    (decision,) = find_events(server, phone, "decision")
    return decision["outcome"], decision["reason"]


def run_cli(data_dir, *arguments, stdin=None, cwd=None, **settings):
    return subprocess.run(
        [*PEHCHAN_COMMAND, *map(str, arguments)],
        env=build_environment(data_dir=data_dir, **settings),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=240,
    )


class Postgres:
    """A temporary cluster. PostgreSQL refuses to run as root."""

    def __init__(self, directory, port):
        versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
        self._pg_ctl = find_program("pg_ctl", versions[-1] if versions else "")
        self.directory, self.port = directory, port
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)
        self._run_pg_ctl("init", "-o", "--auth=trust --username=pehchan --no-sync --encoding=UTF8")

    def get_url(self, database, host="127.0.0.1"):
        return f"postgresql+psycopg://pehchan@{host}:{self.port}/{database}"

    def start(self, hosts="127.0.0.1"):
        options = f"-p {self.port} -h {hosts} -k {self.directory} -c fsync=off"
        self._run_pg_ctl("start", "--wait", "--log", str(self.directory / "log"), "-o", options)

    def kill(self):
        self._run_pg_ctl("stop", "--wait", "--mode", "immediate")

    def _run_pg_ctl(self, *arguments):
        command = [self._pg_ctl, "--silent", "--pgdata", str(self.directory / "data"), *arguments]
        subprocess.run(command, user=self._user, cwd=self.directory, check=True)


def find_child(server, name):
    """Return the workers (by PID), or the dialogue, media, Redis or Kamailio process."""
    children = sorted(psutil.Process(server.process.pid).children(), key=lambda p: p.pid)
    if name == "workers":
        return [p for p in children if p.name().startswith("worker")]
    return next(p for p in children if p.name().startswith(name))


def kill_process(process):
    os.kill(process.pid, signal.SIGKILL)


def probe_monitor(server, path):
    try:
        with urllib.request.urlopen(f"http://{server.settings['monitor']}{path}", timeout=5) as r:
            return r.status, r.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def make_console(directory, **settings):
    return ServerProcess(
        directory,
        (*PEHCHAN_COMMAND, "console"),
        console_listen=f"127.0.0.1:{find_free_port()}",
        **settings,
    )
