// Canvases, and the style sheet's colours for painting on them.

import { h } from "./dom.js";

/** Kinds of memory that are told apart by stripes as well as by colour. */
const STRIPED = ["pinned", "pending", "unknown", "unattributed"];

/** @type {Map<string, string | CanvasPattern>} */
const paints = new Map();

export const currentTheme = () =>
  document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

/** @param {string} name */
function colour(name) {
  const probe = document.body.appendChild(h("i", { style: `color: var(--${name})` }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

/** @param {string} name */
function striped(name) {
  const pen = penFor(h("canvas", {}), 6, 6);
  pen.fillStyle = colour(name);
  pen.fillRect(0, 0, 6, 6);
  pen.strokeStyle = colour(`${name}-line`);
  pen.stroke(new Path2D("M-1 7L7 -1M-1 1L1 -1M5 7L7 5"));
  const pattern = pen.createPattern(pen.canvas, "repeat");
  pattern?.setTransform(new DOMMatrix().scale(1 / devicePixelRatio));
  return pattern ?? colour(name);
}

/** @param {string} name */
export function paintOf(name) {
  const id = `${currentTheme()} ${name}`;
  const paint = paints.get(id) ?? (STRIPED.includes(name) ? striped(name) : colour(name));
  paints.set(id, paint);
  return paint;
}

/**
 * Clears a canvas, and gives it a size in CSS pixels that is sharp on any screen.
 * @type {(canvas: HTMLCanvasElement, width: number, height: number) => CanvasRenderingContext2D}
 */
export const penFor = (canvas, width, height) => {
  [canvas.width, canvas.height] = [width, height].map((length) => Math.round(length * devicePixelRatio));
  canvas.style.height = `${height}px`;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
};
