// Labelling: no run is labelled unseen, and no note is lost.
"use strict";

const DOUBLE_CLICK_MS = 500;

// The second half of a double click or tap may land on the next run's page.
function ignoreSecondClicks(form) {
  const wait = Number(sessionStorage.clickedAt ?? 0) + DOUBLE_CLICK_MS - Date.now();
  if (wait > 0) {
    form.classList.add("settling");
    setTimeout(() => form.classList.remove("settling"), Math.min(wait, DOUBLE_CLICK_MS));
  }
  form.addEventListener("click", (event) => {
    if (!event.target.closest("a, button")) return;
    if (event.detail > 1) event.preventDefault();
    if (event.detail > 0) sessionStorage.clickedAt = Date.now(); // A key's click counts 0.
  });
}

function saveOnLeaving(form) {
  const { note, annotator, leave_for: leave } = form.elements;
  const name = annotator.value;
  function leaveFor(address, event) {
    if (note.value === note.defaultValue && annotator.value === name) return;
    event.preventDefault();
    leave.value = address;
    form.requestSubmit(leave);
  }
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='/']:not([target])");
    const staysOpen = event.ctrlKey || event.metaKey || event.shiftKey;
    if (link && !staysOpen && !event.defaultPrevented) leaveFor(link.getAttribute("href"), event);
  });
  // The name under "Labelling as" goes with whatever is saved next.
  const naming = document.querySelector("form.annotator");
  naming?.addEventListener("input", ({ target }) => {
    annotator.value = target.defaultValue = target.value;
  });
  naming?.addEventListener("submit", (event) => leaveFor(naming.elements.back.value, event));
}

for (const form of document.querySelectorAll("form.answer[method=post]")) {
  saveOnLeaving(form);
  ignoreSecondClicks(form);
}

// A pair: one key answers for the first output, and the next for the second, which saves both.
function answerByKeys(form) {
  const sides = [...form.querySelectorAll("fieldset")].filter((each) => each.querySelector("[type=radio]"));
  const open = () => sides.find((each) => !each.querySelector(":checked"));
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input:not([type=radio]), select");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
    if (event.key === "Backspace") form.querySelectorAll(":checked").forEach((each) => (each.checked = false));
    const choices = [...(open()?.querySelectorAll("[type=radio]") ?? [])];
    const choice = choices.find((each) => each.dataset.answer === event.key);
    if (!choice) return;
    choice.checked = true;
    if (!open()) form.requestSubmit();
  });
}

document.querySelectorAll("form.pair").forEach(answerByKeys);
