//! Sizes and durations.

use std::fmt::{self, Display};
use std::time::Duration;

use property_schema::Scalar;

/// A number of bytes, rounded up to whole KiB as libvirt does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(u64);

const KIB: u64 = 1024;
const PREFIXES: [&str; 5] = ["K", "M", "G", "T", "P"];

impl Size {
    /// The largest size that a numeric output, an `f64`, represents exactly.
    pub const MAX_BYTES: u64 = 1 << 53;

    pub fn from_bytes(bytes: u64) -> Self {
        Self(bytes.min(Self::MAX_BYTES).next_multiple_of(KIB))
    }

    pub fn to_bytes(self) -> u64 {
        self.0
    }
}

/// libvirt's units: `G` and `GiB` are powers of 1024, and `GB` one of 1000.
fn get_unit_multiplier(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_uppercase();
    if ["B", "BYTE", "BYTES"].contains(&unit.as_str()) {
        return Some(1);
    }
    (1..).zip(PREFIXES).find_map(|(power, prefix)| match unit.strip_prefix(prefix)? {
        "" | "IB" => Some(1024_u128.pow(power)),
        "B" => Some(1000_u128.pow(power)),
        _ => None,
    })
}

impl Scalar for Size {
    const HAS_UNIT: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let describe_syntax = || "must be a size such as `512MiB`, `1.5G` or `20 GB`".to_owned();
        let text = text.trim();
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let (integer, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u64 = format!("{integer}{fraction}").parse().map_err(|_| describe_syntax())?;
        if unit.is_empty() {
            return Err("needs a unit; write a string such as `512MiB`, `20GiB` or `10000000B`".into());
        }
        let scale = u32::try_from(fraction.len()).ok().and_then(|digit_count| 10_u128.checked_pow(digit_count));
        let (unit, scale) = get_unit_multiplier(unit.trim_start()).zip(scale).ok_or_else(describe_syntax)?;
        match u64::try_from((u128::from(digits) * unit).div_ceil(scale)) {
            Ok(bytes @ 1..=Self::MAX_BYTES) => Ok(Self::from_bytes(bytes)),
            _ => Err("must be more than zero and at most `8PiB`".into()),
        }
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = (self.0.trailing_zeros() / 10).clamp(1, 5);
        write!(f, "{}{}iB", self.0 >> (10 * power), PREFIXES[power as usize - 1])
    }
}

/// A [`Size`] that libvirt's XML stores as a number of KiB, with no unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kibibytes(pub Size);

impl Scalar for Kibibytes {
    fn parse(text: &str) -> Result<Self, String> {
        Size::parse(text).map(Self)
    }

    fn to_xml(&self) -> String {
        (self.0.to_bytes() / KIB).to_string()
    }

    fn from_xml(text: &str) -> Option<Self> {
        Self::parse(&format!("{text}KiB")).ok()
    }
}

impl Display for Kibibytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A [`Size`] that libvirt's XML stores as a number of bytes, with no unit.
#[derive(Clone, Copy)]
pub struct Bytes(Size);

impl Scalar for Bytes {
    fn parse(text: &str) -> Result<Self, String> {
        Size::parse(text).map(Self)
    }

    fn to_xml(&self) -> String {
        self.0.to_bytes().to_string()
    }

    fn from_xml(text: &str) -> Option<Self> {
        Self::parse(&format!("{text}B")).ok()
    }
}

impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A duration such as `90s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DurationValue(pub Duration);

impl Scalar for DurationValue {
    fn parse(text: &str) -> Result<Self, String> {
        const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
        match humantime::parse_duration(text.trim()) {
            // humantime parses `5M` as five months, but a user most likely means five minutes.
            Ok(duration) if duration <= YEAR && !text.contains('M') => Ok(Self(duration)),
            _ => {
                Err("must be a duration with a lower-case unit, such as `0s`, `90s` or `5m`, of at most a year".into())
            }
        }
    }
}

impl Display for DurationValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use pulumi_provider::testing::create_seeded_config;

    #[test]
    fn size_units_match_libvirt() {
        let cases = [
            ("512MiB", 512 << 20),
            ("1.5G", 3 << 29),
            ("20 GB", 20_000_000_000),
            ("10000000B", 10_000_384),
            (" 2gib ", 2 << 30),
            ("4TiB", 4 << 40),
        ];
        for (text, bytes) in cases {
            assert_eq!(Size::parse(text).map(Size::to_bytes), Ok(bytes), "{text}");
        }
        for invalid in ["", "G", "1,5G", "1.2.3G", "-1G", "0G", "9PiB", "1 parsec", "1e3M"] {
            assert!(Size::parse(invalid).is_err(), "{invalid}");
        }
        assert!(Size::parse("2048").unwrap_err().contains("needs a unit"));
    }

    #[test]
    fn duration_requires_unambiguous_unit() {
        assert_eq!(DurationValue::parse("5m"), Ok(DurationValue(Duration::from_secs(300))));
        assert_eq!(DurationValue::parse("0s"), Ok(DurationValue(Duration::ZERO)));
        for invalid in ["90", "5M", "soon", "2years"] {
            assert!(DurationValue::parse(invalid).is_err(), "{invalid}");
        }
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn size_round_trips_through_string(bytes in 1..Size::MAX_BYTES, shift in 0..40_u32) {
            let size = Size::from_bytes((bytes >> shift << shift).max(1));
            prop_assert_eq!(Size::parse(&size.to_string()), Ok(size));
        }

        #[test]
        fn size_parser_never_panics_and_rounds_to_kib(text in "[0-9.]{0,50} ?[a-zA-Zé]{0,3}") {
            prop_assert!(Size::parse(&text).map_or(true, |size| size.to_bytes() % KIB == 0));
        }
    }
}
