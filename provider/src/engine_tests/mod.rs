//! Integration tests of the schema and XML engines, on a schema that has every kind of field.

mod diffs;
mod layers;
mod parsers;
mod properties;

use property_schema::{Int, PropertyType};

use crate::types::{HostPath, Mac, Size, XmlText};

/// A machine.
#[derive(PropertyType)]
struct Machine {
    #[property(replace, keep, xml = "name")]
    name: Option<String>,
    #[property(live, xml = "description")]
    notes: Option<XmlText>,
    #[property(restart, keep, xml = "memory")]
    memory: Option<Size>,
    #[property(restart, xml = "vcpu/@current", default = "1")]
    vcpu: Option<Int<1, 8>>,
    #[property(restart, xml = "pm/@state=on|off", implied = "true")]
    sleeps: Option<bool>,
    #[property(restart, xml = "os")]
    boot: Option<Boot>,
    #[property(restart, anchor, xml = "devices/loader")]
    second_boot: Option<Boot>,
    #[property(live, xml = "devices/disk")]
    disks: Option<Vec<Disk>>,
    #[property(live, shared, xml = "dhcp/host")]
    hosts: Option<Vec<DhcpHost>>,
    #[property(restart, xml = "options/option/@value")]
    options: Option<Vec<String>>,
    #[property(free, default = "false")]
    disposable: bool,
    #[property(output)]
    address: String,
}

#[derive(PropertyType)]
struct Boot {
    #[property(restart, xml = "kernel")]
    kernel: Option<HostPath>,
    #[property(restart, anchor, xml = "loader/@path", sets = "loader/@type=rom")]
    loader: Option<HostPath>,
}

#[derive(PropertyType)]
struct Disk {
    #[property(restart, key, keep, xml = "target/@dev")]
    target: Option<String>,
    #[property(restart, key, one_of = "source", xml = "source/@file", resets = "source")]
    file: Option<HostPath>,
    #[property(restart, key, one_of = "source", xml = "source/@dev", resets = "source")]
    device: Option<HostPath>,
    #[property(restart, xml = "readonly?")]
    read_only: Option<bool>,
    #[property(restart, xml = "driver/@cache")]
    cache: Option<Cache>,
}

#[derive(PropertyType)]
struct DhcpHost {
    #[property(live, key, xml = "@mac")]
    mac: Mac,
    #[property(live, xml = "@name")]
    name: Option<String>,
}

#[derive(PropertyType)]
enum Cache {
    None,
    WriteBack,
}
