// How the recorded requests fared in replay under each change: as curves over the real run, and as a table.

import { countTicks, scale, timeTicks } from "./axes.js";
import { curveChart, curveColour, lineSwatch } from "./curves.js";
import { rowsOf } from "./data.js";
import { card, choices, h, key, note, svg, swatch, table } from "./dom.js";
import { bytes, capital, count, counted, highest, lastUpTo } from "./numbers.js";
import { placeOf, pointAt } from "./run.js";
import { state, whenChanged } from "./state.js";
import { outcomeBadge } from "./summary.js";

/** More lines than this at first would hide one another. */
const FIRST_CURVES = 3;
/** The real run is cut into about as many stretches as a replay is. */
const REAL_STRETCHES = 512;

/**
 * The most that the real run held in each stretch.
 * @type {(along: Float64Array, values: Float64Array, domain: Pair) => CurvePoint[]}
 */
export const realCurve = (along, values, domain) => {
  const cut = scale([0, REAL_STRETCHES], domain);
  return Array.from({ length: REAL_STRETCHES }, (_, index) => {
    const [from, to] = [index, index + 1].map((edge) => lastUpTo(along, cut.place(edge)));
    return { at: cut.place(index + 1), bytes: highest(values.subarray(from, to + 1)) };
  });
};

/**
 * The request that failed, on top of what the real run held.
 * @type {(run: Run, axis: Axis, held: Float64Array) => Pick<Chart, "reach" | "extra">}
 */
export const failedRequest = (run, axis, held) => {
  const fatal = run.view.marks.find((mark) => mark.kind === "fatal");
  if (!fatal || run.view.failed_call) return {};
  const [place, floor] = [placeOf(run, axis, fatal.event), held[pointAt(run, fatal.event)]];
  const reach = floor + (fatal.bytes ?? 0);
  return {
    reach,
    extra(x, y) {
      const top = Math.max(y.to, y.place(reach));
      const shape = { x: x.place(place) - 2, width: 5, y: top, height: Math.max(2, y.place(floor) - top) };
      return place >= x.low && place <= x.high && svg("rect", { class: "request", ...shape });
    },
  };
};

/** @type {(run: Run, viewport: Viewport, trials: Trials) => { nodes: Child, redraw: () => void }} */
const trialsDrawn = (run, viewport, { runs, limit }) => {
  const drawn = runs
    .filter((trial) => !trial.recorded)
    .slice(0, FIRST_CURVES)
    .filter((trial, index) => index === 0 || trial.outcome !== "fails");
  const boxes = runs.map((trial) =>
    h("input", {
      type: "checkbox",
      checked: drawn.includes(trial) ? "" : null,
      onchange: () => chart.redraw(),
      "aria-label": "Draw it",
    }),
  );
  /** @type {"reserved" | "allocated"} */
  let measure = "reserved";
  const chart = curveChart("Each replay over the real run. The table below has the figures.", () => ({
    domain: viewport.range(),
    ticks: (x) => (viewport.axis() === "times" ? timeTicks(x) : countTicks(x, "event")),
    areas: Object.entries({ releasable: run.reserved, rounding: run.inUse }).map(([name, values]) => ({
      points: realCurve(run[viewport.axis()], values, viewport.range()),
      colour: `var(--${name})`,
    })),
    ...failedRequest(run, viewport.axis(), run.reserved),
    limit,
    limitName: "Room on the card",
    curves: runs.flatMap(({ curve, outcome }, index) =>
      boxes[index].checked
        ? {
            points: rowsOf(curve).map((row) => ({ at: placeOf(run, viewport.axis(), row.event), bytes: row[measure] })),
            colour: curveColour(index),
            fails: outcome === "fails",
          }
        : [],
    ),
  }));
  const measures = choices("Lines show", ["Reserved", "Allocated"], (index) => {
    measure = index === 0 ? "reserved" : "allocated";
    chart.redraw();
  });

  const row = (/** @type {Trial} */ trial, /** @type {number} */ index) => {
    const { conf, change, recorded, reason } = trial;
    return [
      h("label", {}, boxes[index], " ", lineSwatch(curveColour(index)), outcomeBadge(trial.outcome)),
      [
        change && h("div", {}, capital(change), conf && ", with"),
        conf ? h("code", {}, conf) : !change && "Default settings",
        recorded && h("b", {}, " (as recorded)"),
        reason && reason !== runs[index - 1]?.reason && note(`${capital(reason)}.`),
      ],
      bytes(trial.peak_reserved),
      bytes(trial.headroom),
      count(trial.retries),
      count(trial.driver_calls),
    ];
  };
  const nodes = [
    chart.node,
    h(
      "div",
      { class: "row apart" },
      key(
        [swatch("releasable"), "Reserved in the real run"],
        [swatch("rounding"), "In use in the real run"],
        run.view.request && !run.view.failed_call && [swatch("bad"), "The request that failed"],
        "The chart follows the timeline's zoom",
      ),
      measures,
    ),
    table(["Outcome", "Change", ">Peak reserved", ">Headroom", ">Retries", ">Driver calls"], runs.map(row)),
  ];
  return { nodes, redraw: chart.redraw };
};

/** @type {(run: Run, viewport: Viewport) => Part} */
export const trialsCard = (run, viewport) => {
  const [title, { trials, who }] = ["The run replayed with other settings", run.view];
  if (!trials || trials.unavailable) {
    const command = h("code", {}, `ingero-analyze simulate CAPTURE --pid ${who.pid} --device ${who.device}`);
    const why = trials?.unavailable ?? ["This process was not replayed. To replay it, run ", command, "."];
    return { node: card("trials", title, null, note(why)), update() {} };
  }
  const { nodes, redraw } = trialsDrawn(run, viewport, trials);
  const node = card(
    "trials",
    title,
    null,
    nodes,
    note(
      "These are the job's own requests, replayed through a simulator of PyTorch's allocator. Under the recorded settings, replay put ",
      `${count(trials.matched)} of ${counted(trials.allocations, "allocation")} at their recorded addresses. `,
      "Headroom is what was left at the tightest moment. Marginal promises nothing either way.",
    ),
    trials.caveats.map((text) => note(text)),
  );
  const follow = whenChanged(redraw);
  return { node, update: () => follow(state.axis, state.zoom) };
};
