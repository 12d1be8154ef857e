//! libvirt's XML: a document tree, and schema-driven reading and patching. It does no I/O.

mod addresses;
mod element;
mod fragment;
mod layer;
mod matching;
mod patch;
mod read;
mod text;
mod xpath;

pub use element::Element;
pub use fragment::Fragment;
pub use layer::{Layer, UnlayeredDefinition};
pub use patch::{patch_element, render_object};
pub use read::{read_map, read_object};
pub use xpath::XPath;
