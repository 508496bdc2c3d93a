//! How a model writes tool calls, and how that is read off a sample.

use serde_json::{Map, Value};

use super::pattern::{Hole, Part, Pattern};
use super::schema::type_of;
use super::syntax::add_alternative;
use crate::exact_json;

/// Markup of more parts than this is rather a template's instructions, which no model repeats.
const MAX_MARKUP_PARTS: usize = 96;

#[derive(Debug, Clone)]
pub struct CallSyntax {
    /// What stands before the first call's arguments. The first is what the template writes.
    pub openers: Vec<Pattern>,
    /// Further openers that models slip into. They are read, but a grammar does not offer them.
    pub loose_openers: Vec<Pattern>,
    /// What stands between the arguments of two calls. It is `None` if a turn has only one call.
    pub between: Option<Pattern>,
    /// What follows the last call's arguments.
    pub end: Pattern,
    pub arguments: ArgumentSyntax,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ArgumentSyntax {
    Json,
    Pairs(PairSyntax),
}

/// Arguments that are written one by one, as XML elements or as Python's keyword arguments.
#[derive(Debug, Clone, PartialEq)]
pub struct PairSyntax {
    pub separator: Pattern,
    /// The first is the form of a string. The last is that of other values, and may be the same.
    pub forms: Vec<ValueForm>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ValueForm {
    /// What stands before the value, with the key in it.
    pub open: Pattern,
    pub close: Pattern,
    pub kind: ValueKind,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ValueKind {
    /// Strings and other values look alike, so only the schema tells `42` from `"42"`.
    Untyped,
    RawString,
    /// A string with backslash escapes.
    EscapedString,
    /// A value as JSON or Python writes it.
    Literal,
}

/// Two calls, or one, of two arguments each, split at the arguments' values.
struct SampleMarkup {
    start: Pattern,
    between_values: Pattern,
    between_calls: Option<Pattern>,
    end: Pattern,
}

impl SampleMarkup {
    fn new(sample: &Pattern) -> Option<Self> {
        let markup = sample.split_at_texts();
        let is_complete = matches!(markup.len(), 3 | 5) && markup[0].has_hole(Hole::Name);
        if !is_complete || markup.iter().any(|pattern| pattern.parts().len() > MAX_MARKUP_PARTS) {
            return None;
        }
        Some(Self {
            start: markup[0].clone(),
            between_values: markup[1].clone(),
            between_calls: if markup.len() == 5 { Some(markup[2].clone()) } else { None },
            end: markup.last()?.clone(),
        })
    }

    /// What stands between two values is the end of one argument, a separator, and the start of the next.
    fn split_between_values(&self, kind: ValueKind) -> Option<(ValueForm, Pattern)> {
        let close = self.between_values.common_prefix(&self.end);
        let rest = self.between_values.strip_prefix(&close)?;
        let open = rest.common_suffix(&self.start);
        let separator = rest.strip_suffix(&open)?;
        open.has_hole(Hole::Key).then_some((ValueForm { open, close, kind }, separator))
    }
}

impl CallSyntax {
    /// Reads the syntax off two samples of the same calls: one whose values are strings, and one with numbers.
    pub(super) fn from_samples(with_strings: &Pattern, with_numbers: &Pattern) -> Option<Self> {
        let sample = SampleMarkup::new(with_strings)?;
        let is_json = sample.between_values.words().eq(Pattern::new(r#"", "⟨key⟩": ""#).words());
        let (arguments, open, close) = if is_json {
            (ArgumentSyntax::Json, Pattern::new(r#"{"⟨key⟩": ""#), Pattern::new(r#""}"#))
        } else {
            let pairs = PairSyntax::from_samples(&sample, &SampleMarkup::new(with_numbers)?)?;
            let ValueForm { open, close, .. } = pairs.string_form().clone();
            (ArgumentSyntax::Pairs(pairs), open, close)
        };
        let between = match sample.between_calls {
            Some(markup) => Some(markup.strip_prefix(&close)?.strip_suffix(&open)?),
            None => None,
        };
        Some(Self {
            openers: vec![sample.start.strip_suffix(&open)?],
            loose_openers: Vec::new(),
            between,
            end: sample.end.strip_prefix(&close)?,
            arguments,
        })
    }

    /// Adds the opener of a sample whose calls follow a text, and whose first value is a string.
    pub(super) fn add_opener_from(&mut self, before_first_value: &Pattern) {
        let open = match &self.arguments {
            ArgumentSyntax::Json => &Pattern::new(r#"{"⟨key⟩": ""#),
            ArgumentSyntax::Pairs(pairs) => &pairs.string_form().open,
        };
        if let Some(opener) = before_first_value.strip_suffix(open)
            && opener.has_hole(Hole::Name)
        {
            add_alternative(&mut self.openers, opener);
        }
    }

    /// What starts a further call, once the previous one is closed.
    pub(super) fn next_opener(&self) -> Option<Pattern> {
        let between = self.between.as_ref()?;
        between.strip_prefix(&between.common_prefix(&self.end))
    }

    /// Writes calls in OpenAI's format as the model would have written them.
    pub fn write(&self, calls: &[Value]) -> String {
        let one_after_another = self.end.followed_by(&Pattern::new("\n")).followed_by(&self.openers[0]);
        let mut text = String::new();
        for (index, call) in calls.iter().enumerate() {
            let start = match &self.between {
                _ if index == 0 => &self.openers[0],
                Some(between) => between,
                None => &one_after_another,
            };
            text += &fill_call(start, call, index);
            let arguments = &call["function"]["arguments"];
            text += &match &self.arguments {
                ArgumentSyntax::Json => exact_json::to_string(arguments),
                ArgumentSyntax::Pairs(pairs) => pairs.write(arguments),
            };
            if index + 1 == calls.len() {
                text += &fill_call(&self.end, call, index);
            }
        }
        text
    }
}

fn fill_call(pattern: &Pattern, call: &Value, index: usize) -> String {
    let name = call["function"]["name"].as_str().unwrap_or_default();
    let id = call["id"].as_str().unwrap_or("call");
    pattern.with(Hole::Name, name).with(Hole::Id, id).with(Hole::Index, &index.to_string()).to_string()
}

impl PairSyntax {
    fn from_samples(with_strings: &SampleMarkup, with_numbers: &SampleMarkup) -> Option<Self> {
        let (mut string, separator) = with_strings.split_between_values(ValueKind::RawString)?;
        let (mut other, _) = with_numbers.split_between_values(ValueKind::Literal)?;
        if string.close.is_blank() {
            return None;
        }
        if string.open == other.open {
            return Some(Self { separator, forms: vec![ValueForm { kind: ValueKind::Untyped, ..string }] });
        }
        other.open = other.open.with_replaced(&Part::Word("number".into()), &Part::Hole(Hole::Type));

        let quotes = ["\"", "'"].map(|quote| Part::Word(quote.into()));
        let Some(quote) = quotes.iter().find(|quote| string.close.words().eq([*quote])) else {
            return Some(Self { separator, forms: vec![string, other] });
        };
        // These are Python's strings, for which a model uses either kind of quote.
        string.kind = ValueKind::EscapedString;
        let other_quote = if *quote == quotes[0] { &quotes[1] } else { &quotes[0] };
        let requoted = ValueForm {
            open: string.open.with_replaced(quote, other_quote),
            close: string.close.with_replaced(quote, other_quote),
            kind: string.kind,
        };
        Some(Self { separator, forms: vec![string, requoted, other] })
    }

    pub fn string_form(&self) -> &ValueForm {
        &self.forms[0]
    }

    pub fn other_form(&self) -> &ValueForm {
        &self.forms[self.forms.len() - 1]
    }

    /// Whether a string stands as it is. Otherwise JSON's spelling of it will do.
    pub fn has_raw_strings(&self) -> bool {
        self.string_form().kind != ValueKind::EscapedString
    }

    /// Lets a string also stand in a CDATA section.
    pub(super) fn allow_cdata(&mut self) {
        let plain = self.string_form();
        let form = ValueForm {
            open: plain.open.followed_by(&Pattern::new("<![CDATA[")),
            close: Pattern::new("]]>").followed_by(&plain.close),
            kind: ValueKind::RawString,
        };
        let other = self.other_form().clone();
        self.forms.extend([form, other]);
    }

    fn write(&self, arguments: &Value) -> String {
        // Arguments that a model left unfinished are a text.
        let unfinished = Map::from_iter([("arguments".to_owned(), arguments.clone())]);
        let mut pairs = Vec::new();
        for (key, value) in arguments.as_object().unwrap_or(&unfinished) {
            let (form, text) = match value {
                Value::String(text) if self.has_raw_strings() => (self.string_form(), text.clone()),
                _ => (self.other_form(), exact_json::to_string(value)),
            };
            let open = form.open.with(Hole::Key, key).with(Hole::Type, type_of(value));
            pairs.push(format!("{open}{text}{}", form.close.with(Hole::Key, key)));
        }
        pairs.join(&self.separator.to_string())
    }
}
