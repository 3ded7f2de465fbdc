// The plot of error against x, for each backend that has the cell.

function samples(cell) {
  return (cell.curve ? cell.curve.split(",") : []).map((line) => {
    const [x, ulps, allowed, severity] = numbers(line);
    return { x, ulps, allowed, severity };
  });
}

// A finding whose error has no size is drawn in the lane of what came out.
function findingMarks(cell) {
  return (cell.marks ?? []).map((line) => {
    const [number, x, low, high, ulps, got] = numbers(line);
    const lane = ulps < Infinity ? "" : Number.isNaN(got) ? "got NaN" : Number.isFinite(got) ? "no size" : "got ±∞";
    return { number, x, low, high, ulps, lane };
  });
}

// Logarithmic in abs(x) from 2^-8 to 2^10, where networks live, and squeezed beyond.
function spread(x) {
  if (x === 0) return 0;
  const e = Math.min(Math.log2(Math.abs(x)), 1024);
  const squeezed = (binades) => 1.1 * Math.log1p(binades / 2);
  const small = squeezed(1066) + 0.3;
  const size = e < -8 ? small - squeezed(-8 - e) : small + Math.min(e + 8, 18) + squeezed(Math.max(e - 10, 0));
  return Math.sign(x) * size;
}

// Draws the axis of x, with a column for each input that is not finite, and returns where an x lies.
function inputAxis(root, inputs, { left, right, top, bottom }) {
  const [below, above] = [[-Infinity], [Infinity, NaN]].map((ends) => ends.filter((x) => inputs.includes(x)));
  const [start, end] = [left + 9 + 28 * below.length, right - 9 - 28 * above.length];
  const finite = inputs.filter(Number.isFinite).map(spread);
  const [low, high] = finite.length ? [Math.min(...finite) - 0.2, Math.max(...finite) + 0.2] : [-1, 1];
  const across = (x) => {
    if (Number.isFinite(x)) return start + ((spread(x) - low) / (high - low)) * (end - start);
    return x < 0 ? left + 14 : end + 23 + 28 * above.findIndex((other) => Object.is(other, x));
  };
  const taken = [];
  const round = [0, 1, 100, 10, 0.01, 1e38, 0.1, 1e300, 1e4, 1e-8].flatMap((size) => [-size, size]);
  const held = inputs.filter(Number.isFinite);
  const ends = held.length ? [Math.min(...held), Math.max(...held)] : [];
  for (const value of [...below, ...above, ...round, ...ends]) {
    const [x, room, onAxis] = [across(value), 3.6 * tick(value).length + 3, Number.isFinite(value)];
    const crowded = x + room > right + 10 || taken.some((other) => Math.abs(other.x - x) < other.room + room);
    if (onAxis && (x < start || x > end || crowded)) continue;
    taken.push({ x, room });
    if (!onAxis) root.append(svg("rect", { class: "lane", x: x - 12, y: top, width: 24, height: bottom - top }));
    root.append(gridLine(`M${x} ${onAxis ? top : bottom}V${bottom + 4}`), label(x, bottom + 17, "middle", tick(value)));
  }
  return across;
}

// The chosen cell is drawn last, with its allowance and the number of each finding.
function plot(cells, chosen, width) {
  const lanes = ["got NaN", "got ±∞", "no size"].filter((lane) =>
    cells.some((cell) => findingMarks(cell).some((mark) => mark.lane === lane)),
  );
  const height = (width < 500 ? 260 : 320) + lanes.length * LANE;
  const box = { left: lanes.length ? 60 : 44, right: width - 10, top: 36 + lanes.length * LANE, bottom: height - 38 };
  const variable = chosen.variable ?? "x";
  const root = svg("svg", { width, height, role: "img", class: "plot", "aria-label": `Error in ULP against ${variable}` });
  const allowance = root.appendChild(svg("path", { class: "allowance" }));
  const all = cells.flatMap((cell) => [...samples(cell), ...findingMarks(cell)]);
  const inLane = drawLanes(root, lanes, box, 26);
  const across = inputAxis(root, all.flatMap((one) => (one.lane ? [one.low, one.high] : [one.x])), box);
  const up = errorAxis(root, all.map((one) => one.ulps), box, 100);
  root.append(label(0, 11, "start", "error in ULP"), label((box.left + box.right) / 2, height - 3, "middle", variable));

  const own = samples(chosen).filter((s) => s.allowed > 0);
  if (own.length) {
    const corners = own.map((s) => [across(s.x), up(s.allowed)]);
    if (own.length === 1) corners.splice(0, 1, ...[-12, 12].map((dx) => [corners[0][0] + dx, corners[0][1]]));
    const edge = corners.map(([x, y]) => `L${x.toFixed(1)} ${y.toFixed(1)}`).join("");
    allowance.setAttribute("d", `M${corners[0][0].toFixed(1)} ${box.bottom}${edge}V${box.bottom}`);
  }

  const numbered = [];
  for (const cell of [...cells].sort((a, b) => (a === chosen) - (b === chosen))) {
    const faded = { opacity: cell === chosen ? 1 : 0.55 };
    const [series, found] = [svg("g", { class: "series", ...faded }), svg("g", { class: "found", ...faded })];
    const scale = (cell === chosen ? 1 : 0.8) * (width < 500 ? 0.75 : 1);
    // The band is the chosen cell's, so another's accurate marks could lie outside it.
    for (const s of samples(cell).filter((one) => one.ulps < Infinity && (cell === chosen || one.severity))) {
      const words = `${cell.backend}: ${variable} = ${s.x}, ${s.ulps} ULP, ${s.allowed} allowed`;
      series.append(titled(marker(cell, s.severity > 0, across(s.x), up(s.ulps), scale), words));
    }
    for (const mark of findingMarks(cell)) {
      const [x, y] = [across(mark.x), mark.lane ? inLane(mark.lane) : up(mark.ulps)];
      const words = `${cell.backend}: ${mark.lane || `${spelled(mark.ulps)} ULP`} at x = ${spelled(mark.x)}`;
      if (mark.lane) found.append(svg("path", { class: "span", stroke: colourOf(cell), d: `M${across(mark.low)} ${y}H${across(mark.high)}` }));
      found.append(titled(marker(cell, true, x, y, scale), words));
      if (cell !== chosen || numbered.length > 8 || numbered.some(([a, b]) => Math.hypot(a - x, b - y) < 20)) continue;
      numbered.push([x, y]);
      found.append(ring(x, y), svg("text", { class: "number", x: x - 8, y: y - 7, "text-anchor": "end" }, mark.number));
    }
    root.append(found, series);
  }
  return root;
}

function plotWithKey(chosen, width) {
  const cells = ROWS.get(place(chosen)).filter((cell) => cell.curve || cell.marks);
  if (!cells.includes(chosen)) return [];
  const lanes = new Set(cells.flatMap(findingMarks).map((mark) => mark.lane).filter(Boolean));
  const span = svg("path", { class: "span", stroke: colourOf(chosen), d: "M2 9H18" });
  const conditions = (chosen.findings ?? []).flatMap((finding, index) =>
    finding.needs ? `Finding ${index + 1} shows only ${finding.needs}.` : [],
  );
  return [
    conditions.length && element("p", { className: "needs" }, conditions.slice(0, FINDINGS_AT_FIRST).join(" ")),
    plot(cells, chosen, width),
    legend([
      [swatch(marker(chosen, false, 10, 9)), "accurate"],
      [swatch(marker(chosen, true, 10, 9)), "fails"],
      [allowanceSwatch(), "allowance"],
      chosen.marks && [swatch(ring(10, 9)), "a finding's worst input, with its number"],
      lanes.size && [swatch(span), "inputs of a finding whose error has no size"],
    ]),
    quiet(
      `A mark is the worst output in a stretch of ${chosen.variable ?? "x"}. Of the other backends, only failures are drawn. `,
      "A ULP is the distance between two neighbouring floats at the true value. Both axes are logarithmic, and squeezed towards their ends.",
      lanes.has("no size") && " “No size” is a number where NaN or an infinity is due, or a call that failed.",
    ),
  ].filter(Boolean);
}
