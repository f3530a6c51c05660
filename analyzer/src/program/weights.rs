//! Counts of tensors by size, and what the sizes of a model's weights say of its layers.

use rustc_hash::FxHashMap;

/// Fewer weights of one size than this are an embedding or a head, and say nothing of layers.
pub(crate) const FEWEST_ALIKE: u64 = 4;
/// A size that holds less than one part in this many of the weights is that of norms or biases.
const LIGHT: u64 = 50;
/// So many norms and biases of one size may lie outside the layers: in embeddings and heads.
const OUTSIDE_LAYERS: u64 = 6;

#[derive(Debug, Clone, Default)]
pub(crate) struct Sizes(FxHashMap<u64, u64>);

impl FromIterator<u64> for Sizes {
    fn from_iter<I: IntoIterator<Item = u64>>(sizes: I) -> Self {
        let mut counts = Self::default();
        sizes.into_iter().for_each(|size| counts.add(size));
        counts
    }
}

impl Sizes {
    pub fn add(&mut self, size: u64) {
        *self.0.entry(size).or_default() += 1;
    }

    /// Takes out one tensor of a size, if there is one.
    pub fn take(&mut self, size: u64) -> bool {
        self.0.get_mut(&size).filter(|count| **count > 0).map(|count| *count -= 1).is_some()
    }

    /// Raises each count to at least the other's.
    pub fn cover(&mut self, other: &Sizes) {
        for (size, count) in other.iter() {
            self.0.insert(size, count.max(self.count(size)));
        }
    }

    pub fn without(mut self, other: &Sizes) -> Self {
        self.0
            .iter_mut()
            .for_each(|(&size, count)| *count = count.saturating_sub(other.count(size)));
        self
    }

    pub fn count(&self, size: u64) -> u64 {
        self.0.get(&size).copied().unwrap_or(0)
    }

    /// Each size and its count.
    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> + Clone {
        self.0.iter().map(|(&size, &count)| (size, count))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.iter().map(|(size, count)| size * count).sum()
    }

    /// How many weight matrices one copy of the model has in its layers.
    pub fn matrices(&self) -> u64 {
        let least = self.bytes() / LIGHT / self.copies();
        let heavy = self.repeated(0).filter(|(size, count)| size * count >= least);
        heavy.map(|(_, count)| count).sum()
    }

    /// How many layers a model has, if its weights show it: each size occurs a multiple of that
    /// often. It has at least the `seen` ones.
    pub fn layer_count(&self, seen: u64) -> Option<u64> {
        let total = self.bytes() / self.copies();
        let is_heavy = |(size, count): &(u64, u64)| size * count >= total / LIGHT;
        let repeated = self.repeated(seen);
        let in_layers: u64 = repeated.clone().map(|(size, count)| size * count).sum();
        let most =
            repeated.clone().map(|(_, count)| count).min().filter(|_| in_layers >= total / 8)?;
        (seen.max(1)..=most).rev().find(|&layers| {
            // One more matrix of a size may be a pooler or a projection.
            let spare = |class| {
                if is_heavy(class) { u64::from(layers > FEWEST_ALIKE) } else { OUTSIDE_LAYERS }
            };
            let classes: Vec<_> = repeated.clone().collect();
            classes.iter().all(|class| class.1 % layers <= spare(class))
        })
    }

    /// The sizes that one copy of the model has many of.
    fn repeated(&self, least: u64) -> impl Iterator<Item = (u64, u64)> + Clone {
        let copies = self.copies();
        let each = self.iter().map(move |(size, count)| (size, count / copies));
        each.filter(move |(_, count)| *count >= least.max(FEWEST_ALIKE))
    }

    /// Two if there is a reference model or a running average beside the model. A lone model has an
    /// odd number of something, such as of its final norm.
    fn copies(&self) -> u64 {
        let has_rare = self.iter().any(|(_, count)| count <= FEWEST_ALIKE);
        if has_rare && self.iter().all(|(_, count)| count % 2 == 0) { 2 } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(classes: &[(u64, usize)]) -> Sizes {
        classes.iter().flat_map(|&(size, count)| std::iter::repeat_n(size, count)).collect()
    }

    /// The counts are those of the published architectures.
    #[test]
    fn weights_show_how_many_layers_there_are() {
        let llama = [(4096 * 4096, 128), (4096 * 11008, 96), (4096, 65), (4096 * 32000, 2)];
        let bert = [(768 * 768, 49), (768 * 3072, 24), (3072, 12), (768, 111), (768 * 30522, 1)];
        let t5 = [(768 * 768, 144), (768 * 3072, 48), (768, 62), (384, 2), (768 * 32128, 1)];
        assert_eq!(model(&llama).layer_count(5), Some(32));
        assert_eq!(model(&llama.map(|(size, count)| (size, 2 * count))).layer_count(5), Some(32));
        assert_eq!(model(&bert).layer_count(3), Some(12));
        assert_eq!(model(&t5).layer_count(9), Some(12));
        assert_eq!(model(&llama).layer_count(40), None);
    }
}
