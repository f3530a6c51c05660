// The peak against the batch size, as `plan` projects it from the recorded runs.

import { countTicks } from "./axes.js";
import { curveChart, lineSwatch } from "./curves.js";
import { packedRuns, page } from "./data.js";
import { card, h, key, svg, swatch, table } from "./dom.js";
import { bytes, count, highest, sum } from "./numbers.js";

export function sizesCard() {
  if (!page.sizes) return null;
  const { plan, headline, recorded } = page.sizes;
  /** @type {(point: PlanPoint, name: string) => number} */
  const held = (point, name) => point.categories.find(({ category }) => category === name)?.bytes ?? 0;
  const most = highest(plan.curve.map((point) => point.peak_allocated_bytes));
  const bands = packedRuns[0].bands.filter(({ name }) => plan.curve.some((point) => held(point, name) > most / 200));
  const widest = highest([...plan.curve, ...recorded].map((point) => point.size));

  /** @type {(x: Scale, y: Scale) => Child} */
  const extra = (x, y) => {
    const corners = (/** @type {(point: PlanPoint) => number} */ height) =>
      plan.curve.map((point) => `${x.place(point.size)} ${y.place(height(point))}`).join("L");
    const first = x.place(plan.curve[0].size);
    const layers = bands.map(({ name }, index) => {
      const top = corners((point) => sum(bands.slice(0, index + 1).map((band) => held(point, band.name))));
      return svg("path", {
        style: `fill: color-mix(in srgb, var(--${name}) 70%, var(--surface))`,
        d: `M${first} ${y.from}L${top}V${y.from}Z`,
      });
    });
    const largest = plan.largest !== null && x.place(plan.largest);
    return [
      layers.reverse(),
      svg("path", {
        class: "curve projected",
        style: "stroke: var(--text)",
        d: `M${corners((point) => point.peak_allocated_bytes)}`,
      }),
      recorded.map(({ size, peak }) => svg("circle", { class: "label", cx: x.place(size), cy: y.place(peak), r: 4 })),
      largest && [
        svg("line", { class: "cursor", x1: largest, x2: largest, y1: y.to, y2: y.from }),
        svg(
          "text",
          { class: "label halo", x: largest - 6, y: y.from - 8, "text-anchor": "end" },
          `Largest that fits: ${count(plan.largest ?? 0)}`,
        ),
      ],
    ];
  };
  const chart = curveChart("The peak at each size. The table below has the figures.", () => ({
    domain: [0, widest],
    ticks: (x) => countTicks(x, "size"),
    areas: [],
    curves: [],
    limit: plan.capacity_bytes,
    limitName: "Room on the card",
    reach: most,
    extra,
  }));
  const row = (/** @type {PlanPoint} */ point) => [
    count(point.size),
    bytes(point.peak_allocated_bytes),
    ...bands.map(({ name }) => bytes(held(point, name))),
  ];
  return card(
    "sizes",
    "How large a batch fits",
    null,
    h("p", {}, headline),
    chart.node,
    key(
      "● Recorded",
      [lineSwatch("var(--text)", true), "Projected"],
      ...bands.map(({ name, label }) => [swatch(name), label]),
    ),
    h(
      "details",
      {},
      h("summary", { class: "note" }, "The projected figures"),
      table(["Size", ">Peak allocated", ...bands.map(({ label }) => `>${label}`)], plan.curve.map(row)),
    ),
  );
}
