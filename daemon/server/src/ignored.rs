//! The fields of a request that had no effect. The response names them in a header, and the log names each once.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};

use axum::http::HeaderValue;
use axum::response::{IntoResponseParts, ResponseParts};

const IGNORED_HEADER: &str = "x-enginery-ignored";
const MAX_NAMES: usize = 32;
const MAX_NAME_CHARACTERS: usize = 80;
/// Clients can make up any number of names, so a process logs only this many.
const MAX_LOGGED_NAMES: usize = 256;

static LOGGED_NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

#[derive(Default)]
pub struct IgnoredFields(BTreeSet<String>);

impl IgnoredFields {
    /// Adds a field by its path, such as `messages[3].id`. The indices are dropped, so a list names a field once.
    pub fn add(&mut self, path: &str) {
        if self.0.len() == MAX_NAMES {
            return;
        }
        let mut name = String::new();
        for character in path.chars().take(MAX_NAME_CHARACTERS) {
            let is_index = name.ends_with('[') && character.is_ascii_digit();
            let is_plain = character.is_ascii_alphanumeric() || "_-.[]$=".contains(character);
            if !is_index {
                name.push(if is_plain { character } else { '?' });
            }
        }
        self.0.insert(name);
    }

    pub fn first(&self) -> Option<&str> {
        self.0.first().map(String::as_str)
    }

    fn log_new_names(&self) {
        let mut logged = LOGGED_NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        for name in &self.0 {
            if logged.len() < MAX_LOGGED_NAMES && logged.insert(name.clone()) {
                tracing::info!("a request has `{name}`, which is ignored");
            }
        }
    }
}

impl IntoResponseParts for IgnoredFields {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        if self.0.is_empty() {
            return Ok(parts);
        }
        self.log_new_names();
        let names = Vec::from_iter(self.0).join(", ");
        let value = HeaderValue::try_from(names).expect("the names have only printable characters");
        parts.headers_mut().insert(IGNORED_HEADER, value);
        Ok(parts)
    }
}

#[test]
fn a_name_is_listed_once_and_cannot_break_the_header() {
    let mut ignored = IgnoredFields::default();
    for path in ["messages[3].id", "messages[14].id", "a, b\r\nset-cookie: é"] {
        ignored.add(path);
    }
    assert_eq!(Vec::from_iter(ignored.0), ["a??b??set-cookie???", "messages[].id"]);
}
