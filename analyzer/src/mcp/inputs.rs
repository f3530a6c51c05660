//! The inputs that the server was given, opened again whenever a file among them has changed.

use crate::input::folder::{Stamp, stamps};
use crate::input::recording::Recording;
use crate::input::{self, Input};
use anyhow::{Result, anyhow, bail};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// An error names this many of the recordings that could have been meant.
const SUGGESTED: usize = 16;

type Opened = (Vec<(PathBuf, Stamp)>, Arc<Input>);

pub(crate) struct Inputs {
    paths: Vec<PathBuf>,
    opened: Mutex<Option<Opened>>,
}

impl Inputs {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, opened: Mutex::default() }
    }

    pub fn all(&self) -> Result<Arc<Input>> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        // Taken first, so that what is written while the files are read counts as a change.
        let now: Vec<_> = self.paths.iter().flat_map(|path| stamps(path)).collect();
        let has_pipe =
            self.paths.iter().any(|path| path.exists() && !path.is_dir() && !path.is_file());
        match &*opened {
            Some((then, input)) if *then == now || has_pipe => Ok(input.clone()),
            _ => Ok(opened.insert((now, Arc::new(input::open(&self.paths)?))).1.clone()),
        }
    }

    /// The recordings in a file or folder among the inputs. The name only chooses: nothing is opened by it.
    pub fn named(&self, name: Option<&str>) -> Result<Arc<Input>> {
        let all = self.all()?;
        let Some(name) = name else { return Ok(all) };
        let is_meant = |recording: &&Recording| {
            Path::new(&recording.name).ancestors().any(|path| path.ends_with(name))
        };
        let recordings: Vec<_> = all.recordings.iter().filter(is_meant).cloned().collect();
        if recordings.is_empty() || name.is_empty() {
            bail!("no input is named \"{name}\"; there are {}", names(&all));
        }
        // Warnings begin with the name of their file.
        let is_of_another = |warning: &String| {
            let mut others = all.recordings.iter().filter(|recording| !is_meant(recording));
            others.any(|other| warning.starts_with(&format!("{}:", other.name)))
        };
        let warnings =
            all.warnings.iter().filter(|warning| !is_of_another(warning)).cloned().collect();
        Ok(Arc::new(Input { recordings, warnings }))
    }

    /// The paths that the server was started with, as names.
    pub fn given(&self) -> Vec<String> {
        self.paths.iter().map(|path| path.display().to_string()).collect()
    }

    /// What to compare when the question does not say.
    pub fn obvious_pair(&self) -> Result<[String; 2]> {
        let all = self.all()?;
        self.given()
            .try_into()
            .map_err(|_| anyhow!("give `before` and `after`; there are {}", names(&all)))
    }
}

fn names(input: &Input) -> String {
    let names: Vec<_> = input.recordings.iter().take(SUGGESTED).map(|r| r.name.as_str()).collect();
    let more =
        if input.recordings.len() > SUGGESTED { ", and more that `inputs` lists" } else { "" };
    names.join(", ") + more
}
