// What `report/page` writes. The Rust structs of the same names explain the fields.

/** A table, as a column of differences for each field. */
type Packed<Row> = { [Field in keyof Row]: number[] };
type Outcome = "fits" | "marginal" | "fails";
type Owner = "user" | "library" | "plumbing";
type Status = "oom" | "warning" | "healthy" | "empty";

interface Page {
  verdict: { status: Status; headline: string; reason: string; conclusive: boolean };
  synthetic: boolean;
  source: { name: string; recordings: number; events: number; started_unix_ms: number | null; version: string };
  findings: Finding[];
  findings_left_out: number;
  ranks: Ranks | null;
  caveats: string[];
  views: View[];
  views_left_out: number;
  difference: Difference | null;
  sizes: Sizes | null;
  phases: string[];
  stacks: {
    strings: string[];
    frames: [file: number, line: number, name: number, owner: Owner][];
    nodes: [caller: number | null, frame: number][];
    stacks: [innermost: number, blamed: number][];
  };
}

interface Finding {
  kind: string;
  severity: "high" | "medium" | "low";
  title: string;
  label: string;
  also: number;
  root: string;
  effect: string;
  compounding: string[];
  fixes: Fix[];
  sites: Site[];
}

interface Fix {
  text: string;
  command: string | null;
  outcome: Outcome | null;
  replay: string | null;
  side_effects: string[];
  only_settings: boolean;
  remark: boolean;
}

interface Site {
  bytes: number;
  count: number;
  role: string;
  location: string;
  stack: number;
}

interface Who {
  pid: number;
  device: number;
  label: string;
}

interface Ranks {
  first: Who;
  failed: number;
  peers: number;
  peers_at_same_step: number;
  next_failure_after_ns: number | null;
  differences: { what: string; bytes: number; peers_median_bytes: number }[];
}

interface View {
  index: number;
  who: Who;
  process: string;
  gpu: string | null;
  torch: string;
  timed: boolean;
  peak_allocated: number | null;
  peak_reserved: number;
  total: number | null;
  cap: number | null;
  request: Site | null;
  failed_call: string | null;
  has_pins: boolean;
  focus: number;
  places: Place[];
  marks: { kind: "fatal" | "caught" | "retry" | "onset"; event: number; bytes: number | null }[];
  gaps: Pair[];
  latency: Latency[];
  trials: Trials | null;
  changes: Changes | null;
}

interface Place {
  name: "step" | "peak" | "retry" | "oom";
  event: number;
  from: number;
  to: number;
}

interface Latency {
  call: string;
  calls: number;
  failures: number;
  median_ns: number;
  p99_ns: number;
  max_ns: number;
  window_ns: number;
  windows: [number: number, calls: number, mean_ns: number, max_ns: number][];
}

interface Trials {
  unavailable: string | null;
  allocations: number;
  matched: number;
  limit: number | null;
  runs: Trial[];
  caveats: string[];
}

interface Trial {
  conf: string;
  change: string | null;
  recorded: boolean;
  outcome: Outcome;
  reason: string | null;
  peak_reserved: number;
  headroom: number | null;
  retries: number;
  driver_calls: number;
  curve: Packed<{ event: number; allocated: number; reserved: number }>;
}

interface Changes {
  from: number;
  to: number;
  limit: number | null;
  remedies: { text: string; outcome: Outcome; peak_allocated: number; curve: Packed<Level> }[];
}

interface Level {
  time_ns: number;
  allocated: number;
}

interface Sizes {
  headline: string;
  recorded: { size: number; peak: number }[];
  plan: { largest: number | null; capacity_bytes: number; curve: PlanPoint[] };
}

interface PlanPoint {
  size: number;
  peak_allocated_bytes: number;
  categories: { category: string; bytes: number }[];
}

interface Difference {
  diff: {
    verdict: string;
    reason: string | null;
    before: Side;
    after: Side;
    resolved: string[];
    remaining: string[];
    new: string[];
    ledger: Change[];
    categories: Change[];
    sites: Change[];
  };
  runs: {
    name: string;
    total: number | null;
    curve: Packed<{ allocations: number; allocated: number; reserved: number }>;
  }[];
}

interface Side {
  status: Status;
  at: string;
  peak_allocated_bytes: number | null;
  peak_reserved_bytes: number;
  ooms: number;
  retries: number;
}

interface Change {
  what: string;
  before_bytes: number | null;
  after_bytes: number | null;
}

interface PackedRun {
  events: number[];
  times: number[];
  steps: number[];
  phases: number[];
  bands: { name: string; label: string; is_category: boolean; bytes: number[] }[];
  exact: Pair[];
  tensors: Packed<TensorRow>;
  segments: Packed<SegmentRow>;
  stills: Still[];
  lanes: { stream: string; in_pool: boolean; serves_request: boolean }[];
}

interface Origin {
  band: number;
  layer: number;
  stack: number;
}

interface TensorRow extends Origin {
  born: number;
  /** Events until its free, and from then until its block could be used again. */
  lasted: number;
  waited: number;
  born_ns: number;
  lasted_ns: number;
  address: number;
  size: number;
  requested: number;
  slept: number;
  stranded: number;
}

interface SegmentRow {
  born: number;
  gone: number;
  made_ns: number;
  address: number;
  size: number;
  page: number;
  phase: number;
  in_private_pool: number;
  stack: number;
  lane: number;
}

interface Still {
  event: number;
  segments: Packed<TileRow>;
  blocks: Packed<BlockRow & { tile: number }>;
  shares: Packed<Share>;
}

interface TileRow {
  segments: number;
  pinned: number;
  stack: number;
  lane: number;
}

interface BlockRow extends Origin {
  size: number;
  blocks: number;
  idle: number;
  largest_hole: number;
  stranded: number;
  pending: number;
}

interface Share extends Origin {
  bytes: number;
  blocks: number;
}
