// How long each CUDA memory call took over the run, on a logarithmic scale.

function latency(view) {
  const title = "Driver latency";
  if (view.latency.length === 0) return card("latency", title, null, note("The capture holds no CUDA calls for this process and device."));
  let [call, cursor] = [view.latency[0], null];
  let x = () => 0;
  const [LEFT, TOP, BOTTOM] = [56, 8, 158];
  const line = svg("line", { class: "cursor", y1: TOP, y2: BOTTOM });
  const figures = h("div", { "aria-live": "polite" });
  const chart = plot("Latency over time. Arrow keys move through it.", draw, { height: BOTTOM + 24 });

  function draw(width) {
    const { windows, window_ns: each } = call;
    const { points } = view.chart;
    const low = Math.min(windows[0][0] * each, points[0]?.[0] ?? Infinity);
    const high = Math.max((windows.at(-1)[0] + 1) * each, points.at(-1)?.[0] ?? 0);
    const right = width - 14;
    x = (ns) => LEFT + ((ns - low) / (high - low)) * (right - LEFT);
    const power = (ns) => Math.log10(Math.max(ns, 1));
    const least = Math.floor(Math.min(...windows.map(([, , mean]) => power(mean))) - 0.2);
    const most = Math.max(Math.ceil(power(call.max_ns)), least + 1);
    const y = (ns) => BOTTOM - ((Math.log10(Math.max(ns, 10 ** least)) - least) / (most - least)) * (BOTTOM - TOP);
    const decades = Array.from({ length: most - least + 1 }, (_, index) => 10 ** (least + index)).filter((ns) => ns >= 1);
    const bar = ([number, , mean, slowest]) => {
      const [from, length] = [x(number * each), Math.max(1, x(each) - x(0) - 1)];
      return [
        svg("rect", { class: "live", x: from, width: length, y: y(mean), height: BOTTOM - y(mean) }),
        svg("rect", { class: "slowest", x: from, width: length, y: y(slowest) - 1, height: 2 }),
      ];
    };
    replace(chart,
      axisY(decades.map((ns) => [ns, withoutZeros(duration(ns))]), y, LEFT, right),
      axisX(timeTicks(low, high, Math.max(4, Math.floor(width / 100))), x, BOTTOM + 18),
      windows.map(bar), line);
    show(null);
  }

  const middle = ([number]) => x((number + 0.5) * call.window_ns);

  function show(index) {
    cursor = index === null ? null : clamp(index, 0, call.windows.length - 1);
    const at = call.windows[cursor];
    fill(line, at ? { x1: middle(at), x2: middle(at), visibility: "visible" } : { visibility: "hidden" }, []);
    const rows = at
      ? [["Calls", count(at[1])], ["Mean", duration(at[2])], ["Slowest", duration(at[3])]]
      : [["Calls", count(call.calls)], ["Failed", count(call.failures)], ["Median", duration(call.median_ns)],
         ["99th percentile", duration(call.p99_ns)], ["Slowest", duration(call.max_ns)]];
    replace(figures, h("h3", {}, `${call.call} ${at ? `from ${duration(at[0] * call.window_ns)}` : "over the whole run"}`),
      h("table", { class: "legend" },
        h("tbody", {}, rows.map(([name, value]) => h("tr", {}, h("td", {}, name), h("td", { class: "number" }, value))))));
  }

  const nearest = (event) => {
    const distances = call.windows.map((at) => Math.abs(middle(at) - pointerX(chart, event)));
    show(distances.indexOf(Math.min(...distances)));
  };
  const step = (by) => (times) => show(cursor === null ? 0 : cursor + by * times);
  fill(chart, { onpointermove: nearest, onpointerleave: () => show(null), onblur: () => show(null) }, []);
  onKeys(chart, { ArrowLeft: step(-1), ArrowRight: step(1), Home: () => show(0), End: () => show(Infinity), Escape: () => show(null) });

  const calls = choices("Call", view.latency.map((each) => each.call), 0, (index) => ((call = view.latency[index]), chart.redraw()));
  return card("latency", title, calls,
    h("div", { class: "split" },
      h("div", {}, chart, key([swatch("live"), "Mean of each window"], "— Slowest call", "The scale is logarithmic")),
      figures));
}
