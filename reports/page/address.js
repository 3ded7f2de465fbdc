// The filters and the open cell live in the URL's fragment, by name, so a link holds tomorrow too.

const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function fragment(fields) {
  const given = Object.entries(fields).filter(([, value]) => value);
  return `#${new URLSearchParams(given)}`.replace(/%(2F|3A|2C)/g, decodeURIComponent);
}

const linkTo = (cell, finding = "") => fragment({ ...address(), cell: keyOf(cell), finding });

// An entry knows how many cells back the matrix is, so that Close and Back end in the same place.
// A cell that the page was opened on has no matrix behind it.
function go(fields) {
  const before = address().cell ? history.state?.depth : 0;
  const depth = fields.cell && before !== undefined ? before + 1 : undefined;
  if (fragment(fields) !== fragment(address())) history.pushState({ depth }, "", fragment(fields));
  dispatchEvent(new Event("addresschange"));
}

function leaveCell() {
  if (!address().cell) return;
  if (history.state?.depth) return history.go(-history.state.depth);
  history.replaceState(null, "", fragment({ ...address(), cell: "", finding: "" }));
  dispatchEvent(new Event("addresschange"));
}
