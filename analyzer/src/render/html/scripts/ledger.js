// The ledger over time, as a stacked chart beside the figures at the cursor.

const MARKERS = {
  fatal: ["✕", "OOM"],
  caught: ["◇", "OOM that the job got past"],
  retry: ["▾", "Retry after releasing the cache"],
  onset: ["┆", "Onset"],
};

// `pick` hears the count of events at a moment that the reader chose.
function ledger(view, pick) {
  const { bands, points, markers, gaps, total, cap } = view.chart;
  if (points.length === 0) return card("ledger", "Where the memory was", null, note("The capture shows no history."));
  const freeBand = bands.findIndex(([name]) => name === "free");
  // Where free memory is unknown, the unattributed rest may be free too, and is left blank like it.
  const isBlank = (band, row) => band === freeBand || (bands[band][0] === "unattributed" && row[freeBand] === null);
  const heights = points.map(([, , row]) => row.map((size, band) => (isBlank(band, row) ? 0 : (size ?? 0))));
  const busiest = highest(heights.map(sum));
  const limits = [[cap, "Cap"], [total, "Total"]].filter(([size]) => size && size <= 2.5 * busiest);
  const top = Math.max(1024, limits.length > 0 ? busiest : busiest * 1.08, ...limits.map(([size]) => size));

  const fatal = markers.find((each) => each.kind === "fatal");
  const [first, last] = [points[0], fatal ? [fatal.time_ns, fatal.events] : points.at(-1)];
  const [LEFT, TOP, BOTTOM] = [56, 36, 250];
  // Which of a point's first two numbers places it: time, or events where time would squeeze
  // nearly all of them into a sliver.
  const timeAt = (share) => (points.find(([, events]) => events - first[1] >= share * (last[1] - first[1])) ?? last)[0];
  const isBurst = timeAt(0.9) - timeAt(0.1) < 0.15 * (last[0] - first[0]);
  let axis = view.timed && !isBurst ? 0 : 1;
  let cursor = null;
  let x = () => 0;
  const y = (size) => BOTTOM - (size / top) * (BOTTOM - TOP);
  const line = svg("line", { class: "cursor", y1: TOP, y2: BOTTOM });
  const figures = h("div", { "aria-live": "polite" });
  const chart = plot("Memory over time. Arrow keys move through it, and Enter shows that moment in the map.", draw, {
    height: BOTTOM + 24,
  });

  function draw(width) {
    // A dying job can take far longer to exit than it took to fail, so only a little of that is drawn.
    const [low, right] = [first[axis], width - 14];
    const high = Math.min(points.at(-1)[axis], low + 1.08 * (last[axis] - low));
    x = (value) => LEFT + clamp((value - low) / (high - low || 1), 0, 1) * (right - LEFT);
    const edges = [...points.map((point) => x(point[axis])), right];
    // A peak that lasted less than a pixel is still drawn a pixel wide.
    const area = (band) => {
      const column = (row, index) => {
        if (row[band] === 0 || points[index][axis] > high) return "";
        const [from, to] = [Math.floor(edges[index]), Math.floor(edges[index + 1])];
        const base = sum(row.slice(0, band));
        return `M${from} ${y(base).toFixed(1)}H${Math.max(to, from + 1)}V${y(base + row[band]).toFixed(1)}H${from}Z`;
      };
      return svg("path", { class: bands[band][0], d: heights.map(column).join("") });
    };
    const most = Math.max(4, Math.floor(width / 100));
    const labelsX = axis === 0 ? timeTicks(low, high, most) : ticks(low, high, most, decimalSteps).values.map((n, index) => [n, index ? count(n) : `event ${count(n)}`]);
    const isClear = (size, others) => others.every(([other]) => Math.abs(y(other) - y(size)) > 13);
    const labelsY = ticks(0, top, 6, binarySteps).values.filter((size) => isClear(size, limits))
      .map((size) => [size, size ? withoutZeros(bytes(size)) : "0"]);
    replace(chart,
      axisY(labelsY, y, LEFT, right),
      axisX(labelsX, x, BOTTOM + 18),
      bands.map((_, band) => area(band)).reverse(),
      axis === 0 && gaps.map(([from, to]) =>
        svg("rect", { class: "gap", x: x(from), width: Math.max(2, x(to) - x(from)), y: TOP, height: BOTTOM - TOP })),
      limits.map(([size, name], index) => [
        svg("line", { class: "limit", x1: LEFT, x2: right, y1: y(size), y2: y(size) }),
        isClear(size, limits.slice(0, index)) && svg("text", { class: "label", x: LEFT - 8, y: y(size) + 4, "text-anchor": "end" }, name),
      ]),
      markers.map((each) => marker(each, right)),
      line);
    show(cursor);
  }

  function marker({ kind, time_ns, events, bytes: size }, right) {
    const at = x([time_ns, events][axis]);
    if (kind === "retry") return svg("path", { class: kind, d: `M${at - 3} ${TOP - 8}h6l-3 6Z` });
    if (kind === "caught") return svg("text", { class: kind, x: at, y: TOP - 9, "text-anchor": "middle" }, MARKERS.caught[0]);
    const crowded = kind === "onset" && fatal && Math.abs(x(last[axis]) - at) < 220;
    const leftwards = at > right - 150 || (crowded && at > LEFT + 40);
    const text = kind === "fatal" ? `✕ OOM, asking for ${bytes(size)}` : "Onset";
    const labelY = crowded ? TOP - 11 : TOP - 24;
    return [
      svg("line", { class: kind, x1: at, x2: at, y1: labelY - 9, y2: BOTTOM }),
      svg("text", { class: `label halo ${kind}`, x: at + (leftwards ? -6 : 6), y: labelY, "text-anchor": leftwards ? "end" : "start" }, text),
    ];
  }

  // With no cursor, the figures are those that `explain` gives.
  function show(index) {
    cursor = index === null ? null : clamp(index, 0, points.length - 1);
    const point = points[cursor];
    fill(line, point ? { x1: x(point[axis]), x2: x(point[axis]), visibility: "visible" } : { visibility: "hidden" }, []);
    const sizes = point?.[2] ?? bands.map(([name]) => (view.ledger.rows.find((row) => row.name === name) ?? { bytes: 0 }).bytes);
    const known = sum(sizes.map((size) => size ?? 0));
    const cells = (name, size, share) =>
      h("tr", {}, h("td", {}, name), h("td", { class: "number" }, bytes(size)), h("td", { class: "number quiet" }, share));
    const rows = sizes.map((size, band) =>
      cells([swatch(isBlank(band, sizes) ? "free" : bands[band][0]), bands[band][1]], size, size === null ? "" : percent(size, known)));
    const moment = `the ${view.ledger.at === "oom" ? "OOM" : "peak"}${view.timed ? `, ${duration(view.ledger.time_ns)} in` : ""}`;
    replace(figures, h("h3", {}, `At ${point ? when(view, point[0], point[1]) : moment}`),
      h("table", { class: "legend" }, h("tbody", {}, rows.reverse(), cells("GPU total", total, ""))));
  }

  const under = (event) => Math.max(0, points.findLastIndex((point) => Math.floor(x(point[axis])) <= pointerX(chart, event)));
  const step = (by) => (times) => show((cursor ?? points.length - 1) + by * times * Math.ceil(points.length / 200));
  fill(chart, {
    onpointermove: (event) => show(under(event)),
    onpointerleave: () => show(null),
    onblur: () => show(null),
    onclick: (event) => pick(points[under(event)][1]),
  }, []);
  onKeys(chart, {
    ArrowLeft: step(-1),
    ArrowRight: step(1),
    Home: () => show(0),
    End: () => show(points.length),
    Escape: () => show(null),
    Enter: () => cursor !== null && pick(points[cursor][1]),
  });

  const kinds = Object.keys(MARKERS).filter((kind) => markers.some((each) => each.kind === kind));
  const drawnRetries = markers.filter((each) => each.kind === "retry").length;
  const axes = view.timed && choices("Horizontal axis", ["By time", "By events"], axis, (chosen) => ((axis = chosen), chart.redraw()));
  return card("ledger", "Where the memory was", axes,
    h("div", { class: "split" },
      h("div", {}, chart,
        key(...kinds.map((kind) => MARKERS[kind].join(" ")),
          drawnRetries < view.retries && `${count(drawnRetries)} of ${count(view.retries)} retries are marked`,
          cap && `Cap: the job's memory fraction allows PyTorch ${bytes(cap)}`,
          gaps.length > 0 && "Events were lost in the shaded stretches",
          "Each stretch is drawn at its busiest")),
      figures));
}
