//! Sizes and times as people type them, read the same way by the recorder and the analyzer.

use std::time::Duration;

/// Reads `80GiB`, `80Gi`, `1.5 GB`, `512M` or plain bytes, in any case. Only a unit such as `GB` is
/// a power of ten.
///
/// ```
/// assert_eq!(ingcap::units::parse_size("1.5 KiB"), Some(1536));
/// ```
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let prefixed = ["k", "m", "g", "t"].iter().zip(1..).find_map(|(prefix, power)| {
        match unit.strip_prefix(prefix)? {
            "" | "i" | "ib" => Some(1024u64.pow(power)),
            "b" => Some(1000u64.pow(power)),
            _ => None,
        }
    });
    let scale = prefixed.or(matches!(unit.as_str(), "" | "b").then_some(1))?;
    let bytes = number.trim().parse::<f64>().ok()? * scale as f64;
    (bytes >= 0.0).then_some(bytes as u64)
}

/// Reads `300s`, `5m`, `1h30m` or plain seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        for text in ["80GiB", "80Gi", "80G", "80 gib ", "81920MiB", "85899345920", "85899345920B"] {
            assert_eq!(parse_size(text), Some(80 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5 gb"), Some(1_500_000_000));
        assert_eq!(parse_size("2Ti"), Some(2 << 40));
        for wrong in ["", "GiB", "-1GiB", "3 parsecs", "nan", "inf", "1e400", "4ib"] {
            assert_eq!(parse_size(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn times_take_units_or_seconds() {
        let seconds = |text| parse_duration(text).map(|time| time.as_secs_f64());
        assert_eq!(["1h30m", "2.5s", " 90"].map(seconds), [5400.0, 2.5, 90.0].map(Some));
        assert_eq!(["-3", "", "soon", "inf"].map(seconds), [None; 4]);
    }
}
