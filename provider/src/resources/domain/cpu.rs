//! The guest's CPU configuration and memory backing.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use property_schema::{Int, PartialInputs, PropertyType, Scalar, ValidationErrors};
use pulumi_provider::Path;

use super::Domain;
use super::machine::DomainType;
use crate::types::{Kibibytes, SafeToken};
use crate::xml::Element;

/// The guest's CPU configuration.
#[derive(PropertyType)]
pub struct DomainCpu {
    #[property(
        restart,
        keep,
        xml = "cpu/@mode",
        unset = "`custom` with `model`, else every feature that the hypervisor supports"
    )]
    #[property(resets = "cpu/model", resets = "cpu/vendor", resets = "cpu/@match", resets = "cpu/@check")]
    #[property(resets = "cpu/@migratable")]
    mode: Option<DomainCpuMode>,
    /// A model from `virsh cpu-models`, such as `EPYC`.
    #[property(
        restart,
        xml = "cpu/model",
        sets = "cpu/@mode=custom",
        resets = "cpu/vendor",
        resets = "cpu/@migratable"
    )]
    model: Option<SafeToken>,
    /// The vCPU topology. The product of sockets, cores and threads is `maxVcpu`.
    #[property(restart, anchor, xml = "cpu/topology", unset = "one socket per vCPU")]
    pub topology: Option<DomainCpuTopology>,
    /// CPU features to add to or remove from the model.
    #[property(restart, xml = "cpu/feature")]
    features: Option<Vec<DomainCpuFeature>>,
    /// Pins vCPUs to host CPUs.
    #[property(restart, xml = "cputune/vcpupin", unset = "no pinning")]
    pinning: Option<Vec<DomainCpuPin>>,
}

/// How the CPU model is selected.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainCpuMode {
    /// The host CPU, unmodified. It requires KVM.
    HostPassthrough,
    /// The named model closest to the host CPU, which allows migration to similar hosts.
    HostModel,
    /// Every feature that KVM or the emulator supports.
    Maximum,
    /// The model named in `model`.
    Custom,
}

/// The vCPU topology.
#[derive(PropertyType)]
pub struct DomainCpuTopology {
    /// The number of sockets.
    #[property(restart, xml = "@sockets", default = "1")]
    sockets: Int<1, 4096>,
    /// The number of cores per socket.
    #[property(restart, xml = "@cores", default = "1")]
    cores: Int<1, 4096>,
    /// The number of threads per core.
    #[property(restart, xml = "@threads", default = "1")]
    threads: Int<1, 64>,
}

/// A CPU feature flag.
#[derive(PropertyType)]
pub struct DomainCpuFeature {
    /// The feature name, such as `vmx`.
    #[property(restart, key, xml = "@name")]
    name: SafeToken,
    #[property(restart, xml = "@policy", default = "require")]
    policy: Option<DomainCpuFeaturePolicy>,
}

/// Whether a CPU feature is exposed to the guest.
#[derive(PropertyType)]
pub enum DomainCpuFeaturePolicy {
    /// Enabled. The domain fails to start if the host lacks the feature.
    Require,
    /// Disabled.
    Disable,
    /// Enabled if the host has the feature.
    Optional,
    /// Reported to the guest even if the host lacks the feature.
    Force,
    /// The domain fails to start if the host has the feature.
    Forbid,
}

/// Pins one vCPU to a set of host CPUs.
#[derive(PropertyType)]
pub struct DomainCpuPin {
    /// The zero-based vCPU index.
    #[property(restart, key, xml = "@vcpu")]
    vcpu: Int<0, 4095>,
    /// The host CPUs, such as `0-3,^2,8`.
    #[property(restart, xml = "@cpuset")]
    cpus: CpuSet,
}

/// The host memory that backs the guest's memory.
#[derive(PropertyType)]
pub struct DomainMemoryBacking {
    /// Whether to use huge pages, which must be reserved on the hypervisor.
    #[property(restart, xml = "hugepages?", unset = "false")]
    huge_pages: Option<bool>,
    /// The huge page size, such as `1GiB`.
    #[property(restart, anchor, xml = "hugepages/page/@size", unset = "the hypervisor's default")]
    page_size: Option<Kibibytes>,
    /// Whether the memory is locked, so that it is never swapped out.
    #[property(restart, xml = "locked?", unset = "false")]
    locked: Option<bool>,
    /// Whether the memory is shared, so that helper processes such as virtiofsd can map it.
    #[property(
        restart,
        anchor,
        xml = "access/@mode=shared|private",
        implied = "false",
        unset = "true only for virtiofs"
    )]
    pub shared: Option<bool>,
}

pub struct CpuSet(BTreeSet<u16>);

impl Scalar for CpuSet {
    fn parse(text: &str) -> Result<Self, String> {
        let mut cpus = BTreeSet::new();
        let apply_part = |part: &str| {
            match part.strip_prefix('^') {
                Some(cpu) => drop(cpus.remove(&cpu.parse().ok()?)),
                None => {
                    let (first, last) = part.split_once('-').unwrap_or((part, part));
                    cpus.extend(
                        Some(first.parse::<u16>().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())?,
                    );
                }
            }
            Some(())
        };
        match text.split(',').map(str::trim).try_for_each(apply_part) {
            Some(()) if !cpus.is_empty() => Ok(Self(cpus)),
            _ => Err("must be a set of host CPUs such as `2`, `0-3` or `0-7,^4`".into()),
        }
    }
}

impl Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cpus: Vec<_> = self.0.iter().collect();
        let ranges = cpus.chunk_by(|a, b| **a + 1 == **b).map(|range| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        });
        f.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    if let Some(backing) = &domain.memory_backing
        && backing.page_size.is_some()
        && backing.huge_pages != Some(true)
        && !domain
            .is_unresolved(Path::from(Domain::KEYS.memory_backing).with_field(DomainMemoryBacking::KEYS.huge_pages))
    {
        errors.add_error(
            Path::from(Domain::KEYS.memory_backing).with_field(DomainMemoryBacking::KEYS.page_size),
            "applies only to huge pages; set `hugePages`, or remove it",
        );
    }
    let Some(cpu) = &domain.cpu else { return };
    let (cpu_path, keys) = (Path::from(Domain::KEYS.cpu), DomainCpu::KEYS);
    match (cpu.mode, &cpu.model) {
        (Some(DomainCpuMode::Custom), None) if !domain.is_unresolved(cpu_path.with_field(keys.model)) => {
            errors.add_error(
                cpu_path.with_field(keys.model),
                "is required in the mode `custom`; choose one from `virsh cpu-models x86_64`",
            );
        }
        (Some(mode), Some(_)) if mode != DomainCpuMode::Custom => {
            errors.add_error(
                cpu_path.with_field(keys.model),
                format!("cannot be set in the mode `{mode}`; remove it, or remove `mode`"),
            );
        }
        (Some(DomainCpuMode::HostPassthrough), _) if domain.r#type == Some(DomainType::Qemu) => {
            errors.add_error(cpu_path.with_field(keys.mode), "needs KVM; use `maximum`, or remove `type`");
        }
        _ => {}
    }
    let is_topology_known =
        [DomainCpuTopology::KEYS.sockets, DomainCpuTopology::KEYS.cores, DomainCpuTopology::KEYS.threads]
            .iter()
            .all(|part| !domain.is_unresolved(cpu_path.with_field(keys.topology).with_field(part)));
    let topology_size = cpu
        .topology
        .as_ref()
        .filter(|_| is_topology_known)
        .map(|topology| topology.sockets.0 * topology.cores.0 * topology.threads.0);
    if let Some(topology_size) = topology_size
        && (domain.max_vcpu.is_some_and(|maximum| maximum.0 != topology_size)
            || domain.vcpu.is_some_and(|count| count.0 > topology_size))
    {
        errors.add_error(
            cpu_path.with_field(keys.topology),
            format!("gives {topology_size} vCPUs; that must be `maxVcpu`, and at least `vcpu`"),
        );
    }
    let pins = cpu.pinning.as_deref().unwrap_or_default();
    errors.reject_duplicates(
        cpu_path.with_field(keys.pinning),
        pins,
        |pin| Some(pin.vcpu),
        "`vcpu`; list all its host CPUs in one item",
    );
    let features = cpu.features.as_deref().unwrap_or_default();
    errors.reject_duplicates(
        cpu_path.with_field(keys.features),
        features,
        |feature| Some(&feature.name),
        "`name`; remove one",
    );
    let maximum = topology_size.or(domain
        .max_vcpu
        .or(domain.vcpu)
        .filter(|_| !domain.is_unresolved(Domain::KEYS.max_vcpu))
        .map(|count| count.0));
    for (index, _) in pins.iter().enumerate().filter(|(_, pin)| maximum.is_some_and(|maximum| pin.vcpu.0 >= maximum)) {
        errors.add_error(
            cpu_path.with_field(keys.pinning).with_index(index).with_field(DomainCpuPin::KEYS.vcpu),
            "exceeds the highest vCPU index; indexes start at 0",
        );
    }
}

/// The mode that exposes every available CPU feature. QEMU's default model lacks features that current distributions
/// require.
pub fn get_default_mode(definition: &Element) -> DomainCpuMode {
    if definition.get_value("@type") == Some("kvm") { DomainCpuMode::HostPassthrough } else { DomainCpuMode::Maximum }
}

pub fn denormalize_xml(previous: &Element, view: &mut Element, desired: &Domain) {
    let is_mode_unset = desired.cpu.as_ref().is_none_or(|cpu| cpu.mode.is_none() && cpu.model.is_none());
    let was_default = view.get_value("cpu/@mode") == Some(&get_default_mode(previous).to_string());
    let is_model_removed = previous.has_path("cpu/model") && !view.has_path("cpu/model");
    if is_mode_unset && (is_model_removed || (was_default && get_default_mode(previous) != get_default_mode(view))) {
        ["cpu/@match", "cpu/@check", "cpu/@migratable"].into_iter().for_each(|xpath| view.remove_path(xpath));
        view.set_value("cpu/@mode", get_default_mode(view));
    }
    // Removing `pageSize` leaves `<hugepages>` empty, and the patch removes empty elements.
    if desired.memory_backing.as_ref().is_some_and(|backing| backing.huge_pages == Some(true)) {
        view.get_or_insert("memoryBacking/hugepages");
    }
}

pub fn remove_default_inputs(domain: &mut Domain) {
    let Some(cpu) = &mut domain.cpu else { return };
    let default =
        if domain.r#type == Some(DomainType::Qemu) { DomainCpuMode::Maximum } else { DomainCpuMode::HostPassthrough };
    cpu.model.take_if(|_| cpu.mode != Some(DomainCpuMode::Custom));
    cpu.mode.take_if(|mode| [default, DomainCpuMode::Custom].contains(mode));
    // The inputs cannot represent a topology with dies or clusters.
    let maximum = domain.max_vcpu.or(domain.vcpu).map(|count| count.0);
    cpu.topology.take_if(|topology| Some(topology.sockets.0 * topology.cores.0 * topology.threads.0) != maximum);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_set_is_formatted_like_libvirt() {
        assert_eq!(CpuSet::parse("8, 0-3,^2,9").unwrap().to_string(), "0-1,3,8-9");
        for invalid in ["", "3-1", "1,^1", "a", "1-"] {
            assert!(CpuSet::parse(invalid).is_err(), "{invalid}");
        }
    }
}
