//! String types with their own syntax, such as sizes and addresses.

use std::fmt::Display;
use std::net::IpAddr;

use ipnet::IpNet;
use pulumi_provider::{Value, has_url_password};
use uuid::Uuid;

use crate::{PropertyType, Type};

/// Far above realistic values, and far below libvirt's limit of 4 MiB for a whole definition.
const MAX_TEXT_LENGTH: usize = 256 << 10;

/// A type that is represented as a string. `Display` gives its canonical form.
pub trait Scalar: Sized + Display {
    /// Describes a field of this type that has no doc comment of its own.
    const DOC: &'static str = "";
    /// In XML, the number is an element's text and the unit its `unit` attribute.
    const HAS_UNIT: bool = false;

    /// The error describes a valid value. It does not quote `text`, which may be secret.
    fn parse(text: &str) -> Result<Self, String>;

    /// Whether `current` satisfies this desired value.
    fn is_satisfied_by(&self, current: &Self) -> bool {
        self.to_string() == current.to_string()
    }

    /// The representation in libvirt's XML.
    fn to_xml(&self) -> String {
        self.to_string()
    }

    fn from_xml(text: &str) -> Option<Self> {
        Self::parse(text).ok()
    }

    /// Whether this value is secret even if the program did not mark it.
    fn is_secret(&self) -> bool {
        false
    }
}

/// A [`Scalar`] with its type erased.
pub struct ScalarSyntax {
    pub doc: &'static str,
    pub has_unit: bool,
    pub validate_text: fn(&str) -> Result<(), String>,
    pub to_xml: fn(&str) -> Option<String>,
    pub from_xml: fn(&str) -> Option<String>,
    pub is_satisfied_by: fn(&str, &str) -> bool,
    pub is_secret: fn(&str) -> bool,
}

impl<T: Scalar> PropertyType for T {
    const TYPE: Type = Type::Text(&ScalarSyntax {
        doc: T::DOC,
        has_unit: T::HAS_UNIT,
        validate_text: |text| T::parse(text).map(drop),
        to_xml: |text| T::parse(text).ok().map(|value| value.to_xml()),
        from_xml: |text| T::from_xml(text).map(|value| value.to_string()),
        is_satisfied_by: |desired, current| match (T::parse(desired), T::parse(current)) {
            (Ok(desired), Ok(current)) => desired.is_satisfied_by(&current),
            _ => false,
        },
        // A URL may be invalid because of the characters in its password.
        is_secret: |text| {
            has_url_password(text) || T::parse(text).map_or(text.contains(['@', '?']), |value| value.is_secret())
        },
    });

    fn from_value(value: &Value) -> Option<Self> {
        T::parse(value.as_text()?).ok()
    }

    fn to_value(&self) -> Value {
        Value::Text(self.to_string())
    }
}

/// One line of text. libvirt silently drops empty values and most control characters.
impl Scalar for String {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            Err("must not be empty; leave it out instead".into())
        } else if text.len() > MAX_TEXT_LENGTH {
            Err("is longer than 256 KiB; shorten it".into())
        } else if text.contains(['\n', '\t']) || !is_valid_xml_text(text) {
            Err("must be one line of text; remove the line breaks, tabs and other control characters".into())
        } else {
            Ok(text.to_owned())
        }
    }
}

impl Scalar for IpAddr {
    fn parse(text: &str) -> Result<Self, String> {
        text.trim().parse().map_err(|_| "must be an IP address such as `10.17.0.10`, with no prefix length".into())
    }
}

impl Scalar for Uuid {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
            .map_err(|_| "must be a UUID: pass the resource's `id`, or give a name in the input for names".into())
    }
}

/// The destination of a route.
impl Scalar for IpNet {
    fn parse(text: &str) -> Result<Self, String> {
        let net: IpNet = text.trim().parse().map_err(|_| "must be a subnet such as `192.168.5.0/24`")?;
        if net == net.trunc() {
            Ok(net)
        } else {
            Err(format!("has bits set beyond its prefix; write `{}`", net.trunc()))
        }
    }
}

/// Whether XML can represent `text` and libvirt preserves all of it.
pub fn is_valid_xml_text(text: &str) -> bool {
    !text.contains(|c: char| (c.is_control() && !"\n\t".contains(c)) || matches!(c, '\u{fffe}' | '\u{ffff}'))
}
