//! Runs the golden cases in `provider/tests/golden`, whose README describes their files.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use property_schema::{
    Change, ChangeImpact, InputDiff, PropertyType, Scalar, ValidationErrors, reconcile_state, validate_properties,
};
use pulumi_provider::{Map, ValidationFailure, run_without_engine, testing};
use quick_xml::events::Event;
use quick_xml::{Reader, Writer};

use super::extra_xml::split_definition;
use super::resource::{Resource, ResourceUpdate};
use crate::libvirt::{Host, HostRegistry};
use crate::types::HostUri;
use crate::xml::{Element, Fragment, Layer, UnlayeredDefinition};

const EXTRA_XML_KEY: &str = "extraXml";

/// A resource's conversions between its inputs and its base definition, which excludes `extraXml`.
/// Any libvirt call on `host` fails.
pub trait GoldenResource: Resource {
    fn read_base(base: &Element) -> Map;

    fn build_base(&self, _host: &Host) -> Result<Element> {
        bail!("creating a {} needs a host, so the case must have `initial.xml` and no replacement", Self::KIND)
    }

    /// May also reclassify `update.diff` by `base`.
    fn patch_base(host: &Host, base: &Element, update: &mut ResourceUpdate<Self>) -> Result<Element>;
}

/// Runs every case in the directory `R::KIND`, and panics with all failures.
pub fn assert_cases_match<R: GoldenResource>() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(R::KIND);
    let cases: Vec<_> = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!cases.is_empty(), "{} has no case", directory.display());
    let empty_directory = tempfile::tempdir().unwrap();
    let uri = HostUri::parse(&format!("qemu:///system?socket={}/absent", empty_directory.path().display())).unwrap();
    let failures = run_without_engine(|context| {
        let host = HostRegistry::default().get_host(context, uri);
        let errors = cases.iter().filter_map(|case| Some((case, check_case::<R>(&host, case).err()?)));
        Ok(errors.map(|(case, error)| format!("{}: {error:#}", case.display())).collect::<Vec<_>>())
    })
    .unwrap();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn check_case<R: GoldenResource>(host: &Host, case: &Path) -> Result<()> {
    let (actual, expected_path) = (render_case::<R>(host, case)?, case.join("expected.xml"));
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&expected_path, &actual)?;
    }
    let expected = fs::read_to_string(expected_path).context("could not read `expected.xml`")?;
    let equal_line_count = actual.lines().zip(expected.lines()).take_while(|(left, right)| left == right).count();
    ensure!(actual == expected, "the output differs from `expected.xml` at line {}:\n{actual}", equal_line_count + 1);
    Ok(())
}

/// Applies each revision in `inputs.json` to the result of the previous one, and returns the text of `expected.xml`.
fn render_case<R: GoldenResource>(host: &Host, case: &Path) -> Result<String> {
    let revisions: Vec<serde_json::Value> = serde_json::from_slice(&fs::read(case.join("inputs.json"))?)?;
    let initial_path = case.join("initial.xml");
    let (mut output, mut previous) = (Element::new("revisions"), None);
    for (index, inputs) in revisions.into_iter().map(testing::from_json).enumerate() {
        let mut apply_revision = || -> Result<ObjectState> {
            let is_create = index == 0 && !initial_path.exists();
            validate_revision::<R>(&inputs, is_create)?;
            let (mut step, definition) = match &previous {
                Some(previous) => apply_update::<R>(host, previous, &inputs)?,
                None if is_create => (Element::new("create"), apply_create::<R>(host, &inputs)?),
                None => {
                    let initial = Element::parse(&fs::read_to_string(&initial_path)?)?;
                    return ObjectState::from_definition::<R>((initial, None), &inputs);
                }
            };
            step.append_child(definition.0.clone());
            output.append_child(step);
            ObjectState::from_definition::<R>(definition, &inputs)
        };
        previous = Some(apply_revision().with_context(|| format!("revision {index}"))?);
    }
    indent_xml(&output)
}

/// A persistent definition and the `extraXml` layer in it.
type LayeredDefinition = (Element, Option<Layer>);

struct ObjectState {
    persistent: Element,
    layer: Option<Layer>,
    inputs: Map,
    outputs: Map,
}

impl ObjectState {
    /// Reads the outputs from the definition, and fails if it has drifted from `inputs`.
    fn from_definition<R: GoldenResource>((persistent, layer): LayeredDefinition, inputs: &Map) -> Result<Self> {
        let (base, fragment) = split_definition(&persistent, layer.as_ref());
        let mut values = R::read_base(&base);
        values.extend(fragment.map(|fragment| (EXTRA_XML_KEY.to_owned(), fragment.to_value())));
        let actual = reconcile_state(R::SCHEMA, inputs, &Map::new(), &decode_resource::<R>(&values)?.to_map());
        let drift = InputDiff::from_inputs(R::SCHEMA, &actual.inputs, inputs, &actual.outputs).changes;
        ensure!(drift.is_empty(), "a refresh would report {drift:?} in {persistent}");
        Ok(Self { persistent, layer, inputs: inputs.clone(), outputs: actual.outputs })
    }
}

fn decode_resource<R: Resource>(values: &Map) -> Result<R> {
    R::from_map(values).context("a required value is missing")
}

fn validate_revision<R: Resource>(inputs: &Map, is_create: bool) -> Result<()> {
    let mut errors = ValidationErrors::default();
    if let Some(partial_inputs) = validate_properties::<R>(inputs, &mut errors) {
        R::validate_inputs(&partial_inputs, &mut errors);
        if is_create {
            R::validate_create_inputs(&partial_inputs, &mut errors);
        }
    }
    ValidationFailure::ensure_no_failures(&errors.0)
}

fn merge_extra_xml(unlayered: UnlayeredDefinition, inputs: &Map) -> LayeredDefinition {
    unlayered.merge_fragment(inputs.get(EXTRA_XML_KEY).and_then(Fragment::from_value).as_ref())
}

fn apply_create<R: GoldenResource>(host: &Host, inputs: &Map) -> Result<LayeredDefinition> {
    let base = decode_resource::<R>(&R::SCHEMA.with_defaults(inputs))?.build_base(host)?;
    Ok(merge_extra_xml(UnlayeredDefinition::new(&base, None), inputs))
}

/// Returns an `<update>` or `<replace>` element that lists the changes, and the new definition.
fn apply_update<R: GoldenResource>(
    host: &Host,
    previous: &ObjectState,
    inputs: &Map,
) -> Result<(Element, LayeredDefinition)> {
    let mut update = ResourceUpdate::<R> {
        id: String::new(),
        diff: InputDiff::from_inputs(R::SCHEMA, &previous.inputs, inputs, &previous.outputs),
        desired: decode_resource(inputs)?,
        current: decode_resource(&previous.outputs)?,
        has_explicit_name: true,
        is_incomplete: false,
        is_imported: false,
        is_adopting: false,
        drift: Map::new(),
        host_change: None,
    };
    R::classify_changes(&mut update);
    let (mut step, definition) = if update.diff.has_impact(ChangeImpact::Replace) {
        (Element::new("replace"), apply_create::<R>(host, inputs)?)
    } else {
        let mut unlayered = UnlayeredDefinition::new(&previous.persistent, previous.layer.as_ref());
        unlayered.base = R::patch_base(host, &unlayered.base, &mut update)?;
        (Element::new("update"), merge_extra_xml(unlayered, inputs))
    };
    update.diff.changes.iter().for_each(|change| step.append_child(render_change(change)));
    Ok((step, definition))
}

fn render_change(change: &Change) -> Element {
    let mut element = Element::new("change")
        .with_value("@path", change.path.to_string())
        .with_value("@kind", format!("{:?}", change.kind))
        .with_value("@impact", format!("{:?}", change.impact));
    change.reason.iter().for_each(|reason| element.set_attribute("reason", reason));
    element
}

fn indent_xml(root: &Element) -> Result<String> {
    let xml = root.to_string();
    let (mut reader, mut writer) = (Reader::from_str(&xml), Writer::new_with_indent(Vec::new(), ' ', 2));
    loop {
        match reader.read_event()? {
            Event::Eof => return Ok(String::from_utf8(writer.into_inner())? + "\n"),
            Event::Text(text) if text.xml10_content().trim().is_empty() => {}
            event => writer.write_event(event)?,
        }
    }
}
