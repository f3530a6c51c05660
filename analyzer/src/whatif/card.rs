//! Another card, as people name it: by model, by the size that it is sold as, or exactly.

use crate::timeline::History;
use crate::units::{GIB, MIB, parse_bytes};
use std::str::FromStr;

/// A bare number under this is more likely a count of GB or MiB than of bytes.
const LEAST_BARE_BYTES: u64 = MIB;
/// No card that we know loses more than this share of its nominal size to ECC and firmware.
const MOST_LOST: f64 = 0.1;

/// A model, the GB that it is sold as, and the total in GiB that CUDA reports for it. The totals
/// differ by some tenths of a GiB between drivers, and these are from the low end. A name alone
/// means its first row.
const CARDS: &[(&str, u64, f64)] = &[
    ("T4", 16, 14.56),
    ("V100", 16, 15.77),
    ("V100", 32, 31.73),
    ("L4", 24, 21.95),
    ("A10", 24, 21.98),
    ("A10G", 24, 21.98),
    ("A30", 24, 23.49),
    ("A40", 48, 44.34),
    ("L40", 48, 44.31),
    ("L40S", 48, 44.31),
    ("A100", 40, 39.38),
    ("A100", 80, 79.14),
    ("A800", 80, 79.14),
    ("H100", 80, 79.10),
    ("H100 NVL", 94, 93.00),
    ("H800", 80, 79.10),
    ("H20", 96, 94.99),
    ("H200", 141, 139.72),
    ("B200", 180, 178.35),
    ("RTX 2080 Ti", 11, 10.57),
    ("RTX 3060", 12, 11.63),
    ("RTX 3090", 24, 23.56),
    ("RTX 4080", 16, 15.56),
    ("RTX 4090", 24, 23.52),
    ("RTX 5090", 32, 31.35),
    ("RTX A4000", 16, 15.61),
    ("RTX A5000", 24, 23.55),
    ("RTX A6000", 48, 47.40),
];

/// Words in a GPU's name that say nothing of its memory.
const FILLERS: &[&str] =
    &["NVIDIA", "GEFORCE", "TESLA", "RTX", "SXM", "SXM2", "SXM4", "SXM5", "PCIE", "HBM3"];

/// A value of `--capacity`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Capacity {
    Exact(u64),
    /// Whichever card is sold as this many GB.
    SoldAs(u64),
    Model {
        name: &'static str,
        sold_as: u64,
    },
}

/// What a [`Capacity`] was taken to mean.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Card {
    /// The total that CUDA would report.
    pub bytes: u64,
    pub basis: CardBasis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CardBasis {
    Given,
    /// The name describes the card that the job ran on.
    Recorded,
    Model {
        name: &'static str,
        sold_as: u64,
    },
    /// The smallest of the cards that are sold as this size.
    Smallest {
        name: &'static str,
        sold_as: u64,
    },
}

impl Capacity {
    /// A name that describes the card on which `allocator` ran means that very card.
    pub fn card(self, allocator: &History) -> Card {
        self.card_beside(allocator.total, allocator.gpu.as_ref().map_or("", |gpu| &gpu.name))
    }

    fn card_beside(self, own_total: Option<u64>, own_name: &str) -> Card {
        let (model, sold_as) = match self {
            Self::Exact(bytes) => return Card { bytes, basis: CardBasis::Given },
            Self::SoldAs(sold_as) => (None, sold_as),
            Self::Model { name, sold_as } => (Some(name), sold_as),
        };
        let nominal = (sold_as * GIB) as f64;
        let is_that_size =
            |total: &u64| (nominal * (1.0 - MOST_LOST)..=nominal).contains(&(*total as f64));
        let is_that_model = model.is_none_or(|name| split(name).0 == split(own_name).0);
        if let Some(bytes) = own_total.filter(is_that_size).filter(|_| is_that_model) {
            return Card { bytes, basis: CardBasis::Recorded };
        }
        let named =
            |card: &&(&str, u64, f64)| card.1 == sold_as && model.is_none_or(|name| name == card.0);
        match CARDS.iter().filter(named).min_by(|a, b| a.2.total_cmp(&b.2)) {
            Some(&(name, _, gib)) => Card {
                bytes: (gib * GIB as f64) as u64,
                basis: match model {
                    Some(_) => CardBasis::Model { name, sold_as },
                    None => CardBasis::Smallest { name, sold_as },
                },
            },
            None => Card { bytes: sold_as * 1_000_000_000, basis: CardBasis::Given },
        }
    }
}

impl FromStr for Capacity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (model, size) = split(text);
        let mut models = CARDS.iter().filter(|card| split(card.0).0 == model).peekable();
        if let Some(&&(name, ..)) = models.peek() {
            let sizes: Vec<u64> = models.map(|card| card.1).collect();
            let sold_as = size.unwrap_or(sizes[0]);
            if sizes.contains(&sold_as) {
                return Ok(Self::Model { name, sold_as });
            }
            let sizes: Vec<_> = sizes.iter().map(|size| format!("{size}GB")).collect();
            return Err(format!("the {name} is known with {}", sizes.join(" or ")));
        }
        if text.parse::<f64>().is_ok_and(|bare| bare > 0.0 && bare < LEAST_BARE_BYTES as f64) {
            return Err(format!(
                "{text} of what? Write {text}GB for the card sold as that size, or {text}GiB or {text}MiB for an exact size"
            ));
        }
        let gb = text.to_ascii_uppercase().strip_suffix("GB").and_then(|gb| gb.trim().parse().ok());
        if let Some(gb) = gb.filter(|gb| CARDS.iter().any(|card| card.1 == *gb)) {
            return Ok(Self::SoldAs(gb));
        }
        // Kubernetes writes 80Gi.
        let size = if text.ends_with(['i', 'I']) { format!("{text}B") } else { text.to_owned() };
        parse_bytes(&size).map(Self::Exact).map_err(|_| {
            let mut names: Vec<_> = CARDS.iter().map(|card| card.0).collect();
            names.dedup();
            format!("expected a size such as 80GB or 40GiB, or one of {}", names.join(", "))
        })
    }
}

/// The model and the size in a name such as `NVIDIA A100-SXM4-80GB`.
fn split(name: &str) -> (String, Option<u64>) {
    let name = name.to_ascii_uppercase().replace(" GB", "GB");
    let (mut model, mut size) = (String::new(), None);
    for word in name.split([' ', '-', '_', ':']).filter(|word| !FILLERS.contains(word)) {
        let digits = word.strip_suffix("GB").or(word.strip_suffix('G'));
        match digits.and_then(|digits| digits.parse().ok()) {
            Some(gb) => size = Some(gb),
            None => model += word.strip_prefix("RTX").unwrap_or(word),
        }
    }
    (model, size)
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: u64 = 85_017_493_504;

    fn card(text: &str) -> Card {
        text.parse::<Capacity>().unwrap().card_beside(Some(H100), "NVIDIA H100 80GB HBM3")
    }

    #[test]
    fn a_name_for_the_recorded_card_means_that_card() {
        for text in ["80GB", "80 gb", "H100", "h100-80gb", "NVIDIA H100 80GB HBM3"] {
            assert_eq!(card(text), Card { bytes: H100, basis: CardBasis::Recorded }, "{text}");
        }
    }

    #[test]
    fn other_cards_have_a_little_less_than_their_name_says() {
        for (text, gb) in [("A100-SXM4-80GB", 80), ("a100", 40), ("4090", 24), ("rtx3090", 24)] {
            assert!(matches!(card(text).basis, CardBasis::Model { sold_as, .. } if sold_as == gb));
        }
        assert_eq!(card("24GB").basis, CardBasis::Smallest { name: "L4", sold_as: 24 });
        for &(name, gb, gib) in CARDS {
            assert!(gib < gb as f64 && gib > gb as f64 * (1.0 - MOST_LOST), "{name}");
            assert!(format!("{name} {gb}GB").parse::<Capacity>().is_ok(), "{name}");
        }
    }

    #[test]
    fn exact_sizes_are_taken_as_given() {
        let sizes = ["80Gi", "80GiB", "80G", "1.5GB", "85017493504"].map(|text| card(text).bytes);
        assert_eq!(sizes, [80 * GIB, 80 * GIB, 80 * GIB, 1_500_000_000, H100]);
    }

    #[test]
    fn what_is_unclear_is_asked_about() {
        let error = |text: &str| text.parse::<Capacity>().unwrap_err();
        assert!(error("80").starts_with("80 of what? Write 80GB"));
        assert_eq!(error("A100-60GB"), "the A100 is known with 40GB or 80GB");
        assert!(error("Z9000").contains("H100") && error("").contains("80GB"));
    }
}
