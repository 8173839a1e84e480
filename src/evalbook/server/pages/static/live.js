// Keeps an open page true. Its data-live regions are replaced, and a page with none says so.
"use strict";

const SHORTEST_PAUSE_MS = 1500;
const LONGEST_WAIT_MS = 15000;

const main = document.querySelector("main");

function replaceKeepingFocus(region, fresh) {
  const focused = [...region.querySelectorAll("a")].indexOf(document.activeElement);
  region.replaceWith(fresh);
  fresh.querySelectorAll("a")[focused]?.focus({ preventScroll: true });
}

function openTheSame(region, fresh) {
  const title = (details) => details.querySelector("summary").textContent;
  const open = new Set([...region.querySelectorAll("details[open]")].map(title));
  for (const details of fresh.querySelectorAll("details")) details.open = open.has(title(details));
}

// Returns null if what was asked for is gone, or needs a new sign-in.
async function read(address, signal) {
  const response = await fetch(address, { headers: { accept: "text/html" }, signal });
  if (response.status >= 500) throw new Error(response.statusText);
  return response.ok && !response.redirected ? response.text() : null;
}

// Returns whether the page can go on following its experiments.
async function refresh() {
  const state = await read(main.dataset.watch, AbortSignal.timeout(LONGEST_WAIT_MS));
  if (state === main.dataset.state) return true;
  const text = state && (await read(location.href));
  const fresh = text && new DOMParser().parseFromString(text, "text/html").querySelector("main");
  // A name in the address may have come to mean a newer experiment.
  if (fresh?.dataset?.watch !== main.dataset.watch) return false;
  const regions = main.querySelectorAll("[data-live]");
  if (!regions.length && fresh.textContent !== main.textContent) return false;
  const changes = new Map();
  for (const region of regions) {
    const replacement = fresh.querySelector(`#${region.id}`);
    if (!replacement) return false;
    openTheSame(region, replacement);
    if (!replacement.isEqualNode(region)) changes.set(region, replacement);
  }
  // Selected text holds back all regions, so that they never show different moments.
  const selection = getSelection();
  const isSelected = (region) => !selection.isCollapsed && selection.containsNode(region, true);
  if ([...changes.keys()].some(isSelected)) return true;
  for (const [region, replacement] of changes) replaceKeepingFocus(region, replacement);
  main.dataset.state = fresh.dataset.state;
  return true;
}

async function follow() {
  let pause = SHORTEST_PAUSE_MS;
  for (let more = true; more; ) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden) continue;
    const started = performance.now();
    const outcome = await refresh().catch(() => "unanswered"); // The server may be restarting.
    document.querySelector("#unanswered").hidden = outcome !== "unanswered";
    more = outcome !== false;
    // A large experiment is asked less often, which leaves the server free to record it.
    pause = Math.max(SHORTEST_PAUSE_MS, 4 * (performance.now() - started));
  }
  document.querySelector("#outdated").hidden = false;
}

if (main.dataset.watch) follow();
