// A chart of bytes as lines, over a shaded area and under a limit.

import { axisX, axisY, byteTicks, limitLine, scale } from "./axes.js";
import { h, onWidth, replace, svg } from "./dom.js";
import { clamp, highest } from "./numbers.js";

const CURVES_HEIGHT = 250;
/** The style sheet has this many colours for lines. */
const CURVE_COLOURS = 5;

/** @param {number} index */
export const curveColour = (index) => `var(--curve-${index % CURVE_COLOURS})`;

/** @type {(colour: string, isProjected?: boolean) => HTMLElement} */
export const lineSwatch = (colour, isProjected) =>
  h("i", { class: isProjected ? "line projected" : "line", style: `color: ${colour}` });

/**
 * Each point is the most that was held since the one before, so the way to it is a step.
 * @type {(point: CurvePoint, x: Scale, y: Scale) => string}
 */
const stepTo = (point, x, y) =>
  `V${y.place(point.bytes).toFixed(1)}H${clamp(x.place(point.at), x.from, x.to).toFixed(1)}`;

/** @type {(points: CurvePoint[], x: Scale) => CurvePoint[]} */
const inView = (points, x) =>
  points.filter((point, index) => point.at >= x.low && (points[index - 1]?.at ?? x.low) <= x.high);

/** @type {(curve: Curve, x: Scale, y: Scale) => Child} */
const curveLine = ({ points: all, colour, fails }, x, y) => {
  const points = inView(all, x);
  if (points.length === 0) return null;
  const corner = (/** @type {CurvePoint} */ point) => `M${x.place(point.at)} ${y.place(point.bytes)}`;
  const paths = [false, true].map((isProjected) => {
    const isDrawn = (/** @type {number} */ index) => index >= 0 && !!points[index].projected === isProjected;
    const from = (/** @type {number} */ index) =>
      isDrawn(index - 1) ? "" : corner(points[index - 1] ?? { ...points[0], at: x.low });
    const d = points.map((point, index) => (isDrawn(index) ? from(index) + stepTo(point, x, y) : "")).join("");
    return d && svg("path", { class: isProjected ? "curve projected" : "curve", style: `stroke: ${colour}`, d });
  });
  const last = all[all.length - 1];
  const cross = { class: "curve", style: `stroke: ${colour}`, d: `${corner(last)}m-4 -4l8 8m0 -8l-8 8` };
  return [paths, fails && last.at <= x.high && svg("path", cross)];
};

/**
 * `describe` is asked again at each `redraw`.
 * @type {(label: string, describe: () => Chart) => { node: HTMLElement, redraw: () => void }}
 */
export const curveChart = (label, describe) => {
  const drawing = svg("svg", {});
  const node = h(
    "div",
    { class: "plot", role: "img", "aria-label": label, style: `height: ${CURVES_HEIGHT}px` },
    drawing,
  );
  let width = 0;
  function redraw() {
    if (width === 0) return;
    const { domain, ticks, areas, curves, limit, limitName, extra, reach = 0 } = describe();
    const most = highest([...areas, ...curves].flatMap(({ points }) => points.map((point) => point.bytes))) || reach;
    const x = scale(domain, [width < 500 ? 50 : 62, width - 8]);
    const y = scale(
      [0, 1.04 * Math.max(1024, most, Math.min(reach, 2 * most), limit && limit < 3 * most ? limit : 0)],
      [CURVES_HEIGHT - 24, 6],
    );
    const shade = (/** @type {Curve} */ { points, colour }) =>
      points.length > 0 &&
      svg("path", {
        style: `fill: ${colour}`,
        d: `M${x.from} ${y.from}${points.map((point) => stepTo(point, x, y)).join("")}V${y.from}Z`,
      });
    replace(
      drawing,
      areas.map(shade),
      axisY(byteTicks(y), x, y),
      axisX(ticks(x), x, y.from),
      curves.map((curve) => curveLine(curve, x, y)),
      limitLine(limit, limitName, x, y),
      extra?.(x, y),
    );
  }
  onWidth(node, (now) => {
    width = now;
    redraw();
  });
  return { node, redraw };
};
