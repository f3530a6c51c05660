//! Sizes, times and counts, as people read and type them.

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;
pub(crate) const SECOND: u64 = 1_000_000_000;

pub(crate) fn bytes(bytes: u64) -> String {
    match bytes {
        0..KIB => format!("{bytes} B"),
        KIB..MIB => format!("{:.1} KiB", bytes as f64 / KIB as f64),
        MIB..GIB => format!("{:.1} MiB", bytes as f64 / MIB as f64),
        _ if bytes < GIB << 10 => format!("{:.2} GiB", bytes as f64 / GIB as f64),
        _ => format!("{:.2} TiB", bytes as f64 / (GIB << 10) as f64),
    }
}

pub(crate) fn duration(ns: u64) -> String {
    let seconds = ns / SECOND;
    match ns {
        0..1_000 => format!("{ns} ns"),
        1_000..1_000_000 => format!("{:.0} µs", ns as f64 / 1e3),
        1_000_000..SECOND => format!("{:.1} ms", ns as f64 / 1e6),
        _ if seconds < 120 => format!("{:.2} s", ns as f64 / 1e9),
        _ if seconds < 7200 => format!("{} min {} s", seconds / 60, seconds % 60),
        _ => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

/// With commas between thousands.
pub(crate) fn count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// A count and its noun, which takes `s` in the plural.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub(crate) fn ratio(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}

pub(crate) fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * ratio(part, whole))
}

/// A size that [`ingcap::units::parse_size`] reads, and that JSON can hold exactly.
pub(crate) fn parse_bytes(text: &str) -> Result<u64, String> {
    ingcap::units::parse_size(text)
        .filter(|size| (1..=1 << f64::MANTISSA_DIGITS).contains(size))
        .ok_or_else(|| "expected a size such as 40GiB, 512MiB or a number of bytes".to_owned())
}

/// A time that [`ingcap::units::parse_duration`] reads, in nanoseconds.
pub(crate) fn parse_duration(text: &str) -> Result<u64, String> {
    ingcap::units::parse_duration(text)
        .map(|duration| duration.as_nanos().try_into().unwrap_or(u64::MAX))
        .ok_or_else(|| "expected a time such as 90s, 5m or 1h30m".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_binary_and_decimal_units() {
        assert_eq!(parse_bytes("80GiB"), Ok(80 << 30));
        assert_eq!(parse_bytes("1.5 gb"), Ok(1_500_000_000));
        assert_eq!(parse_bytes("85017493504"), Ok(85_017_493_504));
        for wrong in ["", "GiB", "-1", "0", "12 parsecs", "1e400"] {
            assert!(parse_bytes(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn times_parse_with_and_without_units() {
        assert_eq!(parse_duration("1h30m"), Ok(5400 * SECOND));
        assert_eq!(parse_duration("2.5s"), Ok(2_500_000_000));
        assert_eq!(parse_duration("90"), Ok(90 * SECOND));
        assert!(parse_duration("-3").is_err());
    }
}
