// The allocator's segments at the cursor, oldest first, laid end to end on a tape that wraps.

import { currentTheme, paintOf, penFor } from "./canvas.js";
import { card, fill, h, key, note, onKeys, onWidth, plot, pointerIn, replace, svg, swatch } from "./dom.js";
import { heldBlock } from "./inspector.js";
import { bytes, clamp, highest, sum } from "./numbers.js";
import { pointAt, when } from "./run.js";
import { sceneAt } from "./scene.js";
import { search } from "./stacks.js";
import { adjust, choose, point, pointed, redrawSoon, shownMoment, state, whenChanged } from "./state.js";

const [TAPE_ROWS, TAPE_HEIGHT, TAPE_PITCH] = [10, 14, 20];
/** The width of the mark on a tensor that pins, in pixels. One that pins less than that gets a dot. */
const PIN_WIDTH = 3;

/**
 * Says so where the map and the flame graph cannot show the cursor's own moment.
 * @type {(run: Run, scene: Scene) => string}
 */
export const sceneTime = (run, scene) =>
  scene.point === pointAt(run, shownMoment(run))
    ? `At ${when(run, shownMoment(run))}`
    : `This stretch is summarised, so this is the nearest moment kept, ${when(run, run.events[scene.point])}`;

/** @type {(run: Run, scene: Scene) => Child} */
const requestBeside = (run, scene) => {
  const { request } = run.view;
  const holes = scene.blocks.filter((block) => block.largest_hole > 0).sort((a, b) => b.largest_hole - a.largest_hole);
  const usable = holes.find((block) => block.segment && run.lanes[block.segment.lane].serves_request);
  /** @type {[string, string, number][]} */
  const bars = [["Largest hole", "hole", holes[0]?.largest_hole ?? 0]];
  if (request) bars.unshift(["The failed request", "request", request.bytes]);
  if (request && usable !== holes[0]) bars.push(["Largest that it could use", "hole", usable?.largest_hole ?? 0]);
  const longest = highest(bars.map(([, , size]) => size)) || 1;
  return bars.map(([name, kind, size]) => [
    h("span", { class: "quiet" }, name),
    h("span", {}, h("i", { class: kind, style: `width: ${(100 * size) / longest}%` })),
    h("span", { class: "number", "data-bytes": size }, bytes(size)),
  ]);
};

/** @type {(run: Run) => Part} */
export const segmentMap = (run) => {
  const title = "Segments and blocks";
  if (run.segments.length === 0 && run.stills.every((still) => still.blocks.size.length === 0)) {
    return { node: card("map", title, null, note("The capture does not show the allocator's segments.")), update() {} };
  }
  const [canvas, outlines, totals, holes] = [h("canvas", {}), svg("svg", {}), note(), h("div", { class: "holes" })];
  const picture = plot(
    "Map of segments. Left and right step through blocks, and up and down through those that pin.",
    canvas,
    outlines,
  );
  const moment = h("span", {});
  const largest = highest(run.reserved);
  const scene = () => sceneAt(run, shownMoment(run));
  let width = 0;

  const taped = whenChanged(() => {
    const tape = TAPE_ROWS * width;
    const gap = Math.min(3, (0.08 * tape) / scene().segments.length);
    const perByte = (0.92 * tape) / largest;
    let at = -gap;
    return scene().blocks.map((block) => {
      const start = at + (block === block.segment?.blocks[0] ? gap : 0);
      at = start + block.size * perByte;
      return {
        block,
        start,
        used: (block.size - block.idle) * perByte,
        end: at,
        pinsMuch: block.stranded * perByte >= PIN_WIDTH,
      };
    });
  });
  const spans = () => taped(scene(), width);

  /**
   * The rectangles that a stretch of the tape takes, one in each row that it reaches.
   * @type {(start: number, end: number, least?: number, grown?: number) => [number, number, number, number][]}
   */
  const pieces = (start, end, least = 0, grown = 0) => {
    /** @type {ReturnType<typeof pieces>} */
    const found = [];
    for (let row = Math.floor(start / width); row * width < end && row < TAPE_ROWS; row++) {
      const [from, to] = [Math.max(0, start - row * width), Math.min(width, end - row * width)];
      const drawn = Math.max(to - from, least);
      found.push([(from + to - drawn) / 2, 4 + row * TAPE_PITCH - grown, drawn, TAPE_HEIGHT + 2 * grown]);
    }
    return found;
  };

  const repaint = whenChanged(() => {
    const pen = penFor(canvas, width, TAPE_ROWS * TAPE_PITCH + 2);
    /** @type {(kind: string, isLit: boolean, rectangles: ReturnType<typeof pieces>) => void} */
    const paint = (kind, isLit, rectangles) => {
      Object.assign(pen, { fillStyle: paintOf(kind), globalAlpha: isLit ? 1 : 0.2 });
      for (const rectangle of rectangles) pen.fillRect(...rectangle);
    };
    const finds = search();
    for (const { block, start, used, end } of spans()) {
      const isPinned = 2 * (block.segment?.pinned ?? 0) >= block.idle;
      if (block.idle > 0) paint(isPinned ? "pinned" : "releasable", !finds, pieces(start + used, end));
      const kind = block.pending ? "pending" : run.bands[block.band]?.name;
      if (used > 0) paint(kind, finds?.(block) ?? true, pieces(start, start + used - (used > 4 ? 0.75 : 0)));
    }
    const pins = spans().filter(({ block }) => block.stranded > 0);
    for (const { block, start, used, pinsMuch } of pins) {
      const mark = pieces(start, start + Math.min(used, PIN_WIDTH), PIN_WIDTH, 2.5);
      paint(
        "pinning",
        finds?.(block) ?? true,
        pinsMuch ? mark : mark.map(([x, y, , height]) => [x + 1, y + height - 2, 1, 2]),
      );
    }

    const { point: at, segments } = scene();
    const [mapped, pinned] = [sum(segments.map((each) => each.size)), sum(segments.map((each) => each.pinned))];
    replace(
      fill(totals, { "data-reserved": mapped, "data-pinned": pinned, "data-pins": pins.length }),
      moment,
      `: ${bytes(run.reserved[at])} reserved, of which ${bytes(pinned)} is idle but pinned.`,
      run.reserved[at] > mapped && ` The layout of ${bytes(run.reserved[at] - mapped)} is not in the capture.`,
    );
    replace(holes, requestBeside(run, scene()));
  });

  /** @param {MouseEvent} event */
  function blockUnder(event) {
    const [across, down] = pointerIn(picture, event);
    const at = Math.floor(Math.max(0, down - 1) / TAPE_PITCH) * width + across;
    const pin = spans().find(({ pinsMuch, start }) => pinsMuch && Math.abs(start - at) < 2 * PIN_WIDTH);
    return (pin ?? spans().find(({ start, end }) => start - PIN_WIDTH <= at && at < end))?.block;
  }

  /** @type {(block: Block | undefined) => Partial<Chosen>} */
  const holding = (block) => ({
    tensor: block?.tensor?.id ?? null,
    block: block && !block.tensor ? scene().blocks.indexOf(block) : null,
  });

  /** @type {(direction: number, wanted?: (block: Block) => boolean) => (times: number) => void} */
  const walk =
    (direction, wanted = () => true) =>
    (times) => {
      point({});
      const held = heldBlock(run);
      const blocks = scene().blocks.filter((block) => block === held || wanted(block));
      const now = held ? blocks.indexOf(held) : -1;
      adjust(
        holding(
          now < 0 ? blocks.at(direction > 0 ? 0 : -1) : blocks[clamp(now + direction * times, 0, blocks.length - 1)],
        ),
      );
    };
  picture.addEventListener(
    "pointermove",
    (event) => event.pointerType !== "touch" && point({ block: blockUnder(event) ?? null }),
  );
  picture.addEventListener("pointerleave", () => point({}));
  picture.addEventListener("click", (event) => choose(holding(blockUnder(event))));
  onKeys(picture, {
    ArrowLeft: walk(-1),
    ArrowRight: walk(1),
    ArrowUp: walk(-1, (block) => block.stranded > 0),
    ArrowDown: walk(1, (block) => block.stranded > 0),
    Home: () => adjust(holding(scene().blocks[0])),
    End: () => adjust(holding(scene().blocks.at(-1))),
    Escape: () => choose(holding(undefined)),
  });
  onWidth(picture, (now) => {
    width = now;
    redrawSoon();
  });

  /** @type {(wanted: Block | null | undefined, kind: string) => Child} */
  const outline = (wanted, kind) => {
    const span =
      wanted && spans().find(({ block }) => block === wanted || (block.tensor && block.tensor === wanted.tensor));
    return (
      span &&
      pieces(span.start, span.end, 6, 2).map(([x, y, width, height]) =>
        svg("rect", { class: kind, x, y, width, height }),
      )
    );
  };
  function update() {
    if (width === 0) return;
    repaint(spans(), state.find, currentTheme());
    moment.textContent = sceneTime(run, scene());
    replace(outlines, outline(pointed.block, "pointed"), outline(heldBlock(run), "chosen"));
  }

  const { has_pins, failed_call } = run.view;
  const node = card(
    "map",
    title,
    null,
    totals,
    picture,
    key(
      has_pins && [swatch("pinning"), "Pinned its segment when memory ran short (a dot if it pinned little)"],
      [swatch("pinned"), "Idle but pinned"],
      [swatch("releasable"), "Releasable"],
      "Tensors have their category's colour",
    ),
    holes,
    failed_call && note(`The request was a call to ${failed_call}, which no hole in PyTorch's cache can serve.`),
  );
  return { node, update };
};
