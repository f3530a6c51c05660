// The timeline by keyboard.

import { onKeys } from "../dom.js";
import { clamp, lastUpTo } from "../numbers.js";
import { placeOf, pointAt } from "../run.js";
import { adjust, choose, heldMoment, point, state } from "../state.js";
import { pileAt } from "./layout.js";
import { zoomed } from "./viewport.js";

/** An arrow key crosses the view in this many presses. */
const PRESSES = 60;

/** @type {(node: HTMLElement, run: Run, viewport: Viewport, layout: () => Layout) => void} */
export const timelineKeys = (node, run, viewport, layout) => {
  const held = () => pointAt(run, heldMoment(run));
  const along = () => run[viewport.axis()];

  /** @param {number} wanted */
  function goTo(wanted) {
    const to = clamp(wanted, 0, lastUpTo(along(), viewport.whole()[1]));
    const [[low, high], place] = [viewport.range(), along()[to]];
    const shift = place < low || place > high ? place - (low + high) / 2 : 0;
    point({});
    adjust({ at: run.events[to], block: null, ...(shift ? viewport.across([low + shift, high + shift]) : {}) });
  }

  /**
   * Goes at least to the next point, so that a press in an idle stretch is never wasted.
   * @type {(direction: number) => (times: number) => void}
   */
  const stride = (direction) => (times) => {
    const [low, high] = viewport.range();
    const reached = lastUpTo(along(), along()[held()] + (direction * times * (high - low)) / PRESSES);
    goTo(reached === held() ? reached + direction : reached);
  };

  /** @param {number} direction */
  const toNextStep = (direction) => () => {
    const starts = (/** @type {number} */ step, /** @type {number} */ index) =>
      step !== run.steps[index - 1] && (index - held()) * direction > 0;
    const found = direction > 0 ? run.steps.findIndex(starts) : run.steps.findLastIndex(starts);
    if (found >= 0) goTo(found);
  };

  /** @param {number} factor */
  const zoomBy = (factor) => () => {
    const [low, high] = viewport.range();
    const cursor = clamp(placeOf(run, viewport.axis(), heldMoment(run)), low, high);
    const memory = viewport.memory();
    const upward = factor > 1 ? viewport.upward(zoomed(memory, (memory[0] + memory[1]) / 2, factor)) : {};
    adjust({ ...viewport.across(zoomed([low, high], cursor, factor)), ...upward });
  };

  /**
   * Passes over tensors too thin to see, unless all are.
   * @type {(direction: number) => (times: number) => void}
   */
  const climb = (direction) => (times) => {
    const { order, y } = layout();
    const pile = pileAt(run, order, held()).filter(
      ({ tensor, floor }) => floor < y.high && floor + tensor.requested > y.low,
    );
    const visible = pile.filter(
      ({ tensor }) => tensor.id === state.tensor || y.place(0) - y.place(tensor.requested) >= 1,
    );
    const tensors = (visible.length > 1 ? visible : pile).map(({ tensor }) => tensor.id);
    const now = tensors.indexOf(state.tensor ?? -1);
    const next =
      now < 0 ? tensors.at(direction > 0 ? 0 : -1) : tensors[clamp(now + direction * times, 0, tensors.length - 1)];
    point({});
    adjust({ tensor: next ?? null, block: null });
  };

  const tensor = () => run.tensors[state.tensor ?? -1];
  onKeys(node, {
    ArrowLeft: stride(-1),
    ArrowRight: stride(1),
    ArrowUp: climb(1),
    ArrowDown: climb(-1),
    ",": () => goTo(held() - 1),
    ".": () => goTo(held() + 1),
    PageUp: toNextStep(-1),
    PageDown: toNextStep(1),
    Home: () => goTo(0),
    End: () => goTo(Infinity),
    "+": zoomBy(0.5),
    "=": zoomBy(0.5),
    "-": zoomBy(2),
    0: () => choose({ zoom: null, memory: null }),
    Enter: () => tensor() && choose(viewport.around(tensor(), layout().order, heldMoment(run))),
    Escape: () => choose(tensor() ? { tensor: null } : { zoom: null, memory: null }),
  });
};
