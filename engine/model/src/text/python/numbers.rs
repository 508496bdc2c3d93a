//! Numbers in a template, spelt as Python spells them.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr};
use minijinja::{Environment, State, Value, filters, tests};

use crate::exact_json;

/// A number that minijinja would spell otherwise than Python: a float with an exponent, or an integer past 128 bits.
/// As an object it keeps its spelling everywhere, also after `~` and in a printed list, for which there is no hook.
/// The price is that a template must pass it through `float` to compute with it.
#[derive(Debug)]
struct Spelled {
    text: String,
    is_float: bool,
}

impl Object for Spelled {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

fn spelled(value: &Value) -> Option<&Spelled> {
    value.downcast_object_ref()
}

fn float(value: &Value) -> Option<f64> {
    if tests::is_float(value) { f64::try_from(value.clone()).ok() } else { None }
}

/// The nearest number of minijinja's own. Any other value stays as it is.
fn native(value: &Value) -> Value {
    match spelled(value).and_then(|number| number.text.parse::<f64>().ok()) {
        Some(number) => number.into(),
        None => value.clone(),
    }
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

/// A request's JSON as a template gets it.
pub fn template_value(json: &serde_json::Value) -> Value {
    if let Some(digits) = exact_json::long_integer(json) {
        return match digits.parse::<i128>() {
            Ok(integer) => integer.into(),
            Err(_) => Value::from_object(Spelled { text: digits.into(), is_float: false }),
        };
    }
    match json {
        serde_json::Value::Array(items) => items.iter().map(template_value).collect(),
        serde_json::Value::Object(entries) => {
            Value::from_pairs(entries.iter().map(|(key, value)| (key.as_str(), template_value(value))))
        }
        _ => {
            let value = Value::from(minijinja::value::Serde(json));
            match float(&value).map(repr) {
                Some(text) if text.contains('e') => Value::from_object(Spelled { text, is_float: true }),
                _ => value,
            }
        }
    }
}

/// As `json.dumps` writes it, for a number that serde would write otherwise.
pub fn as_json(value: &Value) -> Option<String> {
    if let Some(number) = spelled(value) {
        return Some(number.text.clone());
    }
    Some(repr(float(value)?).replace("nan", "NaN").replace("inf", "Infinity"))
}

/// Lets a template treat a [`Spelled`] as the number that it is, and prints the floats that the template computes.
pub fn install(environment: &mut Environment) {
    environment.add_test("number", |value: &Value| tests::is_number(&native(value)));
    environment.add_test("float", |value: &Value| {
        spelled(value).map_or_else(|| tests::is_float(value), |number| number.is_float)
    });
    environment.add_test("integer", |value: &Value| {
        spelled(value).map_or_else(|| tests::is_integer(value), |number| !number.is_float)
    });
    environment.add_filter("float", |state: &State, value: &Value, default: Option<Value>, named: Kwargs| {
        filters::float(state, &native(value), default, named)
    });
    environment.set_formatter(|out, state, value| match float(value) {
        Some(number) => minijinja::escape_formatter(out, state, &repr(number).into()),
        None => minijinja::escape_formatter(out, state, value),
    });
}
