"use strict";

// Shows the items that hold every word typed in the form, and that `fits` its other fields.
function filter(form, items, wordsOf, fits) {
  if (!form) return;
  const words = items.map((item) => wordsOf(item).toLowerCase());
  const apply = () => {
    const typed = form.elements.text.value.toLowerCase().split(/\s+/);
    items.forEach((item, at) => {
      item.hidden = !(fits(item, form.elements) && typed.every((word) => words[at].includes(word)));
    });
    const shown = items.filter((item) => !item.hidden).length;
    form.querySelector("output").value =
      `${shown.toLocaleString("en")} of ${items.length.toLocaleString("en")}`;
  };
  form.addEventListener("input", apply);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = false;
  apply();
}

const all = (selector) => [...document.querySelectorAll(selector)];
const findings = all(".finding");

filter(
  document.getElementById("filters"),
  findings,
  (finding) => `${finding.firstElementChild.textContent} ${finding.dataset.words}`,
  ({ dataset }, { status, stage, executor }) =>
    [dataset.status, ""].includes(status.value) &&
    [dataset.stage, ""].includes(stage.value) &&
    [...dataset.executors.split("\n"), ""].includes(executor.value),
);
filter(
  document.getElementById("matrix-filters"),
  all(".matrix tbody tr"),
  (row) => row.cells[0].textContent,
  (row, { troubled }) => !troubled.checked || row.querySelector("[data-troubled]"),
);

function openLinked() {
  const linked = document.getElementById(location.hash.slice(1));
  if (findings.includes(linked)) linked.open = true;
}
addEventListener("hashchange", openLinked);
openLinked();

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  const step = { j: 1, k: -1 }[event.key];
  if (event.key === "/" && findings.length) {
    event.preventDefault();
    document.querySelector("#filters input").focus();
  } else if (step) {
    const shown = findings.filter((finding) => !finding.hidden);
    shown[shown.indexOf(event.target.closest(".finding")) + step]?.firstElementChild.focus();
  }
});

// A page that was opened from a disk knows where its cases are, so the copy works from any folder.
function command(code) {
  if (location.protocol !== "file:") return code.textContent;
  const path = decodeURIComponent(new URL(code.dataset.path, location.href).pathname);
  return `${code.dataset.program} '${path.replaceAll("'", "'\\''")}'`;
}

addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  const code = target.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command(code));
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  } catch {
    getSelection().selectAllChildren(code);
  }
});
