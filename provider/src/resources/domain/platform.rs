//! The watchdog device and the SMBIOS system information.

use anyhow::{Result, bail};
use property_schema::{PartialInputs, PropertyType, ValidationErrors};
use pulumi_provider::{Map, Path, Value};

use super::{Domain, machine};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::libvirt::versions::{IB700_NEEDS_I440FX, ITCO_WATCHDOG, Version, format_version};
use crate::xml::Element;

/// A watchdog timer, which triggers `action` if the guest starts it and then stops resetting it.
#[derive(PropertyType)]
pub struct DomainWatchdog {
    #[property(restart, keep, xml = "@model", default = "i6300esb", resets = "address")]
    model: Option<DomainWatchdogModel>,
    #[property(restart, xml = "@action", default = "reset")]
    action: Option<DomainWatchdogAction>,
}

/// The watchdog model.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainWatchdogModel {
    /// A PCI card.
    #[property(text = "i6300esb")]
    Pci,
    /// An ISA card.
    #[property(text = "ib700")]
    Isa,
    /// The watchdog built into the q35 chipset. It requires libvirt 9.1.
    Itco,
}

/// The action when the watchdog expires.
#[derive(PropertyType)]
pub enum DomainWatchdogAction {
    /// Resets the domain.
    Reset,
    /// Requests a graceful shutdown.
    Shutdown,
    /// Forces the domain off.
    Poweroff,
    /// Pauses the domain.
    Pause,
    /// Dumps the guest's memory to a file on the hypervisor.
    Dump,
    /// Injects a non-maskable interrupt (NMI).
    InjectNmi,
    /// No action.
    None,
}

/// The SMBIOS (DMI) system information, which Linux shows in `/sys/class/dmi/id`.
#[derive(PropertyType)]
pub struct DomainSmbios {
    /// The manufacturer.
    #[property(restart, xml = "system/entry[@name=manufacturer]", unset = "QEMU's")]
    manufacturer: Option<String>,
    /// The product name.
    #[property(restart, xml = "system/entry[@name=product]", unset = "QEMU's")]
    product: Option<String>,
    /// The product version.
    #[property(restart, xml = "system/entry[@name=version]", unset = "QEMU's")]
    version: Option<String>,
    /// The serial number.
    #[property(restart, xml = "system/entry[@name=serial]")]
    serial: Option<String>,
    /// The SKU number.
    #[property(restart, xml = "system/entry[@name=sku]")]
    sku: Option<String>,
    /// The product family.
    #[property(restart, xml = "system/entry[@name=family]")]
    family: Option<String>,
    /// OEM strings, such as systemd credentials. Any user of the hypervisor can read them in QEMU's command line.
    #[property(restart, xml = "oemStrings/entry")]
    oem_strings: Option<Vec<String>>,
}

fn get_watchdog_model(domain: &Domain) -> Option<DomainWatchdogModel> {
    domain.watchdog.as_ref()?.model
}

/// Removes from `view` the `itco` watchdog that libvirt added to `persistent`, unless `domain` declares that model.
/// libvirt adds it to every definition, with the action of the other watchdog or else `reset`.
pub fn remove_implicit_watchdog(view: &mut Element, persistent: &Element, domain: &Domain) {
    let is_itco = |device: &Element| device.name == "watchdog" && device.get_attribute("model") == Some("itco");
    let has_card = !persistent.find_all("devices/watchdog").into_iter().all(is_itco);
    let is_declared = get_watchdog_model(domain) == Some(DomainWatchdogModel::Itco);
    let is_implicit = |itco: &Element| has_card || (!is_declared && itco.get_attribute("action") == Some("reset"));
    view.get_or_insert("devices").remove_children(|device| is_itco(device) && is_implicit(device));
}

/// Version 1.0.0 stored the implicit watchdog as an output, which would count as a declared one.
pub fn remove_implicit_watchdog_output(inputs: &Map, outputs: &mut Map) {
    let get_text = |field| outputs.get(Domain::KEYS.watchdog)?.get_field(field)?.as_text();
    if !inputs.contains_key(Domain::KEYS.watchdog)
        && [get_text(DomainWatchdog::KEYS.model), get_text(DomainWatchdog::KEYS.action)]
            == [Some("itco"), Some("reset")]
    {
        outputs.remove(Domain::KEYS.watchdog);
    }
}

/// The reason why the machine type `family` cannot have the watchdog `model` on this `version` of libvirt.
fn find_watchdog_error(model: DomainWatchdogModel, family: &str, version: Version) -> Option<String> {
    let cause = match model {
        DomainWatchdogModel::Itco if !ITCO_WATCHDOG.contains(version) => {
            format!(
                "`itco` needs libvirt {}, and the host has {}",
                format_version(ITCO_WATCHDOG.first),
                format_version(version)
            )
        }
        DomainWatchdogModel::Itco if family != "q35" => format!("`itco` needs the `machine` `q35`, not `{family}`"),
        DomainWatchdogModel::Isa if family != "pc" && IB700_NEEDS_I440FX.contains(version) => {
            format!("`ib700` needs the `machine` `pc`, not `{family}`")
        }
        _ => return None,
    };
    Some(format!("{cause}; set `watchdog.model` to `i6300esb`"))
}

/// Rejects a watchdog that a new domain does not support.
pub fn validate_new_watchdog(host: &Host, domain: &Domain) -> Result<()> {
    let Some(model) = get_watchdog_model(domain) else { return Ok(()) };
    let family = match &domain.machine {
        Some(machine) => machine.get_alias().to_owned(),
        None => machine::get_machine_family(&machine::build_base_definition(host, domain)?),
    };
    find_watchdog_error(model, &family, host.get_daemon_version()?)
        .map_or(Ok(()), |reason| bail!("watchdog.model: {reason}"))
}

pub fn preview_create(host: &Host, domain: &PartialInputs<Domain>) -> Result<()> {
    let is_unknown = [Domain::KEYS.machine, Domain::KEYS.arch].into_iter().any(|input| domain.is_unresolved(input));
    // Another resource of this run may create the host.
    if get_watchdog_model(domain).is_none() || is_unknown || host.ensure_connected().is_err() {
        return Ok(());
    }
    validate_new_watchdog(host, domain)
}

/// Rejects an update after which the domain would not support its watchdog.
pub fn validate_update(host: &Host, update: &ResourceUpdate<Domain>, errors: &mut ValidationErrors) -> Result<()> {
    let is_known = |input| update.diff.to.get(input).is_none_or(Value::is_known);
    let inputs = [Domain::KEYS.watchdog, Domain::KEYS.machine];
    if update.desired.watchdog.is_none()
        || !inputs.into_iter().any(|input| update.diff.has_change_at(input))
        || !inputs.into_iter().all(is_known)
    {
        return Ok(());
    }
    let model = get_watchdog_model(&update.desired).or(get_watchdog_model(&update.current));
    if let Some((model, machine)) = model.zip(update.desired.machine.as_ref().or(update.current.machine.as_ref()))
        && let Some(reason) = find_watchdog_error(model, machine.get_alias(), host.get_daemon_version()?)
    {
        errors.add_error(Path::from(Domain::KEYS.watchdog).with_field(DomainWatchdog::KEYS.model), reason);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watchdog_models_depend_on_the_machine_and_the_version() {
        use DomainWatchdogModel::{Isa, Itco, Pci};
        let is_allowed =
            |model, family| [0, 1, 2, 3].map(|minor| find_watchdog_error(model, family, [9, minor, 0]).is_none());
        assert_eq!(is_allowed(Itco, "q35"), [false, true, true, true]);
        assert_eq!(is_allowed(Itco, "pc"), [false; 4]);
        assert_eq!(is_allowed(Isa, "q35"), [true, true, true, false]);
        assert_eq!(is_allowed(Isa, "pc"), [true; 4]);
        assert_eq!(is_allowed(Pci, "virt"), [true; 4]);
    }
}
