"""Times each command as a new process. A test checks that every command is covered."""

import subprocess
from functools import partial
from statistics import median

from benchmarks.speed.fixtures import (
    CALLBACK_SETTINGS,
    RUN_COUNT,
    Deployment,
    Placeholders,
    Timings,
    measure_median_ms,
)
from testbed.server_process import PEHCHAN_COMMAND, build_environment, find_free_port

IMPORT_COMMAND = "speakers import import.csv"
# Order matters: one may undo another. `Deployment.create_placeholders` fills the braces.
ROUTINE_COMMANDS = """--help
speakers invite 1000 --replace
speakers list
speakers show 1000
speakers phones 1000 --phone 03007654321
speakers import-phones phones.csv --dry-run
speakers call-back {callback_speaker} --no-wait
speakers withdraw 1000
speakers unlock 1000
speakers suspend {missed_id} --reason fraud
speakers resume {missed_id}
speakers confirm {missed_id} {missed}
speakers revert 900001
approvals list
approvals approve {approved}
approvals deny {denied}
speakers roll-back 1000
speakers opt-out {spare}
speakers delete {spare}
calls
calls --speaker 1000
calls --reason replay --since 30d --csv
calls {call}
staff add {name}
staff password {name}
staff role {name} --role manage
staff listen {name} deny
staff unlock {name}
staff reset-totp {name}
staff remove {name}
staff add-key {name} --days 90 --network 10.0.0.0/24
staff list
staff audit
pilot label {pilot} 1000
pilot import pilot.csv
pilot unlabelled
pilot report
pilot export export-{spare}
watchlist add {call}
duplicates review 1000 {missed_id}
watchlist list
watchlist remove {call}
verify 1000 trials/man/call
enrol 999999 trials/man/enrol --any-phone --replace
identify trials/man/call
evaluate trials
confirm-clock
setup
doctor"""
BULK_COMMANDS = """call {uri} --id 1001 --voice trials/man/call
calls --csv
calibrate
duplicates list
backup site.backup
key rotate
pilot erase"""
# With no server, and so no Redis.
OFFLINE_COMMANDS = """identify trials/woman/call
restore site.backup
key retire"""
STORELESS_COMMANDS = "demo"
# These run until stopped, and are timed until they print their ready marker.
READY_MARKERS = {
    "serve": "ready",
    "serve --lines 120": "ready",
    "front 127.0.0.1:{port}": "ready",
    "console --listen 127.0.0.1:{port}": "ready",
    "watch": "Watching",
}
_STAFF_COMMANDS = ("speakers", "calls", "staff", "watchlist", "watch", "verify")


def get_target_ms(name: str) -> int | None:
    line = name.removeprefix("pehchan ")
    if line in (IMPORT_COMMAND, *BULK_COMMANDS.splitlines()):
        return None
    return {"--help": 300, "serve": 3000, **dict.fromkeys(_STAFF_COMMANDS, 1000)}.get(
        line.split()[0]
    )


def _spawn_command(deployment: Deployment, line: str, **streams: int) -> subprocess.Popen[str]:
    client_settings = CALLBACK_SETTINGS if "call-back" in line else {}
    env = build_environment(**deployment.server.settings, **client_settings)
    return subprocess.Popen(  # type: ignore[call-overload]
        [*PEHCHAN_COMMAND, *line.split()], env=env, cwd=deployment.directory, text=True, **streams
    )


def _run_command(
    deployment: Deployment, line: str, placeholders: Placeholders, run_index: int
) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    process = _spawn_command(deployment, line.format(**placeholders[run_index]), **pipes)
    stderr = process.communicate("a long enough password\n")[1]
    is_no_match = process.returncode == 1 and line.startswith("identify")
    if process.returncode and not is_no_match:
        raise SystemExit(f"{line}: exit status {process.returncode}: {stderr}")


def _time_commands(deployment: Deployment, lines: str, placeholders: Placeholders) -> Timings:
    return {
        f"pehchan {line}": measure_median_ms(
            partial(_run_command, deployment, line, placeholders), len(placeholders)
        )
        for line in lines.splitlines()
    }


def time_routine_commands(deployment: Deployment) -> Timings:
    return _time_commands(deployment, ROUTINE_COMMANDS, deployment.create_placeholders())


def time_once(deployment: Deployment, lines: str) -> Timings:
    return _time_commands(deployment, lines, [{"uri": deployment.server.uri}])


def time_startups(deployment: Deployment) -> Timings:
    return {
        f"pehchan {line}": median(_time_startup(deployment, line, marker) for _ in range(RUN_COUNT))
        for line, marker in READY_MARKERS.items()
    }


def _time_startup(deployment: Deployment, line: str, marker: str) -> float:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with _spawn_command(deployment, line.format(port=find_free_port()), **pipes) as process:

        def wait_until_ready(_: int) -> None:
            if not any(marker in output for output in process.stdout or ()):
                raise SystemExit(f"{line} ended before it was ready")

        elapsed_ms = measure_median_ms(wait_until_ready, 1)
        process.terminate()  # not SIGINT, which a background job ignores
        process.communicate()
    return elapsed_ms
