// A dataset's suspects: one key decides on the current one, and moves to the next.
"use strict";

function decideByKeys(form) {
  const suspects = [...form.querySelectorAll("fieldset")];
  let current = suspects[0];
  function mark(suspect) {
    current.classList.remove("current");
    current = suspect ?? current;
    current.classList.add("current");
  }
  function move(step) {
    mark(suspects[suspects.indexOf(current) + step]);
    current.focus({ preventScroll: true });
    current.scrollIntoView({ block: "center" });
  }
  mark(current);
  form.addEventListener("focusin", ({ target }) => mark(target.closest("fieldset")));
  form.addEventListener("input", ({ target }) => {
    if (target.matches("textarea")) current.querySelector("[value=correct]").checked = true;
  });
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("textarea, select");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
    const choices = [...current.querySelectorAll("[type=radio]")];
    const choice = choices.find((each) => each.dataset.answer === event.key);
    const step = choice ? 1 : { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step && event.key !== "e") return;
    event.preventDefault();
    choice?.click();
    if (step) move(step);
    else current.querySelector("textarea")?.select();
  });
  addEventListener("beforeunload", (event) => {
    if (form !== savedForm && form.querySelector(":checked:not([value=''])")) event.preventDefault();
  });
}

document.querySelectorAll("form.suspects").forEach(decideByKeys);
