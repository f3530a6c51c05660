// What the reader has chosen. All of it but the pointer's place lives in the URL, so that Back,
// reload and a pasted link show the same thing.

import { page } from "./data.js";

/** Browsers refuse a flood of changes to the history, so a gesture is written once it rests. */
const REST_MS = 200;

/** @returns {Chosen} */
function readUrl() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const numbers = (/** @type {string} */ name) => (fields.get(name) || "none").split("_").map(Number);
  const number = (/** @type {string} */ name) =>
    numbers(name).find((value) => Number.isFinite(value) && value >= 0) ?? null;
  /** @type {(name: string) => Pair | null} */
  const range = (name) => {
    const [low, high] = numbers(name);
    return low < high && Number.isFinite(high - low) ? [low, high] : null;
  };
  const axis = fields.get("axis");
  return {
    view: page.views.find((view) => view.index === number("view"))?.index ?? null,
    axis: axis === "times" || axis === "events" ? axis : null,
    zoom: range("zoom"),
    memory: range("memory"),
    at: number("at"),
    tensor: number("tensor"),
    block: number("block"),
    find: fields.get("find") || null,
  };
}

export const state = readUrl();

/** What a mouse is over. It is shown in place of what was chosen, until the mouse leaves. */
export const pointed = /** @type {Pointed} */ ({ at: null, block: null });

/** @type {{ redraw: () => void, frame: number, resting: number }} */
const pending = { redraw: () => {}, frame: 0, resting: 0 };

export function redrawSoon() {
  pending.frame ||= requestAnimationFrame(() => {
    pending.frame = 0;
    pending.redraw();
  });
}

/** @param {"pushState" | "replaceState"} how */
function writeUrl(how) {
  const given = Object.entries(state).filter(([, value]) => value !== null);
  const hash = `#${new URLSearchParams(given.map(([name, value]) => [name, [value].flat().join("_")]))}`;
  if (hash !== (location.hash || "#")) history[how](null, "", hash);
}

function settle() {
  if (pending.resting) writeUrl("replaceState");
  clearTimeout(pending.resting);
  pending.resting = 0;
}

/**
 * A choice that Back undoes.
 * @param {Partial<Chosen>} change
 */
export function choose(change) {
  settle();
  Object.assign(state, change);
  writeUrl("pushState");
  redrawSoon();
}

/**
 * One of the many small moves of a gesture. Back undoes them together.
 * @param {Partial<Chosen>} change
 */
export function adjust(change) {
  if (pending.resting) Object.assign(state, change);
  else choose(change);
  clearTimeout(pending.resting);
  pending.resting = setTimeout(settle, REST_MS);
  redrawSoon();
}

/** @param {Partial<Pointed>} change */
export function point(change) {
  Object.assign(pointed, { at: null, block: null }, change);
  redrawSoon();
}

/** @param {() => void} redraw */
export function onChange(redraw) {
  pending.redraw = redraw;
  addEventListener("popstate", () => {
    clearTimeout(pending.resting);
    pending.resting = 0;
    Object.assign(state, readUrl());
    point({});
  });
}

/**
 * The cursor that was set, or else the moment that the verdict is about.
 * @param {Run} run
 */
export const heldMoment = (run) => state.at ?? run.view.focus;

/** @param {Run} run */
export const shownMoment = (run) => pointed.at ?? heldMoment(run);

/**
 * Makes a function that runs `work` only when it is given other values than the last time.
 * @type {<T>(work: () => T) => (...values: unknown[]) => T}
 */
export const whenChanged = (work) => {
  /** @type {{ values: unknown[], result: ReturnType<typeof work> } | undefined} */
  let last;
  return (...values) => {
    if (!last || last.values.some((value, index) => value !== values[index])) last = { values, result: work() };
    return last.result;
  };
};
