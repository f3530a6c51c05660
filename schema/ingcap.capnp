# The body of one chunk of a .ingcap capture. docs/format.md gives the framing and the meanings.
# This schema only grows: never renumber, retype or remove a field.
@0xd3a1f6c28b7e4590;

struct Chunk {
  strings @0 :List(StringDef);
  frames @1 :List(FrameDef);
  notes @2 :List(Note);
  contexts @3 :List(Context);

  # Columns of LEB128 numbers, one for each event unless stated.
  context @4 :Data;   # Index into `contexts`.
  time @5 :Data;      # Zigzag difference from the event before, in nanoseconds.
  address @6 :Data;   # XOR with the event before.
  size @7 :Data;      # XOR with the event before.
  stack @8 :Data;     # Id of the innermost frame, or 0.
  duration @9 :Data;  # Only for events whose context has `hasDuration`.
  aux @10 :Data;      # Only for events whose context has `hasAux`.
}

struct StringDef {
  id @0 :UInt32;
  text @1 :Text;
}

struct FrameDef {
  id @0 :UInt32;
  caller @1 :UInt32;  # Less than `id`; 0 for the outermost frame.
  file @2 :UInt32;
  function @3 :UInt32;
  line @4 :UInt32;
}

# The fields that many events share.
struct Context {
  op @0 :UInt16;
  flags @1 :UInt16;
  pid @2 :UInt32;
  tid @3 :UInt32;
  device @4 :Int16 = -1;
  result @5 :Int32;
  library @6 :UInt32;
  stream @7 :UInt64;
  pool @8 :UInt64;
  hasDuration @9 :Bool;
  hasAux @10 :Bool;
}

struct Note {
  timeNs @0 :UInt64;
  before @1 :UInt32;  # Index of the chunk's event that follows this note.
  union {
    unknown @2 :Void;
    capture @3 :Capture;
    process @4 :Process;
    exit @5 :Exit;
    gpu @6 :Gpu;
    gpuSample @7 :GpuSample;
    settings @8 :Settings;
    memoryCap @9 :MemoryCap;
    coverage @10 :Coverage;
    lost @11 :Lost;
    cpuWait @12 :CpuWait;
    pressure @13 :Pressure;
  }
}

struct Capture {
  source @0 :UInt16;
  startedUnixNs @1 :UInt64;
  host @2 :Text;
  kernel @3 :Text;
  writer @4 :Text;
  cpus @5 :UInt32;
}

struct Process {
  pid @0 :UInt32;
  parent @1 :UInt32;
  identity @2 :UInt64;
  name @3 :Text;
  command @4 :List(Text);
  environment @5 :List(Variable);
  container @6 :Text;
  python @7 :Text;
  torch @8 :Text;
  backend @9 :Text;
  devices @10 :List(Text);

  struct Variable {
    name @0 :Text;
    value @1 :Text;
  }
}

struct Exit {
  pid @0 :UInt32;
  code @1 :Int32 = -1;
  signal @2 :Int32 = -1;
  hostOomKill @3 :Bool;
}

struct Gpu {
  uuid @0 :Text;
  index @1 :UInt32;
  name @2 :Text;
  totalBytes @3 :UInt64;
  driver @4 :Text;
}

struct GpuSample {
  uuid @0 :Text;
  beganNs @1 :UInt64;
  usedBytes @2 :UInt64;
  freeBytes @3 :UInt64;
  users @4 :List(User);

  struct User {
    pid @0 :UInt32;
    name @1 :Text;
    bytes @2 :UInt64;
    matched @3 :Bool;
  }
}

struct Settings {
  pid @0 :UInt32;
  text @1 :Text;
}

struct MemoryCap {
  pid @0 :UInt32;
  device @1 :UInt8;
  fraction @2 :Float64 = -1;
  bytes @3 :UInt64;
}

struct Coverage {
  pid @0 :UInt32;
  missing @1 :UInt16;
  detail @2 :Text;
}

struct Lost {
  events @0 :UInt64;
  cause @1 :Text;
}

struct CpuWait {
  pid @0 :UInt32;
  tid @1 :UInt32;
  periodNs @2 :UInt64;
  waitedNs @3 :UInt64;
  waits @4 :UInt64;
  rivals @5 :List(Rival);
  inCallsNs @6 :UInt64;  # The part of waitedNs that fell inside a recorded call.

  struct Rival {
    pid @0 :UInt32;
    parent @1 :UInt32;
    name @2 :Text;
    ranNs @3 :UInt64;
  }
}

struct Pressure {
  periodNs @0 :UInt64;
  cpuSomeNs @1 :UInt64;
  memorySomeNs @2 :UInt64;
  memoryFullNs @3 :UInt64;
}
