//! In Python's Jinja, `+` escapes a text that it joins to one marked `safe`, even with automatic escaping off.
//!
//! minijinja's `+` cannot be replaced. So in a template that uses `safe`, each sum is rewritten as a call of [`sum`].

use std::sync::LazyLock;

use minijinja::value::Rest;
use minijinja::{Error, Value};
use regex::{Captures, Regex};

use super::integers;
use super::limits::{MAX_TEXT_BYTES, too_long};

/// The name under which a template finds [`sum`].
pub const SUM: &str = "__sum";
const STRING: &str = r#"'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*""#;
/// Words and symbols that bind more loosely than `+`, and so end a sum.
const SEPARATORS: [&str; 15] =
    [",", ":", "=", "!", "<", ">", "if", "else", "and", "or", "not", "in", "recursive", "as", "import"];

static USES_SAFE: LazyLock<Regex> = LazyLock::new(|| regex(r"\|\s*safe\b"));
/// A comment, a raw block, or a tag with its opening and its code.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    let raw = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw\s*[-+]?%\}";
    let code = format!(r#"(?:{STRING}|[^'"])*?"#);
    regex(&format!(
        r"(?s)\{{#.*?#\}}|{raw}|(\{{\{{[-+]?)({code})([-+]?\}}\}})|(\{{%[-+]?\s*\w+)({code})([-+]?%\}})"
    ))
});
/// A string, a number, a name with the dot before it, or a symbol.
static TOKEN: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r"(?s){STRING}|[0-9][0-9_.]*(?:[eE][-+]?[0-9]+)?|\.?\w+|\S")));

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// Rewrites each `a + b + c` as `__sum(a, b, c)`, if the template uses the filter `safe`.
pub fn rewrite_sums(source: &str) -> String {
    if !USES_SAFE.is_match(source) {
        return source.into();
    }
    let rewritten = TAG.replace_all(source, |captures: &Captures| {
        let parts: Vec<&str> = captures.iter().skip(1).flatten().map(|part| part.as_str()).collect();
        match parts[..] {
            [opening, code, closing] => format!("{opening}{}{closing}", rewrite_code(code)),
            _ => captures[0].to_owned(),
        }
    });
    rewritten.into()
}

/// A run of operands within one pair of brackets. All positions are in the tag's code.
#[derive(Default)]
struct SumChain {
    start: usize,
    /// The position of each `+`.
    pluses: Vec<usize>,
    /// Whether the chain has a `-` or an `is` test. Such a chain is taken to compute with numbers, and is not
    /// rewritten.
    is_arithmetic: bool,
}

/// Replaces `removed` bytes at a position of the tag's code.
struct Edit {
    position: usize,
    removed: usize,
    text: String,
}

impl SumChain {
    fn starting_at(start: usize) -> Self {
        Self { start, ..Self::default() }
    }

    /// Ends the chain at `end`, and adds the edits that turn it into a call.
    fn close(self, end: usize, edits: &mut Vec<Edit>) {
        if self.pluses.is_empty() || self.is_arithmetic {
            return;
        }
        edits.push(Edit { position: self.start, removed: 0, text: format!(" {SUM}(") });
        edits.extend(self.pluses.into_iter().map(|position| Edit { position, removed: 1, text: ",".into() }));
        edits.push(Edit { position: end, removed: 0, text: ") ".into() });
    }
}

/// Rewrites the sums in the code of one tag. Code with unbalanced brackets stays as it is.
fn rewrite_code(code: &str) -> String {
    let mut chain = SumChain::starting_at(0);
    let mut enclosing_chains = Vec::new();
    let mut edits = Vec::new();
    for token in TOKEN.find_iter(code) {
        match token.as_str() {
            "+" => chain.pluses.push(token.start()),
            "-" | "is" => chain.is_arithmetic = true,
            "(" | "[" | "{" => {
                enclosing_chains.push(std::mem::replace(&mut chain, SumChain::starting_at(token.end())))
            }
            ")" | "]" | "}" => match enclosing_chains.pop() {
                Some(enclosing) => std::mem::replace(&mut chain, enclosing).close(token.start(), &mut edits),
                None => return code.into(),
            },
            word if SEPARATORS.contains(&word) => {
                std::mem::replace(&mut chain, SumChain::starting_at(token.end()))
                    .close(token.start(), &mut edits);
            }
            _ => {}
        }
    }
    // The tag was cut short at the braces of a nested map.
    if !enclosing_chains.is_empty() {
        return code.into();
    }
    chain.close(code.len(), &mut edits);
    apply_edits(code, edits)
}

fn apply_edits(code: &str, mut edits: Vec<Edit>) -> String {
    edits.sort_by_key(|edit| edit.position);
    let mut rewritten = String::new();
    let mut copied = 0;
    for Edit { position, removed, text } in edits {
        rewritten += &code[copied..position];
        rewritten += &text;
        copied = position + removed;
    }
    rewritten + &code[copied..]
}

/// Adds its arguments from left to right, as Python does.
pub fn sum(operands: Rest<Value>) -> Result<Value, Error> {
    let mut operands = operands.0.into_iter();
    let first = operands.next().unwrap_or_default();
    operands.try_fold(first, add)
}

fn add(left: Value, right: Value) -> Result<Value, Error> {
    let (Some(start), Some(end)) = (left.as_str(), right.as_str()) else {
        return integers::operate(&left, "+", &right);
    };
    if start.len() + end.len() > MAX_TEXT_BYTES {
        return Err(too_long());
    }
    Ok(match (left.is_safe(), right.is_safe()) {
        (false, false) => Value::from(format!("{start}{end}")),
        (false, true) => Value::from_safe_string(escape(start) + end),
        (true, false) => Value::from_safe_string(format!("{start}{}", escape(end))),
        (true, true) => Value::from_safe_string(format!("{start}{end}")),
    })
}

/// Escapes HTML with the entities of Python's MarkupSafe.
fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;")];
    entities.into_iter().fold(text.into(), |text, (character, entity)| text.replace(character, entity))
}
