//! Splits a reply's text into reasoning, answer and tool calls. The result does not depend on how the text is chunked.

use std::sync::Arc;

use serde_json::Value;

use super::arguments::{ArgumentReader, CallContext};
use super::markers::{Marker, Markers, Place};
use super::pattern::{Match, Span, longest};
use super::scanner::{JSON_QUOTES, Scan, ValueScanner};
use super::shape::ReplyShape;
use crate::exact_json;

/// The keys under which an object has a call's name, and its arguments.
const NAME_KEYS: [&str; 2] = ["name", "tool_name"];
const ARGUMENT_KEYS: [&str; 3] = ["arguments", "parameters", "args"];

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

/// A reply's segments, put together.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ParsedReply {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<Call>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    pub name: String,
    /// Arguments that are not valid JSON are a string.
    pub arguments: Value,
}

#[derive(Debug, Clone)]
enum State {
    /// The reply has not begun, or a part of it has ended.
    BetweenParts,
    /// White space comes next, which belongs to the markup.
    BeforeReasoning,
    Reasoning,
    BeforeAnswer,
    Answer,
    Arguments {
        reader: ArgumentReader,
        tool: usize,
        in_object: bool,
    },
    /// The arguments of a call that is a JSON object have ended.
    AfterArguments,
    /// The parser skips the rest of that object.
    RestOfObject(ValueScanner),
    /// A call's arguments have ended, and so many of its closing words are behind.
    AfterCall {
        closed: usize,
    },
    /// An object is withheld until it is whole. It starts at `start` in `text`, after its opener.
    CallObject {
        text: String,
        start: usize,
        scanner: ValueScanner,
    },
}

/// The state after a step of the parser, and whether it can go on without more text.
enum Step {
    Continue(State),
    Wait(State),
}

#[derive(Debug, Clone)]
pub struct ReplyParser {
    pub shape: Arc<ReplyShape>,
    markers: Arc<Markers>,
    state: State,
    /// The text whose kind is not known yet.
    buffer: String,
    segments: Vec<Segment>,
    call_count: usize,
    strips_space: bool,
    /// Until the first markup, white space is the answer's own.
    has_markup: bool,
}

impl ReplyParser {
    /// With `strips_space`, a space at the very start of the reply is dropped.
    pub fn new(shape: ReplyShape, strips_space: bool) -> Self {
        Self {
            markers: Arc::new(Markers::new(&shape)),
            state: if shape.starts_in_reasoning { State::BeforeReasoning } else { State::BetweenParts },
            shape: Arc::new(shape),
            buffer: String::new(),
            segments: Vec::new(),
            call_count: 0,
            strips_space,
            has_markup: false,
        }
    }

    /// Takes more of the reply's text, and returns the segments that are certain now.
    pub fn push(&mut self, mut text: &str, is_last: bool) -> Vec<Segment> {
        if self.strips_space && !text.is_empty() {
            self.strips_space = false;
            text = text.strip_prefix(' ').unwrap_or(text);
        }
        self.buffer += text;
        while self.advance(false) {}
        if is_last {
            self.drop_cut_marker();
            while self.advance(true) {}
        }
        self.segments.retain(|segment| match segment {
            Segment::Reasoning(text) | Segment::Text(text) | Segment::Arguments(text) => !text.is_empty(),
            Segment::Call(_) => true,
        });
        std::mem::take(&mut self.segments)
    }

    pub fn parse_whole(mut self, reply: &str) -> ParsedReply {
        ParsedReply::new(self.push(reply, true))
    }

    /// Whether the reply has a call, and its last call is not cut short.
    pub fn has_called(&self) -> bool {
        self.call_count > 0 && !matches!(self.state, State::Arguments { .. })
    }

    fn drop_cut_marker(&mut self) {
        let place = match self.state {
            State::BetweenParts => Place::BetweenParts,
            State::Reasoning => Place::InReasoning,
            State::Answer => Place::InAnswer,
            _ => return,
        };
        if self.markers.is_cut_marker(place, &self.buffer) {
            self.buffer.clear();
        }
    }

    /// Takes one step, and returns whether another may follow without more text.
    fn advance(&mut self, is_last: bool) -> bool {
        let step = match std::mem::replace(&mut self.state, State::Answer) {
            State::BetweenParts => self.read_between_parts(is_last),
            State::BeforeReasoning => self.skip_space(State::BeforeReasoning, State::Reasoning),
            State::BeforeAnswer => self.skip_space(State::BeforeAnswer, State::Answer),
            State::Reasoning => self.read_text(Place::InReasoning, is_last),
            State::Answer => self.read_text(Place::InAnswer, is_last),
            State::Arguments { reader, tool, in_object } => {
                self.read_arguments(reader, tool, in_object, is_last)
            }
            State::AfterArguments => self.read_after_arguments(),
            State::RestOfObject(scanner) => self.skip_rest_of_object(scanner),
            State::AfterCall { closed } => self.read_after_call(closed, is_last),
            State::CallObject { text, start, scanner } => {
                self.read_call_object(text, start, scanner, is_last)
            }
        };
        let goes_on = matches!(step, Step::Continue(_));
        let (Step::Continue(state) | Step::Wait(state)) = step;
        self.state = state;
        goes_on
    }

    fn take(&mut self, length: usize) -> String {
        self.buffer.drain(..length).collect()
    }

    fn drop_space(&mut self) {
        self.take(self.buffer.len() - self.buffer.trim_start().len());
    }

    fn skip_space(&mut self, current: State, next: State) -> Step {
        self.drop_space();
        if self.buffer.is_empty() { Step::Wait(current) } else { Step::Continue(next) }
    }

    fn read_between_parts(&mut self, is_last: bool) -> Step {
        match self.markers.match_start(Place::BetweenParts, &self.buffer, is_last) {
            Match::Whole((marker, span)) => self.follow(marker, &span),
            Match::Partial => Step::Wait(State::BetweenParts),
            Match::No if self.has_markup => Step::Continue(State::BeforeAnswer),
            Match::No => Step::Continue(State::Answer),
        }
    }

    /// Passes on reasoning or an answer, up to the first marker or to what may still become one. White space before a
    /// marker belongs to it.
    fn read_text(&mut self, place: Place, is_last: bool) -> Step {
        let mut length = self.buffer.len();
        let mut has_marker = false;
        if self.markers.has_any(place) {
            let starts = self.buffer.char_indices().filter(|(_, character)| !character.is_whitespace());
            let found = starts
                .map(|(start, _)| (start, self.markers.match_start(place, &self.buffer[start..], is_last)))
                .find(|(_, found)| *found != Match::No);
            has_marker = matches!(found, Some((_, Match::Whole(_))));
            if has_marker || !is_last {
                length = self.buffer[..found.map_or(length, |(start, _)| start)].trim_end().len();
            }
        }
        let text = self.take(length);
        let (segment, state) = match place {
            Place::InReasoning => (Segment::Reasoning(text), State::Reasoning),
            _ => (Segment::Text(text), State::Answer),
        };
        self.segments.push(segment);
        if has_marker
            && let Match::Whole((marker, span)) = self.markers.match_start(place, &self.buffer, is_last)
        {
            return self.follow(marker, &span);
        }
        Step::Wait(state)
    }

    /// Takes a marker off the buffer, and starts what it opens.
    fn follow(&mut self, marker: Marker, span: &Span) -> Step {
        let text = self.take(span.length);
        self.has_markup = true;
        Step::Continue(match marker {
            Marker::ReasoningOpen => State::BeforeReasoning,
            Marker::AnswerOpen => State::BeforeAnswer,
            Marker::Close => State::BetweenParts,
            Marker::CallObject => {
                State::CallObject { start: text.len() - 1, text, scanner: ValueScanner::inside_brackets() }
            }
            Marker::Call { in_object } => {
                let name = &text[span.filled.clone()];
                let tool = self.shape.tools.iter().position(|tool| tool.name == name).unwrap_or_default();
                self.start_call(name);
                self.drop_space();
                State::Arguments { reader: ArgumentReader::default(), tool, in_object }
            }
        })
    }

    fn start_call(&mut self, name: &str) {
        self.segments.push(Segment::Call(name.into()));
        self.call_count += 1;
    }

    fn read_arguments(
        &mut self,
        mut reader: ArgumentReader,
        tool: usize,
        in_object: bool,
        is_last: bool,
    ) -> Step {
        let context = CallContext {
            syntax: self.shape.calls().expect("only a reply with tools has markers of calls"),
            parameters: &self.shape.tools[tool].parameters,
            tool_names: self.markers.tool_names(),
            is_enforced: self.shape.is_enforced(),
            is_last,
        };
        let mut json = String::new();
        let has_ended = reader.read(&context, &mut self.buffer, &mut json);
        self.segments.push(Segment::Arguments(json));
        match (has_ended, in_object) {
            (false, _) => Step::Wait(State::Arguments { reader, tool, in_object }),
            (true, true) => Step::Continue(State::AfterArguments),
            (true, false) => Step::Continue(State::AfterCall { closed: 0 }),
        }
    }

    fn read_after_arguments(&mut self) -> Step {
        self.drop_space();
        match self.buffer.chars().next() {
            None => Step::Wait(State::AfterArguments),
            Some(',' | '}') => Step::Continue(State::RestOfObject(ValueScanner::inside_brackets())),
            // The model has forgotten the object's last brace.
            Some(_) => Step::Continue(State::AfterCall { closed: 0 }),
        }
    }

    fn skip_rest_of_object(&mut self, mut scanner: ValueScanner) -> Step {
        let Scan { length, has_ended } = scanner.scan(&self.buffer, &JSON_QUOTES);
        self.take(length);
        if has_ended {
            Step::Continue(State::AfterCall { closed: 0 })
        } else {
            Step::Wait(State::RestOfObject(scanner))
        }
    }

    fn read_after_call(&mut self, closed: usize, is_last: bool) -> Step {
        if self.shape.allows_only_one_call() {
            self.buffer.clear();
        }
        self.drop_space();
        if self.buffer.is_empty() {
            return Step::Wait(State::AfterCall { closed });
        }
        match self.markers.match_start(Place::AfterCall, &self.buffer, is_last) {
            Match::Whole((marker, span)) => return self.follow(marker, &span),
            Match::Partial => return Step::Wait(State::AfterCall { closed }),
            Match::No => {}
        }
        let words = self.markers.closing_words.iter().enumerate().skip(closed);
        let matches = words.map(|(index, word)| (index, word.match_start(&self.buffer, &[])));
        match longest(matches, is_last) {
            Match::Whole((index, span)) => {
                self.take(span.length);
                Step::Continue(State::AfterCall { closed: index + 1 })
            }
            Match::Partial => Step::Wait(State::AfterCall { closed }),
            Match::No => Step::Continue(State::Answer),
        }
    }

    fn read_call_object(
        &mut self,
        mut text: String,
        start: usize,
        mut scanner: ValueScanner,
        is_last: bool,
    ) -> Step {
        let Scan { length, has_ended } = scanner.scan(&self.buffer, &JSON_QUOTES);
        text += &self.take(length);
        if !has_ended && !is_last {
            return Step::Wait(State::CallObject { text, start, scanner });
        }
        let object = exact_json::parse(&text[start..]).unwrap_or_default();
        match NAME_KEYS.iter().find_map(|key| object[key].as_str()) {
            Some(name) if self.markers.is_tool(name) => {
                self.start_call(name);
                self.segments.push(Segment::Arguments(arguments_text(&object)));
                Step::Continue(State::AfterCall { closed: 0 })
            }
            _ => {
                self.segments.push(Segment::Text(text));
                Step::Continue(State::Answer)
            }
        }
    }
}

/// The JSON of the arguments in a complete call object.
fn arguments_text(call: &Value) -> String {
    match ARGUMENT_KEYS.iter().find_map(|key| call.get(key)) {
        None | Some(Value::Null) => "{}".into(),
        Some(Value::String(text)) => text.clone(),
        Some(arguments) => exact_json::to_string(arguments),
    }
}

impl ParsedReply {
    pub fn new(segments: impl IntoIterator<Item = Segment>) -> Self {
        let mut reply = Self::default();
        let mut calls: Vec<(String, String)> = Vec::new();
        for segment in segments {
            match (segment, calls.last_mut()) {
                (Segment::Reasoning(text), _) => reply.reasoning += &text,
                (Segment::Text(text), _) => reply.text += &text,
                (Segment::Call(name), _) => calls.push((name, String::new())),
                (Segment::Arguments(text), Some((_, arguments))) => *arguments += &text,
                (Segment::Arguments(_), None) => {}
            }
        }
        for (name, text) in calls {
            reply.calls.push(Call { name, arguments: exact_json::parse(&text).unwrap_or(text.into()) });
        }
        reply
    }
}

/// Follows a reply until its answer or its first call starts, for the settings that do not apply to reasoning.
#[derive(Debug, Clone)]
pub struct AnswerFinder(ReplyParser);

impl AnswerFinder {
    /// It is `None` if nothing can come before the answer.
    pub fn new(shape: &ReplyShape) -> Option<Self> {
        let without_tools = ReplyShape { tools: Vec::new(), format: None, ..shape.clone() };
        let parser = ReplyParser::new(without_tools, false);
        parser.markers.has_any(Place::BetweenParts).then_some(Self(parser))
    }

    /// Takes more of the reply's text, unless the answer has started.
    pub fn push(&mut self, text: &str) {
        self.0.buffer += text;
        while !self.has_found_answer() && self.0.advance(false) {}
        self.0.segments.clear();
    }

    pub fn has_found_answer(&self) -> bool {
        matches!(self.0.state, State::Answer)
    }

    pub fn is_in_reasoning(&self) -> bool {
        matches!(self.0.state, State::BeforeReasoning | State::Reasoning)
    }

    /// How many of the last bytes belong to the answer, or may turn out to.
    pub fn pending_bytes(&self) -> usize {
        self.0.buffer.len()
    }
}
