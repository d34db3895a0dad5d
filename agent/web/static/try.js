// The "Try it" page. All text is set with textContent, so none is parsed as HTML.

import { Microphone } from "./microphone.js";

const form = document.getElementById("try");
const fields = form.elements;
const [panel, message, wordDisplay, faultList, callLink] = ["progress", "message", "word", "faults", "call"].map(
  (id) => document.getElementById(id),
);
const progress = panel.querySelector("progress");
const phrases = new Map(
  [...document.getElementById("phrases").children].map((span) => [span.dataset.key, span.textContent]),
);

function showMessage(text, className = "") {
  message.textContent = text;
  message.className = className;
}

function showResult({ call, outcome, reason, faults }) {
  faultList.replaceChildren(
    ...faults.map(({ word, fault }) => {
      const item = document.createElement("li");
      item.textContent = `${word.toUpperCase()}: ${phrases.get(`reason_${fault}`)}`;
      return item;
    }),
  );
  if (!outcome) return;
  const text = phrases.get(outcome) + (reason ? `: ${phrases.get(`reason_${reason}`)}` : "");
  showMessage(text, ["accept", "enrolled"].includes(outcome) ? "notice good" : "notice bad");
  callLink.href = `/calls/${call}`;
  callLink.hidden = false;
}

async function postRequest(path, body) {
  const headers = { Accept: "application/json", "X-CSRF-Token": form.dataset.token };
  if (!(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`/try/${path}`, { method: "POST", headers, body });
  if (response.redirected) {
    location.assign(response.url); // to the login page, or to an approval request
    throw new Error(phrases.get("error_other"));
  }
  const content = await response.json();
  if (!response.ok) throw new Error(phrases.get(`error_${response.headers.get("X-Error-Kind")}`) ?? content.detail);
  return content;
}

function playPrompt(word) {
  const audio = new Audio(`/try/prompts/${document.documentElement.lang}/${encodeURIComponent(word)}.wav`);
  return new Promise((resolve) => {
    audio.onended = audio.onerror = resolve; // The word is also displayed, so a failure is not fatal.
    audio.play().catch(resolve);
  });
}

async function recordWords(microphone, words, instruction) {
  const body = new FormData();
  progress.max = words.length;
  for (const [index, word] of words.entries()) {
    progress.value = index;
    showMessage(phrases.get(instruction));
    if (fields.prompts.checked) await playPrompt(word);
    const recording = await microphone.recordWord(() => (wordDisplay.textContent = word.toUpperCase()));
    wordDisplay.textContent = "";
    body.append(word, recording, "recording");
  }
  progress.removeAttribute("value");
  showMessage(phrases.get("sending"));
  return body;
}

async function enrolSpeaker(microphone, claim) {
  fields.code.value ||= (await postRequest("invitations", { id: claim.id })).code;
  const words = Array(Number(fields.rounds.value)).fill(form.dataset.words.split(" ")).flat();
  const body = await recordWords(microphone, words, "say");
  for (const [name, value] of Object.entries({ ...claim, code: fields.code.value, consent: true })) {
    body.append(name, value);
  }
  const result = await postRequest("enrolments", body);
  if (result.outcome === "enrolled") fields.code.value = "";
  showResult(result);
}

async function verifySpeaker(microphone, claim) {
  let result = await postRequest("challenges", claim);
  for (let instruction = "say"; result.challenge; instruction = "again") {
    const body = await recordWords(microphone, result.words, instruction);
    result = await postRequest(`challenges/${result.challenge}`, body);
    showResult(result);
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const isEnrolment = event.submitter.value === "enrol";
  const fieldset = form.querySelector("fieldset");
  let microphone;
  panel.hidden = progress.hidden = false;
  callLink.hidden = fieldset.disabled = true;
  faultList.replaceChildren();
  showMessage("");
  try {
    if (isEnrolment && !fields.consent.checked) throw new Error(phrases.get("needs_consent"));
    microphone = await Microphone.open().catch(() => {
      throw new Error(phrases.get("no_microphone"));
    });
    const claim = { id: fields.speaker_id.value, phone: fields.phone.value };
    await (isEnrolment ? enrolSpeaker : verifySpeaker)(microphone, claim);
  } catch (error) {
    showMessage(error.message, "notice bad");
  } finally {
    microphone?.close();
    wordDisplay.textContent = "";
    progress.hidden = true;
    fieldset.disabled = false;
  }
});
