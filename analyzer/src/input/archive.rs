//! Walks the files in a zip or tar archive. Nothing is unpacked under its own name.

use super::files::{Loader, Refusal};
use super::sniff;
use super::stream::{Budget, damaged_archive};
use std::io::{Read, Seek};

impl Loader {
    pub fn zip(
        &mut self,
        name: &str,
        reader: impl Read + Seek,
        budget: &Budget,
        depth: usize,
    ) -> Result<(), Refusal> {
        let broken =
            |error| Refusal::Broken(format!("the zip file is cut short or damaged: {error}"));
        let mut archive = zip::ZipArchive::new(reader).map_err(broken)?;
        let before = (self.parts.len(), self.warnings.len());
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
            let outcome = self.stream(&inner, &mut budget.meter(&mut member), budget, depth + 1);
            // This is how `torch.save` lays its files out. It may have been given a snapshot.
            if path.ends_with("/data.pkl") {
                return outcome.map_err(|_| Refusal::foreign(sniff::CHECKPOINT));
            }
            self.member(&inner, outcome)?;
        }
        self.found_any(before, "the zip file holds no capture or snapshot")
    }

    pub fn tar(
        &mut self,
        name: &str,
        reader: &mut dyn Read,
        budget: &Budget,
        depth: usize,
    ) -> Result<(), Refusal> {
        let before = (self.parts.len(), self.warnings.len());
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
                let outcome = self.stream(&inner, &mut member, budget, depth + 1);
                self.member(&inner, outcome)?;
            }
        }
        self.found_any(before, "the tar file holds no capture or snapshot")
    }
}
