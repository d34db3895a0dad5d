"""The server and the commands contact nothing, and write nothing, beyond what the settings name."""

import re
import subprocess

from testbed.server_process import PEHCHAN_COMMAND, build_environment
from tests.support import build_unshare_command, find_program, load_audio, write_audio

# The call takes about 20 s, which is long enough for a library's first report to fall due.
SCRIPT = """
set -e
"$@" enrol 1234 enrol --any-phone
"$@" serve >../data/serve.log & line=$!
"$@" console >../data/console.log & console=$!
trap 'kill $line $console; wait' EXIT
timeout 90 sh -c 'until grep -q ready ../data/serve.log; do sleep 0.2; done'
"$@" verify 1234 call
"$@" identify call --engine paper --closed-set
"$@" evaluate trials --report ../data/report.html
"$@" call sip:pehchan@127.0.0.1:5060 --id 1234 --voice call
"$@" backup ../data/backup
"$@" doctor
"""
WRITE_PATTERN = re.compile(
    r'(?:mkdir(?:at)?\(|open(?:at)?\((?=.*O_CREAT))(?:[^",]*, )?"(/[^"]*)".*= \d'
)


def test_no_external_connection_and_no_stray_file(tmp_path):
    work_directory, data_directory, home = tmp_path / "work", tmp_path / "data", tmp_path / "home"
    write_audio(work_directory / "enrol", load_audio("man", 1, 5))
    write_audio(work_directory / "call", load_audio("man", 6, 7))
    for voice in ("man", "woman"):
        write_audio(work_directory / "trials" / voice / "enrol", load_audio(voice, 1, 3))
        write_audio(work_directory / "trials" / voice / "call", load_audio(voice, 6, 6))
    data_directory.mkdir(0o700)
    home.mkdir()
    initial_paths = sorted(work_directory.rglob("*"))
    env = {
        k: v
        for k, v in build_environment(data_dir=data_directory).items()
        if not k.startswith(("ORT_", "XDG_"))
    }
    trace = [find_program("strace"), "-fqq", "--seccomp-bpf", "-o", tmp_path / "trace"]
    trace += ["-e", "trace=connect,sendto,sendmmsg,open,openat,mkdir,mkdirat"]
    unshare_command = [
        *build_unshare_command("net"),
        f'{find_program("ip")} link set lo up && exec "$@"',
        "sh",
    ]
    result = subprocess.run(
        [*unshare_command, *trace, "sh", "-c", SCRIPT, "sh", *PEHCHAN_COMMAND],
        env=env | {"HOME": str(home), "PYTHONDONTWRITEBYTECODE": "1"},
        cwd=work_directory,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    lines = (tmp_path / "trace").read_text().splitlines()
    # PJSIP learns its own address by connecting a UDP socket here, and closes it with nothing sent.
    lines = [line for line in lines if not re.search(r'connect\(.*"1\.1\.1\.1"', line)]
    destinations = {
        match for line in lines for match in re.findall(r'htons\((\d+)\).*?"([\d.:a-f]+)"', line)
    }
    assert ("5060", "127.0.0.1") in destinations
    assert [
        (port, host) for port, host in destinations if host != "127.0.0.1" or port == "53"
    ] == []
    written_paths = {path for line in lines for path in WRITE_PATTERN.findall(line)}
    assert str(data_directory / "pehchan.db") in written_paths
    assert [
        path for path in written_paths if not path.startswith((str(data_directory), "/dev/"))
    ] == []
    assert (list(home.iterdir()), sorted(work_directory.rglob("*"))) == ([], initial_paths)
