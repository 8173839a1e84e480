// Forms that save. A page is left only once its form is stored, so no refusal loses what was typed.
"use strict";

const SAVING_FORMS = "main form[method=post]";

const editedFields = new Set();
let savedForm = null;
let isRedrawn = false;

function paragraph(className, role, ...content) {
  const made = Object.assign(document.createElement("p"), { className });
  made.setAttribute("role", role);
  made.append(...content);
  return made;
}

function showRefusal(form, { message, field, replaces, link }) {
  const lead = Object.assign(document.createElement("b"), { textContent: "Not saved. " });
  const said = paragraph("refusal", "alert", lead, message, link ?? "");
  const control = field && form.querySelector(`[name="${field}"]:not([type=hidden])`);
  if (control) {
    const row = control.closest(".inline, .beside") ?? control.closest("label") ?? control;
    if (row === form) form.append(said);
    else row.after(said);
    control.setAttribute("aria-invalid", "true");
    control.focus();
  } else form.append(said);
  said.scrollIntoView({ block: "nearest" });
  if (!replaces) return;
  const name = `replaces.${field}`;
  form.elements[name]?.remove();
  const attributes = { type: "hidden", name, value: replaces };
  form.append(Object.assign(document.createElement("input"), attributes));
}

function askToSignIn(form) {
  const href = `/sign-in?${new URLSearchParams({ next: location.pathname + location.search })}`;
  const link = Object.assign(document.createElement("a"), { href, target: "_blank" });
  link.append("Sign in in a new tab");
  const rest = document.createDocumentFragment();
  rest.append(link, ", then save again here.");
  showRefusal(form, { message: "This browser is no longer signed in. ", link: rest });
}

// The server has drawn the form anew, as when it joins two people's edits.
function showPage(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html").querySelector("main");
  document.querySelector("main").replaceChildren(...fresh.children);
  isRedrawn = true;
  document.querySelector("main [role=alert]")?.scrollIntoView();
}

async function sendForm(form, submitter) {
  const response = await fetch(form.getAttribute("action"), {
    method: "POST",
    body: new URLSearchParams(new FormData(form, submitter)),
    headers: { "x-made-for": form.closest("main").dataset.madeFor },
  });
  const type = response.headers.get("content-type") ?? "";
  if (response.ok) {
    const { next, confirmation } = await response.json();
    if (confirmation) sessionStorage.confirmation = confirmation;
    savedForm = form;
    location.assign(next);
  } else if (response.status === 401) askToSignIn(form);
  else if (type.includes("json")) showRefusal(form, await response.json());
  else if (response.status === 409) showPage(await response.text());
  else if (type.includes("plain")) showRefusal(form, { message: await response.text() });
  else throw new Error(response.statusText);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches(SAVING_FORMS) || event.defaultPrevented) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  form.querySelector(".refusal")?.remove();
  form.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
  await sendForm(form, event.submitter).catch(() =>
    showRefusal(form, { message: "The server did not answer. Try again in a moment." }),
  );
  if (form !== savedForm) form.ariaBusy = null;
});

document.addEventListener("input", ({ target }) => {
  if (!target.form?.matches(SAVING_FORMS)) return;
  target.form.autocomplete = "off"; // Or Back would put the text in the next person's page.
  editedFields.add(target);
});

addEventListener("beforeunload", (event) => {
  const isUnsaved = (field) =>
    field.isConnected && field.form !== savedForm && field.value !== field.defaultValue;
  if (![...editedFields].some(isUnsaved) && (savedForm || !isRedrawn)) return;
  event.preventDefault();
  if (savedForm) savedForm.ariaBusy = null; // The visitor may choose to stay.
});

addEventListener("pageshow", (event) => event.persisted && savedForm && location.reload());

if (sessionStorage.confirmation) {
  document.body.append(paragraph("confirmation", "status", sessionStorage.confirmation));
  sessionStorage.removeItem("confirmation");
}
