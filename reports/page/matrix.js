// The matrix, its filters, and one cell's detail. Text is only ever added as text nodes.

const CELLS = JSON.parse(document.getElementById("data").textContent);
const MARKS = { error: "!", wrong: "✕", imprecise: "≈", accurate: "✓", unsupported: "–", not_run: "–" };
const FLAGGED = "NEW, WORSE, LOST or FIXED";
const byId = (id) => document.getElementById(id);
const distinct = (key) => [...new Set(CELLS.map((cell) => cell[key]))];
const place = (cell) => `${cell.activation} ${cell.dtype} ${cell.direction}`;
const graded = (cell) => `${MARKS[cell.status]} ${cell.status.replace("_", " ")}`;
const figures = (cell) => [cell.ulp && `${cell.ulp}\u00a0ULP`, cell.ns && `${cell.ns}\u00a0ns`].filter(Boolean).join(", ");

const BACKENDS = distinct("backend");
const ROWS = new Map();
CELLS.forEach((cell, number) => {
  cell.number = number;
  ROWS.set(place(cell), [...(ROWS.get(place(cell)) ?? []), cell]);
});

function element(name, properties = {}, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const tag = (word) => element("span", { className: `tag ${word.toLowerCase()}` }, word);

function fillFilter(id, values, first) {
  byId(id).append(...["all", ...values].map((value) => element("option", { value }, value.replace("_", " "))));
  byId(id).value = values.includes(first) ? first : "all";
  byId(id).addEventListener("change", drawMatrix);
}

function passes(cell) {
  const [dtype, direction, grade] = ["dtype", "direction", "grade"].map((id) => byId(id).value);
  return (
    ["all", cell.dtype].includes(dtype) &&
    ["all", cell.direction].includes(direction) &&
    (grade === FLAGGED ? cell.flags : ["all", cell.status].includes(grade))
  );
}

function cellButton(cell) {
  const button = element(
    "button",
    { className: cell.status + (cell.flags ? " flagged" : ""), onclick: () => show(cell) },
    graded(cell),
    ...(cell.flags ?? []).map(tag),
    element("small", {}, figures(cell)),
  );
  button.setAttribute("aria-label", `${cell.backend} ${place(cell)}: ${button.textContent}`);
  return button;
}

function drawMatrix() {
  const rows = [...ROWS.values()].map((cells) => cells.filter(passes)).filter((cells) => cells.length);
  const head = ["activation", ...BACKENDS].map((name) => element("th", { scope: "col" }, name));
  const body = rows.map((cells) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, cells[0].activation, element("small", {}, `${cells[0].dtype} ${cells[0].direction}`)),
      ...BACKENDS.map((backend) => {
        const cell = cells.find((other) => other.backend === backend);
        return element("td", {}, cell && cellButton(cell));
      }),
    ),
  );
  byId("matrix").replaceChildren(element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body));
  byId("nothing").hidden = rows.length > 0;
}

function withLinks(words) {
  return words
    .split(/(https?:\/\/[^\s<>"]*[^\s<>".,;:)])/)
    .map((part, index) => (index % 2 ? element("a", { href: part, rel: "noreferrer" }, part) : part));
}

function plotWithLegend(chosen, width) {
  const series = ROWS.get(place(chosen))
    .filter((cell) => cell.curve)
    .map((cell) => ({ cell, index: BACKENDS.indexOf(cell.backend) }));
  if (!series.length) return [];
  const key = (...shapes) => svg("svg", { width: 14, height: 14 }, ...shapes);
  const entries = series.map(({ cell, index }) =>
    element(
      "li",
      {},
      key(marker(index, true, 7, 7, 1.2)),
      cell === chosen ? element("b", {}, cell.backend) : element("a", { href: `#cell-${cell.number}` }, cell.backend),
      ` ${cell.status}, ${figures(cell)}`,
    ),
  );
  const allowance = key(svg("rect", { class: "allowance", x: 1, y: 1, width: 12, height: 12 }));
  return [
    plot(series, chosen, width),
    element("ul", { className: "legend" }, ...entries, chosen.curve && element("li", {}, allowance, "allowance")),
    element(
      "p",
      { className: "quiet" },
      "A mark is the worst output in a stretch of finite x: hollow if accurate, filled if not. " +
        "The allowance is drawn at the chosen backend's marks. Both axes are squeezed towards their ends.",
    ),
  ];
}

function show(cell) {
  const dialog = byId("detail");
  const close = element("button", { onclick: () => dialog.close() }, "Close");
  const title = element("h2", { id: "detail-title" }, `${cell.backend} ${place(cell)}: ${graded(cell)}`);
  dialog.replaceChildren(element("div", { className: "bar" }, title, close));
  if (!dialog.open) dialog.showModal();

  const findings = (cell.findings ?? []).map(([standing, words, reason]) =>
    element(
      "li",
      {},
      standing && tag(standing),
      element("span", {}, ` ${words}`, reason && element("div", { className: "quiet" }, "Baseline: ", ...withLinks(reason))),
    ),
  );
  const facts = Object.entries({
    Reason: cell.reason,
    Ran: cell.ran,
    Inputs: cell.inputs,
    Notes: cell.notes,
    Repeat: cell.repeat && element("pre", {}, cell.repeat),
  }).filter(([, value]) => value);
  const parts = [
    ...plotWithLegend(cell, dialog.firstChild.clientWidth - 16),
    element("dl", {}, ...facts.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)])),
    findings.length && element("h3", {}, "Findings"),
    element("ul", { className: "items" }, ...findings),
    cell.more && element("p", { className: "quiet" }, `And ${cell.more} more findings, in the JSON.`),
  ];
  dialog.append(...parts.filter(Boolean));
  dialog.scrollTop = 0;
  history.replaceState(null, "", `#cell-${cell.number}`);
}

function followLink() {
  const cell = CELLS[/^#cell-(\d+)$/.exec(location.hash)?.[1]];
  if (cell) show(cell);
}

// Begin with float32, unless that would hide something that needs a look.
const elsewhere = CELLS.some((cell) => (cell.flags || cell.status === "error") && cell.dtype !== "float32");
fillFilter("dtype", distinct("dtype"), elsewhere ? "all" : "float32");
fillFilter("direction", distinct("direction"));
fillFilter("grade", [...(CELLS.some((cell) => cell.flags) ? [FLAGGED] : []), ...Object.keys(MARKS)]);
drawMatrix();

byId("detail").addEventListener("close", () => {
  if (!byId("detail").open) history.replaceState(null, "", location.pathname + location.search);
});
addEventListener("hashchange", followLink);
followLink();
