//! The grammar of a reply whose shape is enforced. Users' text enters it only as JSON.

use enginery_model::text::marks::{ARGUMENTS, Calls, Layout};
use enginery_model::text::{PieceKind, Tokenizer};
use enginery_runtime::Grammar;
use serde_json::{Value, json};

use super::Shape;

const ANY: &str = r"/(?s:.*)/";

struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
}

impl Shape {
    /// `None` where the model may write what it likes.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Option<Grammar> {
        let is_free = !self.is_forced && self.format.is_none();
        if is_free && !self.tools.iter().any(|tool| tool.is_strict) {
            return None;
        }
        let mut writer = Writer { tokenizer, rules: Vec::new() };
        let mut answers: Vec<String> =
            self.format.iter().filter(|_| !self.is_forced).map(|schema| writer.json(schema)).collect();
        if let Some(calls) = self.calls {
            let body = writer.calls(self, calls);
            answers.extend(match (calls.layout, is_free) {
                (Layout::Bare, false) => vec![body],
                (Layout::Bare, true) => vec![body, r"/\s*[^{\s](?s:.*)/".into()],
                (_, false) => vec![format!("{} {body}", writer.mark(calls.open()))],
                (_, true) => {
                    let called = calls.opens.iter().map(|open| format!("{} {body}", writer.up_to(open)));
                    called.chain(["TEXT".into()]).collect()
                }
            });
        }
        let thoughts = self.thoughts.map(|own| {
            let rest = format!(r"{} /\s{{1,4}}/?", writer.up_to(own.close));
            if self.is_thinking { rest } else { format!("({} {rest})?", writer.mark(own.open)) }
        });
        let start = format!("start: {} ({})", thoughts.unwrap_or_default(), answers.join(" | "));
        Some(Grammar(format!("{start}\nTEXT: {ANY}\n{}", writer.rules.join("\n"))))
    }
}

impl Writer<'_> {
    fn rule(&mut self, options: &str, body: String) -> String {
        let name = format!("rule{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}"));
        name
    }

    /// Free white space would let a model that has lost its way fill the context with it.
    fn json(&mut self, schema: &Value) -> String {
        let mut schema = schema.clone();
        schema["x-guidance"] =
            json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
        self.rule("", format!("%json {schema}"))
    }

    fn special(&self, mark: &str) -> Option<String> {
        let id = self.tokenizer.id(mark)?;
        (self.tokenizer.piece(id)?.kind == PieceKind::Special).then(|| format!("<[{id}]>"))
    }

    fn mark(&self, mark: &str) -> String {
        self.special(mark).unwrap_or_else(|| json!(mark).to_string())
    }

    /// Any text, and then the mark.
    fn up_to(&mut self, mark: &str) -> String {
        match self.special(mark) {
            Some(token) => format!("TEXT? {token}"),
            None => self.rule("[lazy]", format!("TEXT {}", json!(mark))),
        }
    }

    /// From after the first opening mark.
    fn calls(&mut self, shape: &Shape, calls: Calls) -> String {
        let each = shape.tools.iter().map(|tool| {
            let mut schema = tool.parameters.clone();
            // The arguments are those that the tool declares, unless it allows more.
            let is_open = ["additionalProperties", "$ref", "allOf", "anyOf", "oneOf"]
                .iter()
                .any(|key| schema.get(key).is_some());
            if !is_open && (schema.get("properties").is_some() || schema == json!({})) {
                schema["additionalProperties"] = false.into();
            }
            schema["type"] = "object".into();
            let (arguments, name) = (self.json(&schema), json!(tool.name));
            match calls.layout {
                Layout::Named => format!("{name} {} {arguments}", self.mark(ARGUMENTS)),
                _ => format!(
                    r#"{} {arguments} "}}""#,
                    json!(format!(r#"{{"name": {name}, "{}": "#, calls.key))
                ),
            }
        });
        let each = each.collect::<Vec<_>>().join(" | ");
        let (call, open) = (self.rule("", each), self.mark(calls.open()));
        let more = |next: String| if shape.is_one_call { String::new() } else { format!("({next})*") };
        match (calls.layout, calls.close.map(|close| self.mark(close))) {
            (Layout::Bare, _) => call,
            (Layout::List, _) => format!(r#"" "? "[" {call} {} "]""#, more(format!(r#"", " {call}"#))),
            (_, Some(close)) => {
                let one = format!(r#""\n" {call} "\n" {close}"#);
                format!("{one} {}", more(format!(r#""\n" {open} {one}"#)))
            }
            (_, None) => format!("{call} {}", more(format!("{open} {call}"))),
        }
    }
}
