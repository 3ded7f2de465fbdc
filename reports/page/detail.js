// One cell in full: its plot, its findings, and what ran.

const FINDINGS_AT_FIRST = 6;

function withLinks(words) {
  return words
    .split(/(https?:\/\/[^\s<>"]*[^\s<>".,;:)])/)
    .map((part, index) => (index % 2 ? element("a", { href: part, rel: "noreferrer" }, part) : part));
}

function facts(named) {
  const known = Object.entries(named).filter(([, value]) => value);
  const parts = known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, ...[value].flat())]);
  return element("dl", {}, ...parts);
}

// The row's backends, which is also the key to their shapes on the plot.
function neighbours(chosen) {
  const entry = (cell) => [
    swatch(marker(cell, true, 10, 9, 1.2)),
    cell === chosen ? element("b", {}, cell.backend) : element("a", { href: linkTo(cell) }, cell.backend),
    ` ${[graded(cell), cell.figure, cell.needs].filter(Boolean).join(", ")}`,
  ];
  const list = legend(ROWS.get(place(chosen)).map(entry));
  list.classList.add("backends");
  return list;
}

function drawFigure(cell, profile = 0) {
  const figure = byId("figure");
  const width = figure.clientWidth;
  Object.assign(figure.dataset, { profile, width });
  figure.replaceChildren(...(cell.profiles ? profileWithKey(cell, cell.profiles[profile], width) : plotWithKey(cell, width)));
}

function findingItem(cell, finding, index) {
  const draw = () => {
    drawFigure(cell, finding.profile);
    byId("figure").focus();
    byId("figure").scrollIntoView();
  };
  const drawable = cell.profiles?.length > 1 && finding.profile !== undefined;
  const tags = [finding.impact, finding.standing, finding.needs && "only in some calls"].filter(Boolean);
  const link = element("a", { className: "permalink", href: linkTo(cell, index + 1), ariaLabel: `Link to finding ${index + 1}` }, "Link");
  return element(
    "li",
    { value: index + 1 },
    element("p", {}, ...tags.flatMap((word) => [tag(word), " "]), finding.words, " ", link),
    facts({
      Mismatch: finding.mismatch,
      Sample: finding.sample && [finding.sample, " ", drawable && element("button", { className: "small", onclick: draw }, "Draw it")],
      Reach: finding.reach,
      Trigger: finding.trigger,
      "Smallest call": finding.call,
      Why: finding.why,
      Cure: finding.cure,
      Baseline: finding.reason && withLinks(finding.reason),
    }),
    finding.repeat && command(finding.repeat),
  );
}

function findingLists(cell) {
  const items = (cell.findings ?? []).map((finding, index) => findingItem(cell, finding, index));
  const list = (some) => element("ol", { className: "findings" }, ...some);
  const rest = items.slice(FINDINGS_AT_FIRST);
  const how = cell.repeat ? "This prints them all:" : "A run with --all prints them, and --json FILE saves them.";
  return [
    (items.length || cell.more) && element("h3", {}, "Findings"),
    items.length && list(items.slice(0, FINDINGS_AT_FIRST)),
    rest.length && element("details", {}, element("summary", {}, `${rest.length} more`), list(rest)),
    cell.more && element("p", { id: "left-out", className: "quiet" }, `To keep this page small, it leaves out ${cell.more} of this cell's findings. ${how}`),
    cell.more && cell.repeat && command(`${cell.repeat} --all`),
  ];
}

function showCell(cell) {
  const dialog = byId("detail");
  const close = element("button", { id: "close", onclick: leaveCell }, "Close");
  const title = element("h2", { id: "detail-title" }, `${titleOf(cell)}: ${graded(cell)}`);
  const parts = [
    element("div", { className: "bar" }, title, close),
    neighbours(cell),
    element("div", { id: "figure", tabIndex: -1 }),
    ...findingLists(cell),
    element("h3", {}, "This cell"),
    facts({
      Reference: cell.fused && cell.activation,
      Reason: cell.reason,
      Lost: cell.flags?.includes("LOST") && "the baseline had more of this cell graded than this run has",
      Fixed: cell.fixed,
      Compared: cell.compared,
      "Largest errors": cell.errors,
      Sharpness: cell.sharpness && `a relative error of ${cell.sharpness} would have failed`,
      Contract: cell.errors || cell.contract ? [cell.contract ?? "the default allowance", cell.gate && `, ${cell.gate}`] : "",
      Changed: cell.changes,
      Inputs: cell.inputs,
      Time: cell.ns && `${cell.ns} ns per element`,
      Ran: cell.ran,
      Notes: cell.notes,
    }),
    cell.repeat && command(cell.repeat),
  ];
  dialog.replaceChildren(...parts.filter(Boolean));
  if (!dialog.open) dialog.showModal();
  drawFigure(cell);
  clearTheBar();
  close.focus();
  dialog.scrollTop = 0;
}

// The title bar covers the top of the dialog, and its height depends on how its words wrap.
function clearTheBar() {
  const dialog = byId("detail");
  dialog.style.scrollPaddingTop = `${dialog.querySelector(".bar").offsetHeight + 6}px`;
}

// A link to a finding that a shortened page left out leads to the words that say so.
function markFinding(cell, number) {
  const items = [...byId("detail").querySelectorAll(".findings > li")];
  for (const item of items) item.classList.toggle("chosen", item.value === number);
  const chosen = items[number - 1];
  if (!chosen) return number > items.length && byId("left-out")?.scrollIntoView();
  const { profile } = cell.findings[number - 1];
  if (cell.profiles && profile !== undefined) drawFigure(cell, profile);
  chosen.closest("details")?.setAttribute("open", "");
  chosen.scrollIntoView();
}
