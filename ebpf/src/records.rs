// Generated from records.h, which describes each item, by generate.py.

pub const RECORD_ALLOCATOR: u32 = 1;
pub const RECORD_CALL: u32 = 2;
pub const RECORD_STACK: u32 = 3;
pub const RECORD_CODE: u32 = 4;
pub const RECORD_BYTES: u32 = 5;
pub const RECORD_START: u32 = 6;
pub const RECORD_EXIT: u32 = 7;
pub const RECORD_MAPPING: u32 = 8;
pub const PROBE_TRACE: u32 = 1;
pub const PROBE_DEFERRED: u32 = 2;
pub const PROBE_EMPTY_CACHE: u32 = 3;
pub const PROBE_FRACTION: u32 = 4;
pub const PROBE_SETTINGS: u32 = 5;
pub const PROBE_POOL_HOLD: u32 = 6;
pub const PROBE_POOL_RELEASE: u32 = 7;
pub const PROBE_USAGE: u32 = 8;
pub const PROBE_USAGE_OOM: u32 = 9;
pub const PROBE_ASYNC_BACKEND: u32 = 10;
pub const PROBE_CALL: u32 = 11;
pub const PROBE_SET_DEVICE: u32 = 12;
pub const PROBE_SET_CONTEXT: u32 = 13;
pub const PROBE_POP_CONTEXT: u32 = 14;
pub const PROBE_ERROR_TEXT: u32 = 15;
pub const PROBE_CODE_FREED: u32 = 16;
pub const POOL_AT_CALL: u32 = 1;
pub const POOL_AT_ENTRY: u32 = 2;
pub const FRACTION_AT_SP: u32 = 1 << 16;
pub const FRACTION_AT_FP: u32 = 1 << 17;
pub const SETTINGS_CHARS: u32 = 0;
pub const SETTINGS_STRING: u32 = 1;
pub const SETTINGS_OPTIONAL: u32 = 2;
pub const CALL_OUT_0: u32 = 1 << 8;
pub const CALL_OUT_1: u32 = 1 << 9;
pub const CALL_LOCATION: u32 = 1 << 10;
pub const CALL_IF_REFUSED: u32 = 1 << 11;
pub const CALL_ENDS_CONTEXT: u32 = 1 << 12;
pub const CALL_NEW_CONTEXT: u32 = 1 << 13;
pub const CONTEXT_CREATED: u32 = 1 << 14;
pub const CALL_DEVICE_SHIFT: u32 = 16;
pub const FLAG_NESTED: u32 = 1;
pub const FLAG_IN_EMPTY_CACHE: u32 = 2;
pub const FLAG_IN_GC: u32 = 4;
pub const FLAG_OOM_KILL: u32 = 8;
pub const ACTION_ALLOC: u32 = 0;
pub const ACTION_FREE_REQUESTED: u32 = 1;
pub const ACTION_FREE_COMPLETED: u32 = 2;
pub const ACTION_OOM: u32 = 8;
pub const OUT_OF_MEMORY: u32 = 2;
pub const DEVICE_TYPE_CUDA: u32 = 1;
pub const STRING_BYTES: u32 = 32;
pub const SAME_FAILURE_NS: u32 = 1000 * 1000 * 1000;
pub const MAX_FRAMES: u32 = 256;
pub const OBJECT_TYPE: u32 = 8;
pub const OBJECT_LENGTH: u32 = 16;
pub const BYTES_DATA: u32 = 32;
pub const UNICODE_STATE: u32 = 32;
pub const TYPE_DEALLOC: u32 = 48;
pub const OWNED_BY_THREAD: u32 = 0;
pub const FIRST_SHIM_OWNER: u32 = 3;
pub const UNICODE_COMPACT: u32 = 1 << 5;
pub const UNICODE_ASCII: u32 = 1 << 6;
pub const NO_DEVICE: u32 = 255;
pub const CODE_NONE: u32 = 0;
pub const CODE_UNREADABLE: u32 = 1;
pub const NAME_BYTES: u32 = 256;
pub const FILE_BYTES: u32 = 768;
pub const WAKE_LIBRARY: u32 = 1;
pub const WAKE_RESUME: u32 = 2;
pub const WAKE_EXIT: u32 = 3;
pub const WAKE_SHORTAGE: u32 = 4;
pub const WAKE_TOTALS_DONE: u32 = 5;
pub const PAUSE_ABANDONED: u32 = 0;
pub const ANY_USER: u32 = 0x7fffffff;
pub const PROCESS_HAS_LIBRARIES: u32 = 1;
pub const PROCESS_USED_CUDA: u32 = 2;
pub const PROCESS_NEWBORN: u32 = 4;
pub const PROCESS_LATE: u32 = 8;
pub const ABSENT: u32 = 0xffff;

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Header {
    pub kind: u8,
    pub probe: u8,
    pub flags: u8,
    pub device: u8,
    pub lost: u32,
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
}
map_value!(Header);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Stacks {
    pub own: u64,
    pub backward: u64,
}
map_value!(Stacks);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct AllocatorRecord {
    pub header: Header,
    pub action: u32,
    pub unused: u32,
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub pool: [u64; 2],
    pub stacks: Stacks,
}
map_value!(AllocatorRecord);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct CallRecord {
    pub header: Header,
    pub detail: u32,
    pub result: i32,
    pub began: u64,
    pub caller: u64,
    pub arguments: [u64; 4],
    pub context: u64,
    pub outputs: [u64; 2],
    pub stacks: Stacks,
}
map_value!(CallRecord);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Frame {
    pub code: u64,
    pub instruction: u64,
}
map_value!(Frame);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct StackRecord {
    pub header: Header,
    pub id: u64,
    pub depth: u64,
}
map_value!(StackRecord);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Span {
    pub address: u64,
    pub length: u32,
    pub width: u16,
    pub copied: u16,
}
map_value!(Span);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct CodeRecord {
    pub header: Header,
    pub address: u64,
    pub first_line: i32,
    pub first_traceable: i32,
    pub name: Span,
    pub file: Span,
    pub table: Span,
    pub name_bytes: [u8; NAME_BYTES as usize],
    pub file_bytes: [u8; FILE_BYTES as usize],
}
map_value!(CodeRecord);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct BytesRecord {
    pub header: Header,
    pub bytes: [u8; 1024],
}
map_value!(BytesRecord);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct ProcessRecord {
    pub header: Header,
    pub identity: u64,
    pub parent: u32,
    pub status: u32,
    pub name: [u8; 16],
}
map_value!(ProcessRecord);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct MappingRecord {
    pub header: Header,
    pub address: u64,
    pub length: u64,
    pub name: [u8; 96],
}
map_value!(MappingRecord);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Wakeup {
    pub reason: u32,
    pub pid: u32,
    pub paused: u32,
}
map_value!(Wakeup);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct OverflowEntry {
    pub header: Header,
    pub rest: [u8; 96],
}
map_value!(OverflowEntry);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Config {
    pub pid_namespace: u32,
    pub recorder: u32,
    pub watchdog: u32,
    pub session: u32,
    pub ordinary_bytes: u32,
    pub follow_recorder: u32,
    pub whole_node: u32,
    pub may_pause: u32,
    pub pausable_user: u32,
}
map_value!(Config);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Counters {
    pub events: u64,
    pub threads: u64,
    pub processes: u64,
    pub wakeups: u64,
    pub overflows: u64,
}
map_value!(Counters);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Process {
    pub identity: u64,
    pub flags: u32,
    pub host_pid: u32,
}
map_value!(Process);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Interpreter {
    pub id: u64,
    pub epoch: u64,
    pub main_interpreter: u64,
    pub code_type: u64,
    pub instruction_mask: u64,
    pub threads_head: u16,
    pub threads_made: u16,
    pub gc_collecting: u16,
    pub thread_next: u16,
    pub thread_id: u16,
    pub thread_frame: u16,
    pub cframe_frame: u16,
    pub frame_previous: u16,
    pub frame_code: u16,
    pub frame_instruction: u16,
    pub frame_owner: u16,
    pub frame_bytes: u16,
    pub code_name: u16,
    pub code_file: u16,
    pub code_table: u16,
    pub code_first_line: u16,
    pub code_first_traceable: u16,
    pub ascii_data: u16,
    pub compact_data: u16,
    pub frame_owner_mask: u16,
    pub code_qualified_name: u16,
    pub unused: [u16; 3],
}
map_value!(Interpreter);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct WaitKey {
    pub pid: u32,
    pub tid: u32,
    pub rival: u32,
    pub in_call: u32,
}
map_value!(WaitKey);

#[repr(C)]
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Wait {
    pub nanoseconds: u64,
    pub count: u64,
    pub rival_parent: u32,
    pub unused: u32,
    pub rival_name: [u8; 16],
}
map_value!(Wait);
