//! Sets the defaults of a TPM, and validates it against the host's capabilities.

use anyhow::{Result, ensure};

use super::{DomainTpmModel, DomainTpmVersion};
use crate::libvirt::Host;
use crate::resources::domain::machine;
use crate::xml::Element;

pub fn set_tpm_defaults(view: &mut Element) {
    let is_x86 = machine::has_x86_arch(view);
    for tpm in view.find_all_mut("devices/tpm") {
        if !tpm.has_path("backend/@type")
            || (tpm.has_path("backend[@type=passthrough]") && !tpm.has_path("backend/device"))
        {
            tpm.set_value("backend/@type", "emulator");
        }
        if !tpm.has_path("@model") {
            let is_crb = is_x86 && tpm.get_value("backend/@version") != Some("1.2");
            tpm.set_value("@model", if is_crb { DomainTpmModel::TpmCrb } else { DomainTpmModel::TpmTis });
        }
        // libvirt's default for this model is 1.2.
        if tpm.get_value("@model") == Some("tpm-tis")
            && tpm.has_path("backend[@type=emulator]")
            && !tpm.has_path("backend/@version")
        {
            tpm.set_value("backend/@version", DomainTpmVersion::Two);
        }
    }
}

/// Fails if the host cannot provide the emulated TPM of `view`.
pub fn validate_host_support(host: &Host, view: &Element) -> Result<()> {
    let Some(tpm) = view.find_all("devices/tpm").into_iter().find(|tpm| tpm.has_path("backend[@type=emulator]")) else {
        return Ok(());
    };
    let (model, version) =
        (tpm.get_value("@model").unwrap_or_default(), tpm.get_value("backend/@version").unwrap_or("2.0"));
    ensure!(
        version != "1.2" || (model == "tpm-tis" && machine::has_x86_arch(view)),
        "tpm.version: 1.2 needs the `model` `tpm-tis` on an x86 machine; set that, or set `version` to `2.0`"
    );
    let capabilities = host.get_domain_capabilities(view)?;
    let install = "install `swtpm` and `swtpm-tools` there, or remove `tpm`";
    for (name, value, input, subject, advice) in [
        ("backendModel", "emulator", "tpm", "backend", install),
        ("model", model, "tpm.model", "model", "set another `model`"),
        ("backendVersion", version, "tpm.version", "version", "set the other `version`"),
    ] {
        ensure!(
            machine::is_supported(&capabilities, &format!("devices/tpm/enum[@name={name}]"), value),
            "{input}: {} does not support the TPM {subject} `{value}` for this machine; {advice}",
            host.uri
        );
    }
    Ok(())
}
