// One allocator's history, ready to draw: its points in order, and the lives of its tensors.

import { column, NONE, packedRuns, page, rowsOf } from "./data.js";
import { count, instant, lastUpTo } from "./numbers.js";

/** A run is drawn by time if something happened in most of this many slices of it. */
const TIME_SLICES = 100;

/** @param {number} index Into the page's views. */
export function openRun(index) {
  const [view, packed] = [page.views[index], packedRuns[index]];
  const [events, times, steps, phases] = [packed.events, packed.times, packed.steps, packed.phases].map(column);
  const bands = packed.bands.map((band) => ({ ...band, bytes: column(band.bytes) }));

  // Free memory is left blank. Where it is unknown, so is the rest that may be free too.
  const free = bands.find((band) => band.name === "free")?.bytes;
  const floors = [new Float64Array(events.length)];
  for (const { name, bytes } of bands) {
    const isBlank = (/** @type {number} */ point) =>
      name === "free" || (name === "unattributed" && free?.[point] === NONE);
    floors.push(
      floors[floors.length - 1].map((floor, point) => floor + (isBlank(point) ? 0 : Math.max(0, bytes[point]))),
    );
  }
  const under = (/** @type {string} */ name) => floors[bands.findIndex((band) => band.name === name)];

  /** @type {Tensor[]} */
  const tensors = rowsOf(packed.tensors).map((row, id) =>
    Object.assign(row, {
      id,
      freed: row.lasted === NONE ? Infinity : row.born + row.lasted,
      reusable: row.lasted === NONE || row.waited === NONE ? Infinity : row.born + row.lasted + row.waited,
    }),
  );

  return {
    view,
    events,
    times,
    steps,
    phases,
    bands,
    /** The height at which each band begins, and last the top of them all. */
    floors,
    inUse: under("pinned"),
    reserved: under("outside"),
    own: under("others"),
    exact: packed.exact,
    tensors,
    segments: rowsOf(packed.segments).sort((a, b) => a.made_ns - b.made_ns || a.address - b.address),
    stills: packed.stills,
    lanes: packed.lanes,
  };
}

/** @type {(run: Run, event: number) => number} */
export const pointAt = (run, event) => lastUpTo(run.events, event);

/**
 * Whether the page holds every tensor that was live after this event.
 * @type {(run: Run, event: number) => boolean}
 */
export const isExact = (run, event) => run.exact.some(([from, to]) => from <= event && event <= to);

/**
 * A point's figures hold until the next one only where every change was kept.
 * @type {(run: Run, moment: number) => string}
 */
export const when = (run, moment) => {
  const event = run.events[pointAt(run, moment)];
  return run.view.timed
    ? instant(placeOf(run, "times", isExact(run, moment) ? moment : event))
    : `event ${count(event)}`;
};

/**
 * Where a moment lies on an axis. Its fraction is the way gone from one point to the next.
 * @type {(run: Run, axis: Axis, moment: number) => number}
 */
export const placeOf = (run, axis, moment) => {
  const [along, point] = [run[axis], pointAt(run, moment)];
  return along[point] + (moment % 1) * ((along[point + 1] ?? along[point]) - along[point]);
};

/** @type {(run: Run, axis: Axis, place: number) => number} */
export const momentOf = (run, axis, place) => {
  const [along, point] = [run[axis], lastUpTo(run[axis], place)];
  const fraction = (place - along[point]) / (along[point + 1] - along[point]) || 0;
  return run.events[point] + Math.min(0.9999, Math.max(0, +fraction.toFixed(4)));
};

/**
 * The whole of an axis. A dying job can take far longer to exit than it took to fail, so only a
 * little of that is drawn.
 * @type {(run: Run, axis: Axis) => Pair}
 */
export const extent = (run, axis) => {
  const along = run[axis];
  const fatal = run.view.marks.find((mark) => mark.kind === "fatal");
  const last = along[fatal ? pointAt(run, fatal.event) : along.length - 1];
  return [along[0], last + Math.max(1, 0.025 * (last - along[0]))];
};

/**
 * Time, unless that would squeeze the work between long waits.
 * @type {(run: Run) => Axis}
 */
export const naturalAxis = (run) => {
  const [start, end] = extent(run, "times");
  const busy = new Set(
    run.times.filter((ns) => ns < end).map((ns) => Math.floor((TIME_SLICES * (ns - start)) / (end - start))),
  );
  return run.view.timed && busy.size > TIME_SLICES / 2 ? "times" : "events";
};
