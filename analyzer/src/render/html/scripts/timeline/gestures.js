// Turns the events of a mouse, a pen or fingers into what they mean. Places are pixels in the node.

import { pointerIn } from "../dom.js";

/** A press that strays less than this many pixels is a click or a tap. */
const SLOP = 6;
/** How far a wheel must turn, in pixels, to double or halve the zoom. */
const WHEEL_PER_DOUBLING = 180;

/** @type {(node: HTMLElement, on: Gestures) => void} */
export const onGestures = (node, on) => {
  /** @type {Map<number, Pair>} */
  const pressed = new Map();
  /** @type {Pair} */
  let start = [0, 0];
  /** @type {"tap" | "box" | "pan"} */
  let gesture = "tap";

  node.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    node.setPointerCapture(event.pointerId);
    start = pointerIn(node, event);
    pressed.set(event.pointerId, start);
    gesture = pressed.size === 1 ? "tap" : "pan";
  });

  node.addEventListener("pointermove", (event) => {
    const [now, before] = [pointerIn(node, event), pressed.get(event.pointerId)];
    if (!before) return event.pointerType !== "touch" && on.hover(now);
    if (gesture === "tap") {
      if (Math.hypot(now[0] - start[0], now[1] - start[1]) < SLOP) return;
      gesture = event.pointerType === "touch" || event.shiftKey ? "pan" : "box";
    }
    pressed.set(event.pointerId, now);
    const other = [...pressed.values()].find((each) => each !== now);
    if (other) {
      const [was, is] = [before, now].map(([x, y]) => Math.max(SLOP, Math.hypot(x - other[0], y - other[1])));
      on.zoom(other, was / is, false);
    } else if (gesture === "pan") on.pan([now[0] - before[0], event.pointerType === "touch" ? 0 : now[1] - before[1]]);
    else on.box([start, now], false);
  });

  node.addEventListener("pointerup", (event) => {
    if (!pressed.delete(event.pointerId)) return;
    if (gesture === "tap") on.tap(start);
    if (gesture === "box") on.box([start, pointerIn(node, event)], true);
  });

  node.addEventListener("pointercancel", (event) => {
    pressed.delete(event.pointerId);
    on.box(null, false);
  });
  node.addEventListener("pointerleave", () => on.hover(null));

  // A trackpad's pinch arrives as a wheel with Ctrl, in far smaller turns.
  const turn = (/** @type {WheelEvent} */ event) => {
    const pixels = (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30) * (event.ctrlKey ? 3 : 1);
    const [across, down] = [event.deltaX * pixels, event.deltaY * pixels];
    const isPan = Math.abs(across) > Math.abs(down) && !event.shiftKey;
    if (isPan) on.pan([-across, 0]);
    // With nothing left to zoom out of, the wheel scrolls the page as usual.
    if (isPan || on.zoom(pointerIn(node, event), 2 ** ((down || across) / WHEEL_PER_DOUBLING), event.shiftKey))
      event.preventDefault();
  };
  node.addEventListener("wheel", turn, { passive: false });
};
