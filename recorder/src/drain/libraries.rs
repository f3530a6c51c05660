//! Which native library an address belongs to.

use super::capture::text;
use crate::discover::procfs::{self, Mapping};
use ingero_probes as abi;
use std::collections::BTreeMap;

/// Bounds the reads of /proc for callers in no file, such as compiled-on-the-fly code.
const MAX_MISSES: u32 = 8;

struct Library {
    end: u64,
    /// The probes see only a file's name. Its path comes from /proc while the process lives.
    path: String,
    path_was_sought: bool,
}

#[derive(Default)]
pub struct Libraries {
    by_start: BTreeMap<u64, Library>,
    misses: u32,
}

impl Libraries {
    fn insert(&mut self, start: u64, library: Library) {
        while let Some((&old, _)) =
            self.by_start.range(..library.end).next_back().filter(|(_, it)| it.end > start)
        {
            self.by_start.remove(&old);
        }
        self.by_start.insert(start, library);
    }

    pub fn is_empty(&self) -> bool {
        self.by_start.is_empty()
    }

    pub fn learn(&mut self, mappings: Vec<Mapping>) {
        for Mapping { start, end, path, .. } in mappings {
            self.insert(start, Library { end, path, path_was_sought: true });
        }
    }

    pub fn mapped(&mut self, record: &abi::MappingRecord) {
        let (path, end) = (text(&record.name), record.address.saturating_add(record.length));
        self.insert(record.address, Library { end, path, path_was_sought: false });
    }

    fn find(&mut self, address: u64) -> Option<&mut Library> {
        self.by_start
            .range_mut(..=address)
            .next_back()
            .map(|(_, it)| it)
            .filter(|it| address < it.end)
    }

    /// Empty if unknown.
    pub fn containing(&mut self, pid: u32, address: u64) -> &str {
        let current = || procfs::mappings(pid).unwrap_or_default();
        let may_miss = self.misses < MAX_MISSES;
        match self.find(address) {
            Some(library) if !library.path_was_sought => {
                library.path_was_sought = true;
                let is_same = |it: &Mapping| {
                    (it.start..it.end).contains(&address) && it.name().starts_with(&library.path)
                };
                if let Some(mapping) = current().into_iter().find(is_same) {
                    library.path = mapping.path;
                }
            }
            None if may_miss => {
                self.misses += 1;
                self.learn(current());
            }
            _ => {}
        }
        self.find(address).map_or("", |library| &library.path)
    }
}
