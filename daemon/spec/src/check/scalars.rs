//! Gives a scalar's text the type that the schema asks for.

use serde_json::Value as Schema;
use serde_yaml::Value;

use crate::yaml::{NodeKind, YamlNode};

/// Converts the text to the schema's type. Returns `None` if it is not of that type or is out of range.
pub fn typed_value(text: &str, schema: &Schema) -> Option<Value> {
    let is_in_range =
        |number: f64| number.is_finite() && is_within(number, &schema["minimum"], &schema["maximum"]);
    match schema["type"].as_str()? {
        "string" if is_within(text.chars().count() as f64, &schema["minLength"], &schema["maxLength"]) => {
            Some(text.into())
        }
        "integer" => text.parse::<i64>().ok().filter(|integer| is_in_range(*integer as f64)).map(Value::from),
        "number" => text.parse::<f64>().ok().filter(|number| is_in_range(*number)).map(Value::from),
        "boolean" => parse_boolean(text).map(Value::from),
        _ => None,
    }
}

/// Converts a node that the schema says nothing about, as in `model.overrides`. Each scalar gets the first type that
/// fits: integer, number, boolean or text.
pub fn inferred_value(node: &YamlNode, quotes_make_text: bool) -> Value {
    match &node.kind {
        NodeKind::Null => Value::Null,
        NodeKind::List(items) => items.iter().map(|item| inferred_value(item, quotes_make_text)).collect(),
        NodeKind::Map(entries) => {
            let entries = entries
                .iter()
                .map(|entry| (entry.key.as_str().into(), inferred_value(&entry.value, quotes_make_text)));
            Value::Mapping(entries.collect())
        }
        NodeKind::Scalar { text, is_plain: false } if quotes_make_text => text.as_str().into(),
        NodeKind::Scalar { text, .. } => {
            if let Ok(integer) = text.parse::<i64>() {
                integer.into()
            } else if let Ok(number) = text.parse::<f64>()
                && number.is_finite()
            {
                number.into()
            } else if let Some(boolean) = parse_boolean(text) {
                boolean.into()
            } else {
                text.as_str().into()
            }
        }
    }
}

/// Parses a boolean in any case. The words of YAML 1.1 count too, as people know them from Kubernetes.
pub fn parse_boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Whether the value lies within a schema's inclusive bounds, either of which may be missing.
pub fn is_within(value: f64, minimum: &Schema, maximum: &Schema) -> bool {
    minimum.as_f64().is_none_or(|minimum| value >= minimum)
        && maximum.as_f64().is_none_or(|maximum| value <= maximum)
}
