"""Kamailio, the SIP proxy: generates its configuration, and relays its log."""

import base64
import re
import shutil
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from agent.errors import InputError
from agent.ipc.shared_state import DIALOG_TTL_S
from agent.logs import log
from agent.redaction import redact_text
from agent.settings import Address, Settings

_TEMPLATE_PATH = Path(__file__).with_name("kamailio.cfg.j2")
# A file for each answered call, which route[SAVE_DIALOG] writes and route[FORGET] truncates.
_DIALOG_DIRECTORY = "dialogs"
_WARNING_PATTERN = re.compile(
    r"\s*\d+\(\d+\) (?:WARNING|ERROR|CRITICAL|ALERT): (?:\S+ \[\S+\]: )?(.*)"
)
_REFUSAL_PATTERN = re.compile(r"<script>: refused (\d+) (\S+) (\S+) (.*)")


def find_executable() -> str:
    path = shutil.which("kamailio") or shutil.which("kamailio", path="/usr/sbin:/usr/local/sbin")
    if not path:
        raise InputError(
            "any address but loopback, TLS, or more lines than one worker holds need Kamailio: "
            "sudo apt-get install kamailio kamailio-tls-modules"
        )
    return path


def supports_parameter(assignment: str, directory: Path) -> bool:
    """Return whether the installed Kamailio accepts the core parameter `assignment`."""
    script = directory / "probe.cfg"
    script.write_text(f"dns=no\nrev_dns=no\nauto_aliases=no\nlisten=127.0.0.1\n{assignment}\n")
    result = subprocess.run([find_executable(), "-c", "-E", "-f", script], capture_output=True)
    script.unlink()
    return result.returncode == 0


def write_config(
    settings: Settings, targets: Mapping[Address, int], internal_address: Address, secret: str
) -> Path:
    """Write the configuration, and return the working directory for `build_command`.

    `targets` maps workers (reached from `internal_address`) to slot counts, or other hosts to 0.
    The supervisor sends commands to `internal_address`, authenticated by `secret`.
    """
    import jinja2  # A single-worker server never needs it.

    for path in (settings.tls_certificate, settings.tls_key):
        if path and not path.is_file():
            raise InputError(f"settings tls_certificate and tls_key: there is no file {path}")
    directory = settings.data_dir / f"kamailio-{settings.listen}"
    directory.mkdir(mode=0o700, exist_ok=True)
    (directory / _DIALOG_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
    prune_dialogs(directory)
    # Fixed names keep the operator's paths, and whatever they contain, out of the script.
    for name, path in (("tls.crt", settings.tls_certificate), ("tls.key", settings.tls_key)):
        (directory / name).unlink(missing_ok=True)
        if path:
            (directory / name).symlink_to(path)
    template = jinja2.Template(
        _TEMPLATE_PATH.read_text(), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    is_front = not any(targets.values())
    source_address = settings.listen if is_front else internal_address
    script = template.render(
        s=settings,
        inner=internal_address,
        home=source_address,
        is_front=is_front,
        secret=secret,
        dialog_directory=_DIALOG_DIRECTORY,
        dialog_ttl_s=DIALOG_TTL_S,
        supports_parameter=lambda assignment: supports_parameter(assignment, directory),
    )
    (directory / "kamailio.cfg").write_text(script)
    socket_attribute = f"socket=udp:{source_address}"
    rows = [
        f"1 sip:{address} 0 0 duid=t{n};maxload={slot_count};{socket_attribute}\n"
        for n, (address, slot_count) in enumerate(targets.items())
    ]
    (directory / "targets.list").write_text("".join(rows))
    return directory


def prune_dialogs(directory: Path) -> None:
    """Delete the files of ended and expired dialogs, which Kamailio's script cannot do."""
    for path in (directory / _DIALOG_DIRECTORY).glob("*"):
        with suppress(OSError):
            file_stat = path.stat()
            # An ended dialog's file holds one byte. One that is being written may be empty.
            if time.time() - file_stat.st_mtime > (DIALOG_TTL_S if file_stat.st_size > 1 else 5):
                path.unlink()


def read_call_ids(directory: Path) -> list[str]:
    """Return the Call-ID of each saved dialog."""
    call_ids = []
    for path in (directory / _DIALOG_DIRECTORY).glob("*"):
        with suppress(OSError, ValueError):
            call_ids.append(base64.b64decode(path.read_text().partition(",")[0]).decode())
    return [call_id for call_id in call_ids if re.fullmatch(r"\S+", call_id)]


def build_command() -> list[str]:
    return [find_executable(), "-DD", "-E", "-f", "kamailio.cfg", "-Y", ".", "-w", ".", "-m", "128"]


def relay_log_line(line: str) -> None:
    if not (warning := _WARNING_PATTERN.match(line)):
        return
    if refusal := _REFUSAL_PATTERN.match(warning[1]):
        status, host, call_id, hint = refusal.groups()
        log.warning(
            "call_refused",
            sip_call_id=call_id,
            host=host,
            status=int(status),
            hint=redact_text(hint),
        )
    elif f"/{_DIALOG_DIRECTORY}/" not in line or "file_read" not in line:  # an unknown dialog
        # Kamailio quotes the message that it could not parse, in square brackets.
        log.warning("kamailio", detail=redact_text(warning[1].partition("[")[0]))
