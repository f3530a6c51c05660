// What was live at the cursor, by category and then by stack, with the outermost frames on top.

import { card, fill, h, key, note, onKeys, onWidth, plot, replace, svg } from "./dom.js";
import { sceneTime } from "./map.js";
import { bytes, counted, highest, percent, sum } from "./numbers.js";
import { sceneAt } from "./scene.js";
import { framesOf, search, tellingFrames, UNRECORDED } from "./stacks.js";
import { redrawSoon, shownMoment, state, whenChanged } from "./state.js";

const FLAME_ROW = 21;
/** Deep stacks multiply, and a sliver shows nothing until it is zoomed into. */
const [NARROWEST_BOX, MOST_BOXES] = [2, 2000];

/** @type {(step: FlameStep, parent?: FlameNode) => FlameNode} */
const flameNode = (step, parent) => ({
  ...step,
  parent,
  path: `${parent?.path ?? ""}/${step.id}`,
  size: 0,
  found: 0,
  blocks: 0,
  children: new Map(),
});

/** @type {(stack: number, inFull: boolean) => FlameStep[]} */
const stepsOf = (stack, inFull) => {
  const frames = inFull ? framesOf(stack).frames : tellingFrames(stack);
  if (frames.length === 0)
    return [{ id: stack, label: stack === UNRECORDED ? "No recorded stack" : "Smaller stacks, left out" }];
  return frames.reverse().map((frame) => ({ id: frame.id, label: `${frame.name} (${frame.short})`, frame }));
};

/** @type {(run: Run, scene: Scene, inFull: boolean) => FlameNode} */
const flameTree = (run, scene, inFull) => {
  const root = flameNode({ id: 0, label: "All" });
  /** @type {(steps: FlameStep[], shares: Share[]) => void} */
  const add = (steps, shares) => {
    const size = sum(shares.map((share) => share.bytes));
    const found = sum(shares.map((share) => (search()?.(share) ? share.bytes : 0)));
    const blocks = sum(shares.map((share) => share.blocks));
    let node = root;
    for (const step of [null, ...steps]) {
      if (step) {
        const child = node.children.get(step.id) ?? flameNode(step, node);
        node.children.set(step.id, child);
        node = child;
      }
      Object.assign(node, { size: node.size + size, found: node.found + found, blocks: node.blocks + blocks });
    }
  };
  const byBand = Map.groupBy(scene.shares, (share) => share.band);
  for (const [band, { name, label, bytes: sizes, is_category }] of run.bands.entries()) {
    const [top, shares] = [{ id: band, label, kind: name }, byBand.get(band) ?? []];
    for (const [stack, same] of Map.groupBy(shares, (share) => share.stack))
      add([top, ...stepsOf(stack, inFull)], same);
    const unseen = is_category ? sizes[scene.point] - sum(shares.map((share) => share.bytes)) : 0;
    if (unseen > 0)
      add(
        [top, { id: -3, label: "Allocated before recording began" }],
        [{ band, layer: -1, stack: -1, bytes: unseen, blocks: 0 }],
      );
  }
  return root;
};

/** @type {(box: FlameBox, index: number) => Child} */
const flameBox = ({ node, x, length, depth }, index) => {
  const room = Math.floor((length - 10) / 6.6);
  const full = `${node.label} · ${bytes(node.size)}`;
  const text =
    full.length <= room ? full : node.label.length <= room ? node.label : `${node.label.slice(0, room - 1)}…`;
  const shape = { x, y: depth * FLAME_ROW, width: Math.max(1, length - 1), height: FLAME_ROW - 2, rx: 2 };
  const kind = node.kind ? "category" : node.frame?.owner === "user" ? "own" : "library";
  return [
    svg("rect", {
      ...shape,
      class: kind,
      style: node.kind && `--hue: var(--${node.kind})`,
      "data-box": index,
      "data-name": node.kind,
      "data-bytes": node.size,
    }),
    node.found > 0 && svg("rect", { ...shape, class: "lit", width: (shape.width * node.found) / node.size }),
    room > 3 && svg("text", { x: x + 6, y: shape.y + 13.5 }, text),
  ];
};

/** @type {(run: Run) => Part} */
export const flameGraph = (run) => {
  const everyFrame = h("input", { type: "checkbox", onchange: redrawSoon });
  const [drawing, outline] = [
    svg("svg", { class: "flame" }),
    svg("rect", { class: "chosen", height: FLAME_ROW - 2, rx: 2 }),
  ];
  const [moment, readout] = [note(), h("p", { class: "readout", "aria-live": "polite" })];
  const graph = plot("Flame graph. Arrow keys move, Enter zooms in and Escape zooms out.", drawing);
  // Boxes are remembered by path, so that they stay chosen as the cursor moves.
  let [width, zoomedPath, chosenPath] = [0, "", ""];
  /** @type {FlameBox[]} */
  let boxes = [];
  const chosen = () => boxes.find((box) => box.node.path === chosenPath) ?? boxes[0];

  /** @param {FlameBox | undefined} box */
  function show(box) {
    if (!box) return;
    const { node, x, length, depth } = box;
    chosenPath = node.path;
    fill(outline, {
      x,
      y: depth * FLAME_ROW,
      width: Math.max(1, length - 1),
      visibility: depth === 0 ? "hidden" : "visible",
    });
    replace(
      fill(readout, { "data-bytes": node.size }),
      h("b", {}, bytes(node.size)),
      ` (${percent(node.size, boxes[0].node.size)})`,
      node.blocks > 0 && ` in ${counted(node.blocks, "block")}`,
      depth > 0 && [": ", h("code", {}, node.frame ? `${node.frame.place} in ${node.frame.name}` : node.label)],
    );
  }

  const draw = whenChanged(() => {
    boxes = [];
    /** @type {(node: FlameNode, x: number, length: number, depth: number) => void} */
    const descend = (node, x, length, depth) => {
      boxes.push({ node, x, length, depth });
      const children = [...node.children.values()];
      const zoomedInto = children.find((child) => `${zoomedPath}/`.startsWith(`${child.path}/`));
      if (zoomedInto) return descend(zoomedInto, x, length, depth + 1);
      for (const child of depth === 0 ? children : children.sort((a, b) => b.size - a.size)) {
        const share = (length * child.size) / node.size;
        if (share >= NARROWEST_BOX && boxes.length < MOST_BOXES) descend(child, x, share, depth + 1);
        x += share;
      }
    };
    descend(flameTree(run, sceneAt(run, shownMoment(run)), everyFrame.checked), 0, width, 0);
    graph.style.height = `${(highest(boxes.map((box) => box.depth)) + 1) * FLAME_ROW}px`;
    replace(drawing, boxes.map(flameBox), outline);
    show(chosen());
  });

  /** @param {FlameBox | undefined} box */
  function zoom(box) {
    zoomedPath = chosenPath = box?.node.path ?? zoomedPath;
    redrawSoon();
  }
  const boxUnder = (/** @type {Event} */ { target }) =>
    target instanceof SVGElement ? boxes[Number(target.dataset.box)] : undefined;
  const beside = (/** @type {number} */ by) => () => {
    const level = boxes.filter((box) => box.depth === chosen().depth);
    show(level[level.indexOf(chosen()) + by]);
  };
  fill(graph, { onpointermove: (event) => show(boxUnder(event)), onclick: (event) => zoom(boxUnder(event)) });
  onKeys(graph, {
    ArrowLeft: beside(-1),
    ArrowRight: beside(1),
    ArrowUp: () => show(boxes.find((box) => box.node === chosen().node.parent)),
    ArrowDown: () => show(boxes.find((box) => box.node.parent === chosen().node)),
    Enter: () => zoom(chosen()),
    Escape: () => zoom(boxes[0]),
  });
  onWidth(graph, (now) => {
    width = now;
    redrawSoon();
  });

  function update() {
    if (width === 0) return;
    const scene = sceneAt(run, shownMoment(run));
    draw(scene, width, zoomedPath, everyFrame.checked, state.find);
    moment.textContent = `${sceneTime(run, scene)}.`;
  }
  const node = card(
    "flame",
    "What was live",
    h("label", { class: "note" }, everyFrame, " Every frame"),
    moment,
    run.view.peak_allocated === null && note("No tensors were recorded, so what PyTorch's allocator held is unknown."),
    graph,
    readout,
    key("Width is bytes, and your own code is blue. Choose a box to zoom in, and All to zoom out"),
  );
  return { node, update };
};
