// Keeps the page in step with its address.

const TITLE = document.title;
const drawn = { filters: null, cell: null };

function follow() {
  const { cell: key, finding, ...fields } = address();
  if (fragment(fields) !== drawn.filters) {
    drawn.filters = fragment(fields);
    fillFilters(fields);
    drawMatrix(fields);
  }
  const cell = BY_KEY.get(key);
  byId("missing").textContent = key && !cell ? `This run has no cell ${key}.` : "";
  document.title = cell ? `${titleOf(cell)}: activation parity` : TITLE;
  const before = drawn.cell;
  drawn.cell = cell;
  if (!cell) return byId("detail").close();
  if (cell !== before) showCell(cell);
  markFinding(cell, Number(finding));
}

// As when a link to other filters is opened in a tab that has the page.
function followFilters({ oldURL, newURL }) {
  const [was, now] = [oldURL, newURL].map((url) => new URLSearchParams(new URL(url).hash.slice(1)));
  if (!now.get("cell") && CONTROLS.some((id) => now.get(id) && now.get(id) !== was.get(id))) showMatrix();
}

function showMatrix() {
  byId("results").focus({ preventScroll: true });
  byId("results").scrollIntoView();
}

// A link to a cell keeps the filters. A link to filters replaces them.
function followLink(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (link.hash === "#results") return showMatrix();
  const fields = Object.fromEntries(new URLSearchParams(link.hash.slice(1)));
  go(fields.cell ? { ...address(), cell: fields.cell, finding: fields.finding } : fields);
  if (!fields.cell) showMatrix();
}

function fitToWindow() {
  fitMatrix();
  if (drawn.cell) clearTheBar();
  const figure = byId("figure");
  if (drawn.cell && figure.clientWidth !== Number(figure.dataset.width)) drawFigure(drawn.cell, Number(figure.dataset.profile));
}

for (const id of CONTROLS) byId(id).addEventListener("change", () => go({ ...address(), cell: "", [id]: byId(id).value }));
for (const source of document.querySelectorAll("header pre, main pre")) source.replaceWith(command(source.textContent));
for (const name of ["addresschange", "popstate", "hashchange"]) addEventListener(name, follow);
addEventListener("hashchange", followFilters);
addEventListener("click", followLink);
addEventListener("resize", fitToWindow);
byId("matrix").addEventListener("keydown", moveInMatrix);
byId("matrix").addEventListener("focusin", rememberStop);
// Escape closes the dialog without asking the address.
byId("detail").addEventListener("close", () => drawn.cell && !byId("detail").open && leaveCell());
byId("filters").hidden = false;
follow();
if (!address().cell && CONTROLS.some((id) => address()[id])) byId("results").scrollIntoView();
