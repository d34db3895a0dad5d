"""The console in real Chromium, and `pehchan watch`, beside real SIP calls."""

import ssl
import subprocess
import threading
import time
import urllib.request

from playwright.sync_api import expect

from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, build_environment
from tests.scripted import run_call
from tests.support import PASSWORD, finish_calls, load_audio, make_console, run_cli, start_call


def test_console_invites_monitors_and_unlocks(tmp_path, page):
    with ServerProcess(tmp_path) as server, make_console(tmp_path) as web:
        assert "pehchan staff add" in web.wait_for_event("no_accounts")["hint"]
        run_cli(tmp_path, "staff", "add", "clerk", "--role", "manage", stdin=PASSWORD + "\n")
        watch_process = subprocess.Popen(
            [*PEHCHAN_COMMAND, "watch"],
            env=build_environment(data_dir=tmp_path),
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            page.goto(web.find_events("ready")[0]["uri"])
            page.keyboard.type("clerk")  # by keyboard alone
            page.keyboard.press("Tab")
            page.keyboard.type(PASSWORD)
            page.keyboard.press("Enter")
            page.get_by_label("Present password").fill(PASSWORD)
            for label in ("New password", "The new one again"):
                page.get_by_label(label).fill(PASSWORD + "!")
            page.keyboard.press("Enter")
            page.get_by_role("link", name="Speakers").click()
            page.locator("#invite").get_by_label("ID", exact=True).fill("0012345")
            page.get_by_label("Any phone").check()
            page.get_by_role("button", name="Issue a code").click()
            code = page.locator("#code").inner_text()
            page.get_by_role("link", name="Live").click()

            def place_call(event, expected_text, voice, code=None, **handset):
                phone = start_call(server, "0012345", voice, code, **handset)
                caller = threading.Thread(target=finish_calls, args=[phone])
                caller.start()
                expect(page.locator("#live").get_by_text("In progress")).to_be_visible()
                server.wait_for_event(event, timeout_s=120, sip_call_id=phone.sip.call_id)
                expect(page.locator("#decided tbody tr").first).to_contain_text(
                    expected_text, timeout=1000
                )
                caller.join()

            place_call("enrolled", "Enrolled", load_audio("man", 1, 5), code)
            place_call("decision", "Accepted", load_audio("man", 6))
            for _ in range(4):
                run_call(server.repository, ["0012345#"], load_audio("other-man"))
            name = "<img src=x onerror=alert(1)>\\\x1b[31m"
            place_call("decision", "onerror=alert(1)>", load_audio("other-man"), name=name)
            time.sleep(0.5)
        finally:
            watch_process.terminate()

        page.locator("#decided tbody a").first.click()
        expect(page.get_by_text("The voice was not close enough")).to_be_visible()
        expect(page.locator("svg.words rect")).to_have_count(6)
        page.locator("#speaker").click()
        expect(page.locator("#locked")).to_contain_text("Locked until")
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#locked")).to_have_count(0)
        assert (
            run_call(server.repository, ["0012345#"], load_audio("man", 8)).verdict[0] == "accept"
        )
        page.get_by_role("link", name="اردو").click()
        assert page.evaluate("document.dir") == "rtl"

    watch_output = watch_process.communicate()[0]
    assert [watch_output.count(f" {stage} ") for stage in ("enrolled", "accept", "reject")] == [
        1,
        1,
        5,
    ]
    assert ("onerror" in watch_output, "\x1b" in watch_output) == (True, False)


def test_console_serves_tls(tmp_path, certificate):
    with make_console(
        tmp_path, console_certificate=certificate[0], console_key=certificate[1]
    ) as web:
        context = ssl.create_default_context(cafile=certificate[0])
        with urllib.request.urlopen(
            web.find_events("ready")[0]["uri"], context=context
        ) as response:
            assert b"pehchan staff add" in response.read()
