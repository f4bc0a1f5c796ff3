// Draws the data of page.py. Each plot gets only the samples that can be told apart in its current view, so a long run
// opens as quickly as a short one, and no WebGL is needed. Text from the data is shown only through textContent.
"use strict";

const ARRAYS = { u1: Uint8Array, u4: Uint32Array, f4: Float32Array, f8: Float64Array };
const MOST_MARKERS = 2500, GLYPH_PX = 46, BUCKETS = 220, ROW_PX = 135;
const MARGIN = { l: 84, r: 16, t: 56, b: 46, autoexpand: false };
const CONFIG = {
  responsive: true, displaylogo: false, doubleClick: "reset", showTips: false,
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]],
};
const STYLE = { margin: MARGIN, hovermode: "closest", font: { family: "system-ui, sans-serif", size: 12 } };
const [map, timelines, tip, ring] = ["map", "timelines", "tip", "ring"].map((id) => document.getElementById(id));

function unpacked({ dtype, base64 }) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new ARRAYS[dtype](bytes.buffer);
}

const data = JSON.parse(document.getElementById("data").textContent, (_, value) => value?.dtype ? unpacked(value) : value);
const [X, Y] = data.positions, COUNT = data.group.length;
const present = data.groups.map((_, group) => group).filter((group) => data.group.includes(group));

function extent(...arrays) {
  let low = Infinity, high = -Infinity;
  for (const array of arrays) for (const value of array) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return low <= high ? [low, high] : [0, 1];
}

function widened([low, high], share, least) {
  const room = Math.max(share * (high - low), least);
  return [low - room, high + room];
}

function markers(group, samples, x, y, size) {
  const { name, colour, symbol } = data.groups[group];
  return {
    name, mode: "markers", hoverinfo: "none", customdata: samples, x: samples.map(x), y: samples.map(y),
    marker: { color: colour, symbol, size: size + (symbol === "circle" ? 0 : 2) },
  };
}

// Keeps a plot's traces in step with its view.
async function plot(element, layout, traces) {
  await Plotly.newPlot(element, traces(layout), layout, CONFIG);
  const redraw = () => {
    const fresh = traces(element.layout), keys = ["x", "y", "customdata", "name"];
    return Plotly.restyle(element, Object.fromEntries(keys.map((key) => [key, fresh.map((trace) => trace[key])])));
  };
  element.on("plotly_relayout", redraw);
  element.on("plotly_hover", ({ points, event }) => describe(points[0].customdata, event));
  element.on("plotly_unhover", () => { tip.hidden = ring.hidden = true; });
}

// The map

function viewOf(layout) {
  const [left, right] = layout.xaxis.range, [bottom, top] = layout.yaxis.range;
  return { left, right, bottom, top, pixel: (right - left) / (map.clientWidth - MARGIN.l - MARGIN.r) };
}

// The weightiest of `count` items for each square of the view and each kind. Items with no kind are left out.
function spreadOut(view, pixels, count, x, y, kind = () => 0, weight = () => 0) {
  const taken = new Map(), side = pixels * view.pixel;
  for (let item = 0; item < count; item++) {
    const across = x(item), up = y(item);
    if (!(across >= view.left && across <= view.right && up >= view.bottom && up <= view.top)) continue;
    const square = Math.floor((across - view.left) / side) * 4096 + Math.floor((up - view.bottom) / side);
    const key = square * 8 + kind(item);
    if (key >= 0 && (!taken.has(key) || weight(item) > weight(taken.get(key)))) taken.set(key, item);
  }
  return taken.size > MOST_MARKERS ? spreadOut(view, 1.6 * pixels, count, x, y, kind, weight) : [...taken.values()];
}

// Each stroke is a list of [x, y].
function lines(name, line, strokes) {
  const points = strokes.flatMap((stroke) => [...stroke, [null, null]]);
  return { name, line, mode: "lines", hoverinfo: "skip", x: points.map(([x]) => x), y: points.map(([, y]) => y) };
}

function dots(name, marker, items, x, y) {
  return { name, marker, mode: "markers", hoverinfo: "skip", x: items.map(x), y: items.map(y) };
}

function ellipse(x, y, long, short, angle) {
  return Array.from({ length: 33 }, (_, step) => {
    const a = long * Math.cos(step * Math.PI / 16), b = short * Math.sin(step * Math.PI / 16);
    return [x + a * Math.cos(angle) - b * Math.sin(angle), y + a * Math.sin(angle) + b * Math.cos(angle)];
  });
}

// Three deviations are mostly centimetres, so they are magnified until the largest in view can be seen.
function ellipses(view) {
  const kind = (n) => data.spread[3 * n] >= 0 ? data.group[n] : NaN;
  const size = (n) => data.spread[3 * n] + data.spread[3 * n + 2];
  const shapes = spreadOut(view, GLYPH_PX, COUNT, (n) => X[n], (n) => Y[n], kind, size).map((n) => {
    const [xx, xy, yy] = data.spread.subarray(3 * n, 3 * n + 3), mean = (xx + yy) / 2, off = Math.hypot((xx - yy) / 2, xy);
    return [X[n], Y[n], 3 * Math.sqrt(mean + off), 3 * Math.sqrt(Math.max(mean - off, 0)), Math.atan2(2 * xy, xx - yy) / 2];
  });
  const largest = extent(shapes.map((shape) => shape[2]))[1];
  const times = [1000, 300, 100, 30, 10, 3].find((each) => each * largest < 0.5 * GLYPH_PX * view.pixel) ?? 1;
  const strokes = shapes.map(([x, y, long, short, angle]) => ellipse(x, y, times * long, times * short, angle));
  return lines(`3σ ellipse, ${times > 1 ? `magnified ×${times}` : "to scale"}`, { color: "#009e73", width: 1.2 }, strokes);
}

// A slide on the plan is a stroke. A turn, or a slide up and down, is a ring.
function weakDirections(view) {
  const { sample, shift } = data.weak, x = (n) => X[sample[n]], y = (n) => Y[sample[n]], colour = "#7b3294";
  const slides = (n) => Math.hypot(shift[2 * n], shift[2 * n + 1]) > 0.5, half = 0.32 * GLYPH_PX * view.pixel;
  const kind = (n) => slides(n) ? +(Math.abs(shift[2 * n]) > Math.abs(shift[2 * n + 1])) : 2;
  const shown = spreadOut(view, GLYPH_PX, sample.length, x, y, kind), traces = [];
  const stroke = (n) => [-half, half].map((way) => [x(n) + way * shift[2 * n], y(n) + way * shift[2 * n + 1]]);
  if (sample.some((_, n) => slides(n))) {
    traces.push(lines("weak: sliding", { color: colour, width: 2.5 }, shown.filter(slides).map(stroke)));
  }
  if (sample.some((_, n) => !slides(n))) {
    const marker = { color: colour, symbol: "circle-open", size: 18 };
    traces.push(dots("weak: turning or height", marker, shown.filter((n) => !slides(n)), x, y));
  }
  return traces;
}

function mapTraces(layout) {
  const view = viewOf(layout), x = (n) => X[n], y = (n) => Y[n], under = [], over = [];
  if (data.reference) {
    const [trueX, trueY] = data.reference.map((values) => (n) => values[n]);
    under.push(dots("reference", { color: "#8a939e", size: 3 }, spreadOut(view, 3, COUNT, trueX, trueY), trueX, trueY));
  }
  if (data.twins) {
    const [twinX, twinY] = data.twins, shown = spreadOut(view, 14, COUNT, x, y, (n) => isNaN(twinX[n]) ? NaN : 0);
    const strokes = shown.map((n) => [[X[n], Y[n]], [twinX[n], twinY[n]]]);
    under.push(lines("to its look-alike", { color: "#d53e0060", width: 1 }, strokes));
  }
  if (data.circles.length) {
    const strokes = data.circles.map(([x, y, radius]) => ellipse(x, y, radius, radius, 0));
    over.push(lines("missed in the self-check", { color: "#1c2127", width: 1.2, dash: "dot" }, strokes));
  }
  if (data.spread) under.push(ellipses(view));
  const shown = spreadOut(view, 3, COUNT, x, y, (n) => data.group[n]);
  const groups = present.map((group) => markers(group, shown.filter((n) => data.group[n] === group), x, y, 7));
  return [...under, ...groups.map((trace) => ({ ...trace, legendrank: 1 })), ...weakDirections(view), ...over];
}

function mapLayout() {
  const [[left, bottom], [right, top]] = data.plan?.corners ?? [[0, 0], [1, 1]], placed = X.some(isFinite);
  let across = placed ? widened(extent(X, data.reference?.[0] ?? []), 0.08, 12) : [left, right];
  let up = placed ? widened(extent(Y, data.reference?.[1] ?? []), 0.08, 12) : [bottom, top];
  const width = map.clientWidth - MARGIN.l - MARGIN.r, length = ([low, high]) => high - low;
  const height = Math.min(Math.max(width * length(up) / length(across), 280), 620);
  const pixel = Math.max(length(across) / width, length(up) / height);
  across = widened(across, 0, (pixel * width - length(across)) / 2);
  up = widened(up, 0, (pixel * height - length(up)) / 2);
  map.style.height = `${height + MARGIN.t + MARGIN.b}px`;
  const axis = (name, range) => ({
    title: { text: `${name} (m)` }, range, showgrid: false, zeroline: false, showline: true, mirror: true,
    linecolor: "#c9ced6", ticks: "outside", tickformat: ".10~r", exponentformat: "none",
  });
  const image = data.plan && {
    source: `data:image/png;base64,${data.plan.png}`, xref: "x", yref: "y", x: left, y: top, sizex: right - left,
    sizey: top - bottom, sizing: "stretch", layer: "below",
  };
  return {
    ...STYLE, showlegend: true, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", bgcolor: "#fff0" }, images: image ? [image] : [],
    xaxis: axis(data.axes[0], across),
    yaxis: { ...axis(data.axes[1], up), scaleanchor: "x" },
  };
}

// The timelines

const ALONG = data.along.values;
const rows = [
  { name: "", values: Float32Array.from(data.group, (group) => present.indexOf(group)), scale: "groups" },
  ...data.series.filter((series) => series.scale),
];
const axisName = (row) => row ? `${row + 1}` : "";
// A log scale has no room for what was rounded to zero.
const plotted = ({ values, scale, digits }) => scale === "log" ? (n) => Math.max(values[n], 0.5 * 10 ** -digits) : (n) => values[n];

// The lowest and the highest sample of a group in each slice of the view, so that no spike is lost.
function extremes(values, group, [start, end]) {
  const lowest = new Map(), highest = new Map(), scale = BUCKETS / (end - start);
  for (let n = 0; n < COUNT; n++) {
    if (data.group[n] !== group || ALONG[n] < start || ALONG[n] > end || isNaN(values[n])) continue;
    const slice = Math.floor((ALONG[n] - start) * scale);
    if (!(values[n] >= values[lowest.get(slice)])) lowest.set(slice, n);
    if (!(values[n] < values[highest.get(slice)])) highest.set(slice, n);
  }
  return [...new Set([...lowest.values(), ...highest.values()])];
}

function timelineTraces(layout) {
  return rows.flatMap((series, row) => present.map((group) => ({
    ...markers(group, extremes(series.values, group, layout.xaxis.range), (n) => ALONG[n], plotted(series), 5),
    yaxis: `y${axisName(row)}`,
  })));
}

function timelineLayout() {
  const heights = rows.map((_, row) => row ? ROW_PX : 18 * present.length + 30), total = heights.reduce((a, b) => a + b);
  const layout = { ...STYLE, margin: { ...MARGIN, t: 24 }, showlegend: false, shapes: [] };
  timelines.style.height = `${total + 24 + MARGIN.b}px`;
  let top = total;
  rows.forEach((series, row) => {
    const domain = [(top - heights[row] + 14) / total, top / total], log = series.scale === "log";
    const [low, high] = extent(Float32Array.from(series.values, (_, n) => plotted(series)(n)), [series.limit ?? NaN]);
    const axis = row ? {
      title: { text: series.unit ? `${series.name} (${series.unit})` : series.name, font: { size: 12 } },
      type: series.scale, tickformat: "~r", dtick: log ? (high > 60 * low ? 1 : "D2") : undefined,
      range: log ? widened([Math.log10(low), Math.log10(high)], 0.08, 0.2) : [0, 1.08 * high || 1],
    } : { tickvals: present.map((_, at) => at), ticktext: present.map((g) => data.groups[g].name), range: [present.length - 0.4, -0.6] };
    layout[`yaxis${axisName(row)}`] = { ...axis, domain, fixedrange: true, zeroline: false, showline: true, linecolor: "#c9ced6" };
    if (series.limit) {
      layout.shapes.push({
        type: "line", xref: "paper", x0: 0, x1: 1, yref: `y${axisName(row)}`, y0: series.limit, y1: series.limit,
        line: { color: "#8a939e", width: 1, dash: "dash" },
      });
    }
    top -= heights[row];
  });
  layout.xaxis = {
    title: { text: data.along.unit ? `${data.along.name} (${data.along.unit})` : data.along.name }, zeroline: false,
    range: widened(extent(ALONG), 0.01, 0.05), anchor: `y${axisName(rows.length - 1)}`, exponentformat: "none",
  };
  return layout;
}

// Hovering

function describe(sample, mouse) {
  const group = data.groups[data.group[sample]];
  const facts = [data.along, ...data.series].filter(({ values }) => !isNaN(values[sample]))
    .map(({ name, unit, digits, values }) => `${name}: ${values[sample].toFixed(digits)} ${unit}`.trim());
  tip.textContent = [`${data.sampleName} ${sample}: ${group.name}`, data.notes[data.note[sample]], "", ...facts].join("\n");
  tip.style.borderColor = group.colour;
  tip.hidden = false;
  const beside = (at, size, room) => `${Math.max(at + 18 + size < room ? at + 18 : at - 18 - size, 0)}px`;
  tip.style.left = beside(mouse.clientX, 340, innerWidth);
  tip.style.top = beside(mouse.clientY, tip.offsetHeight, innerHeight);

  const view = viewOf(map.layout), box = map.getBoundingClientRect(), x = X[sample], y = Y[sample];
  ring.hidden = !(x >= view.left && x <= view.right && y >= view.bottom && y <= view.top);
  ring.style.left = `${box.left + MARGIN.l + (x - view.left) / view.pixel}px`;
  ring.style.top = `${box.top + MARGIN.t + (view.top - y) / view.pixel}px`;
}

async function loadPlotly() {
  const packed = unpacked({ dtype: "u1", base64: document.getElementById("plotly").textContent });
  const script = document.createElement("script");
  script.text = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(script);
}

loadPlotly()
  .then(() => Promise.all([plot(map, mapLayout(), mapTraces), plot(timelines, timelineLayout(), timelineTraces)]))
  .then(() => { document.body.dataset.drawn = "yes"; });
