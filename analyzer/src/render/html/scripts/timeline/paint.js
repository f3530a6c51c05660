// Paints the timeline: memory stacked by kind, and within that the band of each tensor.

import { paintOf } from "../canvas.js";
import { search } from "../stacks.js";
import { areaPath, stackUp } from "./layout.js";

/** A band lower or shorter than this many pixels would be all outline, so it is only tinted. */
const LEAST_OUTLINED = 3;
/** One that covers fewer pixels than this cannot be told from its neighbours at all. */
const LEAST_TINTED = 12;

/** @type {(pen: CanvasRenderingContext2D, run: Run, slots: Slots, y: Scale) => void} */
export const paintKinds = (pen, run, { edges, points }, y) => {
  // Each covers all below it and is painted over in turn, which leaves no seams.
  for (let band = run.bands.length - 1; band >= 0; band--) {
    const [lower, upper] = [run.floors[band], run.floors[band + 1]];
    if (points.every((point) => lower[point] === upper[point])) continue;
    pen.fillStyle = paintOf(run.bands[band].name);
    pen.fill(
      new Path2D(
        areaPath(
          edges,
          0,
          points.length,
          () => y.from,
          (slot) => y.place(upper[points[slot]]),
        ),
      ),
    );
  }
};

/** @type {(pen: CanvasRenderingContext2D, run: Run, layout: Layout) => void} */
const paintFound = (pen, run, { slots, order, y }) => {
  const found = run.bands.map(() => new Float64Array(slots.points.length));
  stackUp(
    run,
    slots,
    order.filter((tensor) => search()?.(tensor)),
    (tensor, from, to) => {
      for (let slot = from; slot < to; slot++) found[tensor.band][slot] += tensor.requested;
    },
  );
  for (const [band, sizes] of found.entries()) {
    const lower = (/** @type {number} */ slot) => y.place(run.floors[band][slots.points[slot]]);
    const height = (/** @type {number} */ slot) => sizes[slot] && Math.max(1.5, y.place(0) - y.place(sizes[slot]));
    pen.fillStyle = paintOf(run.bands[band].name);
    pen.fill(new Path2D(areaPath(slots.edges, 0, sizes.length, lower, (slot) => lower(slot) - height(slot))));
  }
};

/** @type {(pen: CanvasRenderingContext2D, run: Run, layout: Layout) => void} */
export const paintTimeline = (pen, run, layout) => {
  const { slots, order, x, y } = layout;
  pen.rect(x.from, y.to, x.to - x.from, y.from - y.to);
  pen.clip();
  paintKinds(pen, run, slots, y);
  const surface = paintOf("surface");
  if (search()) {
    Object.assign(pen, { fillStyle: surface, globalAlpha: 0.8 });
    pen.fillRect(x.from, y.to, x.to - x.from, y.from - y.to);
    pen.globalAlpha = 1;
    paintFound(pen, run, layout);
  }
  Object.assign(pen, { fillStyle: surface, strokeStyle: surface, lineWidth: 0.75 });
  stackUp(run, slots, order, (tensor, from, to, floor) => {
    const height = y.place(0) - y.place(tensor.requested);
    const length = slots.edges[to] - slots.edges[from];
    if (height * length < LEAST_TINTED || length < LEAST_OUTLINED || height < 0.1) return;
    const lower = (/** @type {number} */ slot) => y.place(floor[slot]);
    const band = new Path2D(areaPath(slots.edges, from, to, lower, (slot) => lower(slot) - height));
    // Every other layer is paler, so that layers show long before their tensors do.
    pen.globalAlpha = 0.05 * (tensor.id % 3) + (tensor.layer % 2 === 0 ? 0.22 : 0);
    if (pen.globalAlpha > 0) pen.fill(band);
    pen.globalAlpha = Math.min(0.65, height / 14, length / 14);
    if (height >= LEAST_OUTLINED) pen.stroke(band);
  });
};

/**
 * The outlines of one tensor's band: one for each stretch of detail that it reaches.
 * @type {(run: Run, layout: Layout, wanted: Tensor) => string}
 */
export const outlineOf = (run, { slots, order, y }, wanted) => {
  let path = "";
  const below = order.slice(0, order.indexOf(wanted) + 1).filter((tensor) => tensor.band === wanted.band);
  stackUp(run, slots, below, (tensor, from, to, floor) => {
    if (tensor !== wanted) return;
    path += areaPath(
      slots.edges,
      from,
      to,
      (slot) => y.place(floor[slot]),
      (slot) => y.place(floor[slot] + tensor.requested),
    );
  });
  return path;
};
