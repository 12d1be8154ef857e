//! What a host must have to receive a guest. The preview and `doctor` share these checks.

use anyhow::{Context, Result, ensure};

use crate::libvirt::{Host, directory};
use crate::xml::Element;

pub(super) const OFFLINE_ADVICE: &str = "set `migration.live` to false";

/// Fails unless `host` has the architecture, the virtualization type and the machine type of `definition`.
pub fn require_machine_type(host: &Host, definition: &Element) -> Result<()> {
    let [arch, machine, virt_type] =
        ["os/type/@arch", "os/type/@machine", "@type"].map(|xpath| definition.get_value(xpath).unwrap_or_default());
    let capabilities = host.get_capabilities()?;
    let guests = capabilities.find_all(&format!("guest/arch[@name={arch}]"));
    let guest =
        guests.iter().find(|guest| guest.has_path(&format!("domain[@type={virt_type}]"))).with_context(|| {
            format!("{} cannot run `{arch}` guests of the type `{virt_type}`; install or enable that there", host.uri)
        })?;
    ensure!(
        guest.find_descendants("machine").any(|known| known.get_text() == machine),
        "the QEMU of {} lacks the machine type `{machine}`. Upgrade it, or set `machine` to an older type in a run \
         before the migration",
        host.uri
    );
    Ok(())
}

/// `definition` is the migratable one of a guest that runs on `source`.
pub fn require_compatible_cpu(source: &Host, destination: &Host, definition: &Element) -> Result<()> {
    let Some(cpu) = get_guest_cpu(source, definition)? else { return Ok(()) };
    ensure!(
        destination.is_cpu_compatible(definition, &cpu)?,
        "the CPU of {} lacks features that the guest uses. Set `cpu.model` to one that both hosts have, in a run before \
         the migration; or {OFFLINE_ADVICE}",
        destination.uri
    );
    Ok(())
}

/// The CPU that the destination must provide. `None` for an emulated one without a model, which every host has.
fn get_guest_cpu(source: &Host, definition: &Element) -> Result<Option<Element>> {
    let cpu = definition.find_all("cpu").pop();
    if let Some(cpu) = cpu.filter(|cpu| cpu.has_path("model")) {
        return Ok(Some(cpu.clone()));
    }
    if cpu.is_none() || definition.get_attribute("type") != Some("kvm") {
        return Ok(None);
    }
    let capabilities = source.get_domain_capabilities(definition)?;
    Ok(capabilities.find_all("cpu/mode[@name=host-model]").pop().filter(|mode| mode.has_path("model")).map(|mode| {
        let mut cpu = Element::new("cpu").with_value("@mode", "custom");
        mode.iter_children().for_each(|child| cpu.append_child(child.clone()));
        cpu
    }))
}

/// True also if libvirt cannot tell.
pub fn has_tls_certificates(host: &Host) -> Result<bool> {
    for path in ["/etc/pki/qemu/ca-cert.pem", "/etc/pki/libvirt-migrate/ca-cert.pem"] {
        if directory::check_file_exists(host, path)? != Some(false) {
            return Ok(true);
        }
    }
    Ok(false)
}
