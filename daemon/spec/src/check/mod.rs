//! Checks a YAML tree against a JSON Schema, and reports every mismatch with its line. `serde_yaml` then deserializes
//! what has passed.
//!
//! The schema decides the type of a scalar, so the revision `1.10` stays text.

mod describe;
mod other_tools;
mod scalars;

use std::sync::LazyLock;

use enginery_model::nearest;
use serde::de::DeserializeOwned;
use serde_json::Value as Schema;
use serde_yaml::{Mapping, Value};

use self::describe::{allowed_values, find_dotted_key, help_text};
pub use self::scalars::parse_boolean;
use self::scalars::{inferred_value, is_within, typed_value};
use crate::keys::Spec;
use crate::location::{LineProblem, excerpt};
use crate::schema::schema_for;
use crate::short_forms;
use crate::yaml::{MapEntry, NodeKind, YamlNode, join_key};

static SPEC_SCHEMA: LazyLock<Schema> = LazyLock::new(schema_for::<Spec>);

/// The most problems that are reported for one document.
const MAX_PROBLEMS: usize = 20;

/// Checks and deserializes a spec that is already merged with its bases.
pub fn deserialize_spec(root: &YamlNode) -> Result<Spec, Vec<LineProblem>> {
    let mut value = SchemaChecker::run(root, &SPEC_SCHEMA, "", MissingKeys::Refused)?;
    short_forms::expand(&mut value);
    serde_yaml::from_value(value)
        .map_err(|cause| vec![LineProblem::new(root.line, cause.to_string(), "docs/spec.md lists the keys")])
}

/// Checks the base of a spec. A base may leave any key to the spec that extends it.
pub fn check_base(root: &YamlNode) -> Result<(), Vec<LineProblem>> {
    SchemaChecker::run(root, &SPEC_SCHEMA, "", MissingKeys::Allowed)?;
    Ok(())
}

/// Checks and deserializes one entry of an operator's file, such as a device or a tool.
pub fn deserialize_entry<T: DeserializeOwned>(
    entry: &MapEntry,
    schema: &Schema,
) -> Result<T, Vec<LineProblem>> {
    let node = &entry.value;
    let value = SchemaChecker::run(node, schema, &excerpt(&entry.key), MissingKeys::Refused)?;
    serde_yaml::from_value(value).map_err(|cause| {
        vec![LineProblem::new(node.line, cause.to_string(), "docs/targets.md lists the keys")]
    })
}

/// What happens if a key that the schema requires is missing.
#[derive(Clone, Copy, PartialEq)]
enum MissingKeys {
    Refused,
    Allowed,
}

/// Walks a tree and its schema together. Each `check_` method returns the typed value, or records a problem and
/// returns null so that the walk goes on. `path` is the dotted key of the value, and `line` is the line of that key.
struct SchemaChecker<'a> {
    root_schema: &'a Schema,
    missing_keys: MissingKeys,
    problems: Vec<LineProblem>,
}

impl<'a> SchemaChecker<'a> {
    fn run(
        node: &YamlNode,
        schema: &'a Schema,
        path: &str,
        missing_keys: MissingKeys,
    ) -> Result<Value, Vec<LineProblem>> {
        let mut checker = Self { root_schema: schema, missing_keys, problems: Vec::new() };
        let value = checker.check_node(node, schema, path, node.line);
        if checker.problems.is_empty() { Ok(value) } else { Err(checker.problems) }
    }

    fn report(&mut self, line: usize, message: String, hint: impl Into<String>) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(LineProblem::new(line, message, hint));
        }
    }

    fn check_node(&mut self, node: &YamlNode, key_schema: &Schema, path: &str, line: usize) -> Value {
        let schema = schema_of_written_form(key_schema, node);
        let expected_type = schema["type"].as_str().unwrap_or_default();
        let value = match (&node.kind, expected_type) {
            (NodeKind::Map(entries), "object") if schema["additionalProperties"] == true => {
                if is_within(entries.len() as f64, &schema["minProperties"], &schema["maxProperties"]) {
                    // A call's `"42"` is not its `42`, while a key of a model's config takes either for the number.
                    Some(inferred_value(node, path.starts_with("validate.prompts")))
                } else {
                    None
                }
            }
            (NodeKind::Map(entries), "object") => Some(self.check_map(entries, schema, path, line)),
            // A section or a list is null when all its lines are commented out.
            (NodeKind::Null, "object") => Some(self.check_map(&[], schema, path, line)),
            (NodeKind::Null, "array") => Some(Value::Sequence(Vec::new())),
            (NodeKind::List(items), "array")
                if is_within(items.len() as f64, &schema["minItems"], &schema["maxItems"]) =>
            {
                Some(self.check_list(items, &schema["items"], path))
            }
            (NodeKind::Scalar { text, .. }, _) if schema["enum"].is_array() => {
                Some(self.check_word(text, schema, path, line))
            }
            (NodeKind::Scalar { text, .. }, _) => typed_value(text, schema),
            _ => None,
        };
        if value.is_none() {
            self.report_mismatch(node, key_schema, path, line);
        }
        value.unwrap_or(Value::Null)
    }

    fn report_mismatch(&mut self, node: &YamlNode, schema: &Schema, path: &str, line: usize) {
        let subject = if path.is_empty() { "a spec".into() } else { format!("`{path}`") };
        let actual = match &node.kind {
            NodeKind::Null => "empty".into(),
            NodeKind::List(items) => format!("a list of {}", items.len()),
            NodeKind::Map(_) => "a mapping".into(),
            NodeKind::Scalar { text, .. } => format!("`{}`", excerpt(text)),
        };
        let hint = if path.is_empty() {
            "the shortest spec is `model: owner/name`".into()
        } else if node.is_null() {
            "give it a value, or remove the key".into()
        } else {
            help_text(schema)
        };
        self.report(line, format!("{subject} must be {}, but it is {actual}", allowed_values(schema)), hint);
    }

    fn check_list(&mut self, items: &[YamlNode], item_schema: &Schema, path: &str) -> Value {
        let mut values = Vec::new();
        for (index, item) in items.iter().enumerate() {
            values.push(self.check_node(item, item_schema, &format!("{path}[{index}]"), item.line));
        }
        Value::Sequence(values)
    }

    fn check_map(&mut self, entries: &[MapEntry], schema: &Schema, path: &str, line: usize) -> Value {
        let mut mapping = Mapping::new();
        let mut misspelled_keys = Vec::new();
        for entry in entries {
            let entry_path = join_key(path, &excerpt(&entry.key));
            if let Some(entry_schema) = schema_of_key(schema, &entry.key) {
                let value = self.check_node(&entry.value, entry_schema, &entry_path, entry.line);
                mapping.insert(entry.key.as_str().into(), value);
            } else if let Some(intended_key) = self.report_unknown_key(entry, schema, &entry_path) {
                misspelled_keys.push(intended_key);
            }
        }
        if self.missing_keys == MissingKeys::Refused {
            for key in strings_in(&schema["required"]) {
                // A misspelled key is not reported a second time as missing.
                if !mapping.contains_key(key) && !misspelled_keys.contains(&key) {
                    let message = format!("`{}` is missing", join_key(path, key));
                    self.report(line, message, help_text(&schema["properties"][key]));
                }
            }
        }
        Value::Mapping(mapping)
    }

    /// Reports a key that the mapping's schema lacks. If it looks like a typo, returns the key that was meant.
    fn report_unknown_key<'s>(
        &mut self,
        entry: &MapEntry,
        schema: &'s Schema,
        path: &str,
    ) -> Option<&'s str> {
        let valid_keys: Vec<&str> = match schema["properties"].as_object() {
            Some(properties) => properties.keys().map(String::as_str).collect(),
            None => Vec::new(),
        };
        let message = format!("unknown key `{path}`");
        if let Some(hint) = other_tools::hint_for_key(path) {
            self.report(entry.line, message, hint);
        } else if let Some(dotted_key) = find_dotted_key(self.root_schema, &entry.key) {
            self.report(entry.line, message, format!("did you mean `{dotted_key}`? Check the indent"));
        } else if let Some(intended_key) = nearest(&entry.key, valid_keys.iter().copied()) {
            self.report(entry.line, message, format!("did you mean `{intended_key}`?"));
            return Some(intended_key);
        } else {
            self.report(entry.line, message, format!("the keys here are {}", valid_keys.join(", ")));
        }
        None
    }

    /// Checks a scalar against the schema's `enum`, ignoring case.
    fn check_word(&mut self, text: &str, schema: &Schema, path: &str, line: usize) -> Value {
        let word = text.trim().to_lowercase();
        let valid_words = strings_in(&schema["enum"]);
        if valid_words.contains(&word.as_str()) {
            return word.into();
        }
        let allows_booleans = schema["enum"].as_array().is_some_and(|choices| choices.contains(&true.into()));
        if allows_booleans && let Some(boolean) = parse_boolean(&word) {
            return boolean.into();
        }

        let booleans = if allows_booleans { "true, false, " } else { "" };
        let choices = format!("the choices are {booleans}{}", valid_words.join(", "));
        let hint = if let Some(hint) = other_tools::hint_for_word(path, &word) {
            hint
        } else if let Some(intended_word) = nearest(&word, valid_words.iter().copied()) {
            format!("did you mean `{intended_word}`? All {choices}")
        } else {
            choices
        };
        self.report(line, format!("`{path}` cannot be `{}`", excerpt(text)), hint);
        Value::Null
    }
}

/// For a key with a short and a long form, returns the schema of the form that the node has. The schema lists the short
/// form first.
fn schema_of_written_form<'s>(schema: &'s Schema, node: &YamlNode) -> &'s Schema {
    let Some(forms) = schema.get("anyOf") else { return schema };
    match node.kind {
        NodeKind::Scalar { .. } | NodeKind::List(_) => &forms[0],
        NodeKind::Map(_) | NodeKind::Null => &forms[1],
    }
}

/// Returns the schema of a key's value, or `None` if the mapping cannot have that key.
fn schema_of_key<'s>(mapping_schema: &'s Schema, key: &str) -> Option<&'s Schema> {
    if let Some(schema) = mapping_schema["properties"].get(key) {
        return Some(schema);
    }
    mapping_schema.get("additionalProperties").filter(|schema| schema.is_object())
}

fn strings_in(list: &Schema) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Schema::as_str).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::yaml::parse_documents;

    fn parse_spec(text: &str) -> Result<Spec, Vec<LineProblem>> {
        deserialize_spec(&parse_documents(text).remove(0).unwrap())
    }

    #[test]
    fn the_schema_decides_the_type_of_a_scalar() {
        for revision in ["1e3", "0123", "1.10", "no", "0x1f"] {
            let spec = parse_spec(&format!("model: {{hub: a/b, revision: {revision}}}")).unwrap();
            assert_eq!(spec.model.revision.as_deref(), Some(revision));
        }
        let spec = parse_spec("model: a/b\nsuspend: Yes\nserve: off\ntarget: {batch_size: 010}").unwrap();
        assert!(spec.suspend);
        assert_eq!(spec.serve, None);
        assert_eq!(spec.target.batch_size, Some(10));
    }

    #[test]
    fn every_kind_of_value_is_deserialized() {
        let text = "
model: {hub: a/b, overrides: {a: 1e3, b: [0123, no, x, ~]}, lora: [{path: x, scale: 2}]}
quantization: {weights: Q4_0, alpha: 0.3, lm_head: int8}
parallelism: auto
serve: {flash_attention: on, defaults: {logit_bias: {5: -1.5}, stop: [1]}}
";
        let spec = json!(parse_spec(text).unwrap());
        assert_eq!(spec["model"]["overrides"], json!({ "a": 1000.0, "b": [123, false, "x", null] }));
        assert_eq!(spec["model"]["lora"][0]["scale"], 2.0);
        assert_eq!(spec["quantization"]["weights"], "q4_0");
        assert_eq!(spec["quantization"]["alpha"], json!(0.3_f32));
        assert_eq!(spec["parallelism"]["layout"], "auto");
        assert_eq!(spec["serve"]["flash_attention"], true);
        assert_eq!(spec["serve"]["defaults"]["logit_bias"], json!({ "5": -1.5 }));
        assert_eq!(spec["serve"]["defaults"]["stop"], json!(["1"]));
    }

    #[test]
    fn all_problems_are_reported_and_a_misspelled_key_only_once() {
        let problems = parse_spec("modle: a/b\ntarget:\n  batch_size: 0").unwrap_err();
        let lines: Vec<usize> = problems.iter().map(|problem| problem.line).collect();
        assert_eq!(lines, [1, 3]);
    }
}
