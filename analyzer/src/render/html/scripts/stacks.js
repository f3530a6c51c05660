// Reads the table of stacks, searches it, and shows one.

import { NONE, page } from "./data.js";
import { h, note } from "./dom.js";
import { state, whenChanged } from "./state.js";

export const UNRECORDED = -1;

/** @type {Frame[]} */
const allFrames = page.stacks.frames.map(([file, line, name, owner], id) => {
  const [path, called] = [page.stacks.strings[file], page.stacks.strings[name]];
  return { id, owner, name: called, place: `${path}:${line}`, short: `${path.split(/[/\\]/).pop()}:${line}` };
});

/**
 * Innermost first, and the index of the one to blame.
 * @param {number} stack
 */
export function framesOf(stack) {
  const [innermost, blamed] = page.stacks.stacks[stack] ?? [null, 0];
  const frames = [];
  for (let node = /** @type {number | null} */ (innermost); node !== null; node = page.stacks.nodes[node][0]) {
    frames.push(allFrames[page.stacks.nodes[node][1]]);
  }
  return { frames, blamed };
}

/** @param {number} layer */
export const layerName = (layer) => (layer === NONE ? "" : `layer ${layer}`);

const searchOnce = whenChanged(() => {
  const wanted = state.find?.trim().toLowerCase();
  if (!wanted) return null;
  // "train.py:9" must not find line 92.
  const pattern = new RegExp(wanted.replace(/[^\w\s]/g, "\\$&") + (/\d$/.test(wanted) ? "(?!\\d)" : ""), "i");
  const frames = allFrames.map((frame) => pattern.test(`${frame.place} in ${frame.name}`));
  /** @type {boolean[]} A caller comes before the nodes that it calls. */
  const nodes = [];
  for (const [caller, frame] of page.stacks.nodes) nodes.push(frames[frame] || (caller !== null && nodes[caller]));
  const stacks = page.stacks.stacks.map(([node]) => nodes[node]);
  const wantedLayer = Number(/^layers?[ ._]*(\d+)$/.exec(wanted)?.[1]);
  return (/** @type {Origin} */ { stack, layer }) => stacks[stack] || layer === wantedLayer;
});

/** Tells whether the search box finds a tensor. It is null while it is empty. */
export const search = () => searchOnce(state.find);

/**
 * Leaves out the frames that only pass calls on. The innermost stays, since it says what a tensor is.
 * @param {number} stack
 */
export function tellingFrames(stack) {
  const { frames, blamed } = framesOf(stack);
  return frames.filter((frame, depth) => frame.owner !== "plumbing" || depth === blamed || depth === 0);
}

/** @param {number} stack */
export function stackList(stack) {
  const { frames, blamed } = framesOf(stack);
  if (frames.length === 0) {
    return note(stack === UNRECORDED ? "No stack was recorded." : "Its stack was left out to keep this page small.");
  }
  const kindOf = (/** @type {Frame} */ frame) =>
    frame === frames[blamed] ? "blamed" : frame.owner === "user" ? null : "quiet";
  const list = (/** @type {Frame[]} */ listed) =>
    h(
      "ol",
      { class: "stack", "aria-label": "Stack, innermost first" },
      listed.map((frame) => h("li", { class: kindOf(frame), title: frame.place }, `${frame.short} in ${frame.name}`)),
    );
  const telling = tellingFrames(stack);
  return h(
    "div",
    {},
    list(telling),
    telling.length < frames.length &&
      h("details", {}, h("summary", { class: "note" }, `All ${frames.length} frames`), list(frames)),
  );
}
