// Two runs of one job, one over the other.

import { countTicks } from "./axes.js";
import { curveChart, curveColour, lineSwatch } from "./curves.js";
import { page, rowsOf } from "./data.js";
import { card, choices, h, key, table } from "./dom.js";
import { bytes, count, highest } from "./numbers.js";

/** @type {(what: string, before: number | null, after: number | null, show?: (amount: number) => string) => Child[]} */
const changeRow = (what, before, after, show = bytes) =>
  [
    what,
    [before, after].map((amount) => (amount === null ? "unknown" : show(amount))),
    before !== null &&
      after !== null &&
      before !== after &&
      `${after > before ? "+" : "−"}${show(Math.abs(after - before))}`,
  ].flat();

export function difference() {
  if (!page.difference) return null;
  const { diff, runs } = page.difference;
  const { before, after } = diff;
  const rows = runs.map((each) => rowsOf(each.curve));
  /** @type {"reserved" | "allocated"} */
  let measure = "allocated";
  const chart = curveChart("Both runs, by how many allocations they had made.", () => ({
    domain: [0, highest(rows.flat().map((row) => row.allocations))],
    ticks: (x) => countTicks(x, "allocation"),
    areas: [],
    limit: runs[1].total,
    limitName: "GPU",
    curves: [before, after].map((side, index) => ({
      points: rows[index].map((row) => ({ at: row.allocations, bytes: row[measure] })),
      colour: curveColour(1 - index),
      fails: side.status === "oom",
    })),
  }));
  const measures = choices("Lines show", ["Allocated", "Reserved"], (index) => {
    measure = index === 0 ? "allocated" : "reserved";
    chart.redraw();
  });
  const moment = (/** @type {Side} */ { at }) => (at === "oom" ? "OOM" : at);
  /** @type {(title: string, changes: Change[]) => Child} */
  const changed = (title, changes) => {
    const rows = changes.filter((each) => each.before_bytes !== each.after_bytes);
    const titles = [title, `>Before, at the ${moment(before)}`, `>After, at the ${moment(after)}`, ">Change"];
    return (
      rows.length > 0 &&
      table(
        titles,
        rows.map((each) => changeRow(each.what, each.before_bytes, each.after_bytes)),
      )
    );
  };
  const causes = Object.entries({ Resolved: diff.resolved, Remaining: diff.remaining, New: diff.new }).filter(
    ([, kinds]) => kinds.length > 0,
  );
  return card(
    "difference",
    "The two runs",
    measures,
    h(
      "p",
      {},
      diff.verdict,
      " ",
      diff.reason,
      causes.map(([name, kinds]) => [` ${name}: `, h("code", {}, kinds.join(", ")), "."]),
    ),
    chart.node,
    key(
      ...runs.map(({ name }, index) => [lineSwatch(curveColour(1 - index)), `${["Before", "After"][index]}: ${name}`]),
    ),
    h(
      "div",
      { class: "tables" },
      table(
        ["Over the run", ">Before", ">After", ">Change"],
        [
          changeRow("Peak allocated", before.peak_allocated_bytes, after.peak_allocated_bytes),
          changeRow("Peak reserved", before.peak_reserved_bytes, after.peak_reserved_bytes),
          changeRow("Retries", before.retries, after.retries, count),
          changeRow("OOMs", before.ooms, after.ooms, count),
        ],
      ),
      changed("Where the memory was", diff.ledger),
      changed("By category", diff.categories),
      changed("By line", diff.sites),
    ),
  );
}
