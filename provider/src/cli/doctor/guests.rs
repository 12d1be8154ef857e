//! Checks for domains that are paused by an I/O error, or whose network is missing.

use anyhow::Result;

use super::format_count;
use super::report::Report;
use crate::libvirt::{DomainHandle, Host, NetworkHandle, ObjectHandle};

pub fn check_guests(host: &Host, report: &mut Report) -> Result<()> {
    let (guests, previous_count) = (DomainHandle::list_domains(host, false)?, report.count_findings());
    for guest in &guests {
        let (name, Some(persistent)) = (guest.get_name()?, guest.get_persistent_xml()?) else { continue };
        if guest.was_running_at_lookup() && guest.is_paused_by_io_error()? {
            let (errors_command, resume_command) =
                (report.format_virsh_command("domblkerror", &name), report.format_virsh_command("resume", &name));
            report.add_problem(
                format_args!("`{name}` is paused, because one of its disks failed or ran out of space"),
                format_args!("{errors_command} names the disk. Fix the cause, and run {resume_command}"),
            );
        }
        let interfaces = persistent.find_all("devices/interface[@type=network]");
        for network in interfaces.iter().filter_map(|interface| interface.get_value("source/@network")) {
            if NetworkHandle::find_by_name(host, network)?.is_none() {
                report.add_problem(
                    format_args!("`{name}` cannot start, because its network `{network}` does not exist"),
                    "Declare a Network of that name, or attach the guest to another network",
                );
            }
        }
    }
    if report.count_findings() == previous_count {
        let running_count = guests.iter().filter(|guest| guest.was_running_at_lookup()).count();
        report.add_success(format_args!("{}, {running_count} running", format_count(guests.len(), "guest")));
    }
    Ok(())
}
