//! Names, paths and documents, validated against path traversal and injection into configuration files.

use property_schema::{Scalar, is_valid_xml_text};

use super::{define_string_newtype, define_validated_string};

pub const NUL_CHARACTER_MESSAGE: &str = "has NUL characters, as a file in UTF-16 does; save it as UTF-8";

define_validated_string!(
    /// The name of a libvirt object, which libvirt also uses as a file name.
    Name,
    |name| !name.contains('/') && ![".", ".."].contains(&name) && name.trim() == name && name.len() <= Name::MAX_LENGTH,
    "must be a plain name of at most 240 bytes, with no `/` and no space at either end"
);

impl Name {
    /// File systems allow 255 bytes, and libvirt appends suffixes such as `.xml.new`.
    const MAX_LENGTH: usize = 240;
}

define_validated_string!(
    Hostname,
    |name| {
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && !label.starts_with('-')
                && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        name.len() <= 253 && name.split('.').all(is_label)
    },
    "must be a DNS name such as `web` or `lab.test`: letters, digits and `-`, with dots between the parts"
);

define_validated_string!(
    /// The name of one of the host's network interfaces.
    InterfaceName,
    |name| name.len() <= 15 && !name.starts_with('-') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
    "must be an interface name such as `br0`: at most 15 letters, digits, `-`, `_` and `.`"
);

define_validated_string!(
    /// A name that libvirt writes without escaping, into its XML or into QEMU's options. A `<` or a quote would make
    /// the definition unparsable.
    SafeToken,
    |word| word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:+/".contains(c)),
    "may have only letters, digits, `-`, `_`, `.`, `:`, `+` and `/`"
);

define_validated_string!(
    /// A value that libvirt passes to a storage tool as a separate command-line argument.
    CommandArgument,
    |operand| !operand.starts_with('-'),
    "must not start with `-`, since the hypervisor's tools would parse it as an option"
);

define_string_newtype!(
    /// A path on the hypervisor.
    HostPath
);

impl Scalar for HostPath {
    fn parse(text: &str) -> Result<Self, String> {
        String::parse(text)?;
        if !text.starts_with('/') {
            return Err("must be an absolute path on the hypervisor, starting with `/`".into());
        }
        // libvirt also removes repeated and trailing slashes.
        let parts: Vec<_> = text.split('/').filter(|part| !part.is_empty()).collect();
        Ok(Self(format!("/{}", parts.join("/"))))
    }
}

define_string_newtype!(
    /// Multi-line text. A byte-order mark is removed and CRLF becomes LF, since they make cloud-init ignore a file and
    /// a shell script fail.
    Document
);

impl Scalar for Document {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains('\0') {
            return Err(NUL_CHARACTER_MESSAGE.into());
        }
        // A file that was converted twice has two carriage returns in each line.
        let mut lines: Vec<_> = text.trim_start_matches('\u{feff}').split("\r\n").collect();
        lines.iter_mut().rev().skip(1).for_each(|line| *line = line.trim_end_matches('\r'));
        Ok(Self(lines.join("\n")))
    }
}

define_string_newtype!(
    /// A [`Document`] with only characters that XML allows.
    XmlText
);

impl Scalar for XmlText {
    fn parse(text: &str) -> Result<Self, String> {
        let Document(text) = Document::parse(text)?;
        if !is_valid_xml_text(&text) {
            return Err("must not have control characters other than line breaks and tabs; remove them".into());
        }
        String::parse(&text.replace(['\n', '\t'], " ")).map(|_| Self(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_rejects_path_traversal() {
        for invalid in ["", "..", "a/b", "a\nb", " a", &"x".repeat(241)] {
            assert!(Name::parse(invalid).is_err(), "{invalid:?}");
        }
        assert!(Name::parse("Büro <1> & 'two'").is_ok());
    }

    #[test]
    fn hostname_rejects_dnsmasq_injection() {
        for invalid in ["a,b", "a\nport=1", "a/b", "a..b", "-a", "a b"] {
            assert!(Hostname::parse(invalid).is_err(), "{invalid:?}");
        }
    }

    #[test]
    fn bom_crlf_and_extra_slashes_are_normalized() {
        assert_eq!(&*Document::parse("\u{feff}#cloud-config\r\na: 1\r\n").unwrap(), "#cloud-config\na: 1\n");
        assert_eq!(&*HostPath::parse("/srv//images/").unwrap(), "/srv/images");
    }
}
