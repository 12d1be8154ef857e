//! Checks whether guests can migrate live from one host to another. The route between them is not tested.

use anyhow::Result;

use super::report::Report;
use crate::libvirt::{DomainHandle, Host, ObjectHandle};
use crate::resources::domain::migration::compatibility;

pub fn check_host_pair(source: &Host, destination: &Host, report: &mut Report) -> Result<()> {
    let (source_identity, identity) = (source.get_identity()?, destination.get_identity()?);
    if identity.uuid == source_identity.uuid || identity.name == source_identity.name {
        report.add_problem(
            format_args!("{} has the name or the UUID of this host, so libvirt refuses to migrate", destination.uri),
            "Give each host its own host name, and its own `host_uuid` in `libvirtd.conf`",
        );
    }
    let initial_count = report.count_findings();
    for host in [source, destination] {
        if !compatibility::has_tls_certificates(host)? {
            report.add_warning(
                format_args!("{} has no QEMU certificates in `/etc/pki/qemu`", host.uri),
                "Install them, or set `migration.transport` to `tcp` on a trusted network, or `migration.live` to false",
            );
        }
    }
    if report.count_findings() == initial_count {
        report.add_success("both hosts have QEMU certificates");
    }
    let mut compatible_count = 0;
    for domain in DomainHandle::list_domains(source, true)?.iter().filter(|domain| !domain.is_copy_domain()) {
        let definition = domain.get_migratable_xml()?;
        let checked = compatibility::require_machine_type(destination, &definition)
            .and_then(|()| compatibility::require_compatible_cpu(source, destination, &definition));
        match checked {
            Ok(()) => compatible_count += 1,
            Err(error) => report.add_problem(format_args!("`{}` cannot migrate live:", domain.get_name()?), error),
        }
    }
    report.add_success(format_args!(
        "{} has the CPU and the machine type for {}",
        destination.uri,
        super::format_count(compatible_count, "running guest")
    ));
    Ok(())
}
