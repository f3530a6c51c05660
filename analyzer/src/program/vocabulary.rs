//! The phases of a step, and what a tensor can be for.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "&str")]
pub(crate) enum Phase {
    Setup,
    Forward,
    Backward,
    Optimizer,
    Inference,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Setup => "setup",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
            Self::Inference => "inference",
        }
    }
}

impl From<Phase> for &'static str {
    fn from(phase: Phase) -> Self {
        phase.name()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "&str")]
pub(crate) enum Category {
    /// Buffers too.
    Parameters,
    Gradients,
    Optimizer,
    /// Kept for the backward pass.
    Activations,
    Temporaries,
    KvCache,
    Communication,
    Workspace,
    /// It outlives its step or its use.
    Retained,
    Other,
}

impl Category {
    /// In the order of the enum, so `category as usize` indexes it.
    pub const ALL: [Self; 10] = [
        Self::Parameters,
        Self::Gradients,
        Self::Optimizer,
        Self::Activations,
        Self::Temporaries,
        Self::KvCache,
        Self::Communication,
        Self::Workspace,
        Self::Retained,
        Self::Other,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Gradients => "gradients",
            Self::Optimizer => "optimizer",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
            Self::KvCache => "kv_cache",
            Self::Communication => "communication",
            Self::Workspace => "workspace",
            Self::Retained => "retained",
            Self::Other => "other",
        }
    }

    /// Whether it comes and goes with each step, and grows with the batch.
    pub fn comes_with_step(self) -> bool {
        matches!(self, Self::Activations | Self::Temporaries | Self::KvCache)
    }

    /// Whether it is part of the model's state, whose size no batch changes.
    pub fn is_state(self) -> bool {
        matches!(self, Self::Parameters | Self::Gradients | Self::Optimizer)
    }
}

impl From<Category> for &'static str {
    fn from(category: Category) -> Self {
        category.name()
    }
}

/// Bytes by category.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Split([u64; Category::ALL.len()]);

impl Split {
    pub fn add(&mut self, category: Category, bytes: u64) {
        self.0[category as usize] = self.0[category as usize].saturating_add(bytes);
    }

    pub fn remove(&mut self, category: Category, bytes: u64) {
        self.0[category as usize] = self.0[category as usize].saturating_sub(bytes);
    }

    pub fn of(&self, category: Category) -> u64 {
        self.0[category as usize]
    }

    /// The categories that hold anything.
    pub fn iter(&self) -> impl Iterator<Item = (Category, u64)> {
        Category::ALL.into_iter().zip(self.0).filter(|(_, bytes)| *bytes > 0)
    }

    pub fn sum(&self, wanted: impl Fn(Category) -> bool) -> u64 {
        let bytes = self.iter().filter(|(category, _)| wanted(*category)).map(|(_, bytes)| bytes);
        bytes.fold(0, u64::saturating_add)
    }

    pub fn total(&self) -> u64 {
        self.sum(|_| true)
    }
}

/// As a list of `{ "category", "bytes" }`.
impl Serialize for Split {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Row {
            category: Category,
            bytes: u64,
        }
        serializer.collect_seq(self.iter().map(|(category, bytes)| Row { category, bytes }))
    }
}
