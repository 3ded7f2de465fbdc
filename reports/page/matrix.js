// The matrix and its filters.

const opOf = (cell) => cell.activation.split(":")[0];
const distinct = (of) => [...new Set(CELLS.flatMap(of))];
const sorted = (words) => words.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
const standings = (cell) => [...(cell.flags ?? []), cell.known && "KNOWN"].filter(Boolean);

// For each filter: the values that a cell has, and those on offer if not all in alphabetical order.
const FILTERS = {
  backend: { of: (cell) => [cell.backend] },
  activation: { of: (cell) => [opOf(cell), cell.activation], offered: sorted(distinct(opOf)) },
  impact: { of: (cell) => [cell.impact], offered: ["serious", "edge", "minor", "tolerated"] },
  grade: { of: (cell) => [cell.status], offered: Object.keys(SIGNS) },
  standing: { of: (cell) => [...(cell.fails ? ["failing"] : []), ...standings(cell)] },
  dtype: { of: (cell) => [cell.dtype] },
  direction: { of: (cell) => [cell.direction] },
};
const CONTROLS = [...Object.keys(FILTERS), "order"];

// A value from another night's link stays on offer, so that an empty matrix shows its reason.
function fillFilters(fields) {
  for (const [id, filter] of Object.entries(FILTERS)) {
    filter.offered ??= sorted(distinct(filter.of));
    const values = new Set(["", ...filter.offered, fields[id] ?? ""]);
    const words = (value) => (id === "grade" ? value.replace("_", " ") : value) || "all";
    if (values.size !== byId(id).length || ![...byId(id)].every((option) => values.has(option.value))) {
      byId(id).replaceChildren(...[...values].map((value) => element("option", { value }, words(value))));
    }
    byId(id).value = fields[id] ?? "";
    byId(id).classList.toggle("set", Boolean(fields[id]));
  }
  byId("order").value = fields.order === "name" ? "name" : "";
}

function cellLink(cell, fields) {
  const tags = [cell.impact, ...standings(cell)].filter(Boolean);
  const lines = [cell.figure, cell.needs ?? cell.where, cell.ns && `${cell.ns}\u00a0ns`].filter(Boolean);
  const gravity = cell.impact ? `is-${cell.impact}` : "";
  return element(
    "a",
    {
      className: `cell ${cell.status} ${gravity} ${cell.flags ? "flagged" : ""}`,
      href: fragment({ ...fields, cell: keyOf(cell) }),
      tabIndex: -1,
      ariaLabel: `${titleOf(cell)}: ${[cell.status, ...tags, ...lines].join(", ")}`,
    },
    element("span", { className: "who" }, cell.backend),
    element("span", { className: "grade" }, graded(cell)),
    ...tags.flatMap((word) => [" ", tag(word)]),
    ...lines.map((line) => element("small", { title: line, className: line === cell.needs ? "needs" : "" }, line)),
  );
}

function drawMatrix(fields) {
  const set = Object.entries(FILTERS).filter(([id]) => fields[id]);
  const cells = CELLS.filter((cell) => set.every(([id, filter]) => filter.of(cell).includes(fields[id])));
  const rows = grouped(cells);
  const present = new Set(cells.map((cell) => cell.backend));
  const backends = BACKENDS.filter((backend) => present.has(backend));
  const head = [byId("matrix").dataset.rows, ...backends].map((name) => element("th", { scope: "col" }, name));
  const body = (fields.order === "name" ? sorted([...rows.keys()]) : [...rows.keys()]).map((name) => {
    const own = rows.get(name);
    const about = element("small", {}, `${own[0].dtype} ${own[0].direction}`);
    const columns = backends.map((backend) => own.find((cell) => cell.backend === backend));
    return element(
      "tr",
      {},
      element("th", { scope: "row" }, own[0].activation, " ", about),
      ...columns.map((cell) => element("td", {}, cell && cellLink(cell, fields))),
    );
  });
  byId("matrix").replaceChildren(element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body));
  byId("matrix").hidden = !cells.length;
  byId("matrix").querySelector(".cell")?.setAttribute("tabindex", 0);
  const count = `${cells.length.toLocaleString("en")} of ${CELLS.length.toLocaleString("en")} ${CELLS.length === 1 ? "cell" : "cells"}.`;
  byId("count").textContent = cells.length ? count : "No cell passes these filters.";
  byId("clear").hidden = !set.length;
  fitMatrix();
}

// Columns that do not fit become cards. A box that scrolls sideways would hide results, and no
// header can stick to the window from inside one.
function fitMatrix() {
  const matrix = byId("matrix");
  matrix.classList.toggle("cards", matrix.parentNode.clientWidth < 135 * matrix.rows[0].cells.length);
}

// The matrix is one stop for Tab, and the arrows move within it.
function moveInMatrix(event) {
  const from = event.target.closest(".cell");
  if (!from || event.altKey || event.ctrlKey || event.metaKey) return;
  const all = [...byId("matrix").querySelectorAll(".cell")];
  const at = all.indexOf(from);
  const inColumn = (cell) => cell.parentNode.cellIndex === from.parentNode.cellIndex;
  const moves = {
    ArrowLeft: () => all[at - 1],
    ArrowRight: () => all[at + 1],
    ArrowUp: () => all.slice(0, at).findLast(inColumn),
    ArrowDown: () => all.slice(at + 1).find(inColumn),
    Home: () => all[0],
    End: () => all.at(-1),
  };
  if (!moves[event.key]) return;
  event.preventDefault();
  moves[event.key]()?.focus();
}

function rememberStop(event) {
  if (!event.target.matches(".cell")) return;
  byId("matrix").querySelector('[tabindex="0"]').tabIndex = -1;
  event.target.tabIndex = 0;
}
