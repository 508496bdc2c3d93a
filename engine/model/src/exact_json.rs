//! JSON whose integers keep all their digits, as in Python.
//!
//! `serde_json` makes a float of an integer past 64 bits. Its feature against that changes how every type in the
//! program is read, so such an integer travels as an object with one reserved key instead.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// It is too long to be a part of a special token, so what protects a client's text leaves it alone.
const KEY: &str = "$enginery::integer_with_all_its_digits";

/// A string is matched whole, so that no number is looked for inside it.
static STRING_OR_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s)"(?:[^"\\]|\\.)*"|-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"#).expect("it is valid")
});
/// Every integer of up to 18 digits fits, so most texts need no closer look.
static LONG_DIGITS: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9]{19}").expect("it is valid"));
/// Quotes inside a string are escaped, so this matches only a whole object.
static WRAPPED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r#"\{{"{}":"(-?[1-9][0-9]*)"\}}"#, regex::escape(KEY))).expect("it is valid")
});

/// Whether [`parse`] might give something else than `serde_json`.
pub fn may_have_long_integers(text: &str) -> bool {
    LONG_DIGITS.is_match(text)
}

pub fn parse(text: &str) -> serde_json::Result<Value> {
    if !may_have_long_integers(text) {
        return text.parse();
    }
    let wrapped = STRING_OR_NUMBER.replace_all(text, |found: &Captures| {
        let token = &found[0];
        let is_long = is_integer(token) && token.parse::<i64>().is_err() && token.parse::<u64>().is_err();
        if is_long { format!(r#"{{"{KEY}":"{token}"}}"#) } else { token.into() }
    });
    wrapped.parse()
}

/// Compact JSON, with each long integer as the number that it was.
pub fn to_string(value: &Value) -> String {
    let text = value.to_string();
    match WRAPPED.replace_all(&text, "$1") {
        Cow::Borrowed(_) => text,
        Cow::Owned(unwrapped) => unwrapped,
    }
}

/// With the nearest float in place of each long integer, for code that knows nothing of them.
pub fn rounded(value: &Value) -> Value {
    to_string(value).parse().unwrap_or_else(|_| value.clone())
}

/// The sign and the digits, if the value stands for a long integer.
pub(crate) fn long_integer(value: &Value) -> Option<&str> {
    let entries = value.as_object().filter(|entries| entries.len() == 1)?;
    entries.get(KEY)?.as_str().filter(|digits| is_integer(digits))
}

fn is_integer(token: &str) -> bool {
    let digits = token.strip_prefix('-').unwrap_or(token);
    !digits.is_empty() && !digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit())
}
