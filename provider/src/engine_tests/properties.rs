use property_schema::{
    InputDiff, ObjectSchema, PropertyObject, Type, ValidationErrors, reconcile_state, validate_properties,
};
use proptest::option::of;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use pulumi_provider::testing::{create_seeded_config, from_json};
use pulumi_provider::{Map, Value};
use serde_json::{Value as Json, json};

use super::Machine;
use crate::xml::{Element, patch_element, read_map};

const SCHEMA: &ObjectSchema = Machine::SCHEMA;

fn generate_text() -> impl Strategy<Value = String> {
    r#"[a-c<>&'" é日;#\]]{1,6}"#
}

/// Generates objects from `details`, whose property `name` takes a shuffled subset of `keys`.
fn generate_keyed_items<T: Strategy<Value = Json>>(
    keys: &[&'static str],
    details: T,
    name: &'static str,
) -> impl Strategy<Value = Vec<Json>> + use<T> {
    let keys = subsequence(keys.to_vec(), 0..=keys.len()).prop_shuffle();
    (keys, prop::collection::vec(details, 4)).prop_map(move |(keys, details)| {
        let build_item = |(key, mut details): (&str, Json)| {
            details[name] = key.into();
            details
        };
        keys.into_iter().zip(details).map(build_item).collect()
    })
}

prop_compose! {
    fn generate_disk()(
        source in select(vec!["file", "device"]),
        read_only in of(any::<bool>()),
        cache in of(select(vec!["none", "write-back"])),
    ) -> Json {
        json!({"kind": source, "readOnly": read_only, "cache": cache})
    }
}

prop_compose! {
    fn generate_machine()(
        name in of(generate_text()),
        notes in of("[a<&]\\n?\\t?[b ]"),
        memory in of(select(vec!["1GiB", "1024 M", "1.5g", "2GB"])),
        vcpu in of(1..4),
        sleeps in of(any::<bool>()),
        boot in of((of(select(vec!["/a", "/b//"])), of(select(vec!["/c", "/d"])))),
        second_boot in of(of(select(vec!["/e", "/f"]))),
        disks in of(generate_keyed_items(&["/1", "/2", "/3", "/4"], generate_disk(), "path")),
        hosts in of(generate_keyed_items(&["02:00:00:00:00:0A", "02:00:00:00:00:0b"], of(generate_text()).prop_map(|name| json!({"name": name})), "mac")),
        options in of(prop::collection::vec(generate_text(), 0..3)),
    ) -> Map {
        let to_disk_input = |disk: &Json| json!({disk["kind"].as_str().unwrap(): disk["path"], "readOnly": disk["readOnly"], "cache": disk["cache"]});
        let disks = disks.map(|disks| disks.iter().map(to_disk_input).collect::<Vec<_>>());
        let boot = boot.map(|(kernel, loader)| json!({"kernel": kernel, "loader": loader}));
        from_json(json!({
            "name": name, "notes": notes, "memory": memory, "vcpu": vcpu, "sleeps": sleeps, "boot": boot,
            "secondBoot": second_boot.map(|kernel| json!({"kernel": kernel})), "disks": disks, "hosts": hosts, "options": options,
        }))
    }
}

/// Simulates libvirt's define: reparses `document`, and assigns a target and an address to each new disk.
fn simulate_define(document: &Element) -> Element {
    let mut persistent = Element::parse(&document.to_string()).unwrap();
    let targets: Vec<_> = persistent
        .find_all("devices/disk")
        .iter()
        .filter_map(|disk| disk.get_value("target/@dev").map(str::to_owned))
        .collect();
    let mut free_targets = (0..).map(|index| format!("vd{index}")).filter(|name| !targets.contains(name));
    for disk in persistent.find_all_mut("devices/disk").into_iter().filter(|disk| !disk.has_path("target")) {
        let target = free_targets.next().unwrap();
        disk.set_value("address/@of", &target);
        disk.set_value("target/@dev", target);
    }
    persistent
}

const UNMANAGED_XML: &str = "<domain xmlns:x='urn:x'><!-- mine --><x:meta a='1'>keep &amp; see</x:meta>\
    <vcpu placement='static'/><os><type>hvm</type></os><devices><rng/></devices>\
    <dhcp><host mac='02:00:00:00:00:ff' name='theirs'/></dhcp></domain>";

fn create_definition(inputs: &Map) -> Element {
    let mut document = Element::parse(UNMANAGED_XML).unwrap();
    patch_element(SCHEMA, &Map::new(), &SCHEMA.with_defaults(inputs), &mut document);
    simulate_define(&document)
}

fn read_outputs(inputs: &Map, previous: &Map, persistent: &Element) -> Map {
    reconcile_state(SCHEMA, inputs, previous, &read_map(SCHEMA, persistent)).outputs
}

fn update_definition(old: &Map, new: &Map, persistent: &Element) -> (InputDiff, Element) {
    let diff = InputDiff::from_inputs(SCHEMA, old, new, &read_outputs(old, old, persistent));
    let mut document = persistent.clone();
    patch_element(SCHEMA, &diff.from, &diff.to, &mut document);
    (diff, simulate_define(&document))
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn inputs_round_trip_through_xml(inputs in generate_machine()) {
        let mut errors = ValidationErrors::default();
        prop_assert!(validate_properties::<Machine>(&inputs, &mut errors).is_some() && errors.0.is_empty());
        let observed = reconcile_state(SCHEMA, &inputs, &inputs, &read_map(SCHEMA, &create_definition(&inputs)));
        prop_assert_eq!(&observed.inputs, &inputs);
        prop_assert!(InputDiff::from_inputs(SCHEMA, &inputs, &inputs, &observed.outputs).changes.is_empty());
    }

    #[test]
    fn imported_inputs_recreate_same_definition(inputs in generate_machine()) {
        let observed = read_map(SCHEMA, &create_definition(&inputs));
        let written = SCHEMA.to_minimal_inputs(&observed);
        prop_assert!(InputDiff::from_inputs(SCHEMA, &Map::new(), &written, &observed).changes.is_empty());
        prop_assert_eq!(SCHEMA.to_minimal_inputs(&read_map(SCHEMA, &create_definition(&written))), written);
    }

    #[test]
    fn update_converges_to_new_inputs(old in generate_machine(), new in generate_machine()) {
        let (diff, persistent) = update_definition(&old, &new, &create_definition(&old));
        let observed = read_map(SCHEMA, &persistent);
        prop_assert_eq!(&reconcile_state(SCHEMA, &new, &Map::new(), &observed).inputs, &new);
        // Removed inputs are absent, except for `keep` fields.
        let recreated = read_map(SCHEMA, &create_definition(&new));
        for field in SCHEMA.iter_inputs().filter(|field| !field.keep && !matches!(field.ty, Type::List(Type::Object(_)))) {
            prop_assert_eq!(observed.get(field.name), recreated.get(field.name), "{}", field.name);
        }
        for list in ["disks", "hosts"] {
            prop_assert_eq!(observed[list].as_items().len(), recreated[list].as_items().len());
        }
        // Every known value of the preview matches the outputs.
        let outputs = read_outputs(&new, &Map::new(), &persistent);
        for field in SCHEMA.iter_inputs().filter(|field| !matches!(field.ty, Type::List(Type::Object(_)) | Type::Object(_))) {
            if let Some(expected) = diff.expected.get(field.name).filter(|value| **value != Value::Unknown) {
                prop_assert!(field.is_satisfied(expected, &outputs), "{}", field.name);
            }
        }
    }

    #[test]
    fn patch_preserves_unmanaged_xml(old in generate_machine(), new in generate_machine()) {
        let before = create_definition(&old);
        let (diff, after) = update_definition(&old, &new, &before);
        let text = after.to_string();
        prop_assert!(text.contains(r#"xmlns:x="urn:x"><!-- mine --><x:meta a="1">keep &amp; see</x:meta>"#));
        for xpath in ["vcpu/@placement", "os/type", "devices/rng", "dhcp/host[@name=theirs]"] {
            prop_assert!(after.has_path(xpath), "{}", xpath);
        }
        for disk in before.find_all("devices/disk") {
            let matching =
                after.find_all("devices/disk").into_iter().find(|other| other.find_all("source") == disk.find_all("source"));
            prop_assert!(matching.is_none_or(|matching| matching.find_all("address") == disk.find_all("address")));
        }
        prop_assert!(!diff.changes.is_empty() || after == before);
    }
}
