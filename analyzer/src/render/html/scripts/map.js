// Segments laid end to end and wrapped like text, at one scale for every moment.

const MOMENTS = { onset: "Onset", retry: "Retry", peak: "Peak", oom: "OOM", end: "End" };

// A frame's cells in order, each with its tile.
function cellsOf(map, frame) {
  return frame.tiles.flatMap((id) => {
    const [segments, creator, stream, pool, pinned, pinning, packed] = map.tiles[id];
    const cells = packed.map(([size, stack, pending, blocks = 1, idle = stack === undefined ? size : 0, hole = idle], index) =>
      ({ size, stack, pending, blocks, idle, hole, first: index === 0 }));
    const [size, idle] = [sum(cells.map((cell) => cell.size)), sum(cells.map((cell) => cell.idle))];
    const tile = { segments, creator, stream, pool, pinned, pinning, size, idle };
    return cells.map((cell) => ({ ...cell, tile }));
  });
}

const usedKind = (cell) => (cell.tile.pinning ? "pinning" : cell.pending ? "pending" : "live");
const idleKind = (cell) => (cell.tile.pinned * 2 >= cell.tile.idle ? "pinned" : "releasable");
const pins = (cell) => cell.tile.pinning === 1 && cell.idle < cell.size;

function describeCell(cell) {
  const { tile, size, idle, blocks } = cell;
  const what = blocks > 1
    ? `${counted(blocks, "small block")}: ${bytes(size - idle)} in use, ${bytes(idle)} idle`
    : `${bytes(size)} ${idle ? "hole" : cell.pending ? "block whose free is pending" : pins(cell) ? "tensor that pins its segment" : "tensor"}`;
  const where = tile.segments > 1
    ? `In ${counted(tile.segments, "segment")} drawn as one`
    : `In a ${bytes(tile.size)} segment${tile.stream === "0" ? "" : ` of stream 0x${tile.stream}`}${tile.pool === "0" ? "" : " in a private pool"}`;
  const empty = idle === size;
  const whose = empty ? (tile.segments > 1 ? "The first was created by" : "The segment was created by") : blocks > 1 ? "The largest was allocated by" : "Allocated by";
  return [
    h("p", {}, swatch(empty ? idleKind(cell) : usedKind(cell)), h("b", {}, what)),
    note(`${where}, with ${bytes(tile.pinned)} idle but pinned.`, blocks > 1 && idle > 0 && ` The largest hole here is ${bytes(cell.hole)}.`),
    h("h3", {}, whose),
    stackList(empty ? tile.creator : cell.stack),
  ];
}

function holeBars(frame, { request, failed_call: call }) {
  const scale = Math.max(request?.bytes ?? 0, frame.holes[0]?.[0] ?? 0, 1);
  const bar = (name, kind, size) => [
    h("span", { class: "quiet" }, name),
    svg("svg", { "aria-hidden": true }, svg("rect", { class: kind, width: `${Math.max(0.5, (100 * size) / scale)}%`, height: 12 })),
    h("span", { class: "number" }, bytes(size)),
  ];
  const barred = (usable) => request && !call && !usable;
  return [
    h("h3", {}, request ? "The failed request beside the largest holes" : "The largest holes"),
    h("div", { class: "holes" },
      request && bar("Request", "request", request.bytes),
      frame.holes.map(([size, usable]) => bar(barred(usable) ? "Hole *" : "Hole", "hole", size))),
    frame.holes.length === 0 && note("There were none."),
    frame.holes.some(([, usable]) => barred(usable)) && note("* Not in the request's stream, pool and size class."),
    call && note(`The request was a call to ${call}, which no hole in PyTorch's cache can serve.`),
  ];
}

function segmentMap(view) {
  const { map, request } = view;
  const title = "Segments and blocks";
  const mapped = (frame) => sum(frame.tiles.map((id) => sum(map.tiles[id][6].map(([size]) => size))));
  const largest = highest(map.frames.map(mapped));
  if (largest === 0) return card("map", title, null, note("The capture does not show the allocator's segments."));

  const named = Object.keys(MOMENTS).map((at) => map.frames.findIndex((frame) => frame.at === at)).filter((index) => index >= 0);
  let current = Math.max(0, map.frames.findIndex((frame) => frame.at === view.ledger.at));
  let [cells, chosen] = [[], null];
  const mostTiles = highest(map.frames.map((frame) => frame.tiles.length));

  const outline = svg("g", {});
  const picture = plot("Map of segments. Left and right arrows step through blocks, and up and down through those that pin.", draw);
  const slider = h("input", { type: "range", min: 0, max: map.frames.length - 1, "aria-label": "Moment", oninput: () => go(slider.valueAsNumber) });
  const jumps = choices("Moment", named.map((index) => MOMENTS[map.frames[index].at]), 0, (choice) => go(named[choice]));
  const [totals, holes] = [note(), h("div", { class: "flow" })];
  const inspector = h("div", { class: "inspector", "aria-live": "polite" });

  function draw(width) {
    const [ROW, PITCH, rows] = [17, 25, width < 500 ? 16 : 14];
    const gap = Math.min(3, (0.07 * rows * width) / mostTiles);
    const scale = (rows * width - gap * mostTiles) / largest;
    // The rectangles that a stretch of the tape takes, one in each row that it reaches.
    const pieces = (start, length, top, attributes, least = 0, grown = 0) => {
      const found = [];
      for (let row = Math.floor(start / width); row * width < start + length; row++) {
        const [from, to] = [Math.max(0, start - row * width), Math.min(width, start + length - row * width)];
        const drawn = Math.max(to - from, least);
        found.push(svg("rect", { x: from - (drawn - (to - from)) / 2, width: drawn, y: top + row * PITCH - grown, height: ROW + 2 * grown, ...attributes }));
      }
      return found;
    };

    const asked = request ? Math.min(request.bytes * scale, 4 * width) : 0;
    const top = request ? 34 + Math.ceil(asked / width) * PITCH : 4;
    const [below, above] = [[], []];
    let at = -gap;
    cells.forEach((cell, index) => {
      at += cell.first ? gap : 0;
      const [start, length, used] = [at, cell.size * scale, (cell.size - cell.idle) * scale];
      const seam = length > 4 ? 0.75 : 0;
      const shape = (kind) => ({ class: kind, "data-cell": index });
      if (cell.idle > 0) below.push(pieces(start + used, length - used, top, shape(idleKind(cell))));
      if (pins(cell)) above.push(pieces(start, used, top, shape("pinning"), 3, 2.5));
      else if (used > 0) below.push(pieces(start, used > seam ? used - seam : used, top, shape(usedKind(cell))));
      cell.outline = () => pieces(start, length, top, { class: "chosen" }, 6, pins(cell) ? 4 : 1);
      at += length;
    });
    picture.setAttribute("height", top + rows * PITCH);
    replace(picture,
      request && [
        svg("text", { class: "label", y: 11 }, `The failed request, ${bytes(request.bytes)}, ${asked < request.bytes * scale ? "is too long to draw in full" : "to scale"}`),
        pieces(0, asked, 19, { class: "request" }, 1),
        svg("line", { class: "rule", x2: width, y1: top - 11, y2: top - 11 }),
      ],
      below, above, outline);
    choose(chosen);
  }

  function choose(index) {
    chosen = cells[index] ? index : null;
    const cell = cells[chosen];
    replace(outline, cell?.outline?.());
    replace(inspector, cell ? describeCell(cell) : note("Point at a block, or use the arrow keys in the map, to see its stack."));
  }

  function go(index) {
    current = index;
    const frame = map.frames[current];
    const moment = when(view, frame.time_ns, frame.events);
    const unmapped = frame.reserved - mapped(frame);
    cells = cellsOf(map, frame);
    // It opens on the tensor that pins most.
    const most = highest(cells.filter(pins).map((cell) => cell.tile.pinned));
    chosen = cells.findIndex((cell) => pins(cell) && cell.tile.pinned === most);
    slider.value = current;
    slider.setAttribute("aria-valuetext", moment);
    jumps.press(named.indexOf(current));
    replace(totals, h("b", {}, `At ${moment}: `),
      `${bytes(frame.allocated)} allocated of ${bytes(frame.reserved)} reserved, and ${bytes(frame.pinned)} idle but pinned.`,
      unmapped > 0 && ` The layout of ${bytes(unmapped)} is not in the capture.`);
    replace(holes, holeBars(frame, view));
    picture.redraw();
  }

  const point = ({ target }) => target.dataset.cell && +target.dataset.cell !== chosen && choose(+target.dataset.cell);
  const step = (by) => (times) => choose(clamp((chosen ?? -1) + by * times, 0, cells.length - 1));
  const seek = (index) => index >= 0 && choose(index);
  fill(picture, { onpointermove: point, onclick: point }, []);
  onKeys(picture, {
    ArrowLeft: step(-1),
    ArrowRight: step(1),
    ArrowUp: () => seek(cells.findLastIndex((cell, index) => index < chosen && pins(cell))),
    ArrowDown: () => seek(cells.findIndex((cell, index) => index > (chosen ?? -1) && pins(cell))),
    Home: () => choose(0),
    End: () => choose(cells.length - 1),
  });
  go(current);

  const anyPending = map.tiles.some((tile) => tile[6].some((cell) => cell[2]));
  const section = card("map", title, jumps,
    h("div", { class: "split" },
      h("div", { class: "flow" },
        h("div", {}, h("div", { class: "row scrubber" }, slider), totals),
        picture,
        key([swatch("live"), "Tensor"], [swatch("pinning"), "Tensor that pins (enlarged)"],
          anyPending && [swatch("pending"), "Pending free"], [swatch("pinned"), "Idle but pinned"], [swatch("releasable"), "Releasable"])),
      h("div", { class: "flow" }, holes, inspector)));
  section.goTo = (events) => {
    const distances = map.frames.map((frame) => Math.abs(frame.events - events));
    go(distances.indexOf(Math.min(...distances)));
  };
  return section;
}
