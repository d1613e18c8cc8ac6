"use strict";
// All text enters the page through append() and textContent, so a transcript is never parsed as HTML.
const PAGE_SIZE = 50;
const getElement = (id) => document.getElementById(id);
const { results, plots, substitutions, clips } = JSON.parse(getElement("data").textContent);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createTable(columns, rows) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, ...[cell].flat())));
  const table = createElement("table", {}, createRow("th", columns), ...rows.map((row) => createRow("td", row)));
  return createElement("div", { className: "scroll", tabIndex: 0 }, table);
}

function createCell(summary, detail) {
  return summary === detail ? summary : [summary, createElement("small", {}, detail.slice(detail.indexOf(" ") + 1))];
}

function createNote(text) {
  return createElement("p", { className: "muted" }, text);
}

function removeSection(id) {
  getElement(id).remove();
  document.querySelector(`nav [href="#${id}"]`).remove();
}

function renderSummary() {
  const { decision, reasons } = results.verdict;
  const gates = results.gates ?? [];
  getElement("command").textContent = results.command;
  getElement("verdict").textContent = `Verdict: ${decision}`;
  getElement("verdict").className = { ship: "passed", "do not ship": "failed" }[decision] ?? "inconclusive";
  getElement("reasons").append(...reasons.map((reason) => createElement("li", {}, reason)));
  const [summary, list] = getElement("gates").children;
  getElement("gates").hidden = !gates.length;
  summary.textContent = `${gates.filter((gate) => gate.status === "passed").length} of ${gates.length} gates passed`;
  for (const { status, text } of gates) {
    list.append(createElement("li", {}, createElement("b", { className: status }, `${status} `), text));
  }
  getElement("tables").append(...results.notes.map(createNote));
  for (const table of results.tables) {
    const rows = table.rows.map((row, index) => row.map((cell, column) => createCell(table.summary[index][column], cell)));
    getElement("tables").append(createElement("h3", {}, table.title), createTable(table.columns, rows), ...table.notes.map(createNote));
  }
  getElement("plots").append(...Object.entries(plots).map(([alt, src]) => createElement("img", { alt, src })));
  getElement("substitutions").append(createTable(["reference", "hypothesis", "count"], substitutions));
}

function createClip(clip) {
  const diff = clip.diff.flatMap(([expected, actual]) =>
    expected === actual ? [expected, " "] : [createElement("del", {}, expected), " ", createElement("ins", {}, actual), " "],
  );
  const counts = `${clip.errors} errors` + (clip.baseline === null ? "" : `, baseline ${clip.baselineErrors}`);
  const texts = { Reference: clip.reference, Model: clip.hypothesis, Baseline: clip.baseline };
  const lines = Object.entries(texts).filter(([, text]) => text !== null);
  return createElement(
    "article",
    {},
    createElement("p", {}, ...diff),
    ...lines.map(([label, text]) => createElement("p", {}, createElement("small", {}, `${label}: ${text}`))),
    createElement("p", {}, createElement("small", {}, [...new Set([counts, clip.set, clip.speaker, clip.source])].filter(Boolean).join(" · "))),
    clip.audio ? createElement("audio", { controls: true, preload: "none", src: clip.audio }) : "",
  );
}

let matches = [];

function showNextPage() {
  const list = getElement("list");
  list.append(...matches.slice(list.children.length, list.children.length + PAGE_SIZE).map(createClip));
  getElement("more").hidden = list.children.length === matches.length;
}

function applyFilters() {
  const setName = getElement("set").value;
  const query = getElement("search").value.toLowerCase();
  matches = clips.filter(
    (clip) =>
      (!setName || clip.set === setName) &&
      (!getElement("worse").checked || clip.errors > clip.baselineErrors) &&
      `${clip.reference} ${clip.hypothesis} ${clip.speaker}`.toLowerCase().includes(query),
  );
  getElement("count").textContent = `${matches.length} of ${clips.length} clips`;
  getElement("list").replaceChildren();
  showNextPage();
}

renderSummary();
getElement("set").append(...[...new Set(clips.map((clip) => clip.set))].sort().map((name) => new Option(name, name)));
document.querySelector(".filters").addEventListener("input", applyFilters);
getElement("more").addEventListener("click", showNextPage);
applyFilters();
for (const [id, items] of Object.entries({ plots: Object.keys(plots), substitutions, clips })) {
  if (!items.length) removeSection(id);
}
