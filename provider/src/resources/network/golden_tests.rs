//! The cases in `provider/tests/golden/network`.

use anyhow::Result;
use property_schema::PropertyObject;
use pulumi_provider::Map;

use super::{Network, view};
use crate::framework::golden::{GoldenResource, assert_cases_match};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::xml::{self, Element};

impl GoldenResource for Network {
    fn read_base(base: &Element) -> Map {
        xml::read_map(Self::SCHEMA, &view::normalize_xml(base))
    }

    fn build_base(&self, _: &Host) -> Result<Element> {
        Ok(view::build_definition(self))
    }

    fn patch_base(_: &Host, base: &Element, update: &mut ResourceUpdate<Self>) -> Result<Element> {
        Ok(view::patch_definition(base, &update.diff, &update.desired))
    }
}

#[test]
fn definitions_and_impacts_match_expected_xml() {
    assert_cases_match::<Network>();
}
