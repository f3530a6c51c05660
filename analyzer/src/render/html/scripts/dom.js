// Elements, numbers and axes. Strings only ever become text nodes or attribute values.

const page = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function replace(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

const note = (...text) => h("p", { class: "note" }, text);
const swatch = (kind) =>
  svg("svg", { class: "swatch", "aria-hidden": true }, svg("rect", { class: kind, width: 13, height: 13 }));
const key = (...entries) =>
  h("p", { class: "row key" }, entries.filter(Boolean).map((entry) => h("span", {}, entry)));

function card(id, title, controls, ...body) {
  const heading = h("div", { class: "row apart" }, h("h2", {}, title), controls);
  return h("section", { class: "card flow", id, "aria-label": title }, heading, body);
}

// A title that begins with ">" heads a column of numbers.
function table(titles, rows) {
  const align = (column) => ({ class: titles[column].startsWith(">") ? "number" : null });
  const head = titles.map((title, column) => h("th", align(column), title.replace(/^>/, "")));
  const body = rows.map((row) => h("tr", {}, row.map((cell, column) => h("td", align(column), cell))));
  return h("div", { class: "wide" }, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

// Buttons of which one is pressed. `press` shows a choice that was made elsewhere.
function choices(label, names, chosen, choose) {
  const group = h("div", { class: "choices", role: "group", "aria-label": label });
  group.press = (pressed) =>
    [...group.children].forEach((button, index) => button.setAttribute("aria-pressed", index === pressed));
  const button = (name, index) => h("button", { onclick: () => (group.press(index), choose(index)) }, name);
  replace(group, names.map(button)).press(chosen);
  return group;
}

// An SVG that `draw` fills once it has a width, and again whenever that changes.
function plot(label, draw, attributes = {}) {
  const node = svg("svg", { class: "plot", role: "application", tabindex: 0, "aria-label": label, ...attributes });
  let width = 0;
  node.redraw = () => width > 0 && draw(width);
  node.fit = () => {
    const now = Math.floor(node.getBoundingClientRect().width);
    if (now !== width) {
      width = now;
      node.redraw();
    }
  };
  return node;
}

const pointerX = (node, event) => event.clientX - node.getBoundingClientRect().left;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const highest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

// Runs the action for the key that was pressed, if it has one.
function onKeys(node, actions) {
  node.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key](event.shiftKey ? 10 : 1);
  });
}

const count = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => `${whole > 0 ? Math.round((100 * part) / whole) : 0}%`;
const withoutZeros = (text) => text.replace(/\.0+ |(\.\d*[1-9])0+ /, "$1 ");

function bytes(size) {
  if (size === null) return "unknown";
  if (size < 0) return `−${bytes(-size)}`;
  const power = clamp(Math.floor(Math.log2(size || 1) / 10), 0, 4);
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(size / 1024 ** power).toFixed([0, 1, 1, 2, 2][power])} ${unit}`;
}

function duration(ns) {
  const seconds = Math.floor(ns / 1e9);
  if (ns < 1e3) return `${Math.round(ns)} ns`;
  if (ns < 1e6) return `${(ns / 1e3).toFixed(0)} µs`;
  if (ns < 1e9) return `${(ns / 1e6).toFixed(1)} ms`;
  if (seconds < 120) return `${(ns / 1e9).toFixed(2)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

const when = (view, timeNs, events) => (view.timed ? duration(timeNs) : `event ${count(events)}`);

// Multiples of a round step, from `low` to `high`, and at most `most` of them.
function ticks(low, high, most, steps) {
  const rough = Math.max((high - low) / Math.max(most, 1), 1);
  const step = steps(rough).find((step) => step >= rough);
  const first = Math.ceil(low / step);
  const length = clamp(Math.floor(high / step) - first + 1, 0, most + 1);
  return { step, values: Array.from({ length }, (_, index) => (first + index) * step) };
}

const decimalSteps = (rough) => [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough)));
const binarySteps = (rough) => [2 ** Math.ceil(Math.log2(rough))];

// Labelled ticks, all in the unit that suits their step.
function timeTicks(low, high, most) {
  const rough = (high - low) / Math.max(most, 1);
  const units = [[3600e9, "h"], [60e9, "min"], [1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]];
  const [size, unit] = units.find(([size]) => (size > 1e9 ? rough >= size : high >= size)) ?? units.at(-1);
  const { values } = ticks(low, high, most, (rough) => decimalSteps(rough / size).map((step) => step * size));
  return values.map((value) => [value, `${+(value / size).toPrecision(10)} ${unit}`]);
}

const axisX = (labelled, x, y) =>
  labelled.map(([value, text]) => svg("text", { x: x(value), y, "text-anchor": "middle" }, text));

const axisY = (labelled, y, left, right) =>
  labelled.map(([value, text]) => [
    svg("line", { class: "rule", x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, text),
  ]);
