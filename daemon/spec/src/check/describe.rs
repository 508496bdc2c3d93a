//! Describes schemas in words, for error messages and hints.

use serde_json::Value as Schema;

/// Says which values the schema allows, as in "a whole number from 1 to 256".
pub fn allowed_values(schema: &Schema) -> String {
    if let Some(alternatives) = schema["anyOf"].as_array() {
        let descriptions: Vec<String> = alternatives.iter().map(allowed_values).collect();
        return descriptions.join(" or ");
    }
    let minimum = schema.get("minimum");
    let maximum = schema.get("maximum");
    match schema["type"].as_str().unwrap_or_default() {
        "integer" if minimum.is_some() && minimum == maximum => schema["minimum"].to_string(),
        "integer" => with_range("a whole number", minimum, maximum, ""),
        "number" => with_range("a number", minimum, maximum, ""),
        _ if schema["enum"].is_array() => "a word".into(),
        "string" => with_range("a text", schema.get("minLength"), schema.get("maxLength"), " characters"),
        "array" => with_range("a list", schema.get("minItems"), schema.get("maxItems"), " items"),
        "boolean" => "true, false".into(),
        _ => match schema.get("maxProperties") {
            Some(max_keys) => format!("a mapping of at most {max_keys} keys"),
            None => "a mapping of keys".into(),
        },
    }
}

fn with_range(noun: &str, minimum: Option<&Schema>, maximum: Option<&Schema>, unit: &str) -> String {
    match (minimum, maximum) {
        (Some(minimum), Some(maximum)) => format!("{noun} from {minimum} to {maximum}{unit}"),
        (Some(minimum), None) => format!("{noun} of at least {minimum}{unit}"),
        (None, Some(maximum)) => format!("{noun} of at most {maximum}{unit}"),
        (None, None) => noun.into(),
    }
}

pub fn help_text(schema: &Schema) -> String {
    schema["description"].as_str().unwrap_or("docs/spec.md lists the keys").into()
}

/// Searches the schema for a key of this name, and returns its dotted key. This shows where a misplaced key belongs.
pub fn find_dotted_key(schema: &Schema, key: &str) -> Option<String> {
    // Of a key with two forms, the second is the mapping. See `ShortOrLong`.
    let long_form = schema.get("anyOf").map_or(schema, |forms| &forms[1]);
    let properties = long_form["properties"].as_object()?;
    if properties.contains_key(key) {
        return Some(key.into());
    }
    for (section, section_schema) in properties {
        if let Some(inner_key) = find_dotted_key(section_schema, key) {
            return Some(format!("{section}.{inner_key}"));
        }
    }
    None
}
