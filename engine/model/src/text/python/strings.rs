//! The methods and filters for strings that minijinja lacks, or computes differently from Python.

use minijinja::value::{Kwargs, from_args};
use minijinja::{Environment, Error, Value};
use minijinja_contrib::pycompat;

use super::limits::{MAX_TEXT_BYTES, too_long};
use super::numbers::format_arguments;

const DEFAULT_INDENT: usize = 4;
const MAX_INDENT: usize = 256;

pub fn install(environment: &mut Environment) {
    environment.add_filter("indent", indent);
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        match (value.as_str(), method) {
            (Some(text), "rsplit") => {
                let (separator, max_splits) = from_args(arguments)?;
                Ok(rsplit(text, separator, max_splits))
            }
            (Some(text), "partition" | "rpartition" | "removeprefix" | "removesuffix") => {
                let (argument,): (&str,) = from_args(arguments)?;
                Ok(call_with_string(text, method, argument))
            }
            (Some(_), "format") => {
                pycompat::unknown_method_callback(state, value, method, &format_arguments(arguments)?)
            }
            _ => pycompat::unknown_method_callback(state, value, method, arguments),
        }
    });
}

/// Calls one of the methods that take one string.
fn call_with_string(text: &str, method: &str, argument: &str) -> Value {
    let around = |(before, after)| [before, argument, after];
    match method {
        "partition" => text.split_once(argument).map_or([text, "", ""], around).into_iter().collect(),
        "rpartition" => text.rsplit_once(argument).map_or(["", "", text], around).into_iter().collect(),
        "removeprefix" => text.strip_prefix(argument).unwrap_or(text).into(),
        _ => text.strip_suffix(argument).unwrap_or(text).into(),
    }
}

/// Python's `str.rsplit`. A negative `max_splits` means no limit.
fn rsplit(text: &str, separator: Option<&str>, max_splits: Option<i64>) -> Value {
    let max_splits = max_splits.and_then(|count| usize::try_from(count).ok()).unwrap_or(text.len());
    let parts_from_end: Vec<&str> = match separator {
        Some(separator) => text.rsplitn(max_splits.saturating_add(1), separator).collect(),
        None => rsplit_whitespace(text, max_splits),
    };
    parts_from_end.into_iter().rev().collect()
}

/// Splits at runs of white space, and returns the last word first.
fn rsplit_whitespace(text: &str, max_splits: usize) -> Vec<&str> {
    let mut words = Vec::new();
    let mut rest = text.trim_end();
    while words.len() < max_splits
        && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
    {
        words.push(word);
        rest = before.trim_end();
    }
    if !rest.is_empty() {
        words.push(rest);
    }
    words
}

/// Jinja's `indent` filter. minijinja's own drops a newline at the end.
fn indent(
    text: &str,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    named: Kwargs,
) -> Result<String, Error> {
    let width = named.get::<Option<usize>>("width")?.or(width).unwrap_or(DEFAULT_INDENT);
    let indents_first_line = named.get::<Option<bool>>("first")?.or(first) == Some(true);
    let indents_blank_lines = named.get::<Option<bool>>("blank")?.or(blank) == Some(true);
    named.assert_all_used()?;

    let margin = " ".repeat(width.min(MAX_INDENT));
    if text.len() + margin.len() * text.matches('\n').count() > MAX_TEXT_BYTES {
        return Err(too_long());
    }
    let mut indented = String::new();
    for (index, line) in text.split('\n').enumerate() {
        if index > 0 {
            indented.push('\n');
        }
        let needs_margin =
            if index == 0 { indents_first_line } else { indents_blank_lines || !line.is_empty() };
        if needs_margin {
            indented.push_str(&margin);
        }
        indented.push_str(line);
    }
    Ok(indented)
}

#[cfg(test)]
mod tests {
    /// The expected values are what Python gives.
    #[test]
    fn strings_are_split_and_indented_as_in_python() {
        let mut environment = minijinja::Environment::new();
        super::install(&mut environment);
        for (expression, expected) in [
            ("' a b  c '.rsplit(none, 1) | join('|')", " a b|c"),
            ("'a,b,c'.rsplit(',', 1) | join('|')", "a,b|c"),
            ("'a=b=c'.partition('=') | join('|')", "a|=|b=c"),
            ("'abc'.rpartition('=') | join('|')", "||abc"),
            ("'abc'.removeprefix('a').removesuffix('x')", "bc"),
            (r"'a\n\nb\n' | indent(2)", "a\n\n  b\n"),
        ] {
            let source = ["{{ ", expression, " }}"].concat();
            assert_eq!(environment.render_str(&source, ()).unwrap(), expected);
        }
    }
}
