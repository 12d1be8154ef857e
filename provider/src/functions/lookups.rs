//! `getDomain`, `getNetwork`, `getPool` and `getVolume`, which read an object as an import of its resource does.

use anyhow::Result;
use property_schema::{Field, ObjectSchema, PropertyType, Role, ValidationErrors, validate_properties};
use pulumi_provider::{CheckResult, Map, ReadResult, RequestContext, StoredState, Value};

use crate::framework::resource::ResourceSchema;
use crate::types::HostUri;

/// The resources that have a lookup function.
pub const LOOKUP_RESOURCES: [&str; 4] = ["Domain", "Network", "Pool", "Volume"];

#[derive(PropertyType)]
pub struct Lookup {
    /// The hypervisor to query: a libvirt URI, or `[user@]name[:port]` for SSH.
    #[property(argument, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The object's name. For a volume, `pool/name` is also accepted.
    #[property(argument, one_of = "object")]
    name: Option<String>,
    /// The object's id.
    #[property(argument, one_of = "object")]
    id: Option<String>,
}

/// A function's result is not stored as a secret, so secret fields are omitted.
pub fn is_result_field(field: &Field) -> bool {
    field.is_read_back() && !field.secret && field.role != Role::Private
}

fn select_result_fields(schema: &ObjectSchema, values: &Map) -> Map {
    let fields = schema.fields.iter().filter(|field| is_result_field(field));
    fields
        .filter_map(|field| {
            Some((field.name.to_owned(), field.ty.map_objects(values.get(field.name)?, &select_result_fields)))
        })
        .collect()
}

pub fn invoke_lookup(resource: &dyn ResourceSchema, context: &RequestContext, args: &Map) -> Result<CheckResult> {
    let mut errors = ValidationErrors::default();
    let lookup = validate_properties::<Lookup>(args, &mut errors);
    if errors.0.is_empty()
        && let Some(lookup) = lookup
    {
        match lookup.name.as_ref().or(lookup.id.as_ref()) {
            Some(id) => {
                let id = lookup.host.as_ref().map_or_else(|| id.clone(), |host| format!("{host}#{id}"));
                if let Some(ReadResult { object, .. }) =
                    resource.read_resource(context, &StoredState { id, ..StoredState::default() })?
                {
                    let mut values = select_result_fields(resource.get_schema(), &object.outputs);
                    values.insert("id".to_owned(), Value::Text(object.id));
                    return Ok(CheckResult { values, failures: Vec::new() });
                }
            }
            None => errors.add_error(Lookup::KEYS.name, "is required, unless `id` is set"),
        }
    }
    Ok(CheckResult { values: Map::new(), failures: errors.0 })
}
