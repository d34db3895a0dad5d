"use strict";

const POLL_MS = 350;
const live = document.getElementById("live");
let shown = "";

// The server renders and escapes the rows, so no caller's text is ever handled here.
async function refresh() {
  try {
    if (!document.hidden) {
      const query = new URLSearchParams(location.search);
      query.set("rows_only", "true");
      const response = await fetch(`/?${query}`, { signal: AbortSignal.timeout(5000) });
      if (response.redirected) return location.assign(response.url);
      if (!response.ok) throw new Error(response.statusText);
      const rows = await response.text();
      if (rows !== shown) {
        const focused = document.activeElement.id;
        live.innerHTML = shown = rows;
        document.getElementById(focused)?.focus({ preventScroll: true });
      }
      document.getElementById("offline").hidden = true;
    }
  } catch {
    document.getElementById("offline").hidden = false;
  }
  setTimeout(refresh, POLL_MS);
}

if (live) refresh();

document.getElementById("back")?.addEventListener("click", (event) => {
  if (history.length > 1) {
    event.preventDefault();
    history.back();
  }
});
