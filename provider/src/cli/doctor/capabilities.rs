//! Checks the host's capabilities: KVM, firmware, TPM and security driver.

use anyhow::Result;

use super::report::Report;
use crate::libvirt::Host;
use crate::xml::Element;

pub fn check_kvm(host: &Host, report: &mut Report) -> Result<()> {
    if host.has_kvm()? {
        report.add_success("guests run with hardware virtualisation");
    } else {
        report.add_warning(
            "not available, so guests are emulated and many times slower",
            "Turn on VT-x or AMD-V in the hypervisor's firmware, or nested virtualisation if it is a VM itself.\n\
             `virt-host-validate qemu` there tells what is missing",
        );
    }
    Ok(())
}

pub fn check_firmware(host: &Host, report: &mut Report) -> Result<()> {
    const INSTALL_ADVICE: &str = "Install it on the hypervisor: `ovmf` or `qemu-efi-aarch64` on Debian and Ubuntu, \
        `edk2-ovmf` or `edk2-aarch64` on Fedora and RHEL";
    let capabilities = get_native_capabilities(host)?;
    if !has_enum_value(&capabilities, "os/enum[@name=firmware]", "efi") {
        report.add_warning("there is no UEFI firmware, which `firmware: efi` and Windows need", INSTALL_ADVICE);
    } else if has_enum_value(&capabilities, "os/loader/enum[@name=secure]", "yes") {
        report.add_success("UEFI, with Secure Boot");
    } else if capabilities.get_value("arch") == Some("x86_64") {
        report.add_warning(
            "there is no UEFI firmware with Secure Boot, which `secureBoot` and Windows need",
            INSTALL_ADVICE,
        );
    } else {
        report.add_success("UEFI");
    }
    Ok(())
}

pub fn check_tpm(host: &Host, report: &mut Report) -> Result<()> {
    let capabilities = get_native_capabilities(host)?;
    if has_enum_value(&capabilities, "devices/tpm/enum[@name=backendModel]", "emulator") {
        report.add_success("it can be emulated");
    // Older daemons do not report TPM support.
    } else if capabilities.has_path("devices/tpm") {
        report.add_warning(
            "it cannot be emulated, which `tpm` and Windows need",
            "Install `swtpm` and `swtpm-tools` on the hypervisor",
        );
    }
    Ok(())
}

/// Confinement is not a problem, but it is the most likely cause when QEMU is denied access to a file.
pub fn check_security_driver(host: &Host, report: &mut Report) -> Result<()> {
    let capabilities = host.get_capabilities()?;
    let has_security_model =
        |model| capabilities.find_all("host/secmodel/model").iter().any(|element| element.get_text() == model);
    report.add_success(if has_security_model("selinux") {
        "SELinux confines guests; if one is denied access to a file, see `ausearch -m avc` on the hypervisor"
    } else if has_security_model("apparmor") {
        "AppArmor confines guests; if one is denied access to a file, see `journalctl -k -g DENIED` on the hypervisor"
    } else {
        "neither AppArmor nor SELinux confines guests"
    });
    Ok(())
}

/// The domain capabilities for the host's native architecture.
fn get_native_capabilities(host: &Host) -> Result<Element> {
    let mut domain = Element::new("domain");
    match host.get_capabilities()?.get_value("host/cpu/arch") {
        Some("x86_64") => domain.set_value("os/type/@machine", "q35"),
        Some("aarch64") => domain.set_value("os/type/@machine", "virt"),
        _ => {}
    }
    host.get_domain_capabilities(&domain)
}

fn has_enum_value(capabilities: &Element, enum_path: &str, value: &str) -> bool {
    capabilities.find_all(&format!("{enum_path}/value")).iter().any(|element| element.get_text() == value)
}
