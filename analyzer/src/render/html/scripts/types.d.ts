// What the scripts pass to one another. What Rust writes is in page.d.ts.

type Pair = [number, number];
type Child = Node | string | false | 0 | null | undefined | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: Event) => void)>;

/** A section that follows the reader's choices. */
interface Part {
  node: HTMLElement;
  update(): void;
}

type Run = ReturnType<typeof import("./run.js").openRun>;
type Viewport = ReturnType<typeof import("./timeline/viewport.js").viewportOf>;
type Axis = "times" | "events";

/** The fields of the URL. Null is the default. */
interface Chosen {
  view: number | null;
  axis: Axis | null;
  zoom: Pair | null;
  memory: Pair | null;
  /** The cursor: an event, and a fraction of the way to the next point. */
  at: number | null;
  tensor: number | null;
  /** A block of the map that is no tensor with a known life. */
  block: number | null;
  find: string | null;
}

interface Pointed {
  at: number | null;
  block: Block | null;
}

/** Maps the values from `low` to `high` onto the pixels from `from` to `to`. */
interface Scale {
  low: number;
  high: number;
  from: number;
  to: number;
  place(value: number): number;
  value(pixel: number): number;
}
type Tick = [value: number, label: string];

/** Slot `i` lies between edges `i` and `i + 1`, and shows one point. */
interface Slots {
  edges: number[];
  points: number[];
  events: number[];
}

interface Layout {
  axis: Axis;
  x: Scale;
  y: Scale;
  slots: Slots;
  order: Tensor[];
}

interface Gestures {
  hover(pixel: Pair | null): void;
  tap(pixel: Pair): void;
  pan(pixels: Pair): void;
  /** Says whether there was anything to zoom. */
  zoom(about: Pair, factor: number, isUpward: boolean): boolean;
  box(corners: [Pair, Pair] | null, isDone: boolean): void;
}

/** The events that end it are infinite where the capture does not show them. */
interface Tensor extends TensorRow {
  id: number;
  freed: number;
  reusable: number;
}

interface Block extends BlockRow {
  tensor?: Tensor;
  segment?: Segment;
}

interface Segment extends TileRow {
  size: number;
  blocks: Block[];
}

interface Scene {
  point: number;
  segments: Segment[];
  blocks: Block[];
  shares: Share[];
}

interface Frame {
  id: number;
  owner: Owner;
  name: string;
  place: string;
  short: string;
}

interface FlameStep {
  id: number;
  label: string;
  kind?: string;
  frame?: Frame;
}

interface FlameNode extends FlameStep {
  parent?: FlameNode;
  path: string;
  size: number;
  found: number;
  blocks: number;
  children: Map<number, FlameNode>;
}

interface FlameBox {
  node: FlameNode;
  x: number;
  length: number;
  depth: number;
}

interface CurvePoint {
  at: number;
  bytes: number;
  projected?: boolean;
}

interface Curve {
  points: CurvePoint[];
  colour: string;
  fails?: boolean;
}

interface Chart {
  domain: Pair;
  ticks(x: Scale): Tick[];
  areas: Curve[];
  curves: Curve[];
  limit: number | null;
  limitName: string;
  /** How high `extra` draws. */
  reach?: number;
  extra?(x: Scale, y: Scale): Child;
}
