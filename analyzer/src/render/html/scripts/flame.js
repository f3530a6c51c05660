// What was live, by stack, with the outermost frames on top.

function flameTree(flame, withLibraries) {
  const node = (label, kind, parent, place) => ({ label, kind, parent, place, size: 0, blocks: 0, children: new Map() });
  const root = node("All", "library", null);
  const add = (path, size, blocks) => {
    let at = root;
    for (const step of [null, ...path]) {
      if (step && !at.children.has(step.id)) at.children.set(step.id, node(step.label, step.kind, at, step.place));
      at = step ? at.children.get(step.id) : root;
      at.size += size;
      at.blocks += blocks;
    }
  };
  const remark = (label) => ({ id: label, label, kind: "library" });
  const path = (stack) => {
    if (stack < 0) return [remark(stack === UNRECORDED ? "No recorded stack" : "Smaller stacks, left out")];
    const frames = framesOf(stack).filter((frame) => withLibraries || !frame.library || frame.blamed);
    return frames.reverse().map((frame) => ({
      id: frame.id,
      label: `${frame.name} (${shortPlace(frame)})`,
      place: `${frame.file}:${frame.line} in ${frame.name}`,
      kind: frame.library ? "library" : "own",
    }));
  };
  for (const [stack, size, blocks] of flame.tensors) add(path(stack), size, blocks);
  for (const [stack, size, blocks] of flame.direct) add([remark("Outside PyTorch's allocator"), ...path(stack)], size, blocks);
  if (flame.unseen_bytes > 0) add([remark("Allocated before recording began")], flame.unseen_bytes, 0);
  return root;
}

function flameGraph(view) {
  const title = "What was live";
  const unseen = view.peak_allocated === null && note("No tensors were recorded, so what PyTorch's allocator held is not shown.");
  if (view.flames.length === 0) return card("flame", title, null, unseen || note("The capture shows nothing live at the peak."));
  let flame = view.flames.find((each) => each.at === view.ledger.at) ?? view.flames[0];
  const isOwn = ([stack]) => framesOf(stack).some((frame) => !frame.library);
  const libraries = h("input", { type: "checkbox", onchange: rebuild });
  libraries.checked = !flame.tensors.concat(flame.direct).some(isOwn);
  let [root, zoomed, chosen, drawn] = [null, null, null, []];

  const ROW = 22;
  const outline = svg("rect", { class: "chosen", height: ROW - 2, rx: 2 });
  const readout = h("p", { class: "inspector", "aria-live": "polite" });
  const graph = plot("Flame graph. Arrow keys move, Enter zooms in and Escape zooms out.", draw, { class: "plot flame" });

  function draw(width) {
    drawn = [];
    const put = (node, x, length, depth) => drawn.push(Object.assign(node, { x, length, depth }));
    const descend = (node, x, length, depth) => {
      put(node, x, length, depth);
      for (const child of [...node.children.values()].sort((a, b) => b.size - a.size)) {
        const share = (length * child.size) / node.size;
        // Deep stacks multiply, and a sliver shows nothing until it is zoomed into.
        if (share >= 1.5 && drawn.length < 6000) descend(child, x, share, depth + 1);
        x += share;
      }
    };
    const callers = [];
    for (let node = zoomed.parent; node; node = node.parent) callers.unshift(node);
    callers.forEach((node, depth) => put(node, 0, width, depth));
    descend(zoomed, 0, width, callers.length);

    const box = ({ x, length, depth, kind, label, size }, index) => {
      const room = Math.floor((length - 10) / 6.7);
      const full = `${label} · ${bytes(size)}`;
      const text = full.length <= room ? full : label.length <= room ? label : `${label.slice(0, room - 1)}…`;
      return [
        svg("rect", { class: kind, x, y: depth * ROW, width: length - 1, height: ROW - 2, rx: 2, "data-node": index }),
        room > 3 && svg("text", { x: x + 6, y: depth * ROW + 14 }, text),
      ];
    };
    graph.setAttribute("height", (highest(drawn.map((node) => node.depth)) + 1) * ROW);
    replace(graph, drawn.map(box), outline);
    choose(drawn.includes(chosen) ? chosen : zoomed);
  }

  function choose(node) {
    if (!node) return;
    chosen = node;
    const { x, length, depth, size, blocks } = node;
    fill(outline, { x, y: depth * ROW, width: length - 1, visibility: node === root && document.activeElement !== graph ? "hidden" : "visible" }, []);
    replace(readout, h("b", {}, bytes(size)), ` (${percent(size, root.size)})`, blocks > 0 && ` in ${counted(blocks, "block")}`,
      node !== root && [": ", h("code", {}, node.place ?? node.label)]);
  }

  function zoom(node) {
    zoomed = chosen = node ?? zoomed;
    graph.redraw();
  }

  function rebuild() {
    root = flameTree(flame, libraries.checked);
    zoom(root);
  }

  const beside = (by) => () => {
    const level = drawn.filter((node) => node.depth === chosen.depth);
    choose(level[level.indexOf(chosen) + by]);
  };
  fill(graph, {
    onpointermove: ({ target }) => choose(drawn[target.dataset.node]),
    onclick: ({ target }) => zoom(drawn[target.dataset.node]),
  }, []);
  onKeys(graph, {
    ArrowLeft: beside(-1),
    ArrowRight: beside(1),
    ArrowUp: () => choose(chosen.parent),
    ArrowDown: () => choose(drawn.find((node) => node.parent === chosen)),
    Enter: () => zoom(chosen),
    Escape: () => zoom(root),
  });
  rebuild();

  const names = view.flames.map(({ at }) => (at === "oom" ? "At the OOM" : "At the peak"));
  const moments = choices("Moment", names, view.flames.indexOf(flame), (index) => ((flame = view.flames[index]), rebuild()));
  return card("flame", title, h("div", { class: "row" }, h("label", { class: "note" }, libraries, " Library frames"), moments),
    unseen, graph, readout,
    key([swatch("own"), "Your code"], [swatch("library"), "Libraries and the rest"], "Width is bytes. Click a frame to zoom in, and All to zoom out"));
}
