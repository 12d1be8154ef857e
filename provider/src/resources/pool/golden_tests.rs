//! The cases in `provider/tests/golden/pool`.

use anyhow::Result;
use property_schema::PropertyObject;
use pulumi_provider::Map;

use super::{Pool, apply_type_defaults};
use crate::framework::golden::{GoldenResource, assert_cases_match};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::xml::{self, Element};

impl GoldenResource for Pool {
    fn read_base(base: &Element) -> Map {
        xml::read_map(Self::SCHEMA, base)
    }

    fn build_base(&self, host: &Host) -> Result<Element> {
        apply_type_defaults(host, xml::render_object(self, Element::new("pool")))
    }

    fn patch_base(host: &Host, base: &Element, update: &mut ResourceUpdate<Self>) -> Result<Element> {
        let mut base = base.clone();
        xml::patch_element(Self::SCHEMA, &update.diff.from, &update.diff.to, &mut base);
        apply_type_defaults(host, base)
    }
}

#[test]
fn definitions_and_impacts_match_expected_xml() {
    assert_cases_match::<Pool>();
}
