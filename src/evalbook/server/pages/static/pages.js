// Keyboard shortcuts, and the updates of a running experiment. The pages work without either.
"use strict";

const SHORTEST_PAUSE_MS = 1500;

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  if (event.target.matches("input, textarea, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const control = [...document.querySelectorAll("[data-key]")].find(
    (each) => each.dataset.key === event.key,
  );
  if (!control) return;
  event.preventDefault();
  if (control.matches("input")) control.select();
  else control.click();
});

function replaceKeepingFocus(region, fresh) {
  const focused = [...region.querySelectorAll("a")].indexOf(document.activeElement);
  region.replaceWith(fresh);
  fresh.querySelectorAll("a")[focused]?.focus({ preventScroll: true });
}

// Returns whether there is more to come.
async function refresh() {
  const response = await fetch(location.href, { headers: { accept: "text/html" } });
  if (!response.ok) return response.status >= 500;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  let waiting = false;
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (!fresh || fresh.isEqualNode(region)) continue;
    const selection = getSelection();
    if (!selection.isCollapsed && selection.containsNode(region, true)) waiting = true;
    else replaceKeepingFocus(region, fresh);
  }
  return waiting || page.querySelector("[data-running]") !== null;
}

async function follow() {
  let pause = SHORTEST_PAUSE_MS;
  for (let more = true; more; ) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden) continue;
    const started = performance.now();
    more = await refresh().catch(() => true); // The server may be restarting.
    // A large experiment is asked less often, which leaves the server free to record it.
    pause = Math.max(SHORTEST_PAUSE_MS, 4 * (performance.now() - started));
  }
}

if (document.querySelector("[data-running]") && document.querySelector("[data-live]")) follow();
