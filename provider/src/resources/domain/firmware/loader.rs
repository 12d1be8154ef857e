//! Chooses the UEFI loader for a given NVRAM template. libvirt's autoselection cannot: it ignores a
//! template before 9.2, and later knows only those in its firmware descriptors.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use crate::libvirt::directory::ListingResult;
use crate::libvirt::{Host, directory};
use crate::resources::domain::machine;
use crate::types::Size;
use crate::xml::Element;

/// Substrings that distributions use in the file name of a Secure Boot loader.
const SECURE_BOOT_TAGS: [&str; 5] = [".secboot", ".ms.", "-ms-", "-smm-", "-secure-"];
/// Substrings that mark the 4 MiB build. The 2 MiB build is in the same directory, often without a descriptor.
const SIZE_TAGS: [&str; 3] = ["_4M", ".4m", "-4m"];
/// The size of the 2 MiB build's template.
const SMALL_TEMPLATE_BYTES: u64 = 128 << 10;

#[derive(Clone, Copy)]
struct FlashImage {
    capacity: u64,
    is_qcow2: bool,
}

impl FlashImage {
    /// The NVRAM address is compiled into OVMF, and the sizes of the two images sum to a multiple of 1 MiB.
    fn is_compatible(self, variables: Self, is_x86: bool) -> bool {
        self.is_qcow2 == variables.is_qcow2 && (!is_x86 || (self.capacity + variables.capacity).is_multiple_of(1 << 20))
    }
}

pub fn is_secure_boot_loader(loader_path: &str) -> bool {
    SECURE_BOOT_TAGS.iter().any(|tag| split_path(loader_path).1.contains(tag))
}

/// Sets `os/loader` in `view` to the firmware that can use the file at `template_path`.
pub fn set_loader(host: &Host, view: &mut Element, template_path: &str, is_secure: bool) -> Result<()> {
    let capabilities = host.get_domain_capabilities(view)?;
    let advertised = capabilities.find_all("os/loader/value").into_iter().map(Element::get_text);
    let advertised: Vec<_> = advertised.filter(|path| is_secure_boot_loader(path) == is_secure).collect();
    let qualifier = if is_secure { "with Secure Boot" } else { "without Secure Boot" };
    let default_loader = advertised.first().with_context(|| {
        format!("{} has no UEFI firmware {qualifier}; install OVMF there, or set `os/loader` in `extraXml`", host.uri)
    })?;

    let mut images = ImageCache::default();
    let Some(variables) = images.find_image(host, template_path)? else {
        host.context.log_warning(&format!(
            "cannot read `{template_path}` on {}, so it is assumed to belong to the loader `{default_loader}`",
            host.uri
        ));
        view.set_value("os/loader", default_loader);
        return Ok(());
    };
    for path in list_loader_candidates(&advertised) {
        let is_compatible = |loader: FlashImage| loader.is_compatible(variables, machine::has_x86_arch(view));
        if images.find_image(host, &path)?.is_some_and(is_compatible) {
            view.set_value("os/loader", path);
            // Debian's 2 MiB build with SMM hangs at boot if S3 (suspend to RAM) is enabled.
            if is_secure && variables.capacity == SMALL_TEMPLATE_BYTES && !view.has_path("pm/suspend-to-mem") {
                view.set_value("pm/suspend-to-mem/@enabled", "no");
            }
            if variables.is_qcow2 {
                ["os/loader/@format", "os/nvram/@format"].into_iter().for_each(|xpath| view.set_value(xpath, "qcow2"));
            }
            return Ok(());
        }
    }
    bail!(
        "nvram.template: `{template_path}` ({}, {}) matches no UEFI firmware {qualifier} on {}. Use a copy of the \
         template that is installed beside `{default_loader}`, or set `os/loader` in `extraXml` to the loader that it \
         was built with",
        if variables.is_qcow2 { "qcow2" } else { "raw" },
        Size::from_bytes(variables.capacity),
        host.uri
    )
}

/// The `advertised` loaders in libvirt's order of preference, and then their 2 MiB builds.
fn list_loader_candidates(advertised: &[&str]) -> Vec<String> {
    let smaller_builds = advertised.iter().filter_map(|path| {
        let (directory, name) = split_path(path);
        let tag = SIZE_TAGS.iter().find(|tag| name.contains(**tag))?;
        Some(format!("{directory}/{}", name.replace(tag, "")))
    });
    advertised.iter().map(|path| path.to_string()).chain(smaller_builds).collect()
}

fn split_path(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The files of each directory that has been listed, by name.
#[derive(Default)]
struct ImageCache(HashMap<String, HashMap<String, FlashImage>>);

impl ImageCache {
    /// `None` if the file does not exist, or libvirt cannot list its directory.
    fn find_image(&mut self, host: &Host, path: &str) -> Result<Option<FlashImage>> {
        let (parent, name) = split_path(path);
        if !self.0.contains_key(parent) && directory::is_listable(parent) {
            let parse_volume = |volume: &Element| {
                let capacity = volume.get_value("capacity").and_then(|bytes| bytes.parse().ok()).unwrap_or_default();
                let is_qcow2 = volume.get_value("target/format/@type") == Some("qcow2");
                (volume.get_value("name").unwrap_or_default().to_owned(), FlashImage { capacity, is_qcow2 })
            };
            let files = match directory::list_files(host, parent, parse_volume)? {
                ListingResult::Found(files) => files.into_iter().collect(),
                ListingResult::NotFound | ListingResult::AccessDenied => HashMap::new(),
            };
            self.0.insert(parent.to_owned(), files);
        }
        Ok(self.0.get(parent).and_then(|files| files.get(name)).copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secure_boot_is_detected_from_the_file_name() {
        let secure = ["/a/OVMF_CODE_4M.ms.fd", "/a/OVMF_CODE.secboot.4m.fd", "/a/edk2-x86_64-secure-code.fd"];
        assert_eq!(secure.map(is_secure_boot_loader), [true; 3]);
        let plain = ["/a/OVMF_CODE_4M.qcow2", "/a/AAVMF_CODE.no-secboot.fd", "/a.secboot/OVMF_CODE.fd"];
        assert_eq!(plain.map(is_secure_boot_loader), [false; 3]);
    }

    #[test]
    fn candidates_end_with_the_2_mib_builds() {
        let advertised = ["/a_4M/OVMF_CODE_4M.ms.fd", "/b/OVMF_CODE.secboot.4m.fd", "/c/OVMF_CODE.fd"];
        assert_eq!(list_loader_candidates(&advertised)[3..], ["/a_4M/OVMF_CODE.ms.fd", "/b/OVMF_CODE.secboot.fd"]);
    }
}
