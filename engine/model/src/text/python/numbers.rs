//! Numbers in a template, spelt as Python spells them.
//!
//! A float stays minijinja's own, so a template can compute with it. minijinja spells an exponent otherwise than
//! Python, so each value goes through [`printable`] at the moment that it becomes text.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr, Rest, Tuple, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters, tests};

use super::big_integer;
use super::limits::{MAX_DEPTH, MAX_TEXT_BYTES, too_deep, too_long};
use crate::exact_json;

/// The name under which a template finds [`printable`].
pub const PRINTABLE: &str = "__spelled";

/// A float's text. Unlike a string, it gets no quotes in a printed list.
#[derive(Debug)]
struct FloatText(String);

impl Object for FloatText {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn as_float(value: &Value) -> Option<f64> {
    if tests::is_float(value) { f64::try_from(value.clone()).ok() } else { None }
}

/// Python's `repr`: the shortest digits, with an exponent of two digits or more below 1e-4 and from 1e16 on.
fn repr(number: f64) -> String {
    // Rust's debug form switches to an exponent at the same sizes.
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// Converts a request's JSON into the value that a template gets.
pub fn template_value(json: &serde_json::Value) -> Result<Value, Error> {
    if let Some(digits) = exact_json::long_integer(json) {
        return big_integer::parse(digits);
    }
    match json {
        serde_json::Value::String(text) => Ok(text.as_str().into()),
        serde_json::Value::Array(items) => items.iter().map(template_value).collect(),
        serde_json::Value::Object(entries) => {
            let mut pairs = Vec::new();
            for (key, value) in entries {
                pairs.push((key.as_str(), template_value(value)?));
            }
            Ok(Value::from_pairs(pairs))
        }
        _ => Ok(Value::from(minijinja::value::Serde(json))),
    }
}

/// Writes a number as `json.dumps` does. Returns `None` for a value that serde writes in the same way.
pub fn as_json(value: &Value) -> Option<String> {
    if big_integer::is_big(value) {
        return Some(value.to_string());
    }
    Some(repr(as_float(value)?).replace("nan", "NaN").replace("inf", "Infinity"))
}

/// Returns a value that prints as this one does in Python. It is good for nothing but printing.
pub fn printable(value: &Value) -> Result<Value, Error> {
    // Each item prints as at least one byte, so the limit on a text's bytes also limits the items.
    let mut items_left = MAX_TEXT_BYTES;
    Ok(replace_floats(value, 0, &mut items_left)?.unwrap_or_else(|| value.clone()))
}

/// Replaces every float in a value with its text, or returns `None` if there is none. A list may hold one list many
/// times, so the items are counted against a limit.
fn replace_floats(value: &Value, depth: usize, items_left: &mut usize) -> Result<Option<Value>, Error> {
    if let Some(number) = as_float(value) {
        return Ok(Some(Value::from_object(FloatText(repr(number)))));
    }
    let is_map = value.kind() == ValueKind::Map;
    let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    // An iterable without a length may give its items only once, so it is left alone.
    if !(is_map || is_list) || value.len().is_none() {
        return Ok(None);
    }
    if depth > MAX_DEPTH {
        return Err(too_deep());
    }

    let mut keys = Vec::new();
    let mut items = Vec::new();
    let mut has_float = false;
    for mut item in value.try_iter()? {
        *items_left = items_left.checked_sub(1).ok_or_else(too_long)?;
        if is_map {
            let key = item;
            item = value.get_item(&key)?;
            keys.push(key);
        }
        let changed = replace_floats(&item, depth + 1, items_left)?;
        has_float |= changed.is_some();
        items.push(changed.unwrap_or(item));
    }
    Ok(if !has_float {
        None
    } else if is_map {
        Some(Value::from_pairs(keys.into_iter().zip(items)))
    } else if value.is_tuple() {
        Some(Tuple::from(items).into())
    } else {
        Some(items.into())
    })
}

/// Prepares the arguments of `format`, which prints a bare float correctly and needs it as a number.
pub fn format_arguments(arguments: &[Value]) -> Result<Vec<Value>, Error> {
    let formatted = arguments.iter().map(|argument| {
        if argument.is_number() || argument.is_kwargs() { Ok(argument.clone()) } else { printable(argument) }
    });
    formatted.collect()
}

/// Makes a template print floats as Python does.
pub fn install(environment: &mut Environment) {
    environment.add_filter(PRINTABLE, printable);
    environment
        .add_filter("string", |state: &State, value: &Value| filters::string(state, &printable(value)?));
    environment.add_filter("format", |state: &mut State, pattern: &Value, arguments: Rest<ValueOrKwargs>| {
        let arguments = format_arguments(&arguments.into_values())?;
        filters::format(state, pattern, Rest(arguments.into_iter().map(ValueOrKwargs::from).collect()))
    });
    environment
        .set_formatter(|out, state, value| minijinja::escape_formatter(out, state, &printable(value)?));
}
