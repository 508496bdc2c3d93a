//! Turns a call's arguments into JSON as they arrive.

use serde_json::{Value, json};

use super::calls::{ArgumentSyntax, CallSyntax, PairSyntax, ValueKind};
use super::literal::unescape;
use super::pattern::{Hole, Match, Part, Pattern, Span, longest};
use super::scanner::{JSON_QUOTES, Scan, ValueScanner};
use super::schema::{Schema, Spelling};
use super::values;

/// What the reader must know of the call and the reply.
pub struct CallContext<'a> {
    pub syntax: &'a CallSyntax,
    pub parameters: &'a Value,
    pub tool_names: &'a [String],
    /// Whether a grammar holds the arguments to their schema.
    pub is_enforced: bool,
    /// Whether no more text comes.
    pub is_last: bool,
}

#[derive(Debug, Clone, Default)]
pub struct ArgumentReader {
    scanner: ValueScanner,
    pair_count: usize,
    value: Option<OpenValue>,
}

/// An argument whose value has not ended.
#[derive(Debug, Clone)]
struct OpenValue {
    key: String,
    kind: ValueKind,
    close: Pattern,
    /// The white space that the markup may still have before the value.
    leading_space: String,
    /// The text so far of a value whose type is not certain yet. A string is streamed instead.
    withheld: Option<String>,
}

/// Where a value ends in a text.
enum ValueEnd {
    /// The value has so many bytes, and so many with the markup that closes it.
    At { length: usize, with_close: usize },
    /// So many bytes are certain to belong to the value.
    Beyond(usize),
}

impl ArgumentReader {
    /// Takes what it can from `buffer`, and appends to `json`. Returns whether the arguments have ended.
    pub fn read(&mut self, context: &CallContext, buffer: &mut String, json: &mut String) -> bool {
        let ArgumentSyntax::Pairs(pairs) = &context.syntax.arguments else {
            let Scan { length, has_ended } = self.scanner.scan(buffer, &JSON_QUOTES);
            let length = if context.is_last && !has_ended { buffer.len() } else { length };
            json.extend(buffer.drain(..length));
            return has_ended;
        };
        let reader = PairReader { context, pairs, keys: Schema::new(context.parameters).keys() };
        loop {
            if let Some(value) = &mut self.value {
                if !reader.read_value(value, &mut self.scanner, buffer, json) {
                    return false;
                }
                self.value = None;
            }
            match reader.match_open(buffer) {
                Match::Whole((form, span)) => {
                    json.push_str(if self.pair_count == 0 { "{" } else { ", " });
                    self.pair_count += 1;
                    self.scanner = ValueScanner::default();
                    self.value = Some(reader.open_value(form, &buffer[span.filled], json));
                    buffer.drain(..span.length);
                }
                // A reply that stops here may have been cut before further arguments.
                Match::Partial => return false,
                Match::No => {
                    json.push_str(if self.pair_count == 0 { "{}" } else { "}" });
                    return true;
                }
            }
        }
    }
}

struct PairReader<'a> {
    context: &'a CallContext<'a>,
    pairs: &'a PairSyntax,
    /// The keys in the tool's schema.
    keys: Vec<String>,
}

impl PairReader<'_> {
    /// Matches the start of an argument, and returns the index of its form.
    fn match_open(&self, text: &str) -> Match<(usize, Span)> {
        let start = match self.pairs.separator.match_start(text, &[]) {
            Match::Whole(separator) => separator.length,
            Match::Partial => return Match::Partial,
            Match::No => 0,
        };
        let forms = self.pairs.forms.iter().map(|form| form.open.match_start(&text[start..], &self.keys));
        match longest(forms.enumerate(), false) {
            Match::Whole((form, Span { length, filled })) => {
                let filled = start + filled.start..start + filled.end;
                Match::Whole((form, Span { length: start + length, filled }))
            }
            other => other,
        }
    }

    fn open_value(&self, form: usize, key: &str, json: &mut String) -> OpenValue {
        let form = &self.pairs.forms[form];
        let schema = Schema::new(self.context.parameters).property(key);
        let is_held_to_json = self.context.is_enforced && schema.spelling() == Spelling::Json;
        let kind =
            if form.kind == ValueKind::Untyped && is_held_to_json { ValueKind::Literal } else { form.kind };
        let is_string = match kind {
            ValueKind::Untyped => schema.types() == ["string"],
            ValueKind::RawString | ValueKind::EscapedString => schema.allows("string"),
            ValueKind::Literal => false,
        };
        json.push_str(&format!("{}: {}", json!(key), if is_string { "\"" } else { "" }));
        OpenValue {
            key: key.into(),
            kind,
            close: form.close.with(Hole::Key, key),
            leading_space: form.open.trailing_space().into(),
            withheld: if is_string { None } else { Some(String::new()) },
        }
    }

    /// Returns whether the value has ended.
    fn read_value(
        &self,
        value: &mut OpenValue,
        scanner: &mut ValueScanner,
        buffer: &mut String,
        json: &mut String,
    ) -> bool {
        if buffer.len() < value.leading_space.len() && value.leading_space.starts_with(buffer.as_str()) {
            return false;
        }
        let space = std::mem::take(&mut value.leading_space);
        if buffer.starts_with(&space) {
            buffer.drain(..space.len());
        }

        let end = if value.close.is_blank() {
            match scanner.scan(buffer, &self.quotes()) {
                Scan { length, has_ended: true } => ValueEnd::At { length, with_close: length },
                Scan { length, has_ended: false } => ValueEnd::Beyond(length),
            }
        } else {
            self.find_close(value, buffer)
        };
        let (ValueEnd::At { length, .. } | ValueEnd::Beyond(length)) = end;
        let has_ended = matches!(end, ValueEnd::At { .. });
        let (text, used) = match value.kind {
            ValueKind::EscapedString => unescape(&buffer[..length], has_ended),
            _ => (buffer[..length].to_owned(), length),
        };
        match end {
            ValueEnd::At { with_close, .. } => buffer.drain(..with_close),
            ValueEnd::Beyond(_) => buffer.drain(..used),
        };

        if let Some(withheld) = &mut value.withheld {
            withheld.push_str(&text);
            if has_ended {
                let schema = Schema::new(self.context.parameters).property(&value.key);
                json.push_str(&values::to_json(withheld, value.kind, schema, self.pairs, &self.quotes()));
            }
        } else {
            let quoted = Value::String(text).to_string();
            json.push_str(&quoted[1..quoted.len() - usize::from(!has_ended)]);
        }
        has_ended
    }

    /// What may enclose a string within a literal.
    fn quotes(&self) -> Vec<String> {
        let mut quotes = vec!["\"".to_owned(), "'".to_owned()];
        if self.pairs.has_raw_strings() && self.pairs.other_form().close.is_blank() {
            quotes[1] = self.pairs.string_form().close.trimmed().to_string();
        }
        quotes
    }

    /// A value may contain its own closing markup, which therefore counts only before what can follow an argument.
    fn find_close(&self, value: &OpenValue, text: &str) -> ValueEnd {
        let space = value.close.leading_space();
        let without_space = |end: usize| text[..end].strip_suffix(space).map_or(end, str::len);
        let mut characters = text.char_indices();
        while let Some((start, character)) = characters.next() {
            if character == '\\' && value.kind == ValueKind::EscapedString {
                characters.next();
                continue;
            }
            if character.is_whitespace() {
                continue;
            }
            match value.close.match_start(&text[start..], &[]) {
                Match::Whole(close) => match self.can_follow_argument(&text[start + close.length..]) {
                    Match::No => {}
                    Match::Partial if !self.context.is_last => return ValueEnd::Beyond(without_space(start)),
                    _ => {
                        return ValueEnd::At {
                            length: without_space(start),
                            with_close: start + close.length,
                        };
                    }
                },
                Match::Partial => return ValueEnd::Beyond(without_space(start)),
                Match::No => {}
            }
        }
        let held_space = (0..=space.len())
            .rev()
            .find(|length| space.get(..*length).is_some_and(|start_of_space| text.ends_with(start_of_space)));
        ValueEnd::Beyond(text.len() - held_space.unwrap_or(0))
    }

    fn can_follow_argument(&self, text: &str) -> Match<()> {
        let CallSyntax { between, end, .. } = self.context.syntax;
        let match_start = |pattern: &Pattern| pattern.match_start(text, self.context.tool_names);
        let mut matches: Vec<Match<Span>> = between.iter().map(match_start).collect();
        if !end.is_blank() {
            matches.push(match_start(end));
        }
        // A model may leave out some of the tags that close a call.
        for tag in end.words().filter(|part| Part::is_tag(part)) {
            matches.push(match_start(&Pattern::from_parts(std::slice::from_ref(tag))));
        }
        let has_separator = self.pairs.separator.match_start(text, &[]) != Match::No;
        let next_argument = if has_separator { self.match_open(text) } else { Match::No };
        if matches!(next_argument, Match::Whole(_))
            || matches.iter().any(|found| matches!(found, Match::Whole(_)))
        {
            Match::Whole(())
        } else if next_argument == Match::Partial || matches.contains(&Match::Partial) {
            Match::Partial
        } else {
            Match::No
        }
    }
}
