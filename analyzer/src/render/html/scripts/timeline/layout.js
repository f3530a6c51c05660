// Where things lie on the timeline: which point each column of pixels shows, and each tensor's band.

import { countBelow, lastUpTo } from "../numbers.js";
import { search } from "../stacks.js";

/**
 * Cuts the visible stretch into slots at least a pixel wide. Where several points share a pixel
 * the busiest is shown, so no peak is ever missed.
 * @type {(run: Run, axis: Axis, x: Scale) => Slots}
 */
export const slotsOf = (run, axis, x) => {
  const along = run[axis];
  /** @type {Slots} */
  const slots = { edges: [], points: [], events: [] };
  let next = lastUpTo(along, x.low);
  for (let pixel = x.from; pixel < x.to; pixel++) {
    const end = x.value(pixel + 1);
    let busiest = along[next] < end ? next : Math.max(0, next - 1);
    for (; along[next] < end; next++) if (run.inUse[next] >= run.inUse[busiest]) busiest = next;
    if (busiest === slots.points.at(-1)) continue;
    slots.edges.push(pixel);
    slots.points.push(busiest);
    slots.events.push(run.events[busiest]);
  }
  slots.edges.push(x.to);
  return slots;
};

/**
 * The tensors from the bottom up. In each band those that the search finds come first, and then
 * those that are freed last, so that few have to move when another goes.
 * @param {Run} run
 */
export const stackingOrder = (run) => {
  const found = run.tensors.map((tensor) => +(search()?.(tensor) ?? 0));
  return run.tensors.toSorted(
    (a, b) => a.band - b.band || found[b.id] - found[a.id] || b.freed - a.freed || a.id - b.id,
  );
};

/**
 * Stacks tensors over the slots that the page has in full detail. `visit` is given each one's
 * first slot, the slot after its last, and the height of its lower edge in every slot.
 * @type {(run: Run, slots: Slots, order: Tensor[], visit: (tensor: Tensor, from: number, to: number, floor: Float64Array) => void) => void}
 */
export const stackUp = (run, { points, events }, order, visit) => {
  for (const [first, last] of run.exact) {
    const [low, high] = [countBelow(events, first), countBelow(events, last + 1)];
    if (low === high) continue;
    const floors = run.floors.map((floor) => Float64Array.from(points, (point) => floor[point]));
    for (const tensor of order) {
      if (tensor.freed <= events[low] || tensor.born > events[high - 1]) continue;
      const from = Math.max(low, countBelow(events, tensor.born));
      const to = Math.min(high, countBelow(events, tensor.freed));
      const floor = floors[tensor.band];
      if (from < to) visit(tensor, from, to, floor);
      for (let slot = from; slot < to; slot++) floor[slot] += tensor.requested;
    }
  }
};

/**
 * The tensors that were live at a point, from the bottom up, each with its lower edge.
 * @type {(run: Run, order: Tensor[], point: number) => { tensor: Tensor, floor: number }[]}
 */
export const pileAt = (run, order, point) => {
  /** @type {ReturnType<typeof pileAt>} */
  const pile = [];
  const slots = { edges: [], points: [point], events: [run.events[point]] };
  stackUp(run, slots, order, (tensor, _from, _to, floor) => pile.push({ tensor, floor: floor[0] }));
  return pile;
};

/**
 * The outline of the area between two stepped edges, as an SVG path.
 * @type {(edges: number[], from: number, to: number, lower: (slot: number) => number, upper: (slot: number) => number) => string}
 */
export const areaPath = (edges, from, to, lower, upper) => {
  // Far outside the chart the exact place does not matter, and huge numbers are drawn badly.
  const near = (/** @type {number} */ y) => Math.round(Math.max(-50, Math.min(2000, y)) * 10) / 10;
  let [y, path] = [near(upper(from)), `M${edges[from]} ${near(upper(from))}`];
  /** @type {(x: number, next: number) => void} */
  const turn = (x, next) => {
    if (next !== y) path += `H${x}V${next}`;
    y = next;
  };
  for (let slot = from + 1; slot < to; slot++) turn(edges[slot], near(upper(slot)));
  path += `H${edges[to]}`;
  for (let slot = to; slot > from; slot--) turn(edges[slot], near(lower(slot - 1)));
  return `${path}H${edges[from]}Z`;
};
