//! Collects the rules of a grammar in llguidance's form of Lark. The methods return expressions.

use enginery_model::text::reply::{Hole, Part, Pattern};
use enginery_model::text::{PieceKind, Tokenizer};
use enginery_runtime::Grammar;
use serde_json::{Value, json};

/// The terminal for any text without special tokens.
pub const ANY_TEXT: &str = "TEXT";
/// White space is limited everywhere, or a confused model could fill the context with it.
pub const OPTIONAL_SPACE: &str = r"/\s{1,4}/?";

pub struct LarkBuilder<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
}

/// A grammar matches a special token only by its id, and never as text.
enum Symbol {
    Text(String),
    Special(u32),
    Hole(Hole),
}

impl<'a> LarkBuilder<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: vec![format!("{ANY_TEXT}: /(?s:.*)/")] }
    }

    pub fn finish(self, start: &str) -> Grammar {
        Grammar(format!("start: {start}\n{}", self.rules.join("\n")))
    }

    /// Adds a rule, and returns its name. Lark takes a name in capitals for a terminal.
    fn define(&mut self, name: &str, options: &str, body: &str) -> String {
        let name = format!("{name}{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}"));
        name
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// Matches JSON of this schema.
    pub fn json(&mut self, mut schema: Value) -> String {
        if !schema.is_object() {
            schema = json!({ "allOf": [schema] });
        }
        schema["x-guidance"] =
            json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
        self.rule(&format!("%json {schema}"))
    }

    /// Matches markup exactly as the template writes it.
    pub fn markup(&self, pattern: &Pattern) -> String {
        to_expression(&self.symbols(pattern))
    }

    /// Matches any text, and then the markup, which has no holes.
    pub fn text_until(&mut self, markup: &Pattern) -> String {
        let symbols = self.symbols(markup);
        match &symbols[..] {
            [Symbol::Special(_), ..] => format!("{ANY_TEXT}? {}", to_expression(&symbols)),
            [Symbol::Text(text), rest @ ..] if !rest.is_empty() => {
                let before_token = self.define("ENDING", "", &format!("{ANY_TEXT} {}", json!(text)));
                format!("{before_token} {}", to_expression(rest))
            }
            _ => self.define("rule", "[lazy]", &format!("{ANY_TEXT} {}", to_expression(&symbols))),
        }
    }

    fn symbols(&self, pattern: &Pattern) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        let mut text = String::new();
        for part in pattern.parts() {
            match part {
                Part::Word(word) | Part::Space(word) => text += word,
                Part::Hole(hole) => {
                    self.add_text(&std::mem::take(&mut text), &mut symbols);
                    symbols.push(Symbol::Hole(*hole));
                }
            }
        }
        self.add_text(&text, &mut symbols);
        symbols
    }

    fn add_text(&self, mut text: &str, symbols: &mut Vec<Symbol>) {
        for id in self.tokenizer.markers(text) {
            if let Some(piece) = self.tokenizer.piece(id)
                && piece.kind == PieceKind::Special
                && let Some((before, after)) = text.split_once(&piece.spelling)
            {
                if !before.is_empty() {
                    symbols.push(Symbol::Text(before.into()));
                }
                symbols.push(Symbol::Special(id));
                text = after;
            }
        }
        if !text.is_empty() {
            symbols.push(Symbol::Text(text.into()));
        }
    }
}

fn to_expression(symbols: &[Symbol]) -> String {
    let expressions = symbols.iter().map(|symbol| match symbol {
        Symbol::Text(text) => json!(text).to_string(),
        Symbol::Special(id) => format!("<[{id}]>"),
        Symbol::Hole(Hole::Index) => "/[0-9]{1,3}/".into(),
        Symbol::Hole(Hole::Type) => "/[a-z]{1,8}/".into(),
        Symbol::Hole(_) => "/[a-zA-Z0-9_-]{1,40}/".into(),
    });
    expressions.collect::<Vec<_>>().join(" ")
}

pub fn one_of(alternatives: &[String]) -> String {
    format!("({})", alternatives.join(" | "))
}
