//! The cases in `provider/tests/golden/domain`.

use anyhow::Result;
use property_schema::PropertyObject;
use pulumi_provider::Map;

use super::{denormalize_xml, normalize_xml, read_inputs};
use crate::framework::golden::{GoldenResource, assert_cases_match};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::resources::domain::{Domain, live};
use crate::xml::{self, Element};

impl GoldenResource for Domain {
    fn read_base(base: &Element) -> Map {
        read_inputs(base)
    }

    /// Classifies the changes for a guest that runs with `base`. `patch_definition` is not called, since it reads the
    /// host's capabilities.
    fn patch_base(host: &Host, base: &Element, update: &mut ResourceUpdate<Self>) -> Result<Element> {
        live::impact::classify_changes(host, update, base, base)?;
        let previous = normalize_xml(base);
        let mut view = previous.clone();
        xml::patch_element(Self::SCHEMA, &update.diff.from, &update.diff.to, &mut view);
        denormalize_xml(host, &previous, &[], view, &update.desired)
    }
}

#[test]
fn definitions_and_impacts_match_expected_xml() {
    assert_cases_match::<Domain>();
}
