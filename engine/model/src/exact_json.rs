//! JSON as Python reads it: integers keep all their digits, and a float need not be finite.
//!
//! `serde_json` makes a float of an integer past 64 bits. Its `arbitrary_precision` feature would prevent that, but
//! changes how every type in the program is read, so such an integer travels as an object with one reserved key
//! instead.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// The reserved key. It is too long to be a part of a special token, so the code that guards a client's text against
/// special tokens leaves the key alone.
const WRAPPER_KEY: &str = "$enginery::integer_with_all_its_digits";

/// A string is matched whole, so that no number is looked for inside it.
static STRING_OR_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s)"(?:[^"\\]|\\.)*"|-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"#).expect("it is valid")
});
/// Every integer of up to 18 digits fits into 64 bits, so most texts need no closer look.
static LONG_DIGITS: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9]{19}").expect("it is valid"));
/// Quotes inside a string are escaped, so this matches only a whole object.
static WRAPPED_INTEGER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r#"\{{"{}":"(-?[1-9][0-9]*)"\}}"#, regex::escape(WRAPPER_KEY))).expect("it is valid")
});

/// Strings are matched whole here too, so that `NaN` inside one stays as it is.
static STRING_OR_NON_FINITE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?s)"(?:[^"\\]|\\.)*"|Infinity|NaN"#).expect("it is valid"));

/// Python writes `Infinity` and `NaN`, as in the configs of Mamba models, and standard JSON has neither.
/// Infinity becomes the largest float. NaN becomes a string, which a key that needs a number then refuses.
pub(crate) fn without_non_finite(text: &str) -> Cow<'_, str> {
    if !text.contains("Infinity") && !text.contains("NaN") {
        return Cow::Borrowed(text);
    }
    STRING_OR_NON_FINITE.replace_all(text, |captures: &Captures| match &captures[0] {
        "Infinity" => format!("{:e}", f64::MAX),
        "NaN" => r#""NaN""#.into(),
        string => string.into(),
    })
}

/// Whether [`parse`] might give another result than `serde_json`.
pub fn may_have_long_integers(text: &str) -> bool {
    LONG_DIGITS.is_match(text)
}

/// Parses JSON, and wraps each integer that does not fit into 64 bits.
pub fn parse(text: &str) -> serde_json::Result<Value> {
    if !may_have_long_integers(text) {
        return text.parse();
    }
    let wrapped = STRING_OR_NUMBER.replace_all(text, |captures: &Captures| {
        let token = &captures[0];
        let is_long = is_integer(token) && token.parse::<i64>().is_err() && token.parse::<u64>().is_err();
        if is_long { format!(r#"{{"{WRAPPER_KEY}":"{token}"}}"#) } else { token.into() }
    });
    wrapped.parse()
}

/// Writes compact JSON, with each long integer as the number that it was.
pub fn to_string(value: &Value) -> String {
    let text = value.to_string();
    match WRAPPED_INTEGER.replace_all(&text, "$1") {
        Cow::Borrowed(_) => text,
        Cow::Owned(unwrapped) => unwrapped,
    }
}

/// Replaces each long integer with the nearest float, for code that does not know the wrapper.
pub fn rounded(value: &Value) -> Value {
    to_string(value).parse().unwrap_or_else(|_| value.clone())
}

/// The sign and the digits, if the value stands for a long integer.
pub(crate) fn long_integer(value: &Value) -> Option<&str> {
    let entries = value.as_object().filter(|entries| entries.len() == 1)?;
    entries.get(WRAPPER_KEY)?.as_str().filter(|digits| is_integer(digits))
}

fn is_integer(token: &str) -> bool {
    let digits = token.strip_prefix('-').unwrap_or(token);
    !digits.is_empty() && !digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit())
}
