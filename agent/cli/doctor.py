"""The checks of `pehchan doctor`. Each returns a summary, or raises InputError with the fix."""

import shutil
from collections.abc import Iterator
from functools import cached_property

from agent.audio.prompts import URDU, PromptCatalogue
from agent.cli.common import open_store
from agent.errors import DatabaseError, InputError
from agent.ipc.shared_state import HealthStatus
from agent.ipc.sockets import is_listening
from agent.recognition.engines import load_engine
from agent.runtime import server, sidecars
from agent.runtime.installation import find_sip_python
from agent.runtime.sip_workers import probe_call_limit
from agent.service import maintenance, webhooks
from agent.settings import Settings
from agent.sip import kamailio
from agent.store.store import Store

MAX_WEBHOOK_AGE_S = 600


class Diagnostics:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def run(self) -> Iterator[tuple[str, bool, str]]:
        """Yield each check's name, whether it passed, and its message."""
        checks = {
            "sip": self.check_sip,
            "address": self.check_address,
            "database": self.check_database,
            "clock": self.check_clock,
            "files": self.check_files,
            "redis": self.check_redis,
            "prompts": self.check_prompts,
            "engine": self.check_engine,
            "checks": self.check_safeguards,
            "handover": self.check_transfer,
            "webhooks": self.check_webhooks,
        }
        for name, check in checks.items():
            try:
                yield name, True, check()
            except (InputError, DatabaseError, OSError) as error:
                yield name, False, str(error)

    @cached_property
    def _store(self) -> Store:
        return open_store()

    def check_sip(self) -> str:
        server.check_sip_settings(self._settings)
        sip_python = find_sip_python(self._settings)
        capacity = probe_call_limit(sip_python, self._settings.lines)
        summary = f"pjsua2 holds {capacity} calls a worker, in {sip_python}"
        if server.is_proxy_required(self._settings, capacity):
            return f"{summary}, behind {kamailio.find_executable()}"
        return summary

    def check_address(self) -> str:
        settings = self._settings
        if is_listening(server.get_dialogue_socket_path(settings)):
            if health_error := HealthStatus.from_file(server.get_health_path(settings)).get_error():
                raise InputError(f"Pehchan is running on {settings.listen}, but {health_error}")
            return f"Pehchan is serving on {settings.listen}"
        server.check_port(settings.listen)
        return f"{settings.listen} is free"

    def check_database(self) -> str:
        if error := maintenance.check_database(self._store):
            raise InputError(f"it is not writable: {error}")
        if count := maintenance.count_invalid_ids(self._store):
            raise InputError(
                f"{count} speakers cannot key their ID: add its length to id_lengths, or, "
                "if it has letters, its pattern to id_patterns"
            )
        return f"{self._store.database.dialect_name} opens with {self._store.keyring.path}"

    def check_clock(self) -> str:
        if clock_error := maintenance.check_clock(self._store):
            raise InputError(
                f"{clock_error}. Correct the clock or, if it is right, run confirm-clock"
            )
        return "the time is credible"

    def check_files(self) -> str:
        directory, key_file = self._settings.data_dir, self._settings.key_file
        for path in filter(None, (key_file, *directory.glob("pehchan.*"))):
            if path.stat().st_mode & 0o077:
                raise InputError(f"others can read {path}: run chmod go= on it")
        if error := maintenance.check_disk(self._settings):
            raise InputError(error)
        return f"{directory} is private, with {shutil.disk_usage(directory).free // 10**9} GB free"

    def check_redis(self) -> str:
        if not self._settings.redis_url:
            return f"serve runs its own, with {sidecars.find_redis_executable()}"
        if error := self._store.cache.check_health():
            raise InputError(
                f"it cannot keep models ({error}): redis_url must name a primary that is not a "
                "Cluster. Calls go on from the database"
            )
        return "it keeps models"

    def check_prompts(self) -> str:
        directory, catalogue = (
            self._settings.prompts_dir,
            PromptCatalogue.from_settings(self._settings),
        )
        if directory and not any(
            prompt_set.custom for prompt_set in catalogue.prompt_sets.values()
        ):
            raise InputError(f"{directory} holds no prompt: name the recordings like greeting.wav")
        messages = []
        for language, prompt_set in catalogue.prompt_sets.items():
            messages.append(
                f"{language}: {len(prompt_set.audio) - len(prompt_set.missing_names)} load, "
                f"{len(prompt_set.custom)} of them your own"
            )
            if prompt_set.missing_names:
                messages.append(
                    f"It lacks, and plays in Urdu: {', '.join(sorted(prompt_set.missing_names))}"
                )
            elif (prompt_set.custom or (directory and language == URDU)) and (
                bundled := prompt_set.audio.keys() - prompt_set.custom
            ):
                messages.append(f"Ours play for: {', '.join(sorted(bundled))}")
        if catalogue.ignored_directories:
            messages.append(
                "These directories name no language, and are ignored: "
                f"{', '.join(catalogue.ignored_directories)}"
            )
        return ". ".join(messages)

    def check_engine(self) -> str:
        version = load_engine(self._settings.engine).version
        if maintenance.is_threshold_outdated(self._store, version):
            raise InputError(
                f"this site's threshold was set for another version than {version}, and is "
                "used only if stricter than the default: run calibrate, with --set or --reset"
            )
        return f"{version} loads"

    def check_safeguards(self) -> str:
        """Require synthetic_check, except on loopback, where a trial may use synthetic speech."""
        settings = self._settings
        summary = "this is a pilot, so nobody is accepted" if settings.pilot else "all are on"
        if settings.synthetic_check:
            return summary
        warning = "synthetic_check is off, so a made voice can pass: use that only for a trial"
        if not settings.listen.host.is_loopback:
            raise InputError(warning)
        return f"warning: {warning}"

    def check_transfer(self) -> str:
        settings = self._settings
        if transfer_target := settings.agent_uri:
            return f"callers who need a person go to {transfer_target}"
        if not settings.listen.host.is_loopback:
            raise InputError("a rejected caller cannot reach a person: set on_person")
        return "none is set, which will do for a trial"

    def check_webhooks(self) -> str:
        backlog = webhooks.measure_backlog(self._store)
        if not backlog.event_count:
            return (
                "the backlog is empty" if self._settings.webhook_url else "webhook_url is not set"
            )
        summary = (
            f"the backlog is {backlog.event_count}, and its oldest event is "
            f"{backlog.oldest_age_s:.0f} s old (last error: {backlog.last_error or 'none'})"
        )
        if backlog.oldest_age_s > MAX_WEBHOOK_AGE_S:
            raise InputError(
                f"{summary}: check the receiver, and that serve or console runs with webhook_url"
            )
        return summary
