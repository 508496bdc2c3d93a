//! Splits a reply's text into reasoning, answer and tool calls. The result does not depend on how the text is chunked.

use std::sync::Arc;

use enginery_model::exact_json;
use enginery_model::text::marks::{ARGUMENTS, ToolCallFormat, ToolCallLayout};
use serde_json::Value;

use super::shape::ReplyShape;

/// What may stand between calls, besides their tags.
const CALL_SEPARATORS: [&str; 8] = [" ", "\n", "\r", "\t", "[", "]", ",", ";"];
/// Where a call starts with its bare name, text is withheld up to this length in case it is such a name.
const MAX_NAME_LOOKAHEAD: usize = 256;

/// A part of a reply whose kind is known.
#[derive(Debug, Clone, PartialEq)]
pub enum Segment {
    Reasoning(String),
    Text(String),
    /// A call of this tool starts.
    Call(String),
    /// This continues the JSON of the latest call's arguments.
    Arguments(String),
}

#[derive(Clone, Copy)]
enum State {
    /// The reply may still open a reasoning block.
    Start,
    Reasoning,
    /// The answer's first character has not come yet.
    BeforeAnswer,
    Text,
    /// An opening tag or a call has just ended.
    BetweenCalls,
    Arguments(JsonScanner),
    /// The parser skips the rest of the object that holds a call.
    AfterArguments(JsonScanner),
}

#[derive(Clone)]
pub struct ReplyParser {
    pub shape: Arc<ReplyShape>,
    call_count: usize,
    strips_space: bool,
    state: State,
    /// The text whose kind is not known yet.
    buffer: String,
    /// The tags and separators since the last text or call. If no call follows, they turn out to be ordinary text.
    skipped: String,
    has_reasoned: bool,
}

/// Finds the end of a JSON value that arrives in parts.
#[derive(Clone, Copy, Default)]
struct JsonScanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl JsonScanner {
    /// Scans more text, and returns the offset after the outermost closing bracket if it is there.
    fn find_end(&mut self, text: &str) -> Option<usize> {
        for (offset, byte) in text.bytes().enumerate() {
            let is_escaped = std::mem::take(&mut self.escaped);
            match byte {
                b'\\' if self.in_string && !is_escaped => self.escaped = true,
                b'"' if !is_escaped => self.in_string = !self.in_string,
                b'{' | b'[' if !self.in_string => self.depth += 1,
                b'}' | b']' if !self.in_string => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if self.depth == 0 {
                return Some(text.ceil_char_boundary(offset + 1));
            }
        }
        None
    }
}

impl ReplyParser {
    /// With `strips_space`, a space at the very start of the reply is dropped.
    pub fn new(shape: ReplyShape, strips_space: bool) -> Self {
        Self {
            state: if shape.starts_in_reasoning { State::Reasoning } else { State::Start },
            shape: Arc::new(shape),
            call_count: 0,
            strips_space,
            buffer: String::new(),
            skipped: String::new(),
            has_reasoned: false,
        }
    }

    /// Takes more of the reply's text, and returns the segments that are certain now.
    pub fn push(&mut self, mut text: &str, is_last: bool) -> Vec<Segment> {
        if self.strips_space && !text.is_empty() {
            self.strips_space = false;
            text = text.strip_prefix(' ').unwrap_or(text);
        }
        self.buffer += text;
        let mut segments = Vec::new();
        while let Some(next) = self.advance(is_last, &mut segments) {
            self.state = next;
        }
        segments.retain(|segment| match segment {
            Segment::Reasoning(text) | Segment::Text(text) | Segment::Arguments(text) => !text.is_empty(),
            Segment::Call(_) => true,
        });
        segments
    }

    /// Whether the reply has a call, and its last call is not cut short.
    pub fn has_called(&self) -> bool {
        self.call_count > 0 && !matches!(self.state, State::Arguments(_))
    }

    fn take(&mut self, length: usize) -> String {
        self.buffer.drain(..length).collect()
    }

    /// Takes the text before the first tag, or before what may still become one. If a whole tag follows, it also takes
    /// and returns that, with the white space before it.
    fn take_until_tag(&mut self, tags: &[&str], is_last: bool) -> (String, Option<String>) {
        let first_tag = tags.iter().filter_map(|tag| Some((self.buffer.find(tag)?, tag.len()))).min();
        if let Some((start, tag_length)) = first_tag {
            let text = self.take(self.buffer[..start].trim_end().len());
            let tag = self.take(start + tag_length - text.len());
            return (text, Some(tag));
        }
        if is_last || tags.is_empty() {
            return (self.take(self.buffer.len()), None);
        }
        let may_start_tag = |start: &usize| tags.iter().any(|tag| tag.starts_with(&self.buffer[*start..]));
        let end = self
            .buffer
            .char_indices()
            .map(|(start, _)| start)
            .find(may_start_tag)
            .unwrap_or(self.buffer.len());
        (self.take(self.buffer[..end].trim_end().len()), None)
    }

    /// Parses as far as the current state goes. Returns the next state, or `None` if that needs more text.
    fn advance(&mut self, is_last: bool, segments: &mut Vec<Segment>) -> Option<State> {
        let call_syntax = self.shape.call_syntax;
        match self.state {
            State::Start => {
                let Some(tags) = self.shape.reasoning_tags else { return Some(State::BeforeAnswer) };
                let start = self.buffer.trim_start();
                if let Some(rest) = start.strip_prefix(tags.open) {
                    self.buffer = rest.into();
                    return Some(State::Reasoning);
                }
                let may_become_tag = !is_last && tags.open.starts_with(start);
                if may_become_tag { None } else { Some(State::BeforeAnswer) }
            }
            State::Reasoning => {
                if !self.has_reasoned {
                    self.buffer = self.buffer.trim_start().into();
                }
                let (text, tag) = self.take_until_tag(&[self.shape.reasoning_tags?.close], is_last);
                self.has_reasoned |= !text.is_empty() || tag.is_some();
                segments.push(Segment::Reasoning(text));
                if tag.is_some() { Some(State::BeforeAnswer) } else { None }
            }
            State::BeforeAnswer => {
                let has_bare_calls = call_syntax.is_some_and(|syntax| syntax.layout == ToolCallLayout::Bare);
                if self.has_reasoned {
                    self.buffer = self.buffer.trim_start().into();
                }
                match self.buffer.trim_start().chars().next() {
                    None if !is_last && (has_bare_calls || self.has_reasoned) => None,
                    Some('{') if has_bare_calls => Some(State::BetweenCalls),
                    _ => Some(State::Text),
                }
            }
            State::Text => {
                let (text, tag) =
                    self.take_until_tag(call_syntax.map_or(&[], |syntax| syntax.opens), is_last);
                segments.push(Segment::Text(text));
                self.skipped = tag?;
                Some(State::BetweenCalls)
            }
            State::BetweenCalls if self.shape.is_one_call && self.call_count > 0 => {
                self.buffer.clear();
                None
            }
            State::BetweenCalls => self.parse_between_calls(call_syntax?, is_last, segments),
            State::Arguments(mut scanner) => {
                let end = scanner.find_end(&self.buffer);
                segments.push(Segment::Arguments(self.take(end.unwrap_or(self.buffer.len()))));
                if end.is_none() {
                    self.state = State::Arguments(scanner);
                    None
                } else if call_syntax?.layout == ToolCallLayout::Named {
                    Some(State::BetweenCalls)
                } else {
                    // The scanner starts inside the object that holds the call.
                    Some(State::AfterArguments(JsonScanner { depth: 1, ..scanner }))
                }
            }
            State::AfterArguments(mut scanner) => {
                let end = scanner.find_end(&self.buffer);
                self.take(end.unwrap_or(self.buffer.len()));
                self.state = State::AfterArguments(scanner);
                if end.is_some() { Some(State::BetweenCalls) } else { None }
            }
        }
    }

    fn parse_between_calls(
        &mut self,
        syntax: ToolCallFormat,
        is_last: bool,
        segments: &mut Vec<Segment>,
    ) -> Option<State> {
        let tags = || syntax.opens.iter().copied().chain(syntax.close);
        if !is_last && tags().any(|tag| tag.len() > self.buffer.len() && tag.starts_with(&self.buffer)) {
            return None;
        }
        if let Some(separator) =
            tags().chain(CALL_SEPARATORS).find(|separator| self.buffer.starts_with(separator))
        {
            self.skipped += separator;
            self.take(separator.len());
            return Some(State::BetweenCalls);
        }

        // Arguments are streamed only once it is certain that they belong to a call.
        let starts_with_name = syntax.layout == ToolCallLayout::Named;
        let header = if starts_with_name {
            self.buffer.split_once(ARGUMENTS)
        } else {
            split_call_header(&self.buffer)
        };
        if let Some((name, rest)) = header
            && self.is_tool(name)
            && rest.trim_start().starts_with('{')
        {
            let header_length = self.buffer.len() - rest.trim_start().len();
            self.start_call(name.to_owned(), header_length, segments);
            return Some(State::Arguments(JsonScanner::default()));
        }

        let starts_object = self.buffer.starts_with('{');
        let object_end = if starts_object { JsonScanner::default().find_end(&self.buffer) } else { None };
        if let Some(end) = object_end
            && let Ok(object) = exact_json::parse(&self.buffer[..end])
            && let Some(name) = object["name"].as_str()
            && self.is_tool(name)
        {
            self.start_call(name.to_owned(), end, segments);
            segments.push(Segment::Arguments(arguments_text(&object)));
            return Some(State::BetweenCalls);
        }

        let may_become_call = self.buffer.is_empty()
            || (starts_object && object_end.is_none())
            || (starts_with_name && self.buffer.len() < MAX_NAME_LOOKAHEAD);
        if may_become_call && !is_last {
            return None;
        }
        // No call follows, so what was skipped is text, unless it only closed the previous call.
        let skipped = std::mem::take(&mut self.skipped);
        if self.call_count == 0 || syntax.opens.iter().any(|open| skipped.contains(open)) {
            segments.push(Segment::Text(skipped));
        }
        Some(State::Text)
    }

    fn is_tool(&self, name: &str) -> bool {
        self.shape.tools.iter().any(|tool| tool.name == name)
    }

    fn start_call(&mut self, name: String, consumed_length: usize, segments: &mut Vec<Segment>) {
        segments.push(Segment::Call(name));
        self.take(consumed_length);
        self.call_count += 1;
        self.skipped.clear();
    }
}

/// The JSON of the arguments in a complete call object.
fn arguments_text(call: &Value) -> String {
    match call.get("arguments").or(call.get("parameters")) {
        None | Some(Value::Null) => "{}".into(),
        Some(Value::String(text)) => text.clone(),
        Some(arguments) => exact_json::to_string(arguments),
    }
}

/// Splits a text that starts like `{"name": "NAME", "arguments":` into the name and what follows the colon.
fn split_call_header(text: &str) -> Option<(&str, &str)> {
    fn skip<'a>(text: &'a str, words: &[&str]) -> Option<&'a str> {
        words.iter().try_fold(text, |text, word| text.trim_start().strip_prefix(word))
    }
    let (name, rest) = skip(text, &["{", "\"name\"", ":", "\""])?.split_once('"')?;
    let rest = skip(rest, &[",", "\"arguments\"", ":"]).or(skip(rest, &[",", "\"parameters\"", ":"]))?;
    Some((name, rest))
}

#[cfg(test)]
mod tests {
    use enginery_model::text::marks::ReasoningTags;

    use super::*;
    use crate::tools::Tool;

    /// Parses a reply in chunks of this many characters. The result has reasoning in capitals, and `@` before a call.
    fn parse_in_chunks(template: &str, reply: &str, chunk_size: usize) -> String {
        let shape = ReplyShape {
            reasoning_tags: ReasoningTags::detect(template),
            call_syntax: ToolCallFormat::detect(template),
            tools: vec![Tool { name: "rain".into(), parameters: Value::Null, is_strict: false }],
            ..ReplyShape::default()
        };
        let mut parser = ReplyParser::new(shape, false);
        let mut segments = Vec::new();
        for chunk in reply.chars().collect::<Vec<_>>().chunks(chunk_size) {
            segments.extend(parser.push(&String::from_iter(chunk), false));
        }
        segments.extend(parser.push("", true));
        let show = |segment| match segment {
            Segment::Reasoning(text) => text.to_uppercase().replace(' ', "_"),
            Segment::Call(name) => format!("@{name}"),
            Segment::Text(text) | Segment::Arguments(text) => text,
        };
        segments.into_iter().map(show).collect()
    }

    /// Parses a reply, and checks that every size of chunk gives the same result.
    fn parse(template: &str, reply: &str) -> String {
        let parsed = parse_in_chunks(template, reply, 1);
        for chunk_size in 2..=reply.chars().count() {
            assert_eq!(parse_in_chunks(template, reply, chunk_size), parsed);
        }
        parsed
    }

    #[test]
    fn each_family_s_calls_are_read() {
        let call = r#"{"name": "rain", "arguments": {"in": "Tromsø \"}", "at": [1]}}"#;
        let expected = r#"@rain{"in": "Tromsø \"}", "at": [1]}"#;
        let qwen = format!("Look.\n<tool_call>\n{call}\n</tool_call>\n<tool_call>\n{call}\n</tool_call>\n");
        assert_eq!(parse("<tool_call>", &qwen), format!("Look.{expected}{expected}"));
        assert_eq!(parse("<|tool_call|>", &format!("<|tool_call|>[{call}, {call}]")), expected.repeat(2));
        assert_eq!(parse("<|tool_call|>", &format!("<tool_call>[{call}]")), expected);
        assert_eq!(
            parse("[TOOL_CALLS]", r#"[TOOL_CALLS] [{"name": "rain", "arguments": {}, "id": "7"}]"#),
            "@rain{}"
        );
        assert_eq!(parse("[TOOL_CALLS][ARGS]", &"[TOOL_CALLS]rain[ARGS]{}".repeat(2)), "@rain{}@rain{}");
        assert_eq!(parse("ipython", &call.replace("arguments", "parameters")), expected);
        assert_eq!(
            parse("ipython", r#"<|python_tag|>{"parameters": {"a": 1}, "name": "rain"}"#),
            r#"@rain{"a":1}"#
        );
    }

    #[test]
    fn calls_are_written_as_they_are_read() {
        let call = serde_json::json!({ "function": { "name": "rain", "arguments": { "in": "Oslo" } } });
        for template in ["<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]", "ipython"] {
            let written = ToolCallFormat::detect(template).unwrap().write(&[call.clone(), call.clone()]);
            assert_eq!(parse(template, &written), r#"@rain{"in":"Oslo"}"#.repeat(2));
        }
    }

    #[test]
    fn what_is_no_call_stays_text() {
        for reply in [
            "a <tool_c b ",
            "Use <tool_call> for that.",
            r#"<tool_call>{"name": "snow", "arguments": {}}"#,
            "<tool_call> {\"na",
        ] {
            assert_eq!(parse("<tool_call>", reply), reply);
        }
        assert_eq!(parse("ipython", r#" {"name": "Ada"} is JSON"#), r#" {"name": "Ada"} is JSON"#);
    }

    #[test]
    fn reasoning_is_kept_apart() {
        assert_eq!(parse("</think>", "<think>\nso it is\n</think>\n\nYes, it is."), "SO_IT_ISYes, it is.");
        assert_eq!(parse("</think>", "<think>\n\n</think>\n\nNo <think>"), "No <think>");
        assert_eq!(parse("</think><tool_call>", "<think>a <tool_call> </thi"), "A_<TOOL_CALL>_</THI");
        assert_eq!(parse("</think>", " <thin"), " <thin");
        assert_eq!(parse("", "<think>a</think>"), "<think>a</think>");
    }
}
