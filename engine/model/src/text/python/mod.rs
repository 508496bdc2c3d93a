//! Makes minijinja behave as Jinja does in Python, under `transformers`.

mod big_integer;
mod integers;
mod limits;
mod markup;
mod numbers;
mod rewrite;
mod strings;
mod syntax_tree;
mod tojson;

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, Value};
use regex::Regex;

pub use self::big_integer::has_big_integer;
pub use self::limits::{MAX_TEXT_BYTES, invalid, too_long};
pub use self::numbers::template_value;
pub use self::rewrite::Operators;

/// Matches the `generation` tags, which mark the assistant's words for training and write nothing themselves.
static GENERATION_TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}").expect("the pattern is valid")
});

fn syntax() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

/// An environment with the settings, methods and filters that a template has in `transformers`.
pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax()?);
    environment.set_fuel(Some(limits::FUEL));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    strings::install(&mut environment);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
        Err(invalid(message))
    });
    environment.add_filter("tojson", tojson::tojson);
    environment.add_function(markup::SUM, markup::sum);
    numbers::install(&mut environment);
    integers::install(&mut environment);
    Ok(environment)
}

/// Rewrites a template's source where the environment alone cannot make it behave as in Python.
pub fn rewrite_source(source: &str, operators: Operators) -> Result<String, Error> {
    // Jinja reads every kind of line end as a newline.
    let source = source.replace("\r\n", "\n");
    // minijinja lacks the `generation` tags, so they become `with` tags, which also write nothing themselves.
    let source = GENERATION_TAG.replace_all(&source, "{%${1} ${2}with ${3}%}");
    let source = markup::rewrite_sums(&source);
    Ok(rewrite::rewrite(&source, syntax()?, operators))
}
