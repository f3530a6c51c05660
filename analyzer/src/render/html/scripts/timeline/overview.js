// The whole run in small, with a frame around the part in view. Dragging moves the frame.

import { scale } from "../axes.js";
import { currentTheme, penFor } from "../canvas.js";
import { h, pointerIn, replace, svg } from "../dom.js";
import { placeOf } from "../run.js";
import { adjust, state, whenChanged } from "../state.js";
import { slotsOf } from "./layout.js";
import { paintKinds } from "./paint.js";

const OVERVIEW_HEIGHT = 34;

/** @type {(run: Run, viewport: Viewport) => { node: HTMLElement, draw: (across: Scale, width: number) => void }} */
export const overview = (run, viewport) => {
  const [canvas, frame] = [h("canvas", {}), svg("svg", {})];
  const node = h("div", { class: "plot overview", "aria-hidden": true }, canvas, frame);
  let [x, fullWidth, grabbedAt] = [scale([0, 1], [0, 1]), 0, 0];

  /** @param {PointerEvent} event */
  function drag(event) {
    if (!node.hasPointerCapture(event.pointerId)) return;
    const [[low, high], place] = [viewport.range(), x.value(pointerIn(node, event)[0])];
    if (grabbedIn) adjust(viewport.across([place - grabbedAt, place - grabbedAt + high - low]));
    else if (Math.abs(x.place(place) - x.place(grabbedAt)) > 4) {
      adjust(viewport.across([Math.min(place, grabbedAt), Math.max(place, grabbedAt)]));
    }
  }
  // With all in view there is no frame to move, and a drag makes one.
  let grabbedIn = false;
  node.addEventListener("pointerdown", (event) => {
    const [[low, high], place] = [viewport.range(), x.value(pointerIn(node, event)[0])];
    grabbedIn = state.zoom !== null;
    grabbedAt = !grabbedIn ? place : low <= place && place <= high ? place - low : (high - low) / 2;
    node.setPointerCapture(event.pointerId);
    drag(event);
  });
  node.addEventListener("pointermove", drag);

  const repaint = whenChanged(() => {
    const y = scale(viewport.wholeMemory, [OVERVIEW_HEIGHT - 4, 0]);
    paintKinds(penFor(canvas, fullWidth, OVERVIEW_HEIGHT), run, slotsOf(run, viewport.axis(), x), y);
  });

  /** @type {(from: number, to: number, attributes: Attributes) => SVGElement} */
  const box = (from, to, attributes) =>
    svg("rect", { x: from, width: Math.max(0, to - from), height: OVERVIEW_HEIGHT - 4, ...attributes });
  return {
    node,
    draw(across, width) {
      [x, fullWidth] = [scale(viewport.whole(), [across.from, across.to]), width];
      repaint(width, viewport.axis(), currentTheme());
      const [from, to] = viewport.range().map(x.place);
      const detailed = run.exact.map((events) =>
        events.map((event) => Math.min(x.to, x.place(placeOf(run, viewport.axis(), event)))),
      );
      replace(
        frame,
        box(x.from, from, { class: "veil" }),
        box(to, x.to, { class: "veil" }),
        run.stills.length > 0 &&
          detailed.map(([start, end]) =>
            box(start - 1.5, end + 1.5, { class: "detailed", y: OVERVIEW_HEIGHT - 2, height: 3 }),
          ),
        state.zoom && box(from - 1, to + 1, { class: "frame", rx: 2 }),
      );
    },
  };
};
