//! The scalar types of inputs, each parsed from a string.

mod addresses;
mod dnsmasq;
mod quantities;
mod strings;
mod uri;

pub use addresses::{Mac, PciAddress, Subnet};
pub use dnsmasq::{BootFile, DnsmasqOption, TftpRoot, TxtValue};
pub use quantities::{Bytes, DurationValue, Kibibytes, Size};
pub use strings::{
    CommandArgument, Document, HostPath, Hostname, InterfaceName, NUL_CHARACTER_MESSAGE, Name, SafeToken, XmlText,
};
pub use uri::{HostUri, ObjectId};

/// Declares a string newtype that is validated by a predicate and is not normalized.
macro_rules! define_validated_string {
    ($(#[$doc:meta])* $name:ident, $is_valid:expr, $error_message:expr) => {
        $crate::types::define_string_newtype!($(#[$doc])* $name);

        impl property_schema::Scalar for $name {
            fn parse(text: &str) -> Result<Self, String> {
                let is_valid: fn(&str) -> bool = $is_valid;
                let line = <String as property_schema::Scalar>::parse(text)?;
                is_valid(text).then_some(Self(line)).ok_or_else(|| $error_message.to_owned())
            }
        }
    };
}

/// Declares a string newtype that implements `Deref` and `Display`.
macro_rules! define_string_newtype {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name(pub String);

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

pub(crate) use define_string_newtype;
pub(crate) use define_validated_string;
