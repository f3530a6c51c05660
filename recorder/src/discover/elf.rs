//! Reads symbols and code from a file that anyone may have written.
//!
//! The file is read and never mapped, so truncating it cannot raise SIGBUS, and each read has a
//! limit, so its headers cannot exhaust memory.

use super::procfs::Mapping;
use anyhow::{Context, Result, bail, ensure};
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
use object::{LittleEndian as LE, Pod};
use std::fs::File;
use std::os::unix::fs::FileExt;

// Each limit is several times what the largest CUDA, PyTorch or CPython library needs.
const MAX_SEGMENTS: u16 = 256;
const MAX_CONSTANT_SEGMENTS: usize = 4;
const MAX_READ_BYTES: u64 = 16 << 20;
const MAX_NAME_BYTES: usize = 512;
const MAX_SYMBOLS: usize = 10_000;
const MACHINE: u16 = if cfg!(target_arch = "aarch64") { elf::EM_AARCH64 } else { elf::EM_X86_64 };
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

#[derive(Debug, Clone)]
pub struct Symbol {
    pub name: String,
    pub address: u64,
    pub size: u64,
    pub is_function: bool,
}

pub struct Elf<'a> {
    file: &'a File,
    header: FileHeader64<LE>,
    segments: Vec<ProgramHeader64<LE>>,
    pub symbols: Vec<Symbol>,
}

fn read_bytes(file: &File, offset: u64, length: u64) -> Result<Vec<u8>> {
    ensure!(length <= MAX_READ_BYTES, "it has a table of {length} bytes");
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset).context("it is cut short")?;
    Ok(bytes)
}

fn read_table<T: Pod>(file: &File, offset: u64, count: u64) -> Result<Vec<T>> {
    let bytes = read_bytes(file, offset, count.saturating_mul(size_of::<T>() as u64))?;
    let table = object::pod::slice_from_all_bytes(&bytes).ok().context("a table is misaligned")?;
    Ok(table.to_vec())
}

impl<'a> Elf<'a> {
    /// Reads the headers and no symbols.
    pub fn open(file: &'a File) -> Result<Self> {
        let header = read_table::<FileHeader64<LE>>(file, 0, 1)?[0];
        if header.e_ident.magic != elf::ELFMAG
            || header.e_ident.class != elf::ELFCLASS64
            || header.e_machine.get(LE) != MACHINE
        {
            bail!("it is not an ELF file for this machine");
        }
        let mut segments: Vec<ProgramHeader64<LE>> = read_table(
            file,
            header.e_phoff.get(LE),
            header.e_phnum.get(LE).min(MAX_SEGMENTS).into(),
        )?;
        segments.retain(|segment| segment.p_type.get(LE) == elf::PT_LOAD);
        Ok(Self { file, header, segments, symbols: Vec::new() })
    }

    /// Opens the file with those of its exported symbols that are `wanted`.
    pub fn exporting(file: &'a File, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let mut elf = Self::open(file)?;
        elf.read_symbols(elf::SHT_DYNSYM, wanted)?;
        Ok(elf)
    }

    /// Adds the symbols that stripping removes, if they are there.
    pub fn read_local_symbols(&mut self, wanted: impl Fn(&str) -> bool) -> Result<()> {
        self.read_symbols(elf::SHT_SYMTAB, wanted)
    }

    fn read_symbols(&mut self, kind: u32, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let (offset, count) = (self.header.e_shoff.get(LE), self.header.e_shnum.get(LE));
        let sections: Vec<SectionHeader64<LE>> = read_table(self.file, offset, count.into())?;
        let Some(table) = sections.iter().find(|section| section.sh_type.get(LE) == kind) else {
            return Ok(());
        };
        let names =
            sections.get(table.sh_link.get(LE) as usize).context("it has no string table")?;
        let names = read_bytes(self.file, names.sh_offset.get(LE), names.sh_size.get(LE))?;
        let count = table.sh_size.get(LE) / size_of::<Sym64<LE>>() as u64;
        let symbols: Vec<Sym64<LE>> = read_table(self.file, table.sh_offset.get(LE), count)?;
        let defined = symbols.iter().filter(|symbol| symbol.st_shndx.get(LE) != elf::SHN_UNDEF);
        let found = defined.filter_map(|symbol| {
            let rest = names.get(symbol.st_name.get(LE) as usize..)?;
            let name =
                std::ffi::CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_NAME_BYTES)]);
            let name = name.ok()?.to_str().ok().filter(|name| wanted(name))?;
            Some(Symbol {
                name: name.into(),
                address: symbol.st_value.get(LE),
                size: symbol.st_size.get(LE),
                is_function: symbol.st_type() == elf::STT_FUNC,
            })
        });
        self.symbols.extend(found.take(MAX_SYMBOLS));
        Ok(())
    }

    pub fn symbol(&self, name: &str) -> Option<&Symbol> {
        self.symbols.iter().find(|symbol| symbol.name == name)
    }

    fn file_offset(&self, address: u64, flags: u32) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let inside = address.checked_sub(segment.p_vaddr.get(LE))?;
            let fits =
                inside < segment.p_filesz.get(LE) && segment.p_flags.get(LE) & flags == flags;
            segment.p_offset.get(LE).checked_add(inside).filter(|_| fits)
        })
    }

    /// The file offset of an instruction.
    pub fn code_offset(&self, address: u64) -> Option<u64> {
        self.file_offset(address, elf::PF_X)
    }

    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        read_bytes(self.file, self.file_offset(address, 0)?, length).ok()
    }

    /// Where to probe the function at `address`. The kernel single-steps an `endbr64`, which in a
    /// virtual machine takes 10 µs, and emulates the `push` that tends to follow in under 1.
    pub fn entry(&self, address: u64) -> Option<u64> {
        let skip = MACHINE == elf::EM_X86_64 && self.bytes(address, 4)? == ENDBR64;
        self.code_offset(address.checked_add(if skip { 4 } else { 0 })?)
    }

    /// What to add to the file's addresses to get those of the process that has this mapping of it.
    pub fn bias(&self, mapping: &Mapping) -> Option<u64> {
        let code = self.segments.iter().find(|segment| {
            let end = segment.p_offset.get(LE).saturating_add(segment.p_filesz.get(LE));
            segment.p_flags.get(LE) & elf::PF_X != 0 && mapping.offset < end
        })?;
        let shift = code.p_offset.get(LE).wrapping_sub(code.p_vaddr.get(LE));
        Some(mapping.start.wrapping_sub(mapping.offset).wrapping_add(shift))
    }

    /// The contents of the segments that cannot be written, as far as they are within the limit.
    pub fn constants(&self) -> impl Iterator<Item = Vec<u8>> {
        let constant = self
            .segments
            .iter()
            .filter(|it| it.p_flags.get(LE) & elf::PF_W == 0)
            .take(MAX_CONSTANT_SEGMENTS);
        constant
            .filter_map(|it| read_bytes(self.file, it.p_offset.get(LE), it.p_filesz.get(LE)).ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::discover::{cuda, procfs, torch};
    use std::io::Write;

    fn own_libc() -> (Mapping, Vec<u8>) {
        let mappings = procfs::mappings(std::process::id()).unwrap();
        let libc = mappings.into_iter().find(|it| it.name().starts_with("libc.so")).unwrap();
        let bytes = std::fs::read(&libc.path).unwrap();
        (libc, bytes)
    }

    #[test]
    fn finds_a_function_where_the_loader_put_it() {
        let (libc, _) = own_libc();
        let file = File::open(&libc.path).unwrap();
        let elf = Elf::exporting(&file, |name| name == "getpid").unwrap();
        let address = elf.symbol("getpid").unwrap().address + elf.bias(&libc).unwrap();
        assert_eq!(address, libc::getpid as *const () as u64);
    }

    #[test]
    fn damaged_headers_give_errors_and_never_panics() {
        let (libc, bytes) = own_libc();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        let sections = Elf::open(&file).unwrap().header.e_shoff.get(LE) as usize;
        let (mut refused, mut state) = (0, 1u64);
        for at in (0..640).step_by(4).chain((sections..sections + 640).step_by(4)) {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            for junk in [u64::MAX, state >> (state % 61)] {
                file.write_all_at(&junk.to_le_bytes(), at as u64).unwrap();
                match Elf::exporting(&file, |name| name.starts_with("get")) {
                    Ok(elf) => {
                        let _ =
                            (elf.bias(&libc), elf.symbols.first().map(|it| elf.entry(it.address)));
                    }
                    Err(_) => refused += 1,
                }
                let _ = (cuda::points(&file, Default::default()), torch::allocator(&file));
            }
            file.write_all_at(&bytes[at..at + 8], at as u64).unwrap();
        }
        assert!(refused > 10, "{refused}");
    }
}
