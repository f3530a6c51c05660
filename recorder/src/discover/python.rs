//! Finds a process's CPython, and tells the probes how it lays out its frames.

use super::elf::Elf;
use super::procfs::{Mapping, Memory};
use crate::kernel::{Point, monotonic_ns};
use ingero_probes as abi;
use std::fs::File;

const LAYOUTS: &str = include_str!("../../python/layouts.tsv");
/// From 3.13 `_PyRuntime` begins with a table of offsets for debuggers. These are places in it.
const DEBUG_INTERPRETERS_HEAD: u64 = 40;
pub const DEBUG_THREADS_HEAD: u64 = 72;

// Why frames cannot be read.
pub const UNKNOWN_VERSION: &str = "only versions 3.10 to 3.14 are known";
pub const FREE_THREADED: &str = "free-threaded builds are not known";
pub const TRACES_REFERENCES: &str = "builds that trace references are not known";
pub const ODD_LAYOUT: &str = "this build's layout differs from its release's";

pub fn without_stacks(version: &str, reason: &str) -> String {
    format!("Python {version} was recorded without stacks: {reason}.")
}

/// One row of the table.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub minor: u8,
    row: &'static str,
}

impl Layout {
    pub fn of(minor: u8) -> Option<Self> {
        let row = LAYOUTS.lines().find(|row| row.starts_with(&format!("{minor}\t")))?;
        Some(Self { minor, row })
    }

    /// An offset, or `ABSENT`.
    pub fn get(&self, column: &str) -> u16 {
        let names = LAYOUTS.lines().find(|row| row.starts_with("minor")).unwrap_or_default();
        let mut cells = names.split('\t').zip(self.row.split('\t'));
        let (_, cell) = cells.find(|(name, _)| *name == column).expect("the table has this column");
        cell.parse().unwrap_or(abi::ABSENT as u16)
    }

    pub fn for_probes(&self, main_interpreter: u64, code_type: u64) -> abi::Interpreter {
        // 3.10 has a four-byte index where later versions have a pointer.
        let instruction_end = self.get("frame_instruction") + if self.minor == 10 { 4 } else { 8 };
        let owner_end = self.get("frame_owner").checked_add(1).unwrap_or(0);
        abi::Interpreter {
            id: monotonic_ns(),
            epoch: 0,
            main_interpreter,
            code_type,
            threads_head: self.get("threads_head"),
            threads_made: self.get("threads_made"),
            gc_collecting: self.get("gc_collecting"),
            thread_next: self.get("thread_next"),
            thread_id: self.get("thread_id"),
            thread_frame: self.get("thread_frame"),
            cframe_frame: self.get("cframe_frame"),
            frame_previous: self.get("frame_previous"),
            frame_code: self.get("frame_code"),
            frame_instruction: self.get("frame_instruction"),
            frame_owner: self.get("frame_owner"),
            frame_bytes: instruction_end.max(owner_end),
            code_name: self.get("code_name"),
            code_qualified_name: self.get("code_qualified_name"),
            unused: [0; 3],
            code_file: self.get("code_file"),
            code_table: self.get("code_table"),
            code_first_line: self.get("code_first_line"),
            code_first_traceable: self.get("code_first_traceable"),
            ascii_data: self.get("ascii_data"),
            compact_data: self.get("compact_data"),
            frame_owner_mask: if owner_end == 0 { 0 } else { 0xff },
            instruction_mask: if self.minor == 10 { u32::MAX.into() } else { u64::MAX },
        }
    }
}

pub struct Python {
    pub version: String,
    /// Or why its frames cannot be read.
    pub walker: Result<Walker, &'static str>,
}

pub struct Walker {
    pub layout: Layout,
    pub interpreter: abi::Interpreter,
    pub mapping: Mapping,
    pub file: File,
    /// The function that frees code objects. None until the loader has relocated the library.
    pub code_freed: Option<Point>,
}

const SYMBOLS: [&str; 8] = [
    "_PyRuntime",
    "PyCode_Type",
    "Py_Version",
    "Py_GetVersion",
    "Py_NewRef",
    "_Py_DecRefShared",
    "_Py_ForgetReference",
    "__environ",
];

/// Stripping leaves these symbols, since extension modules link against them.
fn exports(file: &File) -> Option<Elf<'_>> {
    Elf::exporting(file, |name| SYMBOLS.contains(&name)).ok()
}

/// The address of a variable. The executable comes first, since it may hold a copy that replaces a
/// library's own.
fn variable(pid: u32, files: &[&Mapping], name: &str) -> Option<u64> {
    files.iter().find_map(|mapping| {
        let file = mapping.open(pid).ok()?;
        let elf = exports(&file)?;
        Some(elf.symbol(name)?.address.wrapping_add(elf.bias(mapping)?))
    })
}

/// The executable's mapping, and those of libraries whose names begin with `prefix`.
fn executable_and<'a>(pid: u32, mappings: &'a [Mapping], prefix: &str) -> Vec<&'a Mapping> {
    let path = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let path = path.to_string_lossy();
    let executable = mappings.iter().find(|it| it.path == path.trim_end_matches(" (deleted)"));
    let libraries = mappings.iter().filter(|it| it.name().starts_with(prefix)).take(4);
    executable.into_iter().chain(libraries).collect()
}

/// The address of the C library's `environ`.
pub fn environ(pid: u32, mappings: &[Mapping]) -> Option<u64> {
    variable(pid, &executable_and(pid, mappings, "libc.so"), "__environ")
}

/// The version, as text and as the minor number of a Python 3.
fn version(elf: &Elf) -> (String, Option<u8>) {
    let constant = elf.symbol("Py_Version").and_then(|symbol| elf.bytes(symbol.address, 4));
    if let Some(&[_, micro, minor, major]) = constant.as_deref() {
        return (format!("{major}.{minor}.{micro}"), (major == 3).then_some(minor));
    }
    // Py_NewRef came with 3.10, and Py_Version with 3.11.
    if elf.symbol("Py_NewRef").is_none() {
        return ("3.9 or older".into(), None);
    }
    let text = elf.constants().find_map(|bytes| {
        let mut texts = bytes.split(|&byte| byte == 0).filter_map(|it| it.strip_prefix(b"3.10."));
        let micro: u8 = texts.find_map(|micro| str::from_utf8(micro).ok()?.parse().ok())?;
        Some(format!("3.10.{micro}"))
    });
    (text.unwrap_or_else(|| "3.10".into()), Some(10))
}

pub fn find(pid: u32, mappings: &[Mapping]) -> Option<Python> {
    let files = executable_and(pid, mappings, "libpython");
    files.iter().find_map(|&mapping| {
        let file = mapping.open(pid).ok()?;
        let elf = exports(&file)?;
        elf.symbol("Py_GetVersion")?;
        let (version, minor) = version(&elf);
        let walker =
            walker(pid, &files, mapping, &elf, minor).map(|(layout, interpreter, code_freed)| {
                Walker { layout, interpreter, mapping: mapping.clone(), file, code_freed }
            });
        Some(Python { version, walker })
    })
}

fn walker(
    pid: u32,
    files: &[&Mapping],
    mapping: &Mapping,
    elf: &Elf,
    minor: Option<u8>,
) -> Result<(Layout, abi::Interpreter, Option<Point>), &'static str> {
    let layout = minor.and_then(Layout::of).ok_or(UNKNOWN_VERSION)?;
    if elf.symbol("_Py_DecRefShared").is_some() {
        return Err(FREE_THREADED);
    }
    if elf.symbol("_Py_ForgetReference").is_some() && layout.minor < 13 {
        return Err(TRACES_REFERENCES);
    }
    let addresses = variable(pid, files, "_PyRuntime").zip(variable(pid, files, "PyCode_Type"));
    let (runtime, code_type) = addresses.ok_or("it does not export its state")?;

    let mut main_interpreter = u64::from(layout.get("main_interpreter"));
    if layout.minor >= 13 {
        let table = elf.symbol("_PyRuntime").map_or(0, |symbol| symbol.address);
        let entry =
            |at| Some(u64::from_le_bytes(elf.bytes(table.checked_add(at)?, 8)?.try_into().ok()?));
        // The table has grown between patch releases, which moves what follows it.
        let head = entry(DEBUG_INTERPRETERS_HEAD)
            .filter(|_| entry(DEBUG_THREADS_HEAD) == Some(layout.get("threads_head").into()));
        main_interpreter = head.ok_or(ODD_LAYOUT)?.wrapping_add(8);
    }

    let code_freed = || {
        let address = Memory::open(pid)?.word(code_type.wrapping_add(abi::TYPE_DEALLOC.into()))?;
        let offset =
            elf.entry(address.checked_sub(elf.bias(mapping)?).filter(|_| address != 0)?)?;
        Some(Point { offset, probe: abi::PROBE_CODE_FREED, detail: 0 })
    };
    Ok((layout, layout.for_probes(runtime.wrapping_add(main_interpreter), code_type), code_freed()))
}
