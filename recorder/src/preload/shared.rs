// Generated from shared.h, which describes each item, by generate.py.

pub const IN_IMPORTS: u32 = 1;
pub const IN_ALLOCATOR_IMPORTS: u32 = 2;
pub const IN_ALLOCATOR_SYMBOLS: u32 = 3;
pub const IN_FILE_NAMES: u32 = 4;
pub const HOOK_LOOKUP: u32 = 64;
pub const HOOK_NATIVE_INIT: u32 = 65;
pub const HOOK_ADD_TRACKER: u32 = 66;
pub const HOOK_VTABLE: u32 = 67;
pub const MAX_WANTED: u32 = 320;
pub const MAX_PYTHONS: u32 = 16;
pub const VARIABLES_BYTES: u32 = 2048;
pub const RING_OFFSET: u32 = 128 << 10;
pub const CELL_BYTES: u32 = 32;
pub const CELL_CLAIMED: u32 = 2;
pub const CELL_READY: u32 = 3;
pub const CELL_STATE_MASK: u32 = 3;
pub const LABEL_CELLS_SHIFT: u32 = 2;
pub const LABEL_CELLS_MASK: u32 = 0xffff;
pub const LABEL_THREAD_SHIFT: u32 = 32;
pub const FREE_PATTERN_HIGH: u32 = 0x5a3c96e1;
pub const FREE_PATTERN_LOW: u32 = 1;
pub const RECORD_FACTS: u32 = 64;
pub const RECORD_EXITING: u32 = 65;
pub const VIEW_NO_TORCH: u32 = 0;
pub const VIEW_COMPLETE: u32 = 1;
pub const VIEW_WITHOUT_POOLS: u32 = 2;
pub const VIEW_PROFILER: u32 = 3;
pub const VIEW_NOTHING: u32 = 4;
pub const PYTHON_NONE: u32 = 0;
pub const PYTHON_WALKED: u32 = 1;
pub const PYTHON_UNWANTED: u32 = 2;
pub const PYTHON_UNKNOWN_VERSION: u32 = 3;
pub const PYTHON_FREE_THREADED: u32 = 4;
pub const PYTHON_TRACES_REFERENCES: u32 = 5;
pub const PYTHON_ODD_LAYOUT: u32 = 6;
pub const GAP_UNKNOWN_ALLOCATOR: u32 = 1;
pub const GAP_UNHOOKED_CALLS: u32 = 2;
pub const FACT_COMMAND_WORD: u32 = 1;
pub const FACT_FIRST_VARIABLE: u32 = 2;
pub const FACT_VARIABLE: u32 = 3;
pub const FACT_PYTHON_VERSION: u32 = 4;
pub const FACT_ALLOCATOR_PATH: u32 = 5;

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Wanted {
    pub place: u32,
    pub probe: u32,
    pub detail: u32,
    pub unused: u32,
    pub pattern: [u8; 176],
}
map_value!(Wanted);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct KnownPython {
    pub minor: u32,
    pub threads_head_stated_at: u32,
    pub layout: Interpreter,
}
map_value!(KnownPython);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Plan {
    pub token: u64,
    pub pid_namespace: u64,
    pub ring_bytes: u64,
    pub wants_tensors: u32,
    pub wants_stacks: u32,
    pub wanted_count: u32,
    pub python_count: u32,
    pub wanted: [Wanted; MAX_WANTED as usize],
    pub pythons: [KnownPython; MAX_PYTHONS as usize],
    pub variables: [u8; VARIABLES_BYTES as usize],
}
map_value!(Plan);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Control {
    pub closed: u64,
    pub generation: u64,
    pub totals_round: u64,
    pub lost: u64,
    pub strangers: u64,
    pub padding: [u64; 3],
    pub head: u64,
    pub more_padding: [u64; 7],
}
map_value!(Control);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Shared {
    pub control: Control,
    pub plan: Plan,
}
map_value!(Shared);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct FactsRecord {
    pub process: ProcessRecord,
    pub view: u32,
    pub python: u32,
    pub gaps: u32,
    pub text_bytes: u32,
}
map_value!(FactsRecord);
