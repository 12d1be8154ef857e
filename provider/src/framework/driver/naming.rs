//! Names for objects that the program does not name.

use property_schema::ValidationErrors;
use pulumi_provider::{Map, NamingStrategy, Value};
use uuid::Uuid;

use super::NAME_KEY;

/// An input that marks `name` as generated. Its value is true if the name is random.
pub const AUTONAMED_KEY: &str = "__autonamed";
const RANDOM_DIGIT_COUNT: usize = 7;
/// libvirt builds socket paths and tags from names, and truncates long ones.
const MAX_PREFIX_LENGTH: usize = 56;

pub fn assign_name(
    inputs: &mut Map,
    previous_inputs: Option<&Map>,
    naming: NamingStrategy,
    prefix: &str,
    suffix: &str,
    errors: &mut ValidationErrors,
) {
    if inputs.contains_key(NAME_KEY) {
        return;
    }
    let is_random = previous_inputs
        .map_or(Some(matches!(naming, NamingStrategy::Random(_)).into()), |previous_inputs| {
            previous_inputs.get(AUTONAMED_KEY).cloned()
        });
    let name = match (
        previous_inputs
            .and_then(|previous_inputs| previous_inputs.get(NAME_KEY).or(previous_inputs.get(super::IMPORTED_KEY))),
        naming,
    ) {
        (Some(name), _) => name.clone(),
        (None, NamingStrategy::Enforced(name)) => Value::Text(name),
        (None, NamingStrategy::Proposed(name)) => Value::Text(sanitize_name(&name) + suffix),
        (None, NamingStrategy::Random(seed)) => {
            let seed = if seed.len() < RANDOM_DIGIT_COUNT { Uuid::new_v4().into() } else { seed };
            let prefix: String = sanitize_name(prefix).chars().take(MAX_PREFIX_LENGTH).collect();
            Value::Text(format!("{prefix}-{}{suffix}", &hex::encode(seed)[..RANDOM_DIGIT_COUNT]))
        }
        (None, NamingStrategy::Disabled) => {
            return errors.add_error(NAME_KEY, "is required, since automatic naming is disabled");
        }
    };
    inputs.insert(NAME_KEY.to_owned(), name);
    inputs.insert(AUTONAMED_KEY.to_owned(), is_random.unwrap_or(Value::Bool(false)));
}

/// Returns a name that needs no shell quoting, and is neither an option nor a hidden file.
fn sanitize_name(name: &str) -> String {
    let sanitized = name.replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "-");
    match sanitized.trim_start_matches(['-', '.']) {
        "" => "unnamed".to_owned(),
        trimmed => trimmed.to_owned(),
    }
}
