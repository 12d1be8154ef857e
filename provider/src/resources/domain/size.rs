//! The vCPU count and memory size, and the maximums up to which they can change live.

use property_schema::{PartialInputs, Scalar, ValidationErrors};

use super::{Domain, machine};
use crate::types::Size;
use crate::xml::Element;

/// The current and maximum amount of vCPUs or memory in a definition or view.
#[derive(Clone, Copy)]
pub struct Allocation<T> {
    pub current: Option<T>,
    pub maximum: Option<T>,
}

pub fn get_vcpu_allocation(definition: &Element) -> Allocation<u32> {
    let [current, maximum] = ["vcpu/@current", "vcpu"].map(|xpath| definition.get_value(xpath)?.trim().parse().ok());
    Allocation { current: current.or(maximum), maximum }
}

pub fn get_memory_allocation(definition: &Element) -> Allocation<Size> {
    let [current, maximum] = ["currentMemory", "memory"].map(|xpath| {
        let element = *definition.find_all(xpath).first()?;
        Size::parse(&format!("{}{}", element.get_text(), element.get_attribute("unit").unwrap_or("KiB"))).ok()
    });
    Allocation { current, maximum }
}

impl<T: Ord + Copy> Allocation<T> {
    /// The new maximum if the program sets none, or `None` if it is unchanged. It follows a changed amount that exceeds
    /// it, or that was equal to it.
    fn derive_maximum(self, previous: Self) -> Option<T> {
        let had_no_headroom = previous.current == previous.maximum;
        self.current.filter(|_| self.current != previous.current && (had_no_headroom || self.current > self.maximum))
    }
}

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    if let Some((vcpu, maximum)) = domain.vcpu.zip(domain.max_vcpu).filter(|(vcpu, maximum)| vcpu > maximum) {
        errors.add_error(
            Domain::KEYS.vcpu,
            format!("vcpu {} is above maxVcpu {}; raise `maxVcpu` too", vcpu.0, maximum.0),
        );
    }
    if let Some((size, maximum)) = domain.memory.zip(domain.max_memory).filter(|(size, maximum)| size > maximum) {
        errors.add_error(
            Domain::KEYS.memory,
            format!("memory {size} is above maxMemory {maximum}; raise `maxMemory` too"),
        );
    }
}

pub fn normalize_xml(view: &mut Element) {
    get_vcpu_allocation(view).current.into_iter().for_each(|count| view.set_value("vcpu/@current", count));
}

fn set_memory(view: &mut Element, xpath: &str, size: Size) {
    view.set_value(xpath, size.to_bytes());
    view.set_value(&format!("{xpath}/@unit"), "B");
}

/// `previous` is the view before the update. For a new domain it has the defaults.
pub fn denormalize_xml(previous: &Element, view: &mut Element, desired: &Domain) {
    let size = get_memory_allocation(view);
    match (desired.max_memory, size.derive_maximum(get_memory_allocation(previous))) {
        (None, Some(amount)) => set_memory(view, "memory", amount),
        (Some(maximum), _) if size.current > Some(maximum) => set_memory(view, "currentMemory", maximum),
        _ => {}
    }

    let Allocation { current: Some(mut count), maximum: Some(mut maximum) } = get_vcpu_allocation(view) else { return };
    let get_topology_count = |part: &str| {
        view.get_value(&format!("cpu/topology/@{part}")).and_then(|text| text.parse::<u32>().ok()).unwrap_or(1)
    };
    let vcpus_per_socket =
        ["dies", "clusters", "cores", "threads"].map(get_topology_count).iter().product::<u32>().max(1);
    let declares_topology = desired.cpu.as_ref().is_some_and(|cpu| cpu.topology.is_some());
    if declares_topology {
        maximum = vcpus_per_socket * get_topology_count("sockets");
        // With a topology and no `vcpu`, a new domain gets all of its vCPUs.
        if desired.vcpu.is_none() && !previous.has_path("uuid") {
            count = maximum;
        }
    } else if desired.max_vcpu.is_none() {
        maximum = get_vcpu_allocation(view).derive_maximum(get_vcpu_allocation(previous)).unwrap_or(maximum);
    }
    let count = count.min(maximum);
    if (Some(count), Some(maximum)) == (get_vcpu_allocation(previous).current, get_vcpu_allocation(previous).maximum)
        && previous.has_path("uuid")
    {
        return;
    }
    view.set_value("vcpu", maximum);
    view.set_value("vcpu/@current", count);
    if view.has_path("cpu/topology") && !declares_topology {
        match maximum % vcpus_per_socket {
            0 => view.set_value("cpu/topology/@sockets", maximum / vcpus_per_socket),
            _ => view.remove_path("cpu/topology"),
        }
    }
    // Only vCPUs that were marked `hotpluggable` at the start can be hot-unplugged.
    let is_x86 = machine::is_x86(view.get_value("os/type/@arch").unwrap_or_default());
    let had_vcpu_list = !view.remove_children(|part| part.name == "vcpus").is_empty();
    if is_x86 && (had_vcpu_list || desired.max_vcpu.is_some()) {
        let format_flag = |flag| if flag { "yes" } else { "no" };
        for id in 0..maximum {
            let vcpu = Element::new("vcpu").with_value("@id", id).with_value("@enabled", format_flag(id < count));
            view.get_or_insert("vcpus").append_child(vcpu.with_value("@hotpluggable", format_flag(id > 0)));
        }
    }
}

pub fn remove_default_inputs(domain: &mut Domain) {
    domain.max_vcpu.take_if(|maximum| Some(*maximum) == domain.vcpu);
    domain.max_memory.take_if(|maximum| Some(*maximum) == domain.memory);
}

#[cfg(test)]
mod tests {
    use super::*;
    use property_schema::PropertyObject;
    use pulumi_provider::Map;

    fn resize_vcpus(current: u32, maximum: u32, desired: u32) -> String {
        let previous = Element::new("domain")
            .with_value("uuid", "u")
            .with_value("vcpu", maximum)
            .with_value("vcpu/@current", current);
        let previous = previous.with_value("cpu/topology/@sockets", maximum / 2).with_value("cpu/topology/@cores", 2);
        let mut edited = previous.clone().with_value("vcpu/@current", desired);
        denormalize_xml(&previous, &mut edited, &Domain::from_map(&Map::new()).unwrap());
        ["vcpu", "cpu/topology/@sockets"].map(|xpath| edited.get_value(xpath).unwrap_or("-")).join(" ")
    }

    #[test]
    fn maximum_and_topology_follow_vcpu_count_without_headroom() {
        assert_eq!(
            [resize_vcpus(4, 4, 2), resize_vcpus(4, 4, 6), resize_vcpus(2, 8, 4), resize_vcpus(2, 8, 9)],
            ["2 1", "6 3", "8 4", "9 -"]
        );
    }
}
