//! Translates a checkpoint's `response_template`, which tells `transformers` how to parse a reply, into our syntax.
//!
//! Its delimiters may be any regular expression. Those that amount to markup with holes are understood.

use regex_syntax::hir::{Class, Hir, HirKind};
use serde_json::Value;

use super::calls::CallSyntax;
use super::known::{ArgumentLayout, CallLayout, JSON, JSON_CALL, LFM};
use super::pattern::{Hole, Pattern};
use super::syntax::{Enclosure, ReplySyntax, add_alternative};

const MAX_EXPRESSION_BYTES: usize = 1024;
const MAX_SPELLINGS: usize = 16;

/// The parts of a `response_template` that could be translated.
#[derive(Default)]
pub struct ResponseTemplate {
    reasoning: Option<Enclosure>,
    answer_opens: Vec<Pattern>,
    answer_closes: Vec<Pattern>,
    calls: Option<CallSyntax>,
    /// The names of the fields that could not.
    pub unread_fields: Vec<String>,
}

impl ResponseTemplate {
    /// `ends` are the texts at which a reply ends, so that the parser never sees them.
    pub fn read(template: &Value, ends: &[String]) -> Self {
        let mut read = Self::default();
        for (name, value) in template["fields"].as_object().into_iter().flatten() {
            let field = Field::new(value, ends);
            let is_read = match name.as_str() {
                "reasoning_content" | "reasoning" | "thinking" => {
                    read.reasoning = field.and_then(|field| field.enclosure());
                    read.reasoning.is_some()
                }
                "tool_calls" => {
                    read.calls = field.and_then(|field| field.calls());
                    read.calls.is_some()
                }
                "content" => field.is_some_and(|field| {
                    read.answer_opens = field.opens.iter().map(|open| Pattern::new(open)).collect();
                    read.answer_closes = field.closes.iter().map(|close| Pattern::new(close)).collect();
                    true
                }),
                _ => false,
            };
            if !is_read {
                read.unread_fields.push(name.clone());
            }
        }
        read
    }

    /// Adds to what the chat template has shown. Where both have the same form of arguments, either's calls are read.
    pub fn add_to(&self, syntax: &mut ReplySyntax) {
        if let Some(reasoning) = &self.reasoning {
            syntax.add_reasoning(reasoning.clone());
        }
        for open in &self.answer_opens {
            add_alternative(&mut syntax.answer_opens, open.clone());
        }
        for close in &self.answer_closes {
            add_alternative(&mut syntax.answer_closes, close.clone());
        }
        match (&mut syntax.calls, &self.calls) {
            (None, calls) => syntax.calls.clone_from(calls),
            (Some(written), Some(declared))
                if std::mem::discriminant(&written.arguments)
                    == std::mem::discriminant(&declared.arguments) =>
            {
                written.loose_openers.extend(declared.openers.iter().chain(&declared.loose_openers).cloned());
            }
            (Some(_), _) => {}
        }
    }
}

struct Field<'a> {
    value: &'a Value,
    /// The spellings of the delimiters, as markup. A field without a delimiter has an empty one.
    opens: Vec<String>,
    closes: Vec<String>,
}

impl<'a> Field<'a> {
    fn new(value: &'a Value, ends: &[String]) -> Option<Self> {
        let mut closes = delimiters(value, "close")?;
        for close in &mut closes {
            let end = ends.iter().filter_map(|end| close.find(end.as_str())).min();
            close.truncate(end.unwrap_or(close.len()));
        }
        Some(Self { value, opens: delimiters(value, "open")?, closes })
    }

    fn enclosure(&self) -> Option<Enclosure> {
        let enclosure = Enclosure::new(&Pattern::new(&self.opens[0]), &Pattern::new(&self.closes[0]));
        (!enclosure.open.is_blank() && !enclosure.close.is_blank()).then_some(enclosure)
    }

    fn calls(&self) -> Option<CallSyntax> {
        let mut syntax = self.calls_between(&self.opens[0], &self.closes[0])?;
        for open in &self.opens[1..] {
            syntax.loose_openers.extend(self.calls_between(open, &self.closes[0])?.openers);
        }
        Some(syntax)
    }

    fn calls_between(&self, open: &str, close: &str) -> Option<CallSyntax> {
        let options = &self.value["content_args"];
        let names_tool = open.contains(Hole::Name.placeholder());
        let each = |call: &str, arguments: ArgumentLayout| {
            let call = format!("{open}{call}{close}");
            let separator = if self.value["repeats"] == true { Some("") } else { None };
            CallLayout { start: "", call: &call, separator, end: "", arguments }.syntax()
        };
        let list = |call: &str, arguments: ArgumentLayout| {
            let start = format!("{open}[");
            let end = format!("]{close}");
            CallLayout { start: &start, call, separator: Some(", "), end: &end, arguments }.syntax()
        };
        match self.value["content"].as_str()? {
            "json" if names_tool => match options["string_delims"][0][0].as_str() {
                Some(quote) => {
                    let string = format!("⟨key⟩:{quote}⟨text⟩{quote}");
                    each(
                        "{⟨arguments⟩}",
                        ArgumentLayout { string: &string, number: "⟨key⟩:⟨text⟩", separator: "," },
                    )
                }
                None => each("{⟨arguments⟩}", JSON),
            },
            "json" if self.value["transform_each"] == true => list(&self.call_object(), JSON),
            "json" => each(&self.call_object(), JSON),
            "python-call-list" => list(LFM.call, LFM.arguments),
            "xml-inline" if names_tool => {
                let element = spellings(options["tag_pattern"].as_str()?)?.swap_remove(0);
                each("⟨arguments⟩", ArgumentLayout { string: &element, number: &element, separator: "" })
            }
            _ => None,
        }
    }

    /// A call as a JSON object, with the keys that the field's `transform` takes from it.
    fn call_object(&self) -> String {
        let mut object = JSON_CALL.to_owned();
        for key in ["name", "arguments"] {
            let placeholder = self.value["transform"]["function"][key].as_str().unwrap_or(key);
            let own_key = placeholder.trim_matches(['{', '}']).trim_start_matches("content.");
            object = object.replacen(&format!("\"{key}\""), &format!("\"{own_key}\""), 1);
        }
        object
    }
}

/// The spellings of a field's `open` or `close`. There is at least one.
fn delimiters(field: &Value, key: &str) -> Option<Vec<String>> {
    let found = match (&field[key], field[format!("{key}_pattern")].as_str()) {
        (Value::String(text), _) => vec![text.clone()],
        (Value::Array(texts), _) => texts.iter().filter_map(Value::as_str).map(String::from).collect(),
        (_, Some(expression)) => spellings(expression)?,
        (_, None) => vec![String::new()],
    };
    let is_within_limits = (1..=MAX_SPELLINGS).contains(&found.len())
        && found.iter().all(|text| text.len() <= MAX_EXPRESSION_BYTES);
    is_within_limits.then_some(found)
}

/// The markup that a regular expression matches, with each optional part and without it.
fn spellings(expression: &str) -> Option<Vec<String>> {
    if expression.len() > MAX_EXPRESSION_BYTES {
        return None;
    }
    spellings_of(&regex_syntax::parse(expression).ok()?)
}

fn spellings_of(expression: &Hir) -> Option<Vec<String>> {
    let one = |text: &str| Some(vec![text.to_owned()]);
    let found = match expression.kind() {
        HirKind::Empty | HirKind::Look(_) => one(""),
        HirKind::Literal(literal) => one(str::from_utf8(&literal.0).ok()?),
        HirKind::Class(class) if is_white_space(class) => one("\n"),
        HirKind::Class(_) => None,
        HirKind::Capture(group) => match group.name.as_deref() {
            Some("name") => one(Hole::Name.placeholder()),
            Some("key") => one(Hole::Key.placeholder()),
            Some("value") => one(Hole::Text.placeholder()),
            _ => spellings_of(&group.sub),
        },
        HirKind::Repetition(repeated) => match repeated.sub.kind() {
            HirKind::Class(class) if is_white_space(class) => one("\n"),
            HirKind::Class(_) if repeated.min > 0 => one(Hole::Id.placeholder()),
            HirKind::Class(_) => Some(vec![String::new(), Hole::Id.placeholder().into()]),
            _ if repeated.min == 0 => Some([spellings_of(&repeated.sub)?, vec![String::new()]].concat()),
            _ => None,
        },
        HirKind::Alternation(choices) => {
            Some(choices.iter().map(spellings_of).collect::<Option<Vec<_>>>()?.concat())
        }
        HirKind::Concat(parts) => {
            let mut joined = vec![String::new()];
            for part in parts {
                let endings = spellings_of(part)?;
                joined = joined
                    .iter()
                    .flat_map(|start| endings.iter().map(move |end| format!("{start}{end}")))
                    .collect();
                joined.truncate(MAX_SPELLINGS + 1);
            }
            Some(joined)
        }
    };
    found.filter(|spellings| spellings.len() <= MAX_SPELLINGS)
}

fn is_white_space(class: &Class) -> bool {
    let Class::Unicode(class) = class else { return false };
    class.ranges().iter().all(|range| range.start().is_whitespace() && range.end().is_whitespace())
}
