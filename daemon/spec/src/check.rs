//! Reads a YAML tree as the schema directs, and gathers every fault with its line.
//!
//! The schema decides what a scalar is, so the revision `1.10` stays text.

use std::sync::LazyLock;

use enginery_model::nearest;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::quantization::foreign;
use crate::yaml::{Kind, Node, Pair};
use crate::{Fault, Spec, keys};

static SCHEMA: LazyLock<Value> = LazyLock::new(keys::schema_of::<Spec>);
const MAX_FAULTS: usize = 20;

pub fn spec(root: &Node) -> Result<Spec, Vec<Fault>> {
    let mut value = Checker::run(root, &SCHEMA, "", true)?;
    keys::expand(&mut value);
    serde_json::from_value(value)
        .map_err(|cause| vec![Fault::new(root.line, cause.to_string(), "docs/spec.md lists the keys")])
}

/// A base may leave any key to the spec that extends it.
pub fn base(root: &Node) -> Result<(), Vec<Fault>> {
    Checker::run(root, &SCHEMA, "", false).map(drop)
}

/// For an entry of another file. `path` names it.
pub fn against<T: DeserializeOwned>(node: &Node, schema: &Value, path: &str) -> Result<T, Vec<Fault>> {
    serde_json::from_value(Checker::run(node, schema, &excerpt(path), true)?)
        .map_err(|cause| vec![Fault::new(node.line, cause.to_string(), "docs/targets.md lists the keys")])
}

struct Checker<'a> {
    root: &'a Value,
    faults: Vec<Fault>,
    is_whole: bool,
}

impl<'a> Checker<'a> {
    fn run(node: &Node, root: &'a Value, path: &str, is_whole: bool) -> Result<Value, Vec<Fault>> {
        let mut checker = Self { root, faults: Vec::new(), is_whole };
        let value = checker.value(node, root, path, node.line);
        if checker.faults.is_empty() { Ok(value) } else { Err(checker.faults) }
    }

    fn refuse(&mut self, line: usize, message: String, hint: impl Into<String>) -> Value {
        if self.faults.len() < MAX_FAULTS {
            self.faults.push(Fault::new(line, message, hint));
        }
        Value::Null
    }

    /// `line` is that of the key.
    fn value(&mut self, node: &Node, whole: &Value, path: &str, line: usize) -> Value {
        let schema = match (&node.kind, whole.get("anyOf")) {
            (Kind::Map(_) | Kind::Null, Some(forms)) => &forms[1],
            (_, Some(forms)) => &forms[0],
            (_, None) => whole,
        };
        let found = match (&node.kind, schema["type"].as_str().unwrap_or_default()) {
            (Kind::Map(pairs), "object") if schema["additionalProperties"] == true => {
                within(pairs.len() as f64, schema, "minProperties", "maxProperties").then(|| untyped(node))
            }
            (Kind::Map(pairs), "object") => Some(self.map(pairs, schema, path, line)),
            // A section whose lines are all commented out.
            (Kind::Null, "object") => Some(self.map(&[], schema, path, line)),
            (Kind::Null, "array") => Some(Value::Array(Vec::new())),
            (Kind::List(items), "array") if within(items.len() as f64, schema, "minItems", "maxItems") => {
                let items = items.iter().enumerate().map(|(index, item)| {
                    self.value(item, &schema["items"], &format!("{path}[{index}]"), item.line)
                });
                Some(items.collect())
            }
            (Kind::Scalar { text, .. }, _) if schema["enum"].is_array() => {
                Some(self.word(text, schema, path, line))
            }
            (Kind::Scalar { text, .. }, kind) => scalar(text, kind, schema),
            _ => None,
        };
        found.unwrap_or_else(|| {
            let subject = if path.is_empty() { "a spec".into() } else { format!("`{path}`") };
            let (found, hint) = match &node.kind {
                Kind::Null => ("empty".into(), "give it a value, or remove the key".into()),
                Kind::List(items) => (format!("a list of {}", items.len()), help(whole)),
                Kind::Map(_) => ("a mapping".into(), help(whole)),
                Kind::Scalar { text, .. } => (format!("`{}`", excerpt(text)), help(whole)),
            };
            let hint = if path.is_empty() { "the shortest spec is `model: owner/name`".into() } else { hint };
            self.refuse(line, format!("{subject} must be {}, but it is {found}", expected(whole)), hint)
        })
    }

    fn map(&mut self, pairs: &[Pair], schema: &Value, path: &str, line: usize) -> Value {
        let within = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
        let valid = keys_of(schema);
        let (mut map, mut meant) = (Map::new(), Vec::new());
        for Pair { key, line, value } in pairs {
            let path = within(&excerpt(key));
            let any = Some(&schema["additionalProperties"]).filter(|any| any.is_object());
            if let Some(schema) = schema["properties"].get(key).or(any) {
                map.insert(key.clone(), self.value(value, schema, &path, *line));
            } else if let Some(hint) = foreign::key(&path) {
                self.refuse(*line, format!("unknown key `{path}`"), hint);
            } else {
                let hint = match (home(self.root, key), nearest(key, valid.iter().copied())) {
                    (Some(home), _) => format!("did you mean `{home}`? Check the indent"),
                    (None, Some(word)) => {
                        meant.push(word);
                        format!("did you mean `{word}`?")
                    }
                    (None, None) => format!("the keys here are {}", valid.join(", ")),
                };
                self.refuse(*line, format!("unknown key `{path}`"), hint);
            }
        }
        for key in words(&schema["required"]) {
            if self.is_whole && !map.contains_key(key) && !meant.contains(&key) {
                self.refuse(line, format!("`{}` is missing", within(key)), help(&schema["properties"][key]));
            }
        }
        Value::Object(map)
    }

    fn word(&mut self, text: &str, schema: &Value, path: &str, line: usize) -> Value {
        let (word, valid) = (text.trim().to_lowercase(), words(&schema["enum"]));
        if valid.contains(&word.as_str()) {
            return word.into();
        }
        let switches = schema["enum"].as_array().is_some_and(|all| all.contains(&true.into()));
        if let Some(switch) = boolean(&word).filter(|_| switches) {
            return switch.into();
        }
        let choices =
            format!("the choices are {}{}", if switches { "true, false, " } else { "" }, valid.join(", "));
        let hint = match (foreign::weights(path, &word), nearest(&word, valid.iter().copied())) {
            (Some(hint), _) => hint,
            (None, Some(word)) => format!("did you mean `{word}`? All {choices}"),
            (None, None) => choices,
        };
        self.refuse(line, format!("`{path}` cannot be `{}`", excerpt(text)), hint)
    }
}

/// For values that the schema does not know.
fn untyped(node: &Node) -> Value {
    match &node.kind {
        Kind::Null => Value::Null,
        Kind::List(items) => items.iter().map(untyped).collect(),
        Kind::Map(pairs) => pairs.iter().map(|pair| (pair.key.clone(), untyped(&pair.value))).collect(),
        Kind::Scalar { text, .. } => {
            let typed = ["integer", "number", "boolean"]
                .into_iter()
                .find_map(|kind| scalar(text, kind, &Value::Null));
            typed.unwrap_or(text.as_str().into())
        }
    }
}

fn scalar(text: &str, kind: &str, schema: &Value) -> Option<Value> {
    let in_range = |number: f64| number.is_finite() && within(number, schema, "minimum", "maximum");
    match kind {
        "string" => {
            within(text.chars().count() as f64, schema, "minLength", "maxLength").then(|| text.into())
        }
        "integer" => text.parse::<i64>().ok().filter(|number| in_range(*number as f64)).map(Value::from),
        "number" => text.parse::<f64>().ok().filter(|number| in_range(*number)).map(Value::from),
        "boolean" => boolean(text).map(Value::from),
        _ => None,
    }
}

pub fn boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn within(value: f64, schema: &Value, low: &str, high: &str) -> bool {
    schema[low].as_f64().is_none_or(|low| value >= low)
        && schema[high].as_f64().is_none_or(|high| value <= high)
}

fn expected(schema: &Value) -> String {
    if let Some(forms) = schema["anyOf"].as_array() {
        return forms.iter().map(expected).collect::<Vec<_>>().join(" or ");
    }
    let range = |low: &str, high: &str| match (schema.get(low), schema.get(high)) {
        (Some(low), Some(high)) => format!("from {low} to {high}"),
        (Some(low), None) => format!("of at least {low}"),
        (None, Some(high)) => format!("of at most {high}"),
        (None, None) => String::new(),
    };
    let counted = |what: &str, range: String, unit: &str| {
        if range.is_empty() { what.to_owned() } else { format!("{what} {range}{unit}") }
    };
    match schema["type"].as_str().unwrap_or_default() {
        "integer" if schema["minimum"] == schema["maximum"] && !schema["minimum"].is_null() => {
            schema["minimum"].to_string()
        }
        "integer" => counted("a whole number", range("minimum", "maximum"), ""),
        "number" => counted("a number", range("minimum", "maximum"), ""),
        _ if schema["enum"].is_array() => "a word".into(),
        "string" => counted("a text", range("minLength", "maxLength"), " characters"),
        "array" => counted("a list", range("minItems", "maxItems"), " items"),
        "boolean" => "true, false".into(),
        _ => match schema.get("maxProperties") {
            Some(most) => format!("a mapping of at most {most} keys"),
            None => "a mapping of keys".into(),
        },
    }
}

fn help(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or("docs/spec.md lists the keys").into()
}

fn words(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

fn keys_of(schema: &Value) -> Vec<&str> {
    schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect()
}

/// Where a key that is out of place belongs.
fn home(schema: &Value, key: &str) -> Option<String> {
    let properties = schema.get("anyOf").map_or(schema, |forms| &forms[1])["properties"].as_object()?;
    if properties.contains_key(key) {
        return Some(key.into());
    }
    properties.iter().find_map(|(outer, schema)| Some(format!("{outer}.{}", home(schema, key)?)))
}

pub fn excerpt(text: &str) -> String {
    let short: String = text.chars().take(100).collect();
    if short.len() < text.len() { short + "…" } else { short }
}
