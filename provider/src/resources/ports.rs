//! Settings of a switch port, which a network, a port group and an interface can each have.

use property_schema::{Int, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use crate::types::{Kibibytes, SafeToken};

/// VLAN tagging, which is transparent to the guest. It requires Open vSwitch, an SR-IOV device, or libvirt 11.
#[derive(PropertyType)]
pub struct NetworkVlan {
    /// One tag for an access port, or the tags that a trunk carries.
    #[property(part, xml = "tag/@id", unset = "none, and a VLAN needs one")]
    tags: Option<Vec<Int<0, 4095>>>,
    /// Whether the port is a trunk, which passes tagged frames to the guest.
    #[property(part, xml = "@trunk", implied = "false", unset = "true with several tags")]
    trunk: Option<bool>,
}

/// The virtual port, which connects an interface to a managed switch.
#[derive(PropertyType)]
pub struct NetworkVirtualPort {
    #[property(
        part,
        xml = "@type",
        resets = "parameters",
        unset = "in a port group or an interface, that of the network"
    )]
    r#type: Option<NetworkVirtualPortType>,
    /// The port profile, for Open vSwitch and 802.1Qbh.
    #[property(part, xml = "parameters/@profileid")]
    profile_id: Option<SafeToken>,
    /// The VSI manager, for 802.1Qbg.
    #[property(part, xml = "parameters/@managerid")]
    manager_id: Option<Int<0, 255>>,
    /// The VSI type, for 802.1Qbg.
    #[property(part, xml = "parameters/@typeid")]
    type_id: Option<Int<0, 16_777_215>>,
    /// The version of the VSI type, for 802.1Qbg.
    #[property(part, xml = "parameters/@typeidversion")]
    type_id_version: Option<Int<0, 255>>,
}

/// The virtual port type.
#[derive(Clone, Copy, PropertyType)]
pub enum NetworkVirtualPortType {
    /// An Open vSwitch bridge.
    Openvswitch,
    /// A MidoNet bridge.
    Midonet,
    /// An external switch with edge virtual bridging.
    #[property(text = "802.1Qbg")]
    EdgeBridging,
    /// An external switch with bridge port extension.
    #[property(text = "802.1Qbh")]
    PortExtension,
}

/// Bandwidth limits (QoS).
#[derive(PropertyType)]
pub struct NetworkBandwidth {
    /// Traffic to guests.
    #[property(part, xml = "inbound")]
    inbound: Option<NetworkBandwidthLimit>,
    /// Traffic from guests.
    #[property(part, xml = "outbound")]
    outbound: Option<NetworkBandwidthLimit>,
}

/// The limit in one direction.
#[derive(PropertyType)]
pub struct NetworkBandwidthLimit {
    /// The average rate in bytes per second, such as `10MiB`.
    #[property(part, xml = "@average")]
    average: Kibibytes,
    /// The peak rate in bytes per second.
    #[property(part, xml = "@peak")]
    peak: Option<Kibibytes>,
    /// The burst size in bytes.
    #[property(part, xml = "@burst")]
    burst: Option<Kibibytes>,
}

impl NetworkVlan {
    pub fn validate_inputs(&self, path: &Path, is_unknown: impl Fn(Path) -> bool, errors: &mut ValidationErrors) {
        match self.tags.as_deref().unwrap_or_default() {
            [] if !is_unknown(path.with_field(Self::KEYS.tags)) => {
                errors.add_error(path.with_field(Self::KEYS.tags), "needs a tag, as in `[42]`")
            }
            [_, _, ..] if self.trunk == Some(false) => {
                errors.add_error(
                    path.with_field(Self::KEYS.trunk),
                    "cannot be false with several tags; remove it, or keep one tag",
                );
            }
            _ => {}
        }
    }
}
