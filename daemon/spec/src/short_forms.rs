//! Short forms of sections, such as `model: owner/name` for `model: {hub: owner/name}`.

use std::borrow::Cow;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_yaml::{Mapping, Value};

/// Stands in the schema for a key that has a short form and a long form, in this order.
pub struct ShortOrLong<Short, Long>(PhantomData<(Short, Long)>);

impl<Short: JsonSchema, Long: JsonSchema> JsonSchema for ShortOrLong<Short, Long> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}Or{}", Short::schema_name(), Long::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<Short>(), generator.subschema_for::<Long>()] })
    }
}

/// Returns the key within `section` that the short form `section: text` sets, if the section has a short form.
pub fn implied_key(section: &str, text: &str) -> Option<&'static str> {
    match section {
        "model" if text.starts_with(['.', '/', '~']) => Some("path"),
        "model" => Some("hub"),
        "quantization" => Some("weights"),
        "parallelism" => Some("layout"),
        _ => None,
    }
}

/// Replaces each short form in a checked spec with its long form.
pub fn expand(spec: &mut Value) {
    let Some(sections) = spec.as_mapping_mut() else { return };
    for (section, value) in sections {
        let section = section.as_str().unwrap_or_default();
        match value {
            Value::String(text) => {
                if let Some(key) = implied_key(section, text) {
                    *value = Value::Mapping(Mapping::from_iter([(key.into(), text.as_str().into())]));
                }
            }
            Value::Bool(true) if section == "serve" => *value = Value::Mapping(Mapping::new()),
            Value::Bool(false) if section == "serve" => *value = Value::Null,
            _ => {}
        }
    }
}
