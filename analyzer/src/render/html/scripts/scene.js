// What one allocator held at one moment: its segments with their blocks, and its tensors.

import { NONE, rowsOf } from "./data.js";
import { lastUpTo, sum } from "./numbers.js";
import { isExact, pointAt } from "./run.js";

/** @type {Block} */
const HOLE = {
  size: 0,
  blocks: 1,
  idle: 0,
  largest_hole: 0,
  band: NONE,
  layer: NONE,
  stack: NONE,
  stranded: 0,
  pending: 0,
};

/** @type {(tensor: Tensor, event: number) => Block} */
export const blockOf = (tensor, event) => {
  const { size, band, layer, stack, stranded } = tensor;
  return {
    ...HOLE,
    size,
    band,
    layer,
    stack,
    stranded,
    pending: +(tensor.freed <= event && event < tensor.reusable),
    tensor,
  };
};

/**
 * The bytes of a hole that cannot go back to the driver. A plain segment goes only as a whole,
 * and an expandable one page by page.
 * @type {(segment: SegmentRow, from: number, to: number) => number}
 */
const pinnedIn = ({ size, page, phase, in_private_pool }, from, to) => {
  if (in_private_pool) return to - from;
  if (page === 0) return to - from === size ? 0 : to - from;
  return to - from - page * Math.max(0, Math.floor((to - phase) / page) - Math.ceil((from - phase) / page));
};

/** @type {(run: Run, event: number) => Scene} */
const exactScene = (run, event) => {
  const used = run.tensors
    .filter((each) => each.born <= event && event < each.reusable)
    .sort((a, b) => a.address - b.address);
  const addresses = used.map((tensor) => tensor.address);
  const present = run.segments.filter((each) => each.born <= event && (each.gone === NONE || event < each.gone));
  const segments = present.map((row) => {
    /** @type {Segment} */
    const segment = { size: row.size, segments: 1, pinned: 0, stack: row.stack, lane: row.lane, blocks: [] };
    let at = row.address;
    const holeUntil = (/** @type {number} */ end) => {
      if (end <= at) return;
      segment.blocks.push({ ...HOLE, size: end - at, idle: end - at, largest_hole: end - at, segment });
      segment.pinned += pinnedIn(row, at, end);
    };
    for (let index = lastUpTo(addresses, at); addresses[index] < row.address + row.size; index++) {
      if (addresses[index] < at || run.bands[used[index].band].name === "outside") continue;
      holeUntil(addresses[index]);
      segment.blocks.push({ ...blockOf(used[index], event), segment });
      at = addresses[index] + used[index].size;
    }
    holeUntil(row.address + row.size);
    return segment;
  });
  const live = used.filter((tensor) => event < tensor.freed);
  const shares = live.map(({ band, layer, stack, requested }) => ({ band, layer, stack, bytes: requested, blocks: 1 }));
  return { point: pointAt(run, event), segments, blocks: segments.flatMap((segment) => segment.blocks), shares };
};

/** @type {(run: Run, still: Still) => Scene} */
const stillScene = (run, still) => {
  /** @type {Segment[]} */
  const segments = rowsOf(still.segments).map((row) => ({ ...row, size: 0, blocks: [] }));
  const blocks = rowsOf(still.blocks).map(({ tile, ...row }) => ({ ...row, segment: segments[tile] }));
  for (const block of blocks) block.segment.blocks.push(block);
  for (const segment of segments) segment.size = sum(segment.blocks.map((block) => block.size));
  return { point: pointAt(run, still.event), segments, blocks, shares: rowsOf(still.shares) };
};

/**
 * The nearest event at which the page knows what was held.
 * @type {(run: Run, moment: number) => number}
 */
export const nearestScene = (run, moment) => {
  const event = run.events[pointAt(run, moment)];
  if (isExact(run, event)) return event;
  const known = [...run.stills.map((still) => still.event), ...run.exact.flat()];
  return known.sort((a, b) => Math.abs(a - event) - Math.abs(b - event))[0] ?? event;
};

/** @type {WeakMap<Run, Map<number, Scene>>} The held moment's and the pointer's are asked for in turn. */
const recentScenes = new WeakMap();

/** @type {(run: Run, moment: number) => Scene} */
export const sceneAt = (run, moment) => {
  const event = nearestScene(run, moment);
  const recent = recentScenes.get(run) ?? new Map();
  const still = run.stills.find((each) => each.event === event);
  const scene = recent.get(event) ?? (still ? stillScene(run, still) : exactScene(run, event));
  recent.delete(event);
  recentScenes.set(run, new Map([...recent.set(event, scene)].slice(-2)));
  return scene;
};
