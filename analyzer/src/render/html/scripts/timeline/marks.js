// What is written over the timeline: axes, steps and phases, incidents, and what is summarised.

import { axisX, axisY, byteTicks, countTicks, limitLine, timeTicks } from "../axes.js";
import { NONE, page } from "../data.js";
import { svg } from "../dom.js";
import { bytes, clamp, count, lastUpTo } from "../numbers.js";
import { isExact, placeOf } from "../run.js";

/** About the width of a letter in the chart's labels, in pixels. */
const LETTER = 6.4;

/**
 * The stretches of pixels over which `identify` gives the same for each slot.
 * @type {<T>(slots: Slots, identify: (point: number) => T) => { from: number, to: number, point: number, id: T }[]}
 */
export const stretches = ({ edges, points }, identify) => {
  /** @type {{ from: number, to: number, point: number, id: ReturnType<typeof identify> }[]} */
  const found = [];
  for (const [slot, point] of points.entries()) {
    const [id, last] = [identify(point), found.at(-1)];
    if (last && last.id === id) last.to = edges[slot + 1];
    else found.push({ from: edges[slot], to: edges[slot + 1], point, id });
  }
  return found;
};

/** @type {(run: Run, layout: Layout) => Child} */
const stepStrip = (run, { slots, x, y }) => {
  const top = y.from + 24;
  const steps = stretches(slots, (point) => run.steps[point]).filter(({ id }) => id !== NONE);
  const phases = stretches(slots, (point) => `${run.steps[point]} ${run.phases[point]}`);
  const areApart = steps.length * 8 < x.to - x.from;
  let clearFrom = 0;
  return [
    areApart &&
      phases.map(({ from, to, point }) => {
        const name = page.phases[run.phases[point]];
        return (
          name && [
            svg("rect", { class: `phase ${name}`, x: from, width: to - from, y: top, height: 16 }),
            to - from > LETTER * name.length + 6 &&
              svg("text", { x: (from + to) / 2, y: top + 12, "text-anchor": "middle" }, name),
          ]
        );
      }),
    steps.map(({ from, to, id }) => {
      const text = `${clearFrom === 0 || steps.length < (x.to - x.from) / 60 ? "step " : ""}${count(id)}`;
      const isCutOff = areApart && from === x.from && to < from + LETTER * text.length + 10;
      const isLabelled = !isCutOff && from >= clearFrom && from + LETTER * text.length < x.to + 6;
      if (isLabelled) clearFrom = from + LETTER * text.length + (areApart ? 10 : 40);
      return [
        (areApart || isLabelled) &&
          from > x.from &&
          svg("line", { class: "tick", x1: from, x2: from, y1: top, y2: top + (isLabelled ? 30 : 16) }),
        isLabelled && svg("text", { class: "step", x: from + 3, y: top + 29 }, text),
      ];
    }),
  ];
};

/** @type {(run: Run, layout: Layout) => Child} */
const incidents = (run, { axis, x, y }) => {
  const visible = run.view.marks
    .map((mark) => ({ ...mark, at: x.place(placeOf(run, axis, mark.event)) }))
    .filter(({ at }) => at >= x.from && at <= x.to);
  const fatal = visible.find((mark) => mark.kind === "fatal");
  return visible.map(({ kind, at, bytes: size }) => {
    if (kind === "retry") return svg("path", { class: kind, d: `M${at - 3} ${y.to - 7}h6l-3 6Z` });
    if (kind === "caught") return svg("path", { class: kind, d: `M${at} ${y.to - 9}l4 4l-4 4l-4 -4Z` });
    const text = kind === "fatal" ? `✕ OOM, asking for ${bytes(size)}` : "Onset";
    const isCrowded = kind === "onset" && fatal && Math.abs(fatal.at - at) < 220;
    const leftwards = at > x.to - LETTER * text.length - 10 || (isCrowded && at > x.from + 160);
    const level = kind === "onset" ? y.to + 14 : y.to - 12;
    return [
      svg("line", { class: kind, x1: at, x2: at, y1: Math.min(y.to, level - 9), y2: y.from }),
      svg(
        "text",
        {
          class: `label halo ${kind}`,
          x: at + (leftwards ? -6 : 6),
          y: level,
          "text-anchor": leftwards ? "end" : "start",
        },
        text,
      ),
    ];
  });
};

/** @type {(run: Run, layout: Layout) => Child} */
const doubts = (run, { axis, slots, x, y }) => {
  const summarised = stretches(slots, (point) => isExact(run, run.events[point])).filter(({ id }) => !id);
  const place = (/** @type {number} */ ns) => x.place(axis === "times" ? ns : run.events[lastUpTo(run.times, ns)]);
  return [
    summarised.map(({ from, to }) => [
      svg("line", { class: "summarised", x1: from, x2: to, y1: y.from + 1.5, y2: y.from + 1.5 }),
      to - from > 90 && [
        svg("rect", { class: "pill", x: (from + to) / 2 - 40, y: y.from - 15, width: 80, height: 18, rx: 4 }),
        svg("text", { x: (from + to) / 2, y: y.from - 2, "text-anchor": "middle" }, "summarised"),
      ],
    ]),
    run.view.gaps.map((gap) => {
      const [from, to] = gap.map((ns) => clamp(place(ns), x.from, x.to));
      return (
        to > x.from &&
        from < x.to &&
        svg("rect", { class: "gap", x: from, width: Math.max(2, to - from), y: y.to, height: y.from - y.to })
      );
    }),
  ];
};

/** @type {(run: Run, layout: Layout) => Child} */
export const marksOn = (run, layout) => {
  const { axis, x, y } = layout;
  const { total, cap } = run.view;
  return [
    axisY(byteTicks(y), x, y),
    axisX(axis === "times" ? timeTicks(x) : countTicks(x, "event"), x, y.from),
    limitLine(total, "GPU", x, y),
    cap !== total && limitLine(cap, "Cap", x, y),
    stepStrip(run, layout),
    doubts(run, layout),
    incidents(run, layout),
  ];
};
