//! Walks the files in a zip or tar archive. Nothing is unpacked under its own name.

use super::files::{Loader, Refusal};
use super::sniff;
use super::stream::{Budget, damaged_archive};
use std::io::{Read, Seek};

impl Loader {
    pub fn zip(
        &mut self,
        name: &str,
        mut reader: impl Read + Seek,
        budget: &Budget,
        depth: usize,
    ) -> Result<(), Refusal> {
        let mut archive = match zip::ZipArchive::new(&mut reader) {
            Ok(archive) => archive,
            Err(error) => {
                let why = format!("the zip file is cut short or damaged: {error}");
                reader.rewind()?;
                return self.cut_zip(name, reader, budget, depth, why);
            }
        };
        let before = self.progress();
        for index in 0..archive.len() {
            let mut member = match archive.by_index(index) {
                Ok(member) => member,
                Err(error) => {
                    let why = Refusal::Broken(format!("a file in it cannot be unpacked: {error}"));
                    self.member(name, Err(why))?;
                    continue;
                }
            };
            let path = String::from_utf8_lossy(member.name_raw()).into_owned();
            let inner = format!("{name}/{path}");
            let outcome = self.in_archive(&inner, &mut budget.meter(&mut member), budget, depth);
            // This is how `torch.save` lays its files out. It may have been given a snapshot.
            if path.ends_with("/data.pkl") {
                return outcome.map_err(|_| Refusal::foreign(sniff::CHECKPOINT));
            }
            self.member(&inner, outcome)?;
        }
        self.found_any(before, "the zip file holds no capture or snapshot")
    }

    /// A zip file's index is at its end, but each file in it also has a header of its own.
    fn cut_zip(
        &mut self,
        name: &str,
        mut reader: impl Read,
        budget: &Budget,
        depth: usize,
        why: String,
    ) -> Result<(), Refusal> {
        let before = self.progress();
        while let Ok(Some(mut member)) = zip::read::read_zipfile_from_stream(&mut reader) {
            let inner = format!("{name}/{}", String::from_utf8_lossy(member.name_raw()));
            let outcome = self.in_archive(&inner, &mut budget.meter(&mut member), budget, depth);
            self.member(&inner, outcome)?;
        }
        self.found_any(before, "").map_err(|_| Refusal::Broken(why.clone()))?;
        self.warnings.push(format!("{name}: {why}"));
        Ok(())
    }

    pub fn tar(
        &mut self,
        name: &str,
        reader: &mut dyn Read,
        budget: &Budget,
        depth: usize,
    ) -> Result<(), Refusal> {
        let before = self.progress();
        let mut archive = tar::Archive::new(reader);
        // Raw entries, since otherwise a long name of any size is read into memory.
        for member in archive.entries()?.raw(true) {
            let mut member = match member {
                Ok(member) => member,
                Err(error) => {
                    self.member(name, Err(damaged_archive(error)))?;
                    break;
                }
            };
            if member.header().entry_type().is_file() {
                let inner = format!("{name}/{}", String::from_utf8_lossy(&member.path_bytes()));
                let outcome = self.in_archive(&inner, &mut member, budget, depth);
                self.member(&inner, outcome)?;
            }
        }
        self.found_any(before, "the tar file holds no capture or snapshot")
    }
}
