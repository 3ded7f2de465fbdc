"use strict";
// The page's data, and the making of elements. Text is only ever added as text nodes.

const byId = (id) => document.getElementById(id);
const { backends: BACKENDS, cells: CELLS, unbroken } = JSON.parse(byId("data").textContent);
const UNBROKEN = new RegExp(unbroken);
const SIGNS = { error: "!", wrong: "✕", imprecise: "≈", accurate: "✓", unsupported: "–", not_run: "–" };

const place = (cell) => `${cell.activation} ${cell.dtype} ${cell.direction}`;
const titleOf = (cell) => `${cell.backend} ${cell.fused ? "against " : ""}${place(cell)}`;
const keyOf = (cell) => [cell.backend, cell.activation, cell.dtype, cell.direction].join("/");
const graded = (cell) => `${SIGNS[cell.status]} ${cell.status.replace("_", " ")}`;

// In the order of the cells, which is the gravest first.
function grouped(cells) {
  const rows = new Map();
  for (const cell of cells) {
    if (!rows.has(place(cell))) rows.set(place(cell), []);
    rows.get(place(cell)).push(cell);
  }
  return rows;
}

const ROWS = grouped(CELLS);
const BY_KEY = new Map(CELLS.map((cell) => [keyOf(cell), cell]));

// Text whose numbers and flags each stay on one line.
function prose(words) {
  const whole = (word) => Object.assign(document.createElement("span"), { className: "whole", textContent: word });
  return words.split(UNBROKEN).map((part, index) => (index % 2 ? whole(part) : part));
}

function element(name, properties = {}, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  const parts = children.flatMap((child) => (typeof child === "string" ? prose(child) : child));
  node.append(...parts.filter(Boolean));
  return node;
}

function svg(name, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

const tag = (word) => element("span", { className: `tag ${word.toLowerCase()}` }, word);
const quiet = (...children) => element("p", { className: "quiet" }, ...children);

// A page served over plain HTTP has no clipboard API, so there it is copied as a selection.
async function copy(source, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(source.textContent);
  } catch {
    getSelection().selectAllChildren(source);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function command(words) {
  const source = element("pre", {}, words);
  const button = element("button", { ariaLive: "polite", onclick: () => copy(source, button) }, "Copy");
  return element("div", { className: "command" }, source, button);
}
