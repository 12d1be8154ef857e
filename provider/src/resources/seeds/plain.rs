//! Seeds that consist of one plain file, which QEMU passes to the guest unmodified.

use anyhow::{Context, Result, ensure};
use property_schema::{PartialInputs, PropertyObject, PropertyType, Scalar, ValidationErrors};
use pulumi_provider::{Map, Value};

use super::{Ignition, MAX_DOCUMENT_BYTES, Seed, get_text_property};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::{Host, ObjectHandle, PoolHandle};
use crate::storage::lookup::ResolvedVolume;
use crate::types::Document;

/// All plain-file seeds have the property keys of `Ignition`.
const CONTENT_KEY: &str = Ignition::KEYS.content;

/// A seed type whose only document is `content`. The constants are those of [`Seed`].
pub trait PlainFileSeed: PropertyObject + 'static {
    type Content: Scalar;
    const KIND: &'static str;
    const NAME_SUFFIX: &'static str;
    const WARNING: &'static str;
}

/// Parses a [`Document`] and ends it with exactly one newline, which strips the padding.
pub fn normalize_document(text: &str) -> Result<String, String> {
    let Document(text) = Document::parse(text)?;
    if text.trim().is_empty() {
        return Err("must not be empty; remove the resource instead".into());
    }
    Ok(format!("{}\n", text.trim_end_matches('\n')))
}

impl<P: PlainFileSeed> Seed for P {
    const KIND: &'static str = <P as PlainFileSeed>::KIND;
    const NAME_SUFFIX: &'static str = <P as PlainFileSeed>::NAME_SUFFIX;
    const DOCUMENT_INPUTS: &'static [&'static str] = &[CONTENT_KEY];
    const FORMAT_DESCRIPTION: &'static str = <P as PlainFileSeed>::KIND;
    // QEMU reads the file once, and keeps it through the guest's reboots.
    const LIVE_CHANGE_REASON: &'static str = "guests get it when they are next stopped and started, not at a reboot";

    /// Pads the content to `min_length` with newlines, which are insignificant at the end of JSON or of a script.
    fn build_image(_: &str, documents: &Map, min_length: usize) -> Result<Vec<u8>> {
        let content =
            documents.get(CONTENT_KEY).and_then(Value::as_text).context("its content is lost; set `content`")?;
        let mut bytes = content.as_bytes().to_vec();
        bytes.resize(bytes.len().max(min_length), b'\n');
        Ok(bytes)
    }

    fn parse_image(host: &Host, volume: &ResolvedVolume) -> Result<Option<(u64, Map)>> {
        let length = volume.get_capacity("raw");
        if volume.definition.get_value("@type") != Some("file") || !(1..=MAX_DOCUMENT_BYTES as u64).contains(&length) {
            return Ok(None);
        }
        let text = String::from_utf8(volume.handle.download_header(host, length)?).ok();
        let content = text.and_then(|text| P::Content::parse(&text).ok());
        Ok(content.map(|content| (length, Map::from([(CONTENT_KEY.to_owned(), content.to_value())]))))
    }

    fn get_update_warning(_: &ResourceUpdate<Self>) -> Option<&'static str> {
        Some(P::WARNING)
    }

    fn validate_create_inputs(seed: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        if get_text_property(&**seed, Ignition::KEYS.name).contains(',') {
            errors.add_error(
                Ignition::KEYS.name,
                "has a comma, which libvirt cannot pass to QEMU for this file; remove the comma",
            );
        }
        if !seed.to_map().contains_key(CONTENT_KEY) && !seed.is_unresolved(CONTENT_KEY) {
            errors.add_error(
                CONTENT_KEY,
                format!("is required; set it to the text of the {}", <P as PlainFileSeed>::KIND),
            );
        }
    }

    /// A block volume is larger than its content, and QEMU cannot load a network volume into fw_cfg.
    fn validate_pool(pool: &PoolHandle) -> Result<()> {
        let is_file_based = pool.is_file_based()?;
        let name = pool.get_name()?;
        ensure!(is_file_based, "the pool `{name}` is not file-based; set `pool` to one of type `dir`, `fs` or `netfs`");
        Ok(())
    }
}
