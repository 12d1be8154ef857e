//! Checks each pool's state, free space and permissions.

use anyhow::Result;
use bytesize::{ByteSize, GIB};

use super::report::Report;
use super::{check_running_state, is_session};
use crate::libvirt::{Host, ObjectHandle, PoolHandle};
use crate::xml::Element;

pub fn check_pools(host: &Host, report: &mut Report) -> Result<()> {
    if PoolHandle::find_by_name(host, "default")?.is_none() {
        let path = if is_session(host) { "/home/USER/.local/share/libvirt/images" } else { "/var/lib/libvirt/images" };
        report.add_warning(
            "there is no pool `default`, which volumes without `pool` use",
            format_args!("Declare a Pool with `name: \"default\"` and `path: \"{path}\"`, and pass its name as `pool`"),
        );
    }
    for pool in PoolHandle::list_pools(host)? {
        let previous_count = report.count_findings();
        if !check_running_state(&pool, "pool", report)? {
            continue;
        }
        let (name, Some(live)) = (pool.get_name()?, pool.get_live_xml()?) else { continue };
        // The volumes of other pool types are fully allocated, or use the pool's whole capacity.
        if !pool.is_file_based()? {
            report.add_success(format_args!("`{name}` is running"));
            continue;
        }
        let free_space = check_free_space(&pool, &name, report)?;
        check_qemu_access(host, &name, &live, report)?;
        if report.count_findings() == previous_count {
            report.add_success(format_args!("`{name}` has {free_space} free"));
        }
    }
    Ok(())
}

/// Returns the free space as of the pool's last refresh. A new refresh would stop the pool if it failed.
fn check_free_space(pool: &PoolHandle, name: &str, report: &mut Report) -> Result<ByteSize> {
    let (capacity, available) = pool.get_capacity_and_free_bytes()?;
    let finding = format!("`{name}` has only {} of {} free", ByteSize(available), ByteSize(capacity));
    let fix = format!(
        "Guests pause when it is full. Free some space, and then run {}",
        report.format_virsh_command("pool-refresh", name)
    );
    if available < GIB {
        report.add_problem(finding, fix);
    } else if available < capacity / 20 {
        report.add_warning(finding, fix);
    }
    Ok(ByteSize(available))
}

/// libvirt changes the owner of each disk to QEMU's user, but not the owner of its parent directories.
fn check_qemu_access(host: &Host, name: &str, pool: &Element, report: &mut Report) -> Result<()> {
    let qemu_ids = host.get_qemu_ids()?;
    let Some((user, group)) = qemu_ids.filter(|(user, _)| user != "0" && !is_session(host)) else { return Ok(()) };

    let path = pool.get_value("target/path").unwrap_or_default();
    let [mode, owner, owning_group] =
        ["mode", "owner", "group"].map(|part| pool.get_value(&format!("target/permissions/{part}")));
    let search_bit = match () {
        () if owner == Some(&user) => 0o100,
        () if owning_group == Some(&group) => 0o010,
        () => 0o001,
    };
    let format_acl_command =
        |directory: &str| format!("`setfacl -m u:{user}:x {}` on the hypervisor", shell_words::quote(directory));
    if mode.and_then(|mode| u32::from_str_radix(mode, 8).ok()).is_some_and(|mode| mode & search_bit == 0) {
        report.add_warning(
            format_args!("the mode of the directory of `{name}` denies access to QEMU, which runs as user {user}"),
            format_args!("Unless a group or an ACL grants access, run {}", format_acl_command(path)),
        );
    }
    if let Some(home) = get_home_directory(path) {
        report.add_warning(
            format_args!("`{name}` is in a home directory, which QEMU usually cannot access"),
            format_args!("Use a directory under `/var/lib/libvirt`, or run {}", format_acl_command(&home)),
        );
    }
    Ok(())
}

fn get_home_directory(path: &str) -> Option<String> {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["", "root", ..] => Some("/root".into()),
        ["", "home", user, _, ..] => Some(format!("/home/{user}")),
        _ => None,
    }
}
