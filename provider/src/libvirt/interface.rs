//! Detects a host's network interfaces. libvirt's interface driver is optional, so two probes serve as fallbacks. Each
//! probe is a request that always fails, with an error code that depends on the interface, and changes nothing.

use anyhow::Result;
use uuid::Uuid;
use virt::connect::Connect;
use virt::error::{ErrorDomain, ErrorNumber};

use super::Host;
use super::call::trace_call;
use super::directory::POOL_NAME_PREFIX;
use super::error::get_last_errno;
use super::versions::FAILED_START_DELETES_BRIDGE;
use crate::xml::Element;

/// Returns whether the interface exists, or `None` if this query is inconclusive.
type InterfaceQuery = fn(&Connect, &str) -> Option<bool>;

const LOOPBACK: &str = "lo";

impl Host<'_> {
    /// `None` if every query is inconclusive.
    pub fn has_interface(&self, name: &str) -> Result<Option<bool>> {
        let connect = self.get_connection()?;
        // Only the network probe sees an interface's alternative names, but it leaves an error in the daemon's log.
        let queries: [InterfaceQuery; 3] = match FAILED_START_DELETES_BRIDGE.contains(self.get_daemon_version()?) {
            true => [probe_with_network, look_up_interface, probe_with_pool],
            false => [look_up_interface, probe_with_network, probe_with_pool],
        };
        Ok(queries.iter().find_map(|query| query(&connect, name)))
    }

    /// False, with a warning, if every query is inconclusive.
    pub fn is_interface_missing(&self, name: &str) -> Result<bool> {
        let exists = self.has_interface(name)?;
        if exists.is_none() {
            self.context.log_warning(&format!(
                "could not check whether {} has an interface `{name}`; install libvirt's interface driver there",
                self.uri
            ));
        }
        // The interface driver does not resolve alternative names.
        Ok(exists == Some(false) && probe_with_network(&self.get_connection()?, name) != Some(true))
    }

    /// Whether the interface `port` is attached to `bridge`, or to any master device if `bridge` is `None`. Returns
    /// `None` if the probe is inconclusive.
    pub fn is_bridge_port(&self, port: &str, bridge: Option<&str>) -> Result<Option<bool>> {
        let connect = self.get_connection()?;
        let master = bridge.map_or("master".to_owned(), |bridge| format!("upper_{bridge}"));
        let is_attached = probe_sysfs(&connect, &format!("{port}/{master}"));
        Ok(is_attached.filter(|is_attached| *is_attached || probe_sysfs(&connect, port) == Some(true)))
    }
}

fn look_up_interface(connect: &Connect, name: &str) -> Option<bool> {
    match trace_call("look up the interface", || connect.lookup_interface_by_name(name)) {
        Ok(_) => Some(true),
        Err(error) => error.code().is(ErrorNumber::NoInterface).then_some(false),
    }
}

/// The probes require Linux, so a negative result is valid only if `probe` finds the loopback interface.
fn run_probe(name: &str, probe: impl Fn(&str) -> Option<bool>) -> Option<bool> {
    probe(name).filter(|exists| *exists || probe(LOOPBACK) == Some(true))
}

/// libvirt expands the template `NAME:%d` to the first unused interface name, and Linux ignores the suffix from the
/// colon. So the expansion fails if `NAME` exists. Otherwise validation fails later, at the second default port group.
fn probe_with_network(connect: &Connect, name: &str) -> Option<bool> {
    if name.len() + ":256".len() >= libc::IFNAMSIZ {
        return None;
    }
    run_probe(name, |name| {
        let mut network = Element::new("network").with_value("name", format!("pulumi-probe-{}", Uuid::new_v4()));
        network.set_value("bridge/@name", format!("{name}:%d"));
        for group in ["first", "second"] {
            network.append_child(Element::new("portgroup").with_value("@name", group).with_value("@default", "yes"));
        }
        let define = || connect.define_network_xml(&network.to_string()).map(|network| network.undefine());
        let error = trace_call("probe the interface with a network", define).err()?;
        let exists = error.code().is(ErrorNumber::InternalError);
        let is_conclusive = exists || error.code().is(ErrorNumber::ConfigUnsupported);
        (is_conclusive && error.domain().is(ErrorDomain::Network)).then_some(exists)
    })
}

fn probe_with_pool(connect: &Connect, name: &str) -> Option<bool> {
    run_probe(name, |name| probe_sysfs(connect, name))
}

/// Whether `path` in `/sys/class/net` leads to an interface. Opening a directory below its file `ifindex` then fails with
/// `ENOTDIR`, else with `ENOENT`.
fn probe_sysfs(connect: &Connect, path: &str) -> Option<bool> {
    let uuid = Uuid::new_v4();
    let pool = Element::new("pool").with_value("@type", "dir").with_value("name", format!("{POOL_NAME_PREFIX}{uuid}"));
    let pool = pool.with_value("target/path", format!("/sys/class/net/{path}/ifindex/{uuid}"));
    let create = || connect.create_storage_pool_xml(&pool.to_string(), 0).map(|pool| pool.destroy());
    trace_call("probe the interface with a pool", create).err()?;
    get_last_errno().filter(|errno| [libc::ENOTDIR, libc::ENOENT].contains(errno)).map(|errno| errno == libc::ENOTDIR)
}
