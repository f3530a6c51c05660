// Each change to the code, as a curve over the last step of the real run and on past its end.

import { countTicks } from "./axes.js";
import { curveChart, curveColour, lineSwatch } from "./curves.js";
import { NONE, rowsOf } from "./data.js";
import { card, h, key, svg, swatch, table } from "./dom.js";
import { bytes, lastUpTo } from "./numbers.js";
import { outcomeBadge } from "./summary.js";
import { failedRequest, realCurve } from "./trials.js";

/**
 * Puts each level at the event of its recorded request. Those that were made up, or that repeat a
 * request, are spread evenly between their neighbours or up to `end`.
 * @type {(run: Run, levels: Level[], domain: Pair) => CurvePoint[]}
 */
const placedLevels = (run, levels, [start, end]) => {
  const points = levels.map((level) => ({ at: end, bytes: level.allocated, projected: level.time_ns === NONE }));
  let [anchor, anchorAt] = [-1, start];
  for (const [index, { time_ns }] of levels.entries()) {
    const isLast = index === levels.length - 1;
    const at = time_ns === NONE ? (isLast ? end : NONE) : run.events[lastUpTo(run.times, time_ns)];
    if (at < anchorAt && !isLast) continue;
    for (let each = anchor + 1; each <= index; each++) {
      points[each].at = anchorAt + ((Math.max(at, anchorAt) - anchorAt) * (each - anchor)) / (index - anchor);
    }
    [anchor, anchorAt] = [index, at];
  }
  return points;
};

/** @param {Run} run */
export function changesCard(run) {
  if (!run.view.changes) return null;
  const { from, to, limit, remedies } = run.view.changes;
  const levels = remedies.map((remedy) => rowsOf(remedy.curve));
  const goesOn = levels.some((each) => each.at(-1)?.time_ns === NONE);
  /** @type {Pair} */
  const domain = [from, to + (to - from) * (goesOn ? 0.8 : 0.02)];
  const failure = failedRequest(run, "events", run.inUse);
  const chart = curveChart("Each change over the last step of the real run. The table below has the figures.", () => ({
    domain,
    ticks: (x) => countTicks(x, "event").filter(([event]) => event <= to),
    areas: [{ points: realCurve(run.events, run.inUse, [from, to]), colour: "var(--rounding)" }],
    curves: levels.map((each, index) => ({ points: placedLevels(run, each, domain), colour: curveColour(index) })),
    limit,
    limitName: "Room on the card",
    reach: failure.reach,
    extra: (x, y) => [
      failure.extra?.(x, y),
      goesOn && svg("text", { x: (x.place(to) + x.to) / 2, y: y.from + 17, "text-anchor": "middle" }, "never ran"),
    ],
  }));
  const rows = remedies.map(({ outcome, text, peak_allocated }, index) => [
    h("span", { class: "whole" }, lineSwatch(curveColour(index)), outcomeBadge(outcome)),
    text,
    bytes(peak_allocated),
  ]);
  return card(
    "changes",
    "The last step with each change to the code",
    null,
    chart.node,
    key(
      [swatch("rounding"), "In use in the real run"],
      run.view.request && [swatch("bad"), "The request that failed"],
      [lineSwatch("var(--text)"), "Replayed from recorded requests"],
      [lineSwatch("var(--text)", true), "Projected"],
    ),
    table(["Outcome", "Change", ">Peak allocated"], rows),
  );
}
