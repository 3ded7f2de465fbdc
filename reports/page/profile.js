// One line of a tensor op's sample: its input, the output beside the truth, and the error.

function profilePoints(profile) {
  return profile.points.split(",").map((line) => {
    const [position, x, got, truth, used, severity] = numbers(line);
    const at = profile.along === profile.variable ? x : position;
    return { position, at, x, got, truth, used: used < 0 && severity ? Infinity : used, severity };
  });
}

// Draws a linear axis with a lane for each value that is not finite, and returns a value's height.
function valueAxis(root, values, box) {
  const [above, below] = [[NaN, Infinity], [-Infinity]].map((odd) => odd.filter((v) => values.includes(v)).map(spelled));
  const [top, bottom] = [box.top + above.length * LANE + 6, box.bottom - below.length * LANE - 6];
  const [over, under] = [drawLanes(root, above, box, box.top), drawLanes(root, below, box, bottom + 8)];
  const finite = values.filter(Number.isFinite);
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const up = (value) => {
    if (!Number.isFinite(value)) return (value < 0 ? under : over)(spelled(value));
    return bottom - share(value, low, high) * (bottom - top);
  };
  for (const value of new Set(finite.length ? [low, high] : [])) {
    root.append(gridLine(`M${box.left} ${up(value)}H${box.right}`), label(box.left - 5, up(value) + 4, "end", apart(value, low, high)));
  }
  return up;
}

// In halves, since the distance between two floats may overflow.
const share = (value, low, high) => (high / 2 > low / 2 ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5);
const apart = (value, low, high) => tick(value, [3, 5, 8].find((digits) => tick(low, digits) !== tick(high, digits)) ?? 3);

// Draws the horizontal axis, and returns where a point lies. An x that is not finite has no place on it.
function lineAxis(root, profile, points, box) {
  const counted = profile.along !== "x";
  const places = points.map((point) => point.at);
  const whole = profile.along !== profile.variable;
  const [low, high] = whole ? [0, profile.length - 1] : [Math.min(...places), Math.max(...places)];
  const across = (at) => box.left + 10 + share(at, low, high) * (box.right - box.left - 20);
  const parts = box.right - box.left < 400 ? 2 : 4;
  const ticks = Array.from({ length: parts + 1 }, (_, n) => low * (1 - n / parts) + high * (n / parts));
  for (const value of new Set(counted ? ticks.map(Math.round) : ticks)) {
    const words = counted ? value.toLocaleString("en") : apart(value, low, high);
    const anchor = value === high && low < high && words.length > 4 ? "end" : "middle";
    root.append(gridLine(`M${across(value)} ${box.bottom}v4`), label(across(value) + (anchor === "end" ? 12 : 0), box.bottom + 17, anchor, words));
  }
  const name = profile.along === "position" ? `position along axis ${profile.axis}` : profile.along;
  root.append(label((box.left + box.right) / 2, box.bottom + 34, "middle", name));
  return across;
}

function profilePlot(cell, given, width) {
  const onAxis = profilePoints(given).every((point) => Math.abs(point.at) < 1e4);
  const profile = onAxis || given.along !== "x" ? given : { ...given, along: "position" };
  const points = profilePoints(profile).sort((a, b) => a.at - b.at);
  const withInput = profile.along !== profile.variable && profile.variable === "x" && profile.along !== "row";
  const root = svg("svg", { width, role: "img", class: "plot", "aria-label": `${profile.line} by ${profile.along}` });
  const scale = width < 500 ? 0.75 : 1;
  let end = 0;
  const panel = (title, height, values = []) => {
    const lanes = new Set(values.filter((value) => !Number.isFinite(value))).size;
    const box = { left: 66, right: width - 8, top: end + 22, bottom: end + 22 + height + lanes * LANE };
    root.append(svg("text", { class: "panel", x: 0, y: end + 14 }, title));
    end = box.bottom + 6;
    return box;
  };

  const inputs = points.map((point) => point.x);
  const upInput = withInput && valueAxis(root, inputs, panel("input x", 50, inputs));
  const outputs = points.flatMap((point) => [point.got, point.truth]);
  const upOutput = valueAxis(root, outputs, panel(`output ${profile.line}`, 100, outputs));
  const errors = points.map((point) => point.used);
  const box = panel("error, in allowances", 80, errors);
  const inLane = drawLanes(root, errors.includes(Infinity) ? ["no size"] : [], box, box.top);
  const allowance = root.appendChild(svg("path", { class: "allowance" }));
  const upError = errorAxis(root, errors, { ...box, top: box.bottom - 74 }, 10);
  allowance.setAttribute("d", `M${box.left} ${box.bottom}V${upError(1)}H${box.right}V${box.bottom}`);
  const across = lineAxis(root, profile, points, box);
  root.setAttribute("height", end + 34);

  const joined = points.map((p, n) => {
    const follows = Number.isFinite(p.truth) && Number.isFinite(points[n - 1]?.truth);
    return follows ? `L${across(p.at)} ${upOutput(p.truth)}` : `M${across(p.at) - 5} ${upOutput(p.truth)}h10h-5`;
  });
  root.append(svg("path", { class: "truth", d: joined.join("") }));
  for (const p of points) {
    const x = across(p.at);
    const words = `${profile.along} ${p.at}: got ${spelled(p.got)}, true ${spelled(p.truth)}`;
    const heights = [upOutput(p.got), ...(p.used < 0 ? [] : [p.used < Infinity ? upError(p.used) : inLane("no size")])];
    if (withInput) root.append(titled(svg("circle", { class: "input", cx: x, cy: upInput(p.x), r: 2.5 }), `x = ${spelled(p.x)}`));
    for (const y of heights) {
      root.append(titled(marker(cell, p.severity > 0, x, y, scale), words));
      if (p.position === profile.worst) root.append(ring(x, y));
    }
  }
  return root;
}

function profileWithKey(cell, profile, width) {
  const shown = profile.points.split(",").length;
  return [
    element("p", { className: "sample" }, "Sample ", element("b", {}, profile.name), `: ${profile.about}.`),
    quiet(
      `This is ${profile.line}, of an output of shape ${profile.shape}.`,
      shown < profile.length && ` Of its ${profile.length.toLocaleString("en")} values, the worst in each stretch is drawn.`,
    ),
    profile.condition && element("p", { className: "needs" }, `The failing outputs are from calls made ${profile.condition}.`),
    profilePlot(cell, profile, width),
    legend([
      [swatch(svg("path", { class: "truth", d: "M1 9H19" })), "truth"],
      [swatch(marker(cell, false, 10, 9)), "accurate"],
      [swatch(marker(cell, true, 10, 9)), "fails"],
      [allowanceSwatch(), "allowance"],
      [swatch(ring(10, 9)), "the worst output"],
    ]),
  ].filter(Boolean);
}
