// The panel beside the charts: the figures at the cursor, and the block that is chosen.

import { NONE, page } from "./data.js";
import { button, h, note, replace, swatch } from "./dom.js";
import { bytes, count, counted, duration, instant, percent } from "./numbers.js";
import { isExact, pointAt, when } from "./run.js";
import { blockOf, sceneAt } from "./scene.js";
import { layerName, stackList } from "./stacks.js";
import { choose, heldMoment, pointed, shownMoment, state, whenChanged } from "./state.js";

/** @type {(run: Run, point: number) => string} */
const stepAt = (run, point) =>
  [run.steps[point] !== NONE && `step ${count(run.steps[point])}`, page.phases[run.phases[point]]]
    .filter(Boolean)
    .join(", ");

/** @param {Run} run */
export function figures(run) {
  const node = h("section", { class: "card", id: "figures", "aria-label": "At the cursor" });
  const listed = run.bands.filter((band) => band.bytes.some((size) => size !== 0)).reverse();
  const draw = whenChanged(() => {
    const at = pointAt(run, shownMoment(run));
    const event = run.events[at];
    const place = run.view.places.findLast((each) => each.event === shownMoment(run) && each.name !== "step");
    const whole = run.view.total ?? run.floors[run.bands.length][at];
    /** @type {(name: string, label: Child, size: number) => Child} */
    const row = (name, label, size) =>
      h(
        "tr",
        { class: size > 0 ? null : "quiet", "data-name": name, "data-bytes": size },
        h("td", {}, label),
        h("td", { class: "number" }, bytes(size === NONE ? null : size)),
        h("td", { class: "number quiet" }, size > 0 && percent(size, whole)),
      );
    replace(
      node,
      h("h2", {}, place ? `At the ${place.name === "oom" ? "OOM" : place.name}, ` : "At ", when(run, shownMoment(run))),
      note(
        [stepAt(run, at), run.view.timed && `event ${count(event)}`, !isExact(run, event) && "summarised"]
          .filter(Boolean)
          .join(" · "),
      ),
      h(
        "table",
        { class: "legend" },
        h(
          "tbody",
          {},
          listed.map(({ name, label, bytes: sizes }) => row(name, [swatch(name), label], sizes[at])),
        ),
        run.view.total !== null && h("tfoot", {}, row("total", "GPU total", run.view.total)),
      ),
    );
  });
  return { node, update: () => draw(shownMoment(run)) };
}

/** @type {(run: Run, tensor: Tensor) => [string, Child][]} */
const lifeOf = (run, { born, born_ns, freed, lasted_ns, slept }) => {
  /** @type {(event: number, ns: number) => Child} */
  const moment = (event, ns) => [
    run.view.timed ? instant(ns) : `event ${count(event)}`,
    isExact(run, event) && h("span", { class: "quiet" }, ` ${stepAt(run, pointAt(run, event))}`),
  ];
  const isOlder = born <= run.events[0];
  return [
    ["Allocated", isOlder ? "before this timeline begins" : moment(born, born_ns)],
    [
      slept ? "Put to sleep" : "Freed",
      freed === Infinity ? "not within the capture" : moment(freed, born_ns + lasted_ns),
    ],
    [
      "Lived",
      freed !== Infinity &&
        !slept &&
        !isOlder &&
        (run.view.timed ? duration(lasted_ns) : counted(freed - born, "event")),
    ],
  ];
};

/** @type {(run: Run, segment: Segment) => string} */
const whereabouts = (run, { size, segments, pinned, lane }) => {
  const { stream, in_pool } = run.lanes[lane];
  const whose = segments > 1 ? `${counted(segments, "segment")} drawn as one` : bytes(size);
  return [
    whose,
    stream !== "0" && `stream 0x${stream}`,
    in_pool && "private pool",
    pinned > 0 && `${bytes(pinned)} idle but pinned`,
  ]
    .filter(Boolean)
    .join(", ");
};

/** @type {(run: Run, block: Block) => Child} */
const describe = (run, block) => {
  const { size, idle, blocks, tensor, segment, stranded } = block;
  const [isHole, band] = [idle === size && size > 0, run.bands[block.band]];
  const noun = isHole ? "hole" : band.name === "outside" ? "CUDA allocation" : "tensor";
  /** @type {[string, Child][]} */
  const facts = [
    ["In use", blocks > 1 && `${bytes(size - idle)}, with ${bytes(idle)} idle`],
    ["Category", !isHole && [swatch(band.name), band.label]],
    ["Made in", layerName(block.layer)],
    ["Block", tensor && tensor.requested !== size && `${bytes(size)} after rounding`],
    ["State", block.pending === 1 && "freed, and waiting for another stream"],
    ...(tensor ? lifeOf(run, tensor) : []),
    ["Pins", stranded > 0 && `${bytes(stranded)} of idle memory when memory ran short`],
    ["Segment", segment && whereabouts(run, segment)],
  ];
  return [
    h("h2", {}, blocks > 1 ? counted(blocks, "small block") : `${bytes(tensor?.requested ?? size)} ${noun}`),
    h(
      "dl",
      {},
      facts.map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]),
    ),
    h("h3", {}, isHole ? "The segment was created by" : blocks > 1 ? "The largest was allocated by" : "Allocated by"),
    stackList(isHole && segment ? segment.stack : block.stack),
  ];
};

/**
 * The block that a click, a tap or the keys chose.
 * @type {(run: Run) => Block | undefined}
 */
export const heldBlock = (run) => {
  if (state.tensor === null && state.block === null) return undefined;
  const [tensor, { blocks }] = [run.tensors[state.tensor ?? NONE], sceneAt(run, heldMoment(run))];
  if (!tensor) return blocks[state.block ?? NONE];
  return blocks.find((block) => block.tensor === tensor) ?? blockOf(tensor, heldMoment(run));
};

/** @type {(run: Run, zoomTo: (tensor: Tensor) => void) => Part} */
export const details = (run, zoomTo) => {
  const node = h("section", { class: "card flow", id: "details", "aria-label": "Chosen block", "aria-live": "polite" });
  const draw = whenChanged(() => {
    const held = heldBlock(run);
    const [block, tensor] = [held ?? pointed.block, held?.tensor];
    node.classList.toggle("held", held !== undefined);
    replace(
      node,
      held &&
        h(
          "div",
          { class: "choices" },
          tensor && button("Zoom to it", () => zoomTo(tensor)),
          button("✕", () => choose({ tensor: null, block: null }), { "aria-label": "Let go" }),
        ),
      block
        ? describe(run, block)
        : note("Choose a tensor in the timeline or the map, to see its life and the line that allocated it."),
    );
    // On a narrow screen this panel lies over the page, and must not hide the chart that was tapped.
    if (held && getComputedStyle(node).position === "fixed")
      document.activeElement?.closest(".plot")?.scrollIntoView({ block: "nearest" });
  });
  const isHolding = () => state.tensor !== null || state.block !== null;
  return {
    node,
    update: () => draw(state.tensor, state.block, state.at, isHolding() || (pointed.block?.tensor ?? pointed.block)),
  };
};
