//! The resources.

pub mod domain;
mod network;
pub mod pool;
mod ports;
mod secret;
mod seeds;
pub mod volume;

use std::sync::Arc;

use crate::framework::driver::Driver;
use crate::framework::resource::ResourceSchema;
use crate::libvirt::HostRegistry;

pub fn create_drivers(hosts: &Arc<HostRegistry>) -> Vec<Box<dyn ResourceSchema>> {
    vec![
        Driver::<seeds::CloudInitDisk>::new_boxed(hosts),
        Driver::<seeds::Combustion>::new_boxed(hosts),
        Driver::<network::DhcpReservation>::new_boxed(hosts),
        Driver::<network::DnsRecord>::new_boxed(hosts),
        Driver::<domain::Domain>::new_boxed(hosts),
        Driver::<domain::snapshots::DomainSnapshot>::new_boxed(hosts),
        Driver::<seeds::Ignition>::new_boxed(hosts),
        Driver::<network::Network>::new_boxed(hosts),
        Driver::<pool::Pool>::new_boxed(hosts),
        Driver::<secret::Secret>::new_boxed(hosts),
        Driver::<volume::Volume>::new_boxed(hosts),
    ]
}
