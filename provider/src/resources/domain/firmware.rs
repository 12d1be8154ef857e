//! Firmware, NVRAM, TPM and boot order.

mod loader;
mod nvram;
mod selection;
mod tpm;

use anyhow::{Result, bail};
pub use nvram::{MAX_NVRAM_BYTES, get_nvram_path, is_generated_path, pin_nvram_path, undefine_domain_and_nvram};
use property_schema::{ChangeImpact, PartialInputs, PropertyType, ValidationErrors};
use pulumi_provider::Path;
use selection::FirmwareSelection;

use super::{Domain, machine};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::libvirt::versions::AUTOSELECTION_NEEDS_LOADER;
use crate::types::HostPath;
use crate::xml::Element;

/// The boot firmware.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainFirmware {
    /// Legacy BIOS on x86, or the machine type's default loader on other architectures.
    Bios,
    /// UEFI, which must be installed on the hypervisor. Each domain gets its own NVRAM.
    Efi,
}

/// The NVRAM, which stores the UEFI variables.
#[derive(PropertyType)]
pub struct DomainNvram {
    /// The file on the hypervisor from which the NVRAM is copied at the first start. It is never written or deleted.
    #[property(restart, keep, xml = "@template", unset = "the firmware's default template")]
    template: Option<HostPath>,
}

/// A Trusted Platform Module (TPM). An emulated TPM requires swtpm on the hypervisor. Updates preserve its state.
#[derive(PropertyType)]
pub struct DomainTpm {
    #[property(restart, keep, xml = "@model", unset = "`tpm-crb` for version 2.0 on x86, else `tpm-tis`")]
    model: Option<DomainTpmModel>,
    #[property(restart, keep, one_of = "backend", xml = "backend/@version", unset = "`2.0`")]
    version: Option<DomainTpmVersion>,
    /// The host TPM device to pass through, such as `/dev/tpm0`.
    #[property(restart, one_of = "backend", xml = "backend/device/@path", unset = "none, and the TPM is emulated")]
    #[property(resets = "backend", sets = "backend/@type=passthrough")]
    device: Option<HostPath>,
}

/// The TPM's interface.
#[derive(PropertyType)]
pub enum DomainTpmModel {
    /// For version 2.0 on x86.
    TpmCrb,
    /// For either version.
    TpmTis,
}

/// The version of an emulated TPM.
#[derive(PropertyType)]
pub enum DomainTpmVersion {
    /// Version 2.0.
    #[property(text = "2.0")]
    Two,
    /// Version 1.2.
    #[property(text = "1.2")]
    One,
}

/// A boot device type. The firmware tries the first device of that type.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainBootDevice {
    /// A disk.
    Hd,
    /// A CD-ROM drive.
    Cdrom,
    /// A network interface.
    Network,
}

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    if domain.firmware == Some(DomainFirmware::Bios) {
        for (input, _) in [
            (Domain::KEYS.secure_boot, domain.secure_boot == Some(true)),
            (Domain::KEYS.nvram, domain.nvram.as_ref().is_some_and(|nvram| nvram.template.is_some())),
        ]
        .iter()
        .filter(|(_, is_set)| *is_set)
        {
            errors.add_error(*input, "needs UEFI; set `firmware` to `efi`, or remove it");
        }
    }
    if domain.secure_boot == Some(true) && domain.machine.as_ref().is_some_and(|machine| machine.get_alias() == "pc") {
        errors.add_error(Domain::KEYS.secure_boot, "is not possible on the machine `pc`; use `q35`");
    }
    let order = domain.boot_order.as_deref();
    errors.reject_duplicates(Domain::KEYS.boot_order, order.unwrap_or_default(), Some, "kind; remove one");
    if order.is_some_and(<[_]>::is_empty) {
        errors.add_error(Domain::KEYS.boot_order, "is empty; name a kind of device, or remove it");
    }
}

/// Rejects changes that require a new NVRAM. It is initialized once, and no update discards it.
pub fn validate_update(host: &Host, update: &ResourceUpdate<Domain>, errors: &mut ValidationErrors) {
    if update.current.firmware != Some(DomainFirmware::Efi) {
        return;
    }
    if update.get_changed_input(Domain::KEYS.secure_boot) == Some(false) {
        host.context.log_warning(&format!(
            "secureBoot: some firmware, such as Debian 12's, continues to enforce the enrolled keys. If so, stop the \
             guest and run `{}`, which discards its UEFI variables and keeps its TPM state",
            host.format_virsh_command(&["start", &update.id, "--reset-nvram"])
        ));
    }
    const REQUIRES_NEW_NVRAM: &str = "takes effect only in a new NVRAM, and this machine has one";
    let changes = [
        (
            Path::from(Domain::KEYS.secure_boot),
            update.get_changed_input(Domain::KEYS.secure_boot) == Some(true),
            REQUIRES_NEW_NVRAM,
        ),
        (
            Path::from(Domain::KEYS.nvram).with_field(DomainNvram::KEYS.template),
            update.diff.has_change_at(Domain::KEYS.nvram),
            REQUIRES_NEW_NVRAM,
        ),
        // libvirt would orphan the NVRAM file, and reuse it for the next UEFI domain with this name.
        (
            Path::from(Domain::KEYS.firmware),
            update.get_changed_input(Domain::KEYS.firmware) == Some(DomainFirmware::Bios),
            "would abandon the machine's UEFI variables",
        ),
    ];
    for (path, _, cause) in changes.into_iter().filter(|(_, is_changed, _)| *is_changed) {
        let reason = format!(
            "{cause}. Undo the change, or set the option `deleteBeforeReplace` and run `pulumi up --replace {}`, which \
             keeps its disks but not its UEFI variables and TPM state",
            shell_words::quote(host.context.urn())
        );
        errors.add_error(path, reason);
    }
}

/// Rejects replacing a domain with an emulated TPM. Its state is deleted with the domain, and may have the only key to
/// the guest's encrypted disks.
pub fn validate_replacement(
    host: &Host,
    update: &ResourceUpdate<Domain>,
    definition: &Element,
    errors: &mut ValidationErrors,
) {
    for change in update
        .diff
        .iter_changes_with_impact(ChangeImpact::Replace)
        .filter(|_| definition.has_path("devices/tpm/backend[@type=emulator]"))
    {
        let reason = format!(
            "changing it would replace the machine and lose its TPM state, with any disk encryption keys in it. Undo the \
             change, or to discard that state set the option `deleteBeforeReplace` and run `pulumi up --replace {}`",
            shell_words::quote(host.context.urn())
        );
        errors.add_error(change.path.clone(), reason);
    }
}

pub const SECURE_BOOT_XPATH: &str = "os/firmware/feature[@name=secure-boot]/@enabled";
const ENROLLED_KEYS_XPATH: &str = "os/firmware/feature[@name=enrolled-keys]/@enabled";

pub fn normalize_xml(view: &mut Element) {
    let is_efi = view.get_value("os/@firmware") == Some("efi")
        || view.has_path("os/loader[@type=pflash]")
        || view.has_path("os/varstore");
    let is_secure = has_secure_loader(view) && view.get_value(ENROLLED_KEYS_XPATH) != Some("no");
    view.set_value("@firmware", if is_efi { DomainFirmware::Efi } else { DomainFirmware::Bios });
    view.set_value("@secureBoot", if is_secure { "yes" } else { "no" });
}

fn has_secure_loader(definition: &Element) -> bool {
    // The `secure` attribute means SMM, which only x86 has.
    [SECURE_BOOT_XPATH, "os/loader/@secure"].iter().any(|xpath| definition.get_value(xpath) == Some("yes"))
        || (!machine::has_x86_arch(definition)
            && definition.get_value("os/loader").is_some_and(loader::is_secure_boot_loader))
}

/// libvirt 9.2 and later record that a stock template has no keys. With a declared template, `secureBoot` selects only
/// the loader.
pub fn normalize_declared_template(view: &mut Element, previous: &Domain) {
    if previous.secure_boot == Some(true) && view.has_path("os/nvram/@template") && has_secure_loader(view) {
        view.set_value("@secureBoot", "yes");
    }
}

pub fn denormalize_xml(host: &Host, previous: &Element, view: &mut Element, desired: &Domain) -> Result<()> {
    // libvirt allows either `<os><boot>` elements or a per-device boot order, not both.
    if view.find_all("os/boot") != previous.find_all("os/boot") {
        view.get_or_insert("devices").iter_children_mut().for_each(|device| device.remove_path("boot"));
    }
    let has_nvram = previous.has_path("uuid") && previous.get_attribute("firmware") == Some("efi");
    match configure_firmware(host, previous, view, desired)? {
        Some(selection) if !has_nvram => nvram::assign_unique_nvram_path(host, view, selection.uses_varstore),
        _ => Ok(()),
    }
}

/// Writes the TPM and the firmware into `view`, and fails if the host lacks them. Returns the UEFI firmware if it
/// changes.
pub fn configure_firmware(
    host: &Host,
    previous: &Element,
    view: &mut Element,
    desired: &Domain,
) -> Result<Option<FirmwareSelection>> {
    let is_new = !previous.has_path("uuid");
    tpm::set_tpm_defaults(view);
    if (is_new || view.find_all("devices/tpm") != previous.find_all("devices/tpm"))
        && !desired.has_extra_xml("devices/emulator")
    {
        tpm::validate_host_support(host, view)?;
    }

    let [firmware, secure_boot] = ["firmware", "secureBoot"].map(|name| view.remove_attribute(name));
    let template = desired.nvram.as_ref().and_then(|nvram| nvram.template.as_ref());
    let is_efi = firmware.as_deref() == Some("efi") || desired.secure_boot == Some(true) || template.is_some();
    let is_secure = is_efi && secure_boot.as_deref() == Some("yes");
    let previous_settings =
        (previous.get_attribute("firmware") == Some("efi"), previous.get_attribute("secureBoot") == Some("yes"));
    if (is_efi, is_secure) == previous_settings && !is_new {
        return Ok(None);
    }
    ["os/@firmware", "os/firmware", "os/loader"].into_iter().for_each(|xpath| view.remove_path(xpath));
    if !is_efi {
        view.remove_path("os/nvram");
        return Ok(None);
    }
    view.get_or_insert("features/acpi");
    let uses_smm = is_secure && machine::has_x86_arch(view);
    if uses_smm {
        view.set_value("features/smm/@state", "on");
    }
    let Some(template) = template else {
        return enable_autoselection(host, view, desired, is_secure).map(Some);
    };
    match desired.extra_xml.as_ref().and_then(|fragment| fragment.0.get_value("os/loader")).map(str::trim) {
        None | Some("") => loader::set_loader(host, view, template, is_secure)?,
        Some(path) => view.set_value("os/loader", path),
    }
    for (name, value) in [("readonly", "yes"), ("type", "pflash"), ("secure", if uses_smm { "yes" } else { "no" })] {
        view.get_or_insert("os/loader").set_attribute(name, value);
    }
    Ok(Some(FirmwareSelection::default()))
}

fn enable_autoselection(
    host: &Host,
    view: &mut Element,
    desired: &Domain,
    is_secure: bool,
) -> Result<FirmwareSelection> {
    view.remove_path("os/nvram/@template");
    view.set_value("os/@firmware", "efi");
    for feature in [SECURE_BOOT_XPATH, ENROLLED_KEYS_XPATH] {
        view.set_value(feature, if is_secure { "yes" } else { "no" });
    }
    if AUTOSELECTION_NEEDS_LOADER.contains(host.get_daemon_version()?) {
        if is_secure && machine::has_x86_arch(view) {
            view.set_value("os/loader/@secure", "yes");
        } else if view.has_path("os/nvram") || desired.has_extra_xml("os/nvram") {
            view.get_or_insert("os/loader");
        }
    }
    let overrides = ["os/firmware", "os/loader", "devices/emulator", "launchSecurity"];
    let arch = view.get_value("os/type/@arch").unwrap_or_default();
    match selection::query_firmware_selection(host, view)? {
        Some(selection) => Ok(selection),
        None if overrides.iter().any(|xpath| desired.has_extra_xml(xpath)) => Ok(FirmwareSelection::default()),
        None if is_secure => bail!(
            "secureBoot: {} has no UEFI firmware for `{arch}` with Secure Boot and enrolled keys. Install one there, \
             set `nvram.template` to a variable store with keys (`virt-fw-vars` creates one), or set `secureBoot` to \
             false",
            host.uri
        ),
        None => bail!(
            "firmware: {} has no UEFI firmware for `{arch}` without Secure Boot. Install it there: `ovmf` or \
             `qemu-efi-aarch64` on Debian and Ubuntu, `edk2-ovmf` or `edk2-aarch64` elsewhere",
            host.uri
        ),
    }
}

pub fn remove_default_inputs(domain: &mut Domain) {
    domain.firmware.take_if(|firmware| *firmware == DomainFirmware::Bios);
    domain.nvram = None;
    domain.boot_order.take_if(|order| order[..] == [DomainBootDevice::Hd, DomainBootDevice::Cdrom]);
}
