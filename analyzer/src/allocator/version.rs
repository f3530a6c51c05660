//! PyTorch releases, which differ in small ways in how they allocate.

use std::fmt;

/// A PyTorch release. Patch releases have not changed the allocator's policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    /// The oldest release that the simulator was checked against.
    pub const OLDEST: Self = Self::v2(4);
    /// The newest release that the simulator was checked against.
    pub const NEWEST: Self = Self::v2(16);

    /// Release `2.minor`.
    pub const fn v2(minor: u32) -> Self {
        Self { major: 2, minor }
    }

    /// Reads `torch.__version__`, such as `2.11.0+cu130` or `2.6.0a0+git1234`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.trim().split(|c: char| !c.is_ascii_digit());
        Some(Self { major: numbers.next()?.parse().ok()?, minor: numbers.next()?.parse().ok()? })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_parse_and_compare_as_numbers() {
        assert_eq!(Version::parse("2.11.0+cu130"), Some(Version::v2(11)));
        assert!(Version::parse("2.9.1") < Version::parse("2.10.0a0+git12"));
        assert_eq!(Version::parse(""), None);
    }
}
