"""`pehchan setup` and the lookup of what it installs. `.ci/check-install` uses real packages."""

import hashlib
import io
import json
import os
import platform
import subprocess
import sys
import tarfile
from dataclasses import replace

import pytest

from agent.cli.app import run
from agent.errors import InputError
from agent.runtime import conda, installation, sidecars
from agent.settings import Settings
from testbed.server_process import build_environment
from tests.support import build_unshare_command


def write_package(directory, name, version, script="#!/bin/sh\n"):
    """Write a conda package with the single executable `name`, and return the archive's path."""
    index = {"name": name, "version": version, "build": "0", "build_number": 0}
    files = {
        "info/index.json": json.dumps(index | {"subdir": "linux-64"}),
        "info/files": f"bin/{name}\n",
        f"bin/{name}": script,
    }
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{name}-{version}-0.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        for file_name, text in files.items():
            member = tarfile.TarInfo(file_name)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    with (directory / conda.CHECKSUM_FILE).open("a") as checksums:
        print(hashlib.sha256(path.read_bytes()).hexdigest(), path.name, sep="  ", file=checksums)
    return path


@pytest.fixture(autouse=True)
def runtime_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(installation, "RUNTIME_DIRECTORY", tmp_path / "libexec/pehchan")
    return installation.RUNTIME_DIRECTORY


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """A package directory, on a system with no redis-server."""
    monkeypatch.setenv("PATH", str(tmp_path))
    write_package(tmp_path / "packages/sip", "python", "3.12.0")
    write_package(tmp_path / "packages/sip", "pip", "26.0")
    write_package(tmp_path / "packages/redis", "redis-server", "8.0")
    return tmp_path / "packages"


def assert_setup_fails(capsys, arguments, expected_error):
    assert run(["setup", *map(str, arguments)]) == 2
    errors = [line for line in capsys.readouterr().err.splitlines() if not line.endswith("...")]
    assert len(errors) == 1
    assert expected_error in errors[0]
    assert not installation.get_sip_environment().prefix.exists()


def test_lookup_errors_suggest_setup_until_installed(packages, runtime_directory):
    with pytest.raises(InputError, match="run `pehchan setup`"):
        installation.find_sip_python(Settings())
    with pytest.raises(InputError, match="run `pehchan setup`"):
        sidecars.find_redis_executable()
    assert run(["setup", "--from", str(packages)]) == 0
    assert installation.find_sip_python(Settings()) == runtime_directory / "sip/bin/python"
    assert sidecars.find_redis_executable() == str(runtime_directory / "redis/bin/redis-server")


def test_installed_runtime_is_world_executable(packages, tmp_path):
    previous_umask = os.umask(0o077)
    try:
        installation.install_runtime(Settings(), packages)
    finally:
        restored_umask = os.umask(previous_umask)
    assert restored_umask == 0o077
    paths = [tmp_path / "libexec", *(tmp_path / "libexec").rglob("*")]
    assert [path for path in paths if not path.stat().st_mode & 0o004] == []
    assert installation.find_sip_python(Settings()).stat().st_mode & 0o001


def test_repeated_setup_reads_no_packages(packages, tmp_path, capsys):
    installation.install_runtime(Settings(), packages)
    capsys.readouterr()
    assert run(["setup", "--from", str(tmp_path)]) == 0
    assert capsys.readouterr().err == ""


def test_system_redis_is_preferred(packages, tmp_path, runtime_directory):
    (tmp_path / "redis-server").touch(0o755)
    installation.install_runtime(Settings(), packages)
    assert sidecars.find_redis_executable() == str(tmp_path / "redis-server")
    assert not (runtime_directory / "redis").exists()


def test_sip_python_is_not_resolved_and_needs_no_environment(packages, tmp_path, runtime_directory):
    (tmp_path / "python").symlink_to(sys.executable)
    settings = Settings(sip_python=tmp_path / "python")
    installation.install_runtime(settings, packages)
    assert installation.find_sip_python(settings) == tmp_path / "python"
    assert not (runtime_directory / "sip").exists()


@pytest.mark.parametrize("name", ["missing", "not-executable", "."])
def test_sip_python_must_be_an_executable_file(tmp_path, name):
    (tmp_path / "not-executable").touch(0o644)
    with pytest.raises(InputError, match=r"sip_python: .* is not an executable file"):
        installation.find_sip_python(Settings(sip_python=tmp_path / name))


def test_interrupted_installation_is_incomplete_and_reinstalled(packages, runtime_directory):
    write_package(packages / "killed/sip", "python", "3.12.1", "#!/bin/sh\nkill -KILL $PPID\n")
    write_package(packages / "killed/sip", "pip", "26.0")
    assert run_setup_process(runtime_directory, "--from", packages / "killed").returncode == -9
    sip_environment = installation.get_sip_environment()
    assert (sip_environment.executable.exists(), sip_environment.is_installed()) == (True, False)
    installation.install_runtime(Settings(), packages)
    assert sip_environment.executable.read_text() == "#!/bin/sh\n"
    assert sorted(path.name for path in runtime_directory.iterdir()) == ["redis", "sip"]


def test_changed_pin_invalidates_the_environment(packages):
    installation.install_runtime(Settings(), packages)
    sip_environment = installation.get_sip_environment()
    assert sip_environment.is_installed()
    assert not replace(sip_environment, requirements="pjsua2-python==3").is_installed()


def test_corrupt_package_is_rejected(packages, capsys):
    (packages / "sip/pip-26.0-0.tar.bz2").write_bytes(b"truncated")
    assert_setup_fails(capsys, ["--from", packages], "pip-26.0-0.tar.bz2 is missing or corrupt")


def test_wrong_python_version_is_rejected(tmp_path, capsys):
    write_package(tmp_path / "sip", "python", "3.13.0")
    assert_setup_fails(capsys, ["--from", tmp_path], "no package matches python=3.12")


def test_pip_failure_prints_one_line(tmp_path, capsys):
    script = "#!/bin/sh\nprintf 'ERROR: wrong hash\\n  details\\n' >&2; exit 1\n"
    write_package(tmp_path / "sip", "python", "3.12.0", script)
    write_package(tmp_path / "sip", "pip", "26.0")
    assert_setup_fails(capsys, ["--from", tmp_path], "cannot install pjsua2: wrong hash")


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--from", "missing"], "missing is not a directory"),
        (["--from", "."], "SHA256SUMS is missing"),
        (["--from", ".", "--download", "."], "not both"),
    ],
)
def test_invalid_arguments_are_rejected(capsys, arguments, expected_error):
    assert_setup_fails(capsys, arguments, expected_error)


def test_unsupported_architecture_is_rejected(monkeypatch, capsys):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert_setup_fails(capsys, [], "only for x86-64 Linux, and this machine is aarch64")


def test_read_only_installation_is_rejected(monkeypatch, capsys):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert_setup_fails(capsys, [], "run `pehchan setup` as its owner")


def test_setup_without_a_network_fails_with_one_line(runtime_directory):
    result = run_setup_process(
        runtime_directory, wrapper=[*build_unshare_command("net"), '"$@"', "sh"]
    )
    _, error = result.stderr.splitlines()
    assert result.returncode == 2
    assert error.startswith("pehchan: cannot download python from conda-forge")
    assert list(runtime_directory.iterdir()) == []


def run_setup_process(runtime_directory, *arguments, wrapper=()):
    script = (
        "import pathlib, agent.cli, agent.runtime.installation as i; "
        f"i.RUNTIME_DIRECTORY = pathlib.Path({str(runtime_directory)!r}); agent.cli.main()"
    )
    command = [*wrapper, sys.executable, "-c", script, "setup", *arguments]
    return subprocess.run(
        command, env=build_environment(), capture_output=True, text=True, timeout=90
    )
