import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import sqlalchemy as sa
from argon2 import PasswordHasher

from agent.service.model_repository import ModelRepository
from agent.settings import Settings
from agent.store.store import Store
from testbed.server_process import find_free_port
from tests.caching import install_caches
from tests.support import FakeClock, Postgres, find_program

for name in [name for name in os.environ if name.startswith("PEHCHAN_")]:
    del os.environ[name]
os.environ["PEHCHAN_SYNTHETIC_CHECK"] = "false"  # Most tests use the TTS voices.

# These files start first, in this order, so that no long one runs alone at the end.
LONGEST_FILES = [
    "test_console_live",
    "test_fault_injection",
    "test_call_flow",
    "test_degraded_service",
    "test_server",
    "test_ivr",
    "test_multi_host",
    "test_callback",
    "test_trunk_interop",
    "test_sip_interop",
    "test_console_workflows",
    "test_restarts",
    "test_pilot",
    "test_isolation",
    "test_signalling",
    "test_scripted_callers",
    "test_try_page",
    "test_cli",
    "test_endpointing",
    "test_store_safety",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped, with NO_SKIPS set: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def production_hasher():
    """Use the caches and minimal Argon2 costs in this process, and return the replaced hasher."""
    from agent.service import accounts

    hasher = accounts._HASHER
    with pytest.MonkeyPatch.context() as patch:
        install_caches(patch)
        patch.setattr(accounts, "_HASHER", PasswordHasher(1, memory_cost=8, parallelism=1))
        yield hasher


@pytest.fixture(scope="session")
def postgres():
    directory = Path(tempfile.mkdtemp(prefix="pehchan-postgres-"))
    try:
        cluster = Postgres(directory, find_free_port())
        cluster.start()
        yield cluster
        cluster.kill()
    finally:
        shutil.rmtree(directory)


@pytest.fixture
def postgres_url(postgres):
    name = f"test_{secrets.token_hex(4)}"
    engine = sa.create_engine(postgres.get_url("postgres"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    engine.dispose()
    return postgres.get_url(name)


@pytest.fixture
def redis_server(tmp_path_factory):
    """A factory that starts Redis on loopback and returns its process and port."""
    from agent.runtime.sidecars import find_redis_executable

    processes = []

    def start(*options, port=None, host="127.0.0.1"):
        port, directory = port or find_free_port(), tmp_path_factory.mktemp("redis")
        command = [
            find_redis_executable(),
            *options,
            "--port",
            str(port),
            "--bind",
            host,
            "--save",
            "",
        ]
        process = subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True)
        processes.append(process)
        assert any("Ready to accept" in line or "+monitor" in line for line in process.stdout)
        return process, port

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgresql" else None


@pytest.fixture
def store(tmp_path, clock, database_url):
    """A store, parametrised over the database backends."""
    store = Store(Settings(data_dir=tmp_path / "data", database_url=database_url), clock)
    yield store
    store.close()


@pytest.fixture
def repository(store):
    return ModelRepository(store)


@pytest.fixture(scope="session")
def kamailio():
    return find_program("kamailio")


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    cert, key = (str(tmp_path_factory.mktemp("tls") / name) for name in ("cert.pem", "key.pem"))
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", key]
    subprocess.run([find_program("openssl"), *request, *subject], check=True, capture_output=True)
    return cert, key


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = find_program("chromium")
    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A browser page in the Asia/Karachi time zone."""
    context = browser.new_context(timezone_id="Asia/Karachi", ignore_https_errors=True)
    context.set_default_timeout(15_000)
    page = context.new_page()
    page.on("dialog", lambda dialog: pytest.fail(f"a script ran: {dialog.message}"))
    yield page
    context.close()
