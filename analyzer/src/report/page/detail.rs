//! Shares the page's size among its views. With the allowance for stacks, it stays under 10 MB.

/// How much of one allocator is drawn.
#[derive(Debug, Clone, Copy)]
pub(super) struct Detail {
    /// Tensors and segments whose lives are kept. With its points, each packs into 60 bytes at most.
    pub lives: usize,
    /// The rest of the run is cut this many times by events, and as many by time.
    pub cuts: u64,
    /// OOMs, and as many retries, that are marked.
    pub marks: usize,
    /// Cells in the map of the OOM or the peak, where those are not kept in full.
    pub key_cells: usize,
    /// The other moments that are mapped in summarised stretches, and the cells in each.
    pub stills: usize,
    pub cells: usize,
    /// Windows in each call's latency chart.
    pub windows: usize,
}

impl Detail {
    /// For `views` views. The first is drawn in full, and the others share a fixed allowance.
    pub fn shares(views: usize) -> impl Iterator<Item = Self> {
        let others = views.saturating_sub(1).max(1);
        let first = Self { lives: if views > 1 { 60_000 } else { 100_000 }, ..Self::among(1) };
        std::iter::once(first).chain(std::iter::repeat(Self::among(others)))
    }

    fn among(views: usize) -> Self {
        let share = |all: usize, most: usize| (all / views).min(most);
        let stills = share(640, 40);
        Self {
            lives: share(60_000, 30_000),
            cuts: share(4_000, 1_000) as u64,
            marks: share(2_000, 128),
            key_cells: share(24_000, 5_000),
            stills,
            cells: share(48_000, 36_000) / stills.max(1),
            windows: share(1_900, 120),
        }
    }
}
