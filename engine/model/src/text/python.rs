//! Jinja as it behaves in Python, under `transformers`.

pub mod integers;
pub mod numbers;
mod rewrite;
mod syntax_tree;

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex::Regex;

pub use self::rewrite::Operators;
use super::markup;

/// Template instructions per rendering; a long chat takes some ten thousand.
const FUEL: u64 = 5_000_000;
const MAX_INDENT: usize = 256;
/// Above that of the JSON that a request can hold.
pub const MAX_DEPTH: usize = 160;
/// Twice a request's body. Our filters check it as they go: minijinja charges fuel for a text only once it is there.
pub const MAX_TEXT_BYTES: usize = 8 << 20;

/// It marks the assistant's words for training, and writes nothing of its own.
static GENERATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}").expect("the pattern is valid")
});

fn syntax() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax()?);
    environment.set_fuel(Some(FUEL));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        match (value.as_str(), method) {
            (Some(text), "rsplit") => {
                from_args(arguments).map(|(separator, most)| rsplit(text, separator, most))
            }
            (Some(text), "partition" | "rpartition") => from_args(arguments).map(|(separator,): (&str,)| {
                let (parts, whole) = match method {
                    "partition" => (text.split_once(separator), [text, "", ""]),
                    _ => (text.rsplit_once(separator), ["", "", text]),
                };
                parts.map_or(whole, |(before, after)| [before, separator, after]).into_iter().collect()
            }),
            (Some(text), "removeprefix") => {
                from_args(arguments).map(|(start,): (&str,)| text.strip_prefix(start).unwrap_or(text).into())
            }
            (Some(text), "removesuffix") => {
                from_args(arguments).map(|(end,): (&str,)| text.strip_suffix(end).unwrap_or(text).into())
            }
            (Some(_), "format") => {
                let arguments = numbers::format_arguments(arguments)?;
                minijinja_contrib::pycompat::unknown_method_callback(state, value, method, &arguments)
            }
            _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
        }
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("indent", indent);
    environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
        Err(invalid(message))
    });
    environment.add_filter("tojson", super::tojson::tojson);
    environment.add_function(markup::SUM, markup::sum);
    numbers::install(&mut environment);
    integers::install(&mut environment);
    Ok(environment)
}

pub fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}

pub fn too_long() -> Error {
    invalid(format!("a text is longer than the limit of {} MiB", MAX_TEXT_BYTES >> 20))
}

pub fn too_deep() -> Error {
    invalid(format!("a value is nested deeper than the limit of {MAX_DEPTH}"))
}

pub fn source(source: &str, operators: Operators) -> Result<String, Error> {
    // Jinja reads every kind of line end as a newline.
    let source = source.replace("\r\n", "\n");
    let source = markup::rewrite_sums(&GENERATION.replace_all(&source, "{%${1} ${2}with ${3}%}"));
    Ok(rewrite::rewrite(&source, syntax()?, operators))
}

fn rsplit(text: &str, separator: Option<&str>, most: Option<i64>) -> Value {
    let count = most.and_then(|most| usize::try_from(most).ok()).unwrap_or(text.len()).saturating_add(1);
    let mut parts: Vec<&str> = match separator {
        Some(separator) => text.rsplitn(count, separator).collect(),
        None => {
            let (mut rest, mut words) = (text.trim_end(), Vec::new());
            while let Some((before, word)) =
                rest.rsplit_once(char::is_whitespace).filter(|_| words.len() + 1 < count)
            {
                words.push(word);
                rest = before.trim_end();
            }
            words.into_iter().chain(Some(rest).filter(|rest| !rest.is_empty())).collect()
        }
    };
    parts.reverse();
    parts.into_iter().collect()
}

/// minijinja's own drops a newline at the end.
fn indent(
    text: &str,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    named: Kwargs,
) -> Result<String, Error> {
    let margin = " ".repeat(named.get::<Option<usize>>("width")?.or(width).unwrap_or(4).min(MAX_INDENT));
    let first = named.get::<Option<bool>>("first")?.or(first) == Some(true);
    let blank = named.get::<Option<bool>>("blank")?.or(blank) == Some(true);
    named.assert_all_used()?;
    if text.len() + margin.len() * text.matches('\n').count() > MAX_TEXT_BYTES {
        return Err(too_long());
    }
    let lines = text.split('\n').enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        format!("{}{line}", if is_indented { &margin } else { "" })
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}
