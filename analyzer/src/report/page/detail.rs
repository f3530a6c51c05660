//! Shares the page's size among its views. With the allowance for stacks, it stays under 10 MB.

/// How much of one allocator is drawn.
#[derive(Debug, Clone, Copy)]
pub(super) struct Detail {
    /// Points of the ledger's chart, at up to 130 bytes each.
    pub points: usize,
    /// OOMs, and as many retries, marked on it.
    pub markers: usize,
    /// Cells, at up to 23 bytes each, in the maps of the OOM and the peak.
    pub key_cells: usize,
    /// The other moments that are mapped, and the cells in each.
    pub frames: usize,
    pub cells: usize,
    /// Stacks in each flame graph.
    pub stacks: usize,
    /// Windows in each call's latency chart.
    pub windows: usize,
}

impl Detail {
    /// For `views` views. The first is drawn in full, and the others share a fixed allowance.
    pub fn shares(views: usize) -> impl Iterator<Item = Self> {
        let others = views.saturating_sub(1).max(1);
        std::iter::once(Self::among(1)).chain(std::iter::repeat(Self::among(others)))
    }

    fn among(views: usize) -> Self {
        let share = |all: usize, most: usize| (all / views).min(most);
        let frames = share(640, 60);
        Self {
            points: share(7_000, 1_500),
            markers: share(2_000, 128),
            key_cells: share(24_000, 5_000),
            frames,
            cells: share(72_000, 54_000) / frames.max(1),
            stacks: share(12_000, 1_500),
            windows: share(1_900, 120),
        }
    }
}
