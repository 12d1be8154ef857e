//! Strings that libvirt copies into dnsmasq's configuration without escaping.

use property_schema::Scalar;

use super::{define_string_newtype, define_validated_string};

/// dnsmasq reads 1024 bytes at a time, and would parse the rest of a longer line as a new line.
const MAX_LENGTH: usize = 700;

fn is_safe_unquoted(text: &str) -> bool {
    text.len() <= MAX_LENGTH && !text.contains(|c: char| c.is_whitespace() || ",\"\\#".contains(c))
}

define_validated_string!(
    /// A file name or a URL.
    BootFile,
    is_safe_unquoted,
    "must have at most 700 bytes, and no spaces, commas, quotes, backslashes or `#`, which dnsmasq would interpret"
);

define_validated_string!(
    TftpRoot,
    |path| path.starts_with('/') && is_safe_unquoted(path),
    "must be an absolute path of at most 700 bytes, with no spaces, commas, quotes, backslashes or `#`"
);

define_validated_string!(
    /// One line of the configuration.
    DnsmasqOption,
    |option| option.len() <= MAX_LENGTH && option.starts_with(|c: char| c.is_ascii_alphabetic() || c == '#'),
    "must be a line of at most 700 bytes as in dnsmasq.conf, such as `dhcp-option=42,10.0.0.1`, with nothing in front, not even `--`"
);

define_string_newtype!(
    /// The text of a TXT record.
    TxtValue
);

impl Scalar for TxtValue {
    fn parse(text: &str) -> Result<Self, String> {
        let value = Self(String::parse(text)?);
        match value.to_xml().len() {
            ..=MAX_LENGTH => Ok(value),
            _ => Err(format!("is too long for dnsmasq; keep it within {MAX_LENGTH} bytes")),
        }
    }

    fn to_xml(&self) -> String {
        match is_safe_unquoted(self) {
            true => self.to_string(),
            false => format!("\"{}\"", self.replace('\\', "\\\\").replace('"', "\\\"")),
        }
    }

    fn from_xml(text: &str) -> Option<Self> {
        // For these two escapes, dnsmasq's quoting is JSON's.
        Self::parse(&serde_json::from_str::<String>(text).unwrap_or_else(|_| text.to_owned())).ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use pulumi_provider::testing::create_seeded_config;

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn txt_value_round_trips_through_xml(text in r#"[a1é ,"\\#=]{1,12}"#) {
            let value = TxtValue::parse(&text).unwrap();
            prop_assert_eq!(TxtValue::from_xml(&value.to_xml()), Some(value));
        }
    }
}
