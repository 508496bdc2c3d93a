//! Parts a reply's text into reasoning, answer and calls, the same however the text is cut.

use enginery_model::exact_json;
use enginery_model::text::marks::{ARGUMENTS, Layout};
use serde_json::Value;

use super::Shape;

#[derive(Debug, Clone, PartialEq)]
pub enum Said {
    Reasoning(String),
    Text(String),
    /// A call of this tool starts.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
}

#[derive(Clone, Copy)]
enum State {
    Start,
    Reasoning,
    /// Before the answer's first character.
    Answer,
    Text,
    /// After an opening mark or a call.
    Between,
    Arguments(Nesting),
    /// The rest of a call's object.
    Rest(Nesting),
}

#[derive(Clone)]
pub struct Reader {
    pub shape: std::sync::Arc<Shape>,
    calls: usize,
    strips_space: bool,
    state: State,
    /// What cannot be told yet.
    held: String,
    /// The marks that have been passed. They are text after all if no call follows.
    passed: String,
    has_reasoned: bool,
}

#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Where the outermost bracket closes.
    fn end(&mut self, text: &str) -> Option<usize> {
        let closes = text.bytes().position(|byte| {
            match (std::mem::take(&mut self.escaped), self.in_string, byte) {
                (false, true, b'\\') => self.escaped = true,
                (false, _, b'"') => self.in_string = !self.in_string,
                (_, false, b'{' | b'[') => self.depth += 1,
                (_, false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            self.depth == 0
        });
        closes.map(|at| text.ceil_char_boundary(at + 1))
    }
}

impl Reader {
    pub fn new(shape: Shape, strips_space: bool) -> Self {
        let state = if shape.is_thinking { State::Reasoning } else { State::Start };
        let (held, passed) = Default::default();
        Self { shape: shape.into(), calls: 0, strips_space, state, held, passed, has_reasoned: false }
    }

    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Said> {
        let strips = !text.is_empty() && std::mem::take(&mut self.strips_space);
        self.held += text.strip_prefix(' ').filter(|_| strips).unwrap_or(text);
        let mut said = Vec::new();
        while let Some(next) = self.advance(is_last, &mut said) {
            self.state = next;
        }
        said.retain(|one| !matches!(one, Said::Reasoning(text) | Said::Text(text) | Said::Arguments(text) if text.is_empty()));
        said
    }

    /// There is a call, and the last is not cut short.
    pub fn has_called(&self) -> bool {
        self.calls > 0 && !matches!(self.state, State::Arguments(_))
    }

    fn take(&mut self, end: usize) -> String {
        self.held.drain(..end).collect()
    }

    /// Takes what comes before the first mark, or before what may become one, and then the mark with its white space.
    fn up_to(&mut self, marks: &[&str], is_last: bool) -> (String, Option<String>) {
        let found = marks.iter().filter_map(|mark| Some((self.held.find(mark)?, mark.len()))).min();
        if found.is_none() && (is_last || marks.is_empty()) {
            return (self.take(self.held.len()), None);
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let doubt = || starts.find(|start| marks.iter().any(|mark| mark.starts_with(&self.held[*start..])));
        let end = found.map(|(start, _)| start).or_else(doubt).unwrap_or(self.held.len());
        let before = self.take(self.held[..end].trim_end().len());
        let mark = found.map(|(start, length)| self.take(start + length - before.len()));
        (before, mark)
    }

    /// The next state, or `None` if that takes more text.
    fn advance(&mut self, is_last: bool, said: &mut Vec<Said>) -> Option<State> {
        let (thoughts, calls) = (self.shape.thoughts, self.shape.calls);
        match self.state {
            State::Start => {
                let Some(own) = thoughts else { return Some(State::Answer) };
                let start = self.held.trim_start();
                if let Some(rest) = start.strip_prefix(own.open) {
                    self.held = rest.into();
                    return Some(State::Reasoning);
                }
                (is_last || !own.open.starts_with(start)).then_some(State::Answer)
            }
            State::Reasoning => {
                if !self.has_reasoned {
                    self.held = self.held.trim_start().into();
                }
                let (text, mark) = self.up_to(&[thoughts?.close], is_last);
                self.has_reasoned |= !text.is_empty() || mark.is_some();
                said.push(Said::Reasoning(text));
                mark.map(|_| State::Answer)
            }
            State::Answer => {
                let is_bare = calls.is_some_and(|own| own.layout == Layout::Bare);
                if self.has_reasoned {
                    self.held = self.held.trim_start().into();
                }
                match self.held.trim_start().chars().next() {
                    None if !is_last && (is_bare || self.has_reasoned) => None,
                    Some('{') if is_bare => Some(State::Between),
                    _ => Some(State::Text),
                }
            }
            State::Text => {
                let (text, mark) = self.up_to(calls.map_or(&[], |own| own.opens), is_last);
                said.push(Said::Text(text));
                self.passed = mark?;
                Some(State::Between)
            }
            State::Between if self.shape.is_one_call && self.calls > 0 => {
                self.held.clear();
                None
            }
            State::Between => self.between(is_last, said),
            State::Arguments(mut nesting) | State::Rest(mut nesting) => {
                let (end, is_rest) = (nesting.end(&self.held), matches!(self.state, State::Rest(_)));
                let text = self.take(end.unwrap_or(self.held.len()));
                said.extend((!is_rest).then_some(Said::Arguments(text)));
                self.state = if is_rest { State::Rest(nesting) } else { State::Arguments(nesting) };
                let is_over = is_rest || calls?.layout == Layout::Named;
                end.map(
                    |_| if is_over { State::Between } else { State::Rest(Nesting { depth: 1, ..nesting }) },
                )
            }
        }
    }

    fn between(&mut self, is_last: bool, said: &mut Vec<Said>) -> Option<State> {
        let (shape, calls) = (self.shape.clone(), self.shape.calls?);
        let marks = || calls.opens.iter().copied().chain(calls.close);
        if !is_last && marks().any(|mark| mark.len() > self.held.len() && mark.starts_with(&self.held)) {
            return None;
        }
        if let Some(mark) = marks()
            .chain([" ", "\n", "\r", "\t", "[", "]", ",", ";"])
            .find(|mark| self.held.starts_with(mark))
        {
            self.passed += mark;
            self.take(mark.len());
            return Some(State::Between);
        }
        let is_known = |name: &str| shape.tools.iter().any(|tool| tool.name == name);
        let mut call = |this: &mut Self, name: &str, length| {
            said.push(Said::Call(name.into()));
            this.take(length);
            (this.calls, this.passed) = (this.calls + 1, String::new());
        };
        // Arguments are sent as they come only once it is certain that they are a call's.
        let is_named = calls.layout == Layout::Named;
        let head = if is_named { self.held.split_once(ARGUMENTS) } else { head(&self.held) };
        if let Some((name, rest)) =
            head.filter(|(name, rest)| is_known(name) && rest.trim_start().starts_with('{'))
        {
            let (name, length) = (name.to_owned(), self.held.len() - rest.trim_start().len());
            call(self, &name, length);
            return Some(State::Arguments(Nesting::default()));
        }
        let end = self.held.starts_with('{').then(|| Nesting::default().end(&self.held));
        let object: Value =
            end.flatten().and_then(|end| exact_json::parse(&self.held[..end]).ok()).unwrap_or_default();
        let arguments =
            object.get("arguments").or(object.get("parameters")).filter(|arguments| !arguments.is_null());
        if let (Some(name), Some(Some(end))) = (object["name"].as_str().filter(|name| is_known(name)), end) {
            call(self, name, end);
            let text =
                arguments.map(|all| all.as_str().map_or_else(|| exact_json::to_string(all), String::from));
            said.push(Said::Arguments(text.unwrap_or("{}".into())));
            return Some(State::Between);
        }
        if !is_last && (self.held.is_empty() || end == Some(None) || (is_named && self.held.len() < 256)) {
            return None;
        }
        let passed = std::mem::take(&mut self.passed);
        let is_after_call = self.calls > 0 && !calls.opens.iter().any(|open| passed.contains(open));
        said.extend((!is_after_call).then_some(Said::Text(passed)));
        Some(State::Text)
    }
}

/// The name and what follows, of an object that starts with its name and goes on with its arguments.
fn head(text: &str) -> Option<(&str, &str)> {
    fn after<'a>(text: &'a str, words: &[&str]) -> Option<&'a str> {
        words.iter().try_fold(text, |text, word| text.trim_start().strip_prefix(word))
    }
    let (name, rest) = after(text, &["{", "\"name\"", ":", "\""])?.split_once('"')?;
    let rest = after(rest, &[",", "\"arguments\"", ":"]).or(after(rest, &[",", "\"parameters\"", ":"]))?;
    Some((name, rest))
}

#[cfg(test)]
mod tests {
    use super::super::Tool;
    use super::*;
    use enginery_model::text::marks::Calls;
    use enginery_model::text::marks::Thoughts;

    /// In short, and the same for every size of chunk.
    fn read(template: &str, reply: &str) -> String {
        let tools = vec![Tool { name: "rain".into(), parameters: Value::Null, is_strict: false }];
        let shape =
            Shape { thoughts: Thoughts::of(template), calls: Calls::of(template), tools, ..Shape::default() };
        let letters: Vec<char> = reply.chars().collect();
        let mut all = (1..=letters.len()).map(|size| {
            let mut reader = Reader::new(shape.clone(), false);
            let mut said: Vec<Said> = letters
                .chunks(size)
                .flat_map(|chunk| reader.push(&String::from_iter(chunk), false))
                .collect();
            said.extend(reader.push("", true));
            let shown = said.into_iter().map(|one| match one {
                Said::Reasoning(text) => text.to_uppercase().replace(' ', "_"),
                Said::Call(name) => format!("@{name}"),
                Said::Text(text) | Said::Arguments(text) => text,
            });
            shown.collect::<String>()
        });
        let first = all.next().unwrap();
        all.for_each(|other| assert_eq!(other, first));
        first
    }

    #[test]
    fn each_family_s_calls_are_read() {
        let call = r#"{"name": "rain", "arguments": {"in": "Tromsø \"}", "at": [1]}}"#;
        let found = r#"@rain{"in": "Tromsø \"}", "at": [1]}"#;
        let qwen = format!("Look.\n<tool_call>\n{call}\n</tool_call>\n<tool_call>\n{call}\n</tool_call>\n");
        assert_eq!(read("<tool_call>", &qwen), format!("Look.{found}{found}"));
        assert_eq!(read("<|tool_call|>", &format!("<|tool_call|>[{call}, {call}]")), found.repeat(2));
        assert_eq!(read("<|tool_call|>", &format!("<tool_call>[{call}]")), found);
        assert_eq!(
            read("[TOOL_CALLS]", r#"[TOOL_CALLS] [{"name": "rain", "arguments": {}, "id": "7"}]"#),
            "@rain{}"
        );
        assert_eq!(read("[TOOL_CALLS][ARGS]", &"[TOOL_CALLS]rain[ARGS]{}".repeat(2)), "@rain{}@rain{}");
        assert_eq!(read("ipython", &call.replace("arguments", "parameters")), found);
        assert_eq!(
            read("ipython", r#"<|python_tag|>{"parameters": {"a": 1}, "name": "rain"}"#),
            r#"@rain{"a":1}"#
        );
    }

    #[test]
    fn calls_are_written_as_they_are_read() {
        let call = serde_json::json!({ "function": { "name": "rain", "arguments": { "in": "Oslo" } } });
        for template in ["<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]", "ipython"] {
            let written = Calls::of(template).unwrap().write(&[call.clone(), call.clone()]);
            assert_eq!(read(template, &written), r#"@rain{"in":"Oslo"}"#.repeat(2));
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
            assert_eq!(read("<tool_call>", reply), reply);
        }
        assert_eq!(read("ipython", r#" {"name": "Ada"} is JSON"#), r#" {"name": "Ada"} is JSON"#);
    }

    #[test]
    fn reasoning_is_kept_apart() {
        assert_eq!(read("</think>", "<think>\nso it is\n</think>\n\nYes, it is."), "SO_IT_ISYes, it is.");
        assert_eq!(read("</think>", "<think>\n\n</think>\n\nNo <think>"), "No <think>");
        assert_eq!(read("</think><tool_call>", "<think>a <tool_call> </thi"), "A_<TOOL_CALL>_</THI");
        assert_eq!(read("</think>", " <thin"), " <thin");
        assert_eq!(read("", "<think>a</think>"), "<think>a</think>");
    }
}
