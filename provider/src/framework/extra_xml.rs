//! `extraXml`, which lies over what the other inputs make of a definition.

use anyhow::{Result, bail};
use property_schema::{PropertyObject, Type, ValidationErrors};
use pulumi_provider::{Map, Path, Value};

use super::driver::Operation;
use super::resource::ResourceUpdate;
use crate::libvirt::{ErrorNumber, Handle, has_error_code};
use crate::xml::{Element, Fragment, Layer, Peeled};

const INPUT: &str = "extraXml";
/// The private output that holds the layer.
const LAYER: &str = "__layer";
const OVERRIDDEN: &str = "is given another value by `extraXml`; remove it from one of the two";

/// A definition that is ready to be saved.
pub struct Definition {
    pub xml: Element,
    layer: Option<Layer>,
    /// What libvirt itself wrote can fail its own schema, so only a new fragment is validated.
    validate: bool,
}

impl From<Element> for Definition {
    fn from(xml: Element) -> Self {
        Self { xml, layer: None, validate: false }
    }
}

impl Definition {
    pub fn new(base: &Element, fragment: Option<&Fragment>) -> Self {
        let (xml, layer) = Peeled::new(base, None).cover(fragment);
        Self { xml, layer, validate: fragment.is_some() }
    }

    /// `saved`, with `change` made beneath its layer and `fragment` as the new one.
    pub fn edited<R>(
        saved: &Element,
        update: &ResourceUpdate<R>,
        (layer, fragment): (Option<&Layer>, Option<&Fragment>),
        change: impl FnOnce(&Element) -> Result<Element>,
    ) -> Result<Self> {
        let mut peeled = Peeled::new(saved, layer);
        peeled.base = change(&peeled.base)?;
        let (xml, layer) = peeled.cover(fragment);
        Ok(Self { xml, layer, validate: fragment.is_some() && update.plan.touches(INPUT) })
    }

    pub fn save<H: Handle>(&self, operation: &Operation) -> Result<H> {
        self.note(operation);
        H::define_with(operation.host, &self.xml, self.validate).map_err(|error| {
            match has_error_code(&error, ErrorNumber::XmlInvalidSchema) {
                true => error.context("check the names and values in `extraXml` against libvirt's documentation"),
                false => error,
            }
        })
    }

    /// For what `check_agreement` cannot see, because it depends on values that the provider has chosen since.
    pub fn require_agreement<R: PropertyObject>(&self, declared: Map, read: impl Fn(&Element) -> Map) -> Result<()> {
        match self.overridden::<R>(declared, read).first() {
            Some(path) => bail!("{path}: {OVERRIDDEN}"),
            None => Ok(()),
        }
    }

    fn overridden<R: PropertyObject>(&self, declared: Map, read: impl Fn(&Element) -> Map) -> Vec<Path> {
        let Some(layer) = &self.layer else { return Vec::new() };
        let base = Peeled::new(&self.xml, Some(layer)).base;
        let values = [declared, read(&base), read(&self.xml)].map(Value::Object);
        overridden(&Type::Object(R::SCHEMA), values.each_ref(), &Path::default())
    }

    /// For a definition that comes about in another way than by `save`.
    pub fn note(&self, operation: &Operation) {
        operation.note_or_forget(LAYER, self.layer.as_ref());
    }
}

/// The definition that the other inputs are read from, and what is left of the fragment.
pub fn read(saved: &Element, layer: Option<&Layer>) -> (Element, Option<Fragment>) {
    (Peeled::new(saved, layer).base, layer.map(|layer| layer.found_in(saved)))
}

/// `identity` has the places that say which object this is.
pub fn check(fragment: Option<&Fragment>, root: &str, identity: &[&str], errors: &mut ValidationErrors) {
    let Some(Fragment(fragment)) = fragment else { return };
    if fragment.name != root {
        errors.add(INPUT, format!("must have `<{root}>` as its root; wrap it as in a whole definition"));
    }
    for place in ["name", "uuid"].iter().chain(identity).filter(|place| fragment.has(place)) {
        errors.add(INPUT, format!("cannot set `{place}`, which says which object this is; remove it"));
    }
}

/// Refuses the inputs whose places the fragment gives other values. `base` is what the inputs make of a definition,
/// and `read` finds them in one.
pub fn check_agreement<R: PropertyObject>(
    inputs: &R,
    fragment: Option<&Fragment>,
    base: impl FnOnce(&R) -> Element,
    read: impl Fn(&Element) -> Map,
    errors: &mut ValidationErrors,
) {
    // Inputs that break other rules make no definition.
    if fragment.is_some() && errors.0.is_empty() {
        let paths = Definition::new(&base(inputs), fragment).overridden::<R>(inputs.to_map(), read);
        paths.into_iter().for_each(|path| errors.add(path, OVERRIDDEN));
    }
}

/// The values are the declared one, and those that are read without the fragment and with it.
fn overridden(ty: &Type, values @ [declared, before, after]: [&Value; 3], at: &Path) -> Vec<Path> {
    match ty {
        _ if before == after || *declared == Value::Null => Vec::new(),
        Type::Object(shape) => {
            let inside = shape.inputs().flat_map(|field| {
                let values = values.map(|value| value.get(field.name).unwrap_or(&Value::Null));
                overridden(&field.ty, values, &at.field(field.name))
            });
            inside.collect()
        }
        // A fragment may add items, which can move the others.
        Type::List(item) => {
            let inside = (0..declared.items().len()).flat_map(|index| {
                let values = values.map(|value| value.items().get(index).unwrap_or(&Value::Null));
                let paths = overridden(item, values, &at.item(index));
                let has_moved = !paths.is_empty() && after.items().iter().any(|other| item.covers(values[1], other));
                if has_moved { Vec::new() } else { paths }
            });
            inside.collect()
        }
        _ if ty.covers(declared, after) => Vec::new(),
        _ => vec![at.clone()],
    }
}
