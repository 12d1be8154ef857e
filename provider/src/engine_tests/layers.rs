use property_schema::Scalar;
use proptest::prelude::*;
use proptest::sample::subsequence;
use pulumi_provider::testing::create_seeded_config;

use crate::xml::{Element, Fragment, Layer, UnlayeredDefinition};

const BASE_XML: &str = "<domain><memory unit='KiB'>1024</memory><cpu mode='maximum'/><features><acpi/></features>\
    <devices><disk><target dev='vda'/><driver type='raw'/></disk><disk><target dev='vdb'/></disk>\
    <input type='mouse'/></devices></domain>";
const TOP_LEVEL_ELEMENTS: [&str; 5] = [
    "<memory unit='MiB'>2</memory>",
    "<cpu mode='custom'><model>EPYC</model><feature name='a'/><feature name='b'/></cpu>",
    "<features><smm state='on'/></features>",
    "<q:commandline xmlns:q='urn:q'><q:arg value='-x'/><q:arg value='1'/><q:arg value='-x'/></q:commandline>",
    "<metadata><m:note xmlns:m='urn:m'>a &lt; b</m:note></metadata>",
];
const DEVICES: [&str; 4] = [
    "<disk><target dev='vdb'/><driver cache='none'/><serial>s</serial></disk>",
    "<disk><target dev='vdc'/></disk>",
    "<input type='tablet' bus='usb'/>",
    "<sound model='ich9'/>",
];

fn parse_xml(xml: &str) -> Element {
    Element::parse(xml).unwrap()
}

fn merge_fragment(definition: &Element, layer: Option<&Layer>, fragment: &str) -> (Element, Layer) {
    let (merged, layer) =
        UnlayeredDefinition::new(definition, layer).merge_fragment(Some(&Fragment::parse(fragment).unwrap()));
    // Round-trips the layer through its stored form.
    (merged, Layer::parse(&layer.unwrap().to_string()).unwrap())
}

fn generate_fragment() -> impl Strategy<Value = String> {
    (subsequence(TOP_LEVEL_ELEMENTS.to_vec(), 0..=5), subsequence(DEVICES.to_vec(), 0..=4)).prop_map(
        |(elements, devices)| format!("<domain>{}<devices>{}</devices></domain>", elements.concat(), devices.concat()),
    )
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn successive_fragments_are_extracted_and_revert_to_base(
        first in generate_fragment(),
        second in generate_fragment(),
    ) {
        let (merged, layer) = merge_fragment(&parse_xml(BASE_XML), None, &first);
        let (merged, layer) = merge_fragment(&merged, Some(&layer), &second);
        prop_assert!(layer.extract_fragment(&merged).0.is_equivalent(&parse_xml(&second)));
        let reverted = UnlayeredDefinition::new(&merged, Some(&layer)).base;
        prop_assert!(reverted.is_equivalent(&parse_xml(BASE_XML)), "{}", reverted);
    }
}

#[test]
fn device_is_matched_by_key_or_added() {
    let (merged, _) = merge_fragment(
        &parse_xml(BASE_XML),
        None,
        &format!("<domain><devices>{}</devices></domain>", DEVICES.concat()),
    );
    let disks = merged.find_all("devices/disk");
    assert_eq!(
        disks.iter().map(|disk| disk.get_value("driver/@cache")).collect::<Vec<_>>(),
        [None, Some("none"), None]
    );
    assert_eq!(merged.find_all("devices/input").len(), 2);
}

#[test]
fn libvirt_normalization_is_not_drift_and_its_additions_survive_update() {
    let fragment = "\u{feff}<?xml version='1.0'?>\r\n<!-- mine --><domain><memory unit='MiB'>2</memory><devices>\
        <sound model='ich9'><address slot='0x1'/></sound></devices></domain>";
    let (merged, layer) = merge_fragment(&parse_xml(BASE_XML), None, fragment);
    let mut persistent = merged
        .with_value("memory", 2048)
        .with_value("memory/@unit", "KiB")
        .with_value("devices/sound/address/@slot", "0x01");
    persistent.set_value("devices/sound/alias/@name", "theirs");
    assert!(layer.extract_fragment(&persistent).is_satisfied_by(&Fragment::parse(fragment).unwrap()));

    let (edited, _) = merge_fragment(&persistent, Some(&layer), &fragment.replace(">2<", ">3<"));
    assert_eq!(edited.get_value("devices/sound/alias/@name"), Some("theirs"));

    persistent.set_value("devices/sound/@model", "ac97");
    assert_eq!(layer.extract_fragment(&persistent).0.get_value("devices/sound/@model"), Some("ac97"));
    let (repaired, _) = merge_fragment(&persistent, Some(&layer), fragment);
    assert_eq!(
        repaired.find_all("devices/sound").iter().map(|sound| sound.get_value("@model")).collect::<Vec<_>>(),
        [Some("ich9")]
    );
}

#[test]
fn number_without_unit_does_not_inherit_unit() {
    let base = parse_xml("<domain><memory unit='GiB'>1</memory></domain>");
    let (merged, layer) = merge_fragment(&base, None, "<domain><memory>2097152</memory></domain>");
    assert_eq!(merged.get_value("memory/@unit"), None);
    assert_eq!(UnlayeredDefinition::new(&merged, Some(&layer)).base, base);
}
