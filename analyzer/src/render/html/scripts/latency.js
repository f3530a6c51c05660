// How long each CUDA memory call took over the run, on a logarithmic scale.

import { axisX, axisY, scale, timeTicks } from "./axes.js";
import { card, choices, fill, h, key, onKeys, onWidth, plot, pointerIn, replace, svg, swatch } from "./dom.js";
import { clamp, count, duration, instant } from "./numbers.js";

const LATENCY_HEIGHT = 140;

/** @param {View} view */
export function latency(view) {
  if (view.latency.length === 0) return null;
  const [drawing, line] = [svg("svg", {}), svg("line", { class: "cursor", y1: 8, y2: LATENCY_HEIGHT })];
  const chart = plot("Latency over time. Arrow keys move through it.", drawing);
  const figures = h("div", { "aria-live": "polite" });
  let [call, cursor, width, x] = [view.latency[0], -1, 0, scale([0, 1], [0, 1])];
  chart.style.height = `${LATENCY_HEIGHT + 24}px`;

  function draw() {
    const { windows, window_ns: each } = call;
    const power = (/** @type {number} */ ns) => Math.log10(Math.max(ns, 1));
    const least = Math.max(0, Math.floor(Math.min(...windows.map(([, , mean]) => power(mean))) - 0.2));
    const most = Math.max(Math.ceil(power(call.max_ns)), least + 1);
    const y = scale([least, most], [LATENCY_HEIGHT, 8]);
    x = scale([windows[0][0] * each, (windows[windows.length - 1][0] + 1) * each], [62, width - 8]);
    const decades = Array.from({ length: most - least + 1 }, (_, index) => least + index);
    const bars = windows.map(([number, , mean, slowest]) => {
      const across = { x: x.place(number * each), width: Math.max(1, x.place(each) - x.place(0) - 1) };
      return [
        svg("rect", { ...across, class: "mean", y: y.place(power(mean)), height: y.from - y.place(power(mean)) }),
        svg("rect", { ...across, class: "slowest", y: y.place(power(slowest)) - 1, height: 2 }),
      ];
    });
    replace(
      drawing,
      axisY(
        decades.map((decade) => [decade, duration(10 ** decade).replace(/\.0+/, "")]),
        x,
        y,
      ),
      axisX(timeTicks(x), x, y.from),
      bars,
      line,
    );
    show(-1);
  }

  const middle = (/** @type {number[]} */ [number]) => x.place((number + 0.5) * call.window_ns);

  /** @param {number} index Of a window, or -1 for the whole run. */
  function show(index) {
    cursor = index;
    const at = call.windows[cursor];
    fill(line, at ? { x1: middle(at), x2: middle(at), visibility: "visible" } : { visibility: "hidden" });
    const rows = at
      ? { Calls: count(at[1]), Mean: duration(at[2]), Slowest: duration(at[3]) }
      : {
          Calls: count(call.calls),
          Failed: count(call.failures),
          Median: duration(call.median_ns),
          "99th percentile": duration(call.p99_ns),
          Slowest: duration(call.max_ns),
        };
    const row = (/** @type {string[]} */ [name, value]) =>
      h("tr", {}, h("td", {}, name), h("td", { class: "number" }, value));
    replace(
      figures,
      h("h3", {}, `${call.call} ${at ? `from ${instant(at[0] * call.window_ns, 3)}` : "over the whole run"}`),
      h("table", { class: "legend" }, h("tbody", {}, Object.entries(rows).map(row))),
    );
  }

  /** @param {PointerEvent} event */
  function nearest(event) {
    const distances = call.windows.map((at) => Math.abs(middle(at) - pointerIn(chart, event)[0]));
    show(distances.indexOf(Math.min(...distances)));
  }
  const goTo = (/** @type {number} */ index) => show(clamp(index, 0, call.windows.length - 1));
  chart.addEventListener("pointermove", nearest);
  chart.addEventListener("pointerdown", nearest);
  fill(chart, { onmouseleave: () => show(-1), onblur: () => show(-1) });
  onKeys(chart, {
    ArrowLeft: (times) => goTo(cursor - times),
    ArrowRight: (times) => goTo(cursor + times),
    Home: () => goTo(0),
    End: () => goTo(Infinity),
    Escape: () => show(-1),
  });
  onWidth(chart, (now) => {
    width = now;
    draw();
  });

  const calls = choices(
    "Call",
    view.latency.map((each) => each.call),
    (index) => {
      call = view.latency[index];
      draw();
    },
  );
  return card(
    "latency",
    "Driver latency",
    calls,
    h(
      "div",
      { class: "split" },
      h(
        "div",
        {},
        chart,
        key([swatch("parameters"), "Mean of each window"], "— Slowest call", "The scale is logarithmic"),
      ),
      figures,
    ),
  );
}
