// Scales, and the ticks along them.

import { svg } from "./dom.js";
import { bytes, clamp, count, instant } from "./numbers.js";

/** @type {(domain: Pair, range: Pair) => Scale} */
export const scale = ([low, high], [from, to]) => {
  const slope = (to - from) / (high - low || 1);
  return {
    low,
    high,
    from,
    to,
    place: (value) => from + (value - low) * slope,
    value: (at) => low + (at - from) / slope,
  };
};

/** @type {(along: Scale, step: number, label: (value: number) => string) => Tick[]} */
const multiples = ({ low, high }, step, label) => {
  const first = Math.ceil(low / step);
  const length = clamp(Math.floor(high / step) - first + 1, 0, 40);
  return Array.from({ length }, (_, index) => (first + index) * step).map((value) => [value, label(value)]);
};

/** @type {(along: Scale, pixels: number) => number} */
const roughStep = ({ low, high, from, to }, pixels) => Math.max(1, ((high - low) * pixels) / Math.abs(to - from));

/** @param {number} rough */
const decimalStep = (rough) => {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * ([1, 2, 5].find((digit) => digit * power >= rough) ?? 10);
};

/** @type {(along: Scale, unit?: string) => Tick[]} */
export const countTicks = (along, unit = "") =>
  multiples(along, decimalStep(roughStep(along, 45 + 6 * count(Math.round(along.high)).length)), count).map(
    ([value, text], index) => [value, index === 0 ? `${unit} ${text}` : text],
  );

/** @param {Scale} along */
export const timeTicks = (along) => {
  const rough = roughStep(along, along.high - along.low < along.high / 1e3 ? 110 : 84);
  const onTheClock = [15, 30, 60, 120, 300, 600, 900, 1800]
    .map((seconds) => seconds * 1e9)
    .find((step) => step >= rough);
  const step = rough <= 1e10 ? decimalStep(rough) : (onTheClock ?? 3600e9 * decimalStep(Math.max(1, rough / 3600e9)));
  return multiples(along, step, (ns) => instant(ns, Math.ceil(9 - Math.log10(step) - 1e-9)));
};

/** @param {Scale} along */
export const byteTicks = (along) => {
  const step = 2 ** Math.ceil(Math.log2(roughStep(along, 38)));
  const short = (/** @type {number} */ size) => bytes(size).replace(/\.0+ |(\.\d*[1-9])0+ /, "$1 ");
  // Far from zero, whole figures would all read the same, so they count up from the first.
  const isFine = step < along.high / 512;
  const first = Math.ceil(along.low / step) * step;
  return multiples(along, step, (size) =>
    isFine && size > first ? `+${short(size - first)}` : size ? short(size) : "0",
  );
};

/** @type {(ticks: Tick[], x: Scale, y: number) => Child} */
export const axisX = (ticks, x, y) =>
  ticks.map(([value, text]) => {
    const at = x.place(value);
    return [
      svg("line", { class: "tick", x1: at, x2: at, y1: y, y2: y + 4 }),
      svg("text", { x: Math.min(at, x.to + 8 - 3.1 * text.length), y: y + 17, "text-anchor": "middle" }, text),
    ];
  });

/** @type {(ticks: Tick[], x: Scale, y: Scale) => Child} */
export const axisY = (ticks, x, y) =>
  ticks.map(([value, text]) => [
    svg("line", { class: "rule", x1: x.from, x2: x.to, y1: y.place(value), y2: y.place(value) }),
    svg("text", { x: x.from - 7, y: y.place(value) + 4, "text-anchor": "end" }, text),
  ]);

/** @type {(size: number | null, name: string, x: Scale, y: Scale) => Child} */
export const limitLine = (size, name, x, y) =>
  size !== null &&
  size >= y.low &&
  size <= y.high && [
    svg("line", { class: "limit", x1: x.from, x2: x.to, y1: y.place(size), y2: y.place(size) }),
    svg(
      "text",
      { class: "label halo", x: x.from + 6, y: y.place(size) + (y.place(size) > 14 ? -4 : 14) },
      `${name} ${bytes(size)}`,
    ),
  ];
