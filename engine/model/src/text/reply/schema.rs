//! Reads from a tool's JSON Schema what is needed to type and to constrain arguments that are written as text.

use serde_json::{Map, Value};

/// References may form a cycle, so no more alternatives than this are looked at.
const MAX_ALTERNATIVES: usize = 64;
const COMBINATORS: [&str; 3] = ["anyOf", "oneOf", "allOf"];
/// The keywords that rule out some strings.
const STRING_CONSTRAINTS: [&str; 8] =
    ["pattern", "format", "minLength", "maxLength", "enum", "const", "not", "allOf"];

/// A part of a schema. Null allows anything.
#[derive(Clone, Copy)]
pub struct Schema<'a> {
    pub value: &'a Value,
    /// The whole schema, in which references are looked up.
    root: &'a Value,
}

/// How a value is written under a grammar, where strings stand without quotes.
#[derive(PartialEq)]
pub enum Spelling<'a> {
    AnyText,
    OneOf(Vec<&'a str>),
    /// Only JSON can be held to the schema, so a string gets its quotes.
    Json,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { value: root, root }
    }

    /// This schema, and all that it refers to or combines.
    fn alternatives(self) -> Vec<&'a Value> {
        let mut found = vec![self.value];
        let mut index = 0;
        while let Some(&schema) = found.get(index) {
            let path = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
            found.extend(path.and_then(|path| self.root.pointer(path)));
            let combined = COMBINATORS.iter().filter_map(|key| schema[key].as_array());
            found.extend(combined.flatten().take(MAX_ALTERNATIVES));
            found.truncate(MAX_ALTERNATIVES);
            index += 1;
        }
        found
    }

    pub fn is_combination(self) -> bool {
        self.alternatives().iter().any(|schema| COMBINATORS.iter().any(|key| schema.get(key).is_some()))
    }

    fn property_maps(self) -> impl Iterator<Item = &'a Map<String, Value>> {
        self.alternatives().into_iter().filter_map(|schema| schema["properties"].as_object())
    }

    pub fn keys(self) -> Vec<String> {
        self.property_maps().flat_map(Map::keys).cloned().collect()
    }

    pub fn property(self, key: &str) -> Self {
        let declared = self.property_maps().find_map(|properties| properties.get(key));
        declared.map_or_else(|| self.keyword("additionalProperties"), |value| Self { value, ..self })
    }

    pub fn items(self) -> Self {
        self.keyword("items")
    }

    fn keyword(self, keyword: &str) -> Self {
        let value = self.alternatives().into_iter().find_map(|schema| schema.get(keyword));
        Self { value: value.unwrap_or(&Value::Null), ..self }
    }

    /// The keys that an object must have.
    pub fn required(self) -> Vec<&'a str> {
        self.keyword("required").value.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }

    /// The JSON types that the schema names, with integers as numbers. It is empty if there are none.
    pub fn types(self) -> Vec<&'a str> {
        let mut types: Vec<&str> = Vec::new();
        for schema in self.alternatives() {
            let declared = &schema["type"];
            let names = declared.as_array().map_or(std::slice::from_ref(declared), Vec::as_slice);
            let names = names.iter().filter_map(Value::as_str);
            types.extend(names.map(|name| if name == "integer" { "number" } else { name }));
            for value in listed_values(schema) {
                types.push(type_of(value));
            }
            if schema["nullable"] == true {
                types.push("null");
            }
        }
        types.sort_unstable();
        types.dedup();
        types
    }

    pub fn allows(self, json_type: &str) -> bool {
        let types = self.types();
        types.is_empty() || types.contains(&json_type)
    }

    pub fn spelling(self) -> Spelling<'a> {
        let types = self.types();
        if types != ["string"] && types != ["null", "string"] {
            return Spelling::Json;
        }
        let alternatives = self.alternatives();
        let constraints =
            |schema: &Value| STRING_CONSTRAINTS.iter().filter(|key| schema.get(key).is_some()).count();
        let constraint_count: usize = alternatives.iter().map(|schema| constraints(schema)).sum();
        let listed: Vec<&str> =
            alternatives.into_iter().flat_map(listed_values).filter_map(Value::as_str).collect();
        match constraint_count {
            0 => Spelling::AnyText,
            1 if !listed.is_empty() => Spelling::OneOf(listed),
            _ => Spelling::Json,
        }
    }
}

fn listed_values(schema: &Value) -> impl Iterator<Item = &Value> {
    schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"))
}

pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
