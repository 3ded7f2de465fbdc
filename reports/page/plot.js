"use strict";
// The plot of error against x, as inline SVG.

// Each backend has its own shape as well as its own colour.
const SHAPES = [
  "M-3.6 0a3.6 3.6 0 1 0 7.2 0a3.6 3.6 0 1 0-7.2 0",
  "M-3.2-3.2h6.4v6.4h-6.4z",
  "M0-4.4L4.2 3.2H-4.2z",
  "M0-4.6L4.6 0L0 4.6L-4.6 0z",
  "M0 4.4L4.2-3.2H-4.2z",
  "M-1.3-4.4h2.6v3.1h3.1v2.6h-3.1v3.1h-2.6v-3.1h-3.1v-2.6h3.1z",
  "M4.4 0L-3.2 4.2V-4.2z",
];

function svg(name, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

function marker(series, filled, x, y, scale = 1) {
  const colour = `var(--s${series % 6})`;
  return svg("path", {
    d: SHAPES[series % SHAPES.length],
    transform: `translate(${x.toFixed(1)} ${y.toFixed(1)}) scale(${scale})`,
    stroke: colour,
    fill: filled ? colour : "none",
  });
}

function samples(cell) {
  const number = (word) => (word === "inf" ? Infinity : Number(word));
  return (cell.curve ? cell.curve.split(",") : []).map((line) => {
    const [x, ulps, allowed, severity] = line.split(" ").map(number);
    return { x, ulps, allowed, severity };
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

// Logarithmic near the allowance and squeezed above, since errors reach 1e300 ULP.
function rise(ulps) {
  const decades = Math.log10(Math.min(Math.max(ulps, 0.1), 1e308));
  return decades < 2 ? decades : 2 + 2 * Math.log1p((decades - 2) / 2);
}

const tick = (value) => (Math.abs(Math.log10(Math.abs(value))) > 3 && value ? value.toExponential(0) : String(value)).replace("+", "");

// `series` has {cell, index} for each backend. The chosen one is drawn last, with its allowance.
function plot(series, chosen, width) {
  const height = width < 500 ? 280 : 360;
  const [left, right, top, bottom] = [48, width - 10, 44, height - 38];
  const all = series.flatMap(({ cell }) => samples(cell));
  const reach = all.reduce((most, s) => Math.max(most, Math.abs(spread(s.x))), 1);
  const peak = all.reduce((most, s) => Math.max(most, s.ulps < Infinity ? rise(s.ulps) : 0), 2);
  const across = (x) => left + 5 + ((spread(x) / reach + 1) / 2) * (right - left - 10);
  const up = (ulps) => bottom - (Math.min(rise(ulps) + 1, peak + 1) / (peak + 1)) * (bottom - top);
  const root = svg("svg", { width, height, role: "img", class: "plot", "aria-label": "Error in ULP against x" });

  const own = samples(chosen).filter((s) => s.allowed > 0);
  if (own.length) {
    const ends = own.length > 1 ? own : [-Infinity, Infinity].map((x) => ({ ...own[0], x }));
    const at = (s) => Math.min(Math.max(across(s.x), left), right).toFixed(1);
    const edge = ends.map((s) => `L${at(s)} ${up(s.allowed).toFixed(1)}`).join("");
    root.append(svg("path", { class: "allowance", d: `M${at(ends[0])} ${bottom}${edge}V${bottom}` }));
  }

  let last = Infinity;
  for (const value of [0.1, 1, 10, 100, 1e4, 1e7, 1e10, 1e15, 1e20, 1e30, 1e40, 1e100, 1e300]) {
    const y = up(value);
    if (rise(value) > peak || last - y < 17) continue;
    last = y;
    root.append(
      svg("path", { class: "grid", d: `M${left} ${y}H${right}` }),
      svg("text", { x: left - 5, y: y + 4, "text-anchor": "end" }, value === 0.1 ? "≤0.1" : tick(value)),
    );
  }
  const taken = [];
  for (const size of [0, 1, 100, 10, 0.01, 1e38, 0.1, 1e300, 1e4, 1e-8]) {
    for (const value of size ? [-size, size] : [0]) {
      const [x, room] = [across(value), 3.6 * tick(value).length + 3];
      if (x < left || x > right - 4 || taken.some((other) => Math.abs(other.x - x) < other.room + room)) continue;
      taken.push({ x, room });
      root.append(
        svg("path", { class: "grid", d: `M${x} ${top}V${bottom + 4}` }),
        svg("text", { x: Math.min(x, right - 8), y: bottom + 17, "text-anchor": "middle" }, tick(value)),
      );
    }
  }
  root.append(
    svg("text", { x: 0, y: 11 }, "error in ULP"),
    svg("text", { x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, "x"),
  );
  if (all.some((s) => s.ulps === Infinity)) {
    root.append(svg("text", { x: left - 5, y: top - 13, "text-anchor": "end" }, "NaN, ∞"));
  }

  for (const { cell, index } of [...series].sort((a, b) => (a.cell === chosen) - (b.cell === chosen))) {
    const group = svg("g", { class: "series", opacity: cell === chosen ? 1 : 0.65 });
    const scale = (cell === chosen ? 1 : 0.8) * (width < 500 ? 0.75 : 1);
    for (const s of samples(cell)) {
      const mark = marker(index, s.severity > 0, across(s.x), s.ulps < Infinity ? up(s.ulps) : top - 17, scale);
      mark.append(svg("title", {}, `${cell.backend}: x = ${s.x}, ${s.ulps} ULP, ${s.allowed} allowed`));
      group.append(mark);
    }
    root.append(group);
  }
  return root;
}
