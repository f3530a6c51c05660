// The part of the timeline that is in view, and the ways to move it.

import { clamp, highest } from "../numbers.js";
import { extent, naturalAxis, placeOf, pointAt } from "../run.js";
import { state } from "../state.js";
import { pileAt } from "./layout.js";

/** The closest zoom on each axis: a microsecond, a few events, a few of the smallest blocks. */
const CLOSEST = { times: 1000, events: 8, memory: 4096 };

/**
 * Keeps a range inside the whole, and gives null for all of it.
 * @type {(range: Pair, whole: Pair, least: number) => Pair | null}
 */
const within = ([low, high], [first, last], least) => {
  const length = Math.max(high - low, least);
  if (length >= last - first - 1e-6) return null;
  const from = clamp((low + high - length) / 2, first, last - length);
  return [+from.toFixed(2), +(from + length).toFixed(2)];
};

/** @type {(range: Pair, about: number, factor: number) => Pair} */
export const zoomed = ([low, high], about, factor) => [about + (low - about) * factor, about + (high - about) * factor];

/** @param {Run} run */
export function viewportOf(run) {
  const natural = naturalAxis(run);
  const [own, all] = [highest(run.own), highest(run.floors[run.bands.length])];
  const { total, cap, marks } = run.view;
  // A small job is drawn to its own scale, and not as a sliver of a large or shared GPU.
  const busiest = marks.some((mark) => mark.kind === "fatal") ? all : own;
  const limits = [total ?? 0, cap ?? 0].filter((limit) => limit <= 2 * busiest);
  /** @type {Pair} */
  const memory = [0, Math.max(CLOSEST.memory, highest(limits) >= busiest ? highest(limits) : 1.06 * busiest)];

  const axis = () => (run.view.timed ? (state.axis ?? natural) : "events");
  const whole = () => extent(run, axis());
  /** @type {(range: Pair) => Partial<Chosen>} */
  const across = (range) => ({ axis: axis(), zoom: within(range, whole(), CLOSEST[axis()]) });
  /** @type {(range: Pair) => Partial<Chosen>} */
  const upward = (range) => ({ memory: within(range, memory, CLOSEST.memory) });
  /** @type {(from: number, to: number, margin: number) => Partial<Chosen>} */
  const between = (from, to, margin) => {
    const [low, high] = [from, to].map((event) => placeOf(run, axis(), event));
    return across(zoomed([low, high], (low + high) / 2, margin));
  };

  /**
   * Leaves out the height that only idle memory takes between two events, if that is much.
   * @type {(from: number, to: number) => Partial<Chosen>}
   */
  const fitting = (from, to) => {
    const top = 1.1 * highest(run.inUse.subarray(pointAt(run, from), pointAt(run, to) + 1));
    const hasFailure = marks.some(({ kind, event }) => kind !== "onset" && from <= event && event <= to);
    return hasFailure || top > 0.8 * memory[1] ? { memory: null } : upward([0, top]);
  };

  /** @type {(tensor: Tensor, order: Tensor[], moment: number) => Partial<Chosen>} */
  const around = (tensor, order, moment) => {
    const seen = run.exact.filter(([from, to]) => from < tensor.freed && tensor.born <= to);
    const [first, last] = seen.find(([, to]) => moment < to + 1) ?? seen[seen.length - 1];
    const [born, freed] = [Math.max(first, tensor.born), Math.min(last + 1, tensor.freed)];
    const at = born <= moment && moment < freed ? moment : born;
    const floor = pileAt(run, order, pointAt(run, at)).find((each) => each.tensor === tensor)?.floor ?? 0;
    const band = zoomed([floor, floor + tensor.requested], floor + tensor.requested / 2, 10);
    return { ...between(born, freed, 1.6), ...upward(band), at, tensor: tensor.id, block: null };
  };

  return {
    axis,
    whole,
    wholeMemory: memory,
    range: () => (state.zoom && within(state.zoom, whole(), CLOSEST[axis()])) ?? whole(),
    memory: () => (state.memory && within(state.memory, memory, CLOSEST.memory)) ?? memory,
    across,
    upward,
    between,
    fitting,
    around,
  };
}
