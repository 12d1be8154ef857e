//! Checks a hypervisor for common misconfigurations, and prints the fix for each.

mod capabilities;
mod guests;
mod migration;
mod networks;
mod pools;
mod report;

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use property_schema::Scalar;

use self::report::Report;
use crate::libvirt::versions::{SUPPORTED, format_version};
use crate::libvirt::{Host, ObjectHandle, versions};
use crate::package::LibvirtProvider;
use crate::types::HostUri;

#[derive(Args)]
pub struct Doctor {
    /// The hypervisor: a libvirt URI, or [user@]name[:port] for SSH. Without it, LIBVIRT_DEFAULT_URI.
    uri: Option<String>,
    /// Also check whether the running guests can migrate live to this hypervisor.
    #[arg(long, value_name = "URI", value_parser = |text: &str| HostUri::parse(text))]
    migrate_to: Option<HostUri>,
    /// Fail on warnings too.
    #[arg(long)]
    strict: bool,
}

type Check = fn(&Host, &mut Report) -> Result<()>;

const CHECKS: [(&str, Check); 8] = [
    ("versions", check_versions),
    ("KVM", capabilities::check_kvm),
    ("firmware", capabilities::check_firmware),
    ("TPM", capabilities::check_tpm),
    ("security", capabilities::check_security_driver),
    ("pools", pools::check_pools),
    ("networks", networks::check_networks),
    ("guests", guests::check_guests),
];

impl Doctor {
    /// Fails if a check reports a problem, or a warning with `--strict`.
    pub fn run_checks(&self, output: &mut dyn Write) -> Result<()> {
        LibvirtProvider::run_cli_command(self.uri.as_deref(), |_, host| {
            let mut report = Report::new(output, &host.uri);
            report.run_check("connection", |report| check_connection(host, report));
            if report.error_count == 0 {
                CHECKS.iter().for_each(|(subject, check)| report.run_check(subject, |report| check(host, report)));
                for destination in self.migrate_to.iter().map(|uri| host.get_other_host(uri.clone())) {
                    report.run_check("migration", |report| migration::check_host_pair(host, &destination, report));
                }
            }
            let Report { error_count: errors, warning_count: warnings, .. } = report;
            ensure!(
                errors == 0 && !(self.strict && warnings > 0),
                "found {} and {}",
                format_count(errors, "problem"),
                format_count(warnings, "warning")
            );
            Ok(())
        })
    }
}

fn check_connection(host: &Host, report: &mut Report) -> Result<()> {
    let driver = host.get_hypervisor_type()?;
    report.add_success(format_args!("{} connects to {}", host.uri, host.get_identity()?.name));
    if driver != "QEMU" {
        report.add_problem(format_args!("its driver is {driver}, not QEMU"), "Use a URI that starts with `qemu`");
    } else if is_session(host) {
        report.add_warning(
            "a session has its own pools and guests, and cannot create networks",
            "Give guests interfaces with `user: true`, or use the URI that ends in `/system`",
        );
    }
    Ok(())
}

fn is_session(host: &Host) -> bool {
    host.uri.split('?').next().is_some_and(|uri| uri.ends_with("/session"))
}

fn check_versions(host: &Host, report: &mut Report) -> Result<()> {
    let [daemon, client, oldest] =
        [host.get_daemon_version()?, versions::get_client_version()?, SUPPORTED.first].map(format_version);
    report.add_success(format_args!(
        "libvirt {daemon} on the hypervisor and {client} on the client; {oldest} is the oldest supported"
    ));
    match host.get_hypervisor_version() {
        Ok(qemu) => report.add_success(format_args!("QEMU {}", format_version(qemu))),
        Err(error) => report.add_problem(
            format_args!("{error:#}"),
            "Install QEMU on the hypervisor: `qemu-system` on Debian and Ubuntu, `qemu-kvm` on Fedora and RHEL",
        ),
    }
    Ok(())
}

/// Reports a pool or a network that is stopped or has no autostart, and returns whether it is running. `prefix` is the
/// prefix of its virsh commands.
fn check_running_state(object: &impl ObjectHandle, prefix: &str, report: &mut Report) -> Result<bool> {
    let (name, running) = (object.get_name()?, object.is_running()?);
    let [start, autostart] =
        ["start", "autostart"].map(|verb| report.format_virsh_command(&format!("{prefix}-{verb}"), &name));
    match (running, object.get_autostart()?) {
        (true, true) => {}
        (true, false) => {
            report
                .add_warning(format_args!("`{name}` will be stopped after a reboot"), format_args!("Run {autostart}"));
        }
        (false, true) => report.add_problem(
            format_args!("`{name}` has autostart enabled, but is stopped"),
            format_args!("Run {start}, which gives the reason if it fails"),
        ),
        (false, false) => report.add_warning(
            format_args!("`{name}` is stopped, so nothing can use it"),
            format_args!("If you need it, run {start} and {autostart}"),
        ),
    }
    Ok(running)
}

fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
