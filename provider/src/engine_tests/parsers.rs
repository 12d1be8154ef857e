//! Fuzz tests: each parser either rejects its input, or round-trips it through the canonical form.

use std::net::IpAddr;

use property_schema::Scalar;
use proptest::prelude::*;
use pulumi_provider::testing::create_seeded_config;
use pulumi_provider::{Path, PathSegment};

use crate::image::{Checksum, Source};
use crate::types::{Document, DurationValue, HostPath, HostUri, Mac, ObjectId, PciAddress, Size, Subnet, XmlText};
use crate::xml::{Element, Fragment, Layer, UnlayeredDefinition};

/// Generates one of `samples` with a few characters inserted, replaced or deleted.
fn mutate_samples(samples: &'static [&'static str]) -> impl Strategy<Value = String> {
    let edit = (any::<prop::sample::Index>(), 0..3_usize, "[ -~]?|[\r\n\t\0\u{feff}é]|.|9{1,24}");
    (prop::sample::select(samples), prop::collection::vec(edit, 0..4)).prop_map(|(sample, edits)| {
        let mut text: Vec<_> = sample.chars().collect();
        for (position, deleted_count, inserted) in edits {
            let position = position.index(text.len() + 1);
            text.splice(position..text.len().min(position + deleted_count), inserted.chars());
        }
        text.into_iter().collect()
    })
}

fn assert_round_trip<T: Scalar>(text: &str) -> Result<(), TestCaseError> {
    if let Ok(value) = T::parse(text) {
        let reparsed = T::parse(&value.to_string()).map_err(TestCaseError::fail)?;
        prop_assert_eq!(reparsed.to_string(), value.to_string());
        prop_assert!(value.is_satisfied_by(&reparsed));
    }
    Ok(())
}

/// Parses a property path as Pulumi does: in quotes, the only escape is `\"`.
fn parse_path_segments(mut text: &str) -> Vec<PathSegment> {
    let mut segments = Vec::new();
    while !text.is_empty() {
        let (segment, length) = if let Some(rest) = text.strip_prefix("[\"") {
            let end = rest
                .match_indices('"')
                .find(|(position, _)| !rest[..*position].ends_with('\\'))
                .expect("a closing quote")
                .0;
            (PathSegment::Field(rest[..end].replace("\\\"", "\"")), end + 4)
        } else if let Some((index, _)) = text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            (PathSegment::Index(index.parse().unwrap()), index.len() + 2)
        } else {
            let name = text.trim_start_matches('.').split(['.', '[']).next().unwrap();
            (PathSegment::Field(name.to_owned()), name.len() + usize::from(text.starts_with('.')))
        };
        segments.push(segment);
        text = &text[length..];
    }
    segments
}

const XML_SAMPLES: &[&str] = &[
    "<?xml version='1.0'?><!-- c --><a b='&lt;&#10;' c=\"'\"><d>x &amp; <![CDATA[<y>]]></d><?p i?><e/></a>",
    "<a><m unit='KiB'>1</m><devices><disk><target dev='vda'/><n>1</n></disk><input type='x'/></devices></a>",
    "<!DOCTYPE a [<!ENTITY e 'x'>]><a xmlns:q='u'><q:arg v='1'/><q:arg v='1'/><m>2&#13;</m></a>",
];

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn sizes_round_trip(text in mutate_samples(&["1.5GiB", "20 GB", "10000000B", "8P"])) {
        assert_round_trip::<Size>(&text)?;
    }

    #[test]
    fn durations_round_trip(text in mutate_samples(&["90s", "1h 30m", "366days", "1.5ms"])) {
        assert_round_trip::<DurationValue>(&text)?;
    }

    #[test]
    fn addresses_round_trip(
        text in mutate_samples(&["10.17.0.0/24", "fd00::/127", "52:54:00:ab:cd:ef", "0000:03:10.0", "::1"]),
    ) {
        assert_round_trip::<Subnet>(&text)?;
        assert_round_trip::<Mac>(&text)?;
        assert_round_trip::<PciAddress>(&text)?;
        assert_round_trip::<IpAddr>(&text)?;
    }

    #[test]
    fn uris_round_trip_and_password_is_stripped(
        text in mutate_samples(&["me:pw@kvm:22", "qemu+ssh://me@[::1]/system?a=b", "qemu:///system#net"]),
    ) {
        assert_round_trip::<HostUri>(&text)?;
        assert_round_trip::<ObjectId>(&text)?;
        if let Ok(uri) = HostUri::parse(&text) {
            prop_assert!(!uri.strip_password().is_secret());
        }
    }

    #[test]
    fn sources_round_trip_and_credentials_are_redacted(
        text in mutate_samples(&["https://me:pw@example.test/a%20b?c", "file:///a/b", "./a"]),
    ) {
        assert_round_trip::<Checksum>(&text)?;
        if let Ok(source @ Source::Url(_)) = Source::parse(&text) {
            assert_round_trip::<Source>(&text)?;
            prop_assert!(!Source::parse(&source.to_redacted_string()).unwrap().is_secret());
        }
    }

    #[test]
    fn documents_and_paths_round_trip(text in mutate_samples(&["\u{feff}#a\r\n\r\nb\r\n", "/srv//a/"])) {
        [assert_round_trip::<Document>, assert_round_trip::<XmlText>, assert_round_trip::<HostPath>]
            .iter()
            .try_for_each(|check| check(&text))?;
    }

    #[test]
    fn property_paths_round_trip(
        segments in prop::collection::vec((r#"[a1_.\[\]"\\ é]{0,4}"#, any::<Option<u8>>()), 1..4),
    ) {
        let path = segments.iter().fold(Path::default(), |path, (name, index)| {
            index.iter().fold(path.with_field(name), |path, index| path.with_index((*index).into()))
        });
        // Pulumi's syntax cannot end a name with a backslash. Such a path must still be well-formed.
        let parsed = parse_path_segments(&path.to_string());
        prop_assert_eq!(parsed.len(), path.as_segments().len());
        prop_assert!(parsed == path.as_segments() || segments.iter().any(|(name, _)| name.ends_with('\\')));
    }

    #[test]
    fn xml_round_trips(text in mutate_samples(XML_SAMPLES)) {
        if let Ok(element) = Element::parse(&text) {
            let reparsed =
                Element::parse(&element.to_string()).map_err(|error| TestCaseError::fail(error.to_string()))?;
            prop_assert!(reparsed.is_equivalent(&element), "{}", reparsed);
        }
        assert_round_trip::<Fragment>(&text)?;
    }

    #[test]
    fn xml_escaping_preserves_text(text in "[<>&'\"\\]\\-!?;#\t\r\n aé]{1,12}") {
        let element = Element::new("a").with_value("@b", &text).with_value("c", &text);
        prop_assert_eq!(Element::parse(&element.to_string()).unwrap(), element);
    }

    #[test]
    fn merged_fragment_can_be_extracted(text in mutate_samples(XML_SAMPLES)) {
        if let Ok(fragment) = Fragment::parse(&text) {
            let (merged, layer) = UnlayeredDefinition::new(&Element::parse(XML_SAMPLES[1]).unwrap(), None).merge_fragment(Some(&fragment));
            let layer = Layer::parse(&layer.unwrap().to_string()).unwrap();
            prop_assert!(fragment.is_satisfied_by(&layer.extract_fragment(&merged)), "{}", merged);
        }
    }
}
