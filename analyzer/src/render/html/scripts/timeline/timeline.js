// The timeline: its controls, its layers, and what pointing at it does.

import { scale } from "../axes.js";
import { currentTheme, penFor } from "../canvas.js";
import { NONE } from "../data.js";
import { button, card, choices, fill, h, key, onWidth, plot, press, replace, svg } from "../dom.js";
import { bytes, clamp, counted, lastUpTo, sum } from "../numbers.js";
import { isExact, momentOf, placeOf, pointAt } from "../run.js";
import { blockOf, sceneAt } from "../scene.js";
import { search } from "../stacks.js";
import { adjust, choose, heldMoment, point, pointed, redrawSoon, state, whenChanged } from "../state.js";
import { onGestures } from "./gestures.js";
import { timelineKeys } from "./keys.js";
import { pileAt, slotsOf, stackingOrder } from "./layout.js";
import { marksOn } from "./marks.js";
import { overview } from "./overview.js";
import { outlineOf, paintTimeline } from "./paint.js";
import { zoomed } from "./viewport.js";

const PLACES = { step: "Typical step", peak: "Peak", retry: "Retry", oom: "OOM" };
const MARK_KEYS = { caught: "◆ OOM that the job got past", retry: "▾ Retry after releasing the cache" };
/** A drag that rises by fewer pixels than this was meant to be level, and zooms only along the run. */
const LEVEL_DRAG = 40;

/** @type {(run: Run, viewport: Viewport) => { node: Child, update: () => void }} */
const timelineControls = (run, viewport) => {
  const { places, timed } = run.view;
  const jump = (/** @type {Place} */ { event, from, to }) =>
    choose({ ...viewport.between(from, to, 1.1), ...viewport.fitting(from, to), at: event, block: null });
  const turn = (/** @type {number} */ index) => {
    const [from, to] = viewport.range().map((place) => momentOf(run, viewport.axis(), place));
    const axis = index === 0 ? "times" : "events";
    choose({ axis, zoom: state.zoom && [placeOf(run, axis, from), placeOf(run, axis, to)] });
  };
  const axes = choices("Axis", ["Time", "Events"], turn);
  const label = "Find a file, function or layer";
  const find = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    oninput: () => adjust({ find: find.value || null }),
  });
  return {
    node: h(
      "div",
      { class: "row tools" },
      h(
        "div",
        { class: "choices", role: "group", "aria-label": "Go to" },
        button("Whole run", () => choose({ zoom: null, memory: null })),
        places.map((place) => button(PLACES[place.name], () => jump(place))),
      ),
      timed && axes,
      find,
    ),
    update() {
      press(axes, viewport.axis() === "times" ? 0 : 1);
      if (find.value !== (state.find ?? "")) find.value = state.find ?? "";
    },
  };
};

/** @param {Run} run */
function searchResult(run) {
  const finds = search();
  if (!finds) return null;
  const all = run.tensors.filter(finds).length;
  const live = sceneAt(run, heldMoment(run)).shares.filter(finds);
  const where = run.stills.length > 0 ? " in the stretches with full detail" : "";
  return `Found ${counted(all, "tensor")}${where}. At the cursor: ${bytes(sum(live.map((share) => share.bytes)))} in ${counted(sum(live.map((share) => share.blocks)), "tensor")}.`;
}

/**
 * @param {Run} run
 * @param {Viewport} viewport
 */
export function timeline(run, viewport) {
  const [canvas, marks, cursor, dragged] = [h("canvas", {}), svg("g", {}), svg("svg", {}), svg("g", {})];
  const chart = plot(
    "Memory over time. Left and right move the cursor, up and down choose a tensor, plus and minus zoom.",
    canvas,
    svg("svg", {}, cursor, marks, dragged),
  );
  const [small, controls] = [overview(run, viewport), timelineControls(run, viewport)];
  const found = h("p", { class: "note found", role: "status" });
  const below = run.steps.some((step) => step !== NONE) ? 58 : 26;
  let width = 0;

  const ordered = whenChanged(() => stackingOrder(run));
  const laidOut = whenChanged(() => {
    const x = scale(viewport.range(), [width < 500 ? 50 : 62, width - 8]);
    const y = scale(viewport.memory(), [width < 500 ? 270 : 390, 24]);
    return { axis: viewport.axis(), x, y, slots: slotsOf(run, viewport.axis(), x), order: ordered(state.find) };
  });
  const layout = () => laidOut(width, state.axis, state.zoom, state.memory, state.find);
  const repaint = whenChanged(() => {
    paintTimeline(penFor(canvas, width, layout().y.from + below), run, layout());
    replace(marks, marksOn(run, layout()));
    small.draw(layout().x, width);
  });

  /**
   * The moment that a pixel shows, and the tensor there.
   * @param {Pair} pixel
   */
  function under([across, down]) {
    const { axis, x, y, slots, order } = layout();
    const shown = slots.points[Math.min(slots.points.length - 1, lastUpTo(slots.edges, across))];
    const moment = momentOf(run, axis, x.value(clamp(across, x.from, x.to)));
    const height = y.value(down);
    const hit = pileAt(run, order, shown).find(
      ({ tensor, floor }) => floor <= height && height < floor + tensor.requested,
    );
    const isInside = across >= x.from && down >= y.to && down <= y.from;
    return {
      at: pointAt(run, moment) === shown ? moment : run.events[shown],
      tensor: isInside ? hit?.tensor : undefined,
    };
  }

  onGestures(chart, {
    hover(pixel) {
      const { at, tensor } = pixel && width > 0 ? under(pixel) : { at: null, tensor: undefined };
      point({ at, block: tensor ? blockOf(tensor, at ?? 0) : null });
    },
    tap(pixel) {
      const { at, tensor } = under(pixel);
      choose({ at, tensor: tensor?.id ?? null, block: null });
    },
    pan([across, down]) {
      const { x, y } = layout();
      adjust({
        ...viewport.across([x.value(x.from - across), x.value(x.to - across)]),
        ...viewport.upward([y.value(y.from - down), y.value(y.to - down)]),
      });
    },
    zoom([across, down], factor, isUpward) {
      const { x, y } = layout();
      if (factor > 1 && !state.zoom && !state.memory) return false;
      adjust({
        ...(isUpward ? {} : viewport.across(zoomed(viewport.range(), x.value(across), factor))),
        ...(isUpward || factor > 1 ? viewport.upward(zoomed(viewport.memory(), y.value(down), factor)) : {}),
      });
      return true;
    },
    box(corners, isDone) {
      replace(dragged);
      if (!corners) return;
      const { x, y } = layout();
      const [left, right] = corners.map(([across]) => clamp(across, x.from, x.to)).sort((a, b) => a - b);
      const drawn = corners.map(([, down]) => clamp(down, y.to, y.from)).sort((a, b) => a - b);
      const [top, bottom] = drawn[1] - drawn[0] < LEVEL_DRAG ? [y.to, y.from] : drawn;
      if (!isDone)
        replace(dragged, svg("rect", { class: "dragged", x: left, y: top, width: right - left, height: bottom - top }));
      else if (right - left > 3) {
        point({});
        choose({
          ...viewport.across([x.value(left), x.value(right)]),
          ...viewport.upward([y.value(bottom), y.value(top)]),
        });
      }
    },
  });
  timelineKeys(chart, run, viewport, layout);
  const zoomTo = (/** @type {Tensor} */ tensor) => choose(viewport.around(tensor, layout().order, heldMoment(run)));
  fill(chart, { ondblclick: () => run.tensors[state.tensor ?? NONE] && zoomTo(run.tensors[state.tensor ?? NONE]) });
  onWidth(chart, (now) => {
    width = now;
    redrawSoon();
  });

  function update() {
    if (width === 0) return;
    repaint(layout(), currentTheme());
    controls.update();
    const { axis, x, y } = layout();
    /** @type {(moment: number | null, kind: string) => Child} */
    const line = (moment, kind) => {
      const at = moment === null ? NaN : x.place(placeOf(run, axis, moment));
      return Number.isFinite(at) && svg("line", { class: kind, x1: at, x2: at, y1: y.to, y2: y.from });
    };
    /** @type {(tensor: Tensor | undefined, kind: string) => Child} */
    const outline = (tensor, kind) => tensor && svg("path", { class: kind, d: outlineOf(run, layout(), tensor) });
    const inside = { x: x.from - 1, y: y.to, width: x.to - x.from + 2, height: y.from - y.to };
    replace(
      fill(cursor, { ...inside, viewBox: Object.values(inside).join(" ") }),
      line(heldMoment(run), "cursor"),
      line(pointed.at, "pointer"),
      outline(pointed.block?.tensor, "pointed"),
      outline(run.tensors[state.tensor ?? NONE], "chosen"),
    );
    found.textContent = searched(state.find, heldMoment(run));
  }
  const searched = whenChanged(() => searchResult(run));

  const isWhole = run.events.every((event) => isExact(run, event));
  const node = card(
    "timeline",
    "Memory over the run",
    controls.node,
    found,
    h("div", {}, chart, small.node),
    key(
      [
        h("span", { class: "for-mouse" }, "Drag or scroll to zoom, and click a tensor to hold it"),
        h("span", { class: "for-touch" }, "Pinch to zoom, drag to move, and tap a tensor"),
      ],
      ...Object.entries(MARK_KEYS).map(([kind, text]) => run.view.marks.some((mark) => mark.kind === kind) && text),
      run.view.gaps.length > 0 && "Shaded: events were lost",
      !isWhole &&
        "Summarised stretches are drawn at their busiest. Every tensor is kept where the overview is underlined",
    ),
  );
  return { node, update, zoomTo };
}
