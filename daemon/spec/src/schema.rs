//! Generates JSON Schemas. Files are checked against the schema that editors get, so the two always agree.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::keys::Spec;

/// Returns the contents of `schemas/job.schema.json`.
pub fn job_schema() -> Value {
    let mut schema = schema_for::<Spec>();
    // An editor does not see the base of a spec, so it must accept `extends` in place of `model`.
    if let Some(keywords) = schema.as_object_mut() {
        keywords.shift_remove("required");
    }
    schema["anyOf"] = json!([{ "required": ["model"] }, { "required": ["extends"] }]);
    schema
}

/// Returns the simplified schema of a type, with every subschema inlined.
pub fn schema_for<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    simplify(&mut schema);
    schema
}

/// Removes null as a value, since a key is either given or left out, and joins alternatives of words into one `enum`.
fn simplify(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    for (keyword, value) in keywords.iter_mut() {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(simplify),
            ("anyOf", Value::Array(alternatives)) => alternatives.iter_mut().for_each(simplify),
            ("items" | "additionalProperties", subschema) => simplify(subschema),
            ("enum", Value::Array(words)) => words.retain(|word| !word.is_null()),
            // An optional key has two types, of which the second is null.
            ("type", types @ Value::Array(_)) => *types = types[0].take(),
            _ => {}
        }
    }
    // `default` is dropped because the real defaults depend on the model. The help text names them.
    keywords.retain(|keyword, _| keyword != "format" && keyword != "default");

    if let Some(Value::Array(alternatives)) = keywords.get("anyOf")
        && let Some(words) = allowed_words(alternatives)
    {
        keywords.shift_remove("anyOf");
        keywords.insert("type".into(), "string".into());
        keywords.insert("enum".into(), words.into());
    }
}

/// Returns the words that the alternatives allow, or `None` if one of them allows more than fixed words and null.
fn allowed_words(alternatives: &[Value]) -> Option<Vec<Value>> {
    let mut words = Vec::new();
    for alternative in alternatives {
        if alternative["type"] == "null" {
            continue;
        }
        match alternative["enum"].as_array() {
            Some(choices) => words.extend_from_slice(choices),
            None => words.push(alternative.get("const")?.clone()),
        }
    }
    Some(words)
}
