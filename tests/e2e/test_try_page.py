"""The "Try it" page in Chromium, with a recorded voice as its microphone."""

import json
import time

from playwright.sync_api import expect

from agent.policy.roles import Role
from agent.service import challenges
from agent.store import schema
from tests.support import PASSWORD, add_user, load_audio, make_console, read_rows

# Chromium's fake capture file cannot follow a random word order. This replaces the device with a
# stream that plays the next recording of the displayed word. The page's recorder is real.
MICROPHONE_SCRIPT = """
const recordings = %s;
navigator.mediaDevices.getUserMedia = async () => {
  const context = new AudioContext();
  const destination = context.createMediaStreamDestination();
  const silence = new ConstantSourceNode(context, { offset: 0 });
  silence.connect(destination);
  silence.start();
  const display = document.getElementById("word");
  window.wordObserver?.disconnect();
  window.wordObserver = new MutationObserver(() => {
    if (!display.textContent) return;
    const samples = recordings[display.textContent.toLowerCase()].shift();
    const buffer = context.createBuffer(1, samples.length, 8000);
    buffer.copyToChannel(Float32Array.from(samples), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(destination);
    source.start(context.currentTime + 0.05);
  });
  window.wordObserver.observe(display, { childList: true });
  return destination.stream;
};
"""


def test_page_enrols_and_verifies_with_the_microphone(tmp_path, page):
    voice = {
        w: [clip.tolist() for clip in clips] for w, clips in load_audio("other-man", 1, 4).items()
    }
    with make_console(tmp_path) as console:
        add_user(console.store, "clerk", Role.MANAGE)
        # The console's expiry thread must delete this while the page is recording.
        console.store.clock = lambda: time.time() - challenges.CHALLENGE_TTL_S
        challenges.create_challenge(console.store, "clerk", "9999", None)
        page.goto(console.find_events("ready")[0]["uri"])
        page.get_by_label("Name").fill("clerk")
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Try it").click()
        page.wait_for_load_state()
        page.evaluate(f"() => {{ {MICROPHONE_SCRIPT % json.dumps(voice)} }}")
        message = page.locator("#message")

        page.get_by_label("ID", exact=True).fill("<b>")
        page.get_by_role("button", name="Enrol").click()
        expect(message).to_contain_text("Tick the consent box")
        page.get_by_role("button", name="Verify").click()
        expect(message).to_contain_text("An ID")

        page.get_by_label("ID", exact=True).fill("0012345")
        page.get_by_label("I agree").check()
        page.get_by_label("Play the prompt").uncheck()
        page.get_by_label("Rounds to enrol").select_option("3")
        for button, expected_text in (("Enrol", "Enrolled"), ("Verify", "Accepted")):
            page.get_by_role("button", name=button).click()
            expect(page.locator("#call")).to_be_visible(timeout=90_000)
            expect(message).to_contain_text(expected_text)
        page.locator("#call").click()
        expect(page.get_by_text("http:clerk").first).to_be_visible()
        assert read_rows(console, schema.challenges) == []
