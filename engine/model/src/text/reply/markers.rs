//! The markup that the parser looks for, by where it is in a reply.

use super::calls::{ArgumentSyntax, CallSyntax};
use super::pattern::{Match, Part, Pattern, Span, longest};
use super::shape::ReplyShape;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Marker {
    ReasoningOpen,
    AnswerOpen,
    /// The reasoning or the answer ends, and any part may follow.
    Close,
    /// A call's arguments follow. If they are a value in a JSON object, `in_object` is set.
    Call {
        in_object: bool,
    },
    /// An object starts that may turn out to be a call with its keys in another order. The match ends with its `{`.
    CallObject,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Place {
    BetweenParts,
    InReasoning,
    InAnswer,
    AfterCall,
}

#[derive(Debug, Default)]
pub struct Markers {
    between_parts: Vec<(Marker, Pattern)>,
    in_reasoning: Vec<(Marker, Pattern)>,
    in_answer: Vec<(Marker, Pattern)>,
    after_call: Vec<(Marker, Pattern)>,
    /// The words that close a call, in order. A model may leave out any of them.
    pub closing_words: Vec<Pattern>,
    tool_names: Vec<String>,
    has_json_arguments: bool,
}

impl Markers {
    pub fn new(shape: &ReplyShape) -> Self {
        let mut markers = Self::default();
        if let Some(reasoning) = &shape.reasoning {
            markers.between_parts.push((Marker::ReasoningOpen, reasoning.open.clone()));
            // Some models write only the end where they do not reason.
            markers.between_parts.push((Marker::Close, reasoning.close.clone()));
            markers.in_reasoning.push((Marker::Close, reasoning.close.clone()));
        }
        for open in &shape.syntax.answer_opens {
            markers.between_parts.push((Marker::AnswerOpen, open.clone()));
        }
        for close in &shape.syntax.answer_closes {
            markers.between_parts.push((Marker::Close, close.clone()));
            markers.in_answer.push((Marker::Close, close.clone()));
        }
        if let Some(calls) = shape.calls() {
            markers.tool_names = shape.tools.iter().map(|tool| tool.name.clone()).collect();
            markers.add_calls(calls);
        }
        markers
    }

    fn add_calls(&mut self, calls: &CallSyntax) {
        self.has_json_arguments = calls.arguments == ArgumentSyntax::Json;
        for opener in calls.openers.iter().chain(&calls.loose_openers) {
            let variants = self.call_markers(opener);
            // A bare name or a bare object within a text is no call.
            if opener.starts_with_markup() {
                self.in_answer.extend(variants.iter().cloned());
            }
            self.between_parts.extend(variants);
        }
        self.after_call = self.between_parts.clone();
        if let Some(opener) = calls.next_opener() {
            self.after_call.extend(self.call_markers(&opener));
        }

        let mut closing = calls.end.clone();
        if self.has_json_arguments
            && let Some((_, head)) = split_at_object(&calls.openers[0])
        {
            // Models mix up a list of objects and objects in tags of their own.
            self.after_call.extend(self.call_markers(&Pattern::new(",").followed_by(&head)));
            closing = Pattern::new("]").followed_by(&closing).followed_by(&Pattern::new("</tool_call>"));
        }
        let words = closing.words().filter(|part| matches!(part, Part::Word(_)));
        self.closing_words = words.map(|word| Pattern::from_parts(std::slice::from_ref(word))).collect();
    }

    /// The markers for one opener. If the call is a JSON object, that may stand in a list or not.
    fn call_markers(&self, opener: &Pattern) -> Vec<(Marker, Pattern)> {
        let split = if self.has_json_arguments { split_at_object(opener) } else { None };
        let Some((lead, head)) = split else {
            return vec![(Marker::Call { in_object: false }, opener.clone())];
        };
        let bracket = Pattern::new("[");
        let mut leads = vec![lead.strip_suffix(&bracket).unwrap_or(lead)];
        if !leads[0].is_blank() {
            leads.push(leads[0].followed_by(&bracket));
        }
        let mut markers = vec![(Marker::Call { in_object: true }, opener.clone())];
        for lead in leads {
            markers.push((Marker::Call { in_object: true }, lead.followed_by(&head)));
            markers.push((Marker::CallObject, lead.followed_by(&Pattern::new("{"))));
        }
        markers
    }

    fn at(&self, place: Place) -> &[(Marker, Pattern)] {
        match place {
            Place::BetweenParts => &self.between_parts,
            Place::InReasoning => &self.in_reasoning,
            Place::InAnswer => &self.in_answer,
            Place::AfterCall => &self.after_call,
        }
    }

    pub fn has_any(&self, place: Place) -> bool {
        !self.at(place).is_empty()
    }

    pub fn is_tool(&self, name: &str) -> bool {
        self.tool_names.iter().any(|known| known == name)
    }

    pub fn tool_names(&self) -> &[String] {
        &self.tool_names
    }

    /// Whether a text is the start of a marker of several tags, in the middle of which the reply was cut.
    pub fn is_cut_marker(&self, place: Place, text: &str) -> bool {
        self.at(place).iter().any(|(marker, pattern)| {
            let is_call = matches!(marker, Marker::Call { .. } | Marker::CallObject);
            let Some(tag @ Part::Word(word)) = pattern.words().next() else { return false };
            !is_call
                && tag.is_tag()
                && text.trim_start().starts_with(word)
                && pattern.match_start(text, &[]) == Match::Partial
        })
    }

    /// The marker with which a text starts.
    pub fn match_start(&self, place: Place, text: &str, is_last: bool) -> Match<(Marker, Span)> {
        let matches = self.at(place).iter().map(|(marker, pattern)| {
            let found = match (marker, pattern.match_start(text, &self.tool_names)) {
                // Arguments are streamed only once it is certain that they are an object.
                (Marker::Call { .. }, Match::Whole(span)) if self.has_json_arguments => {
                    match text[span.length..].trim_start().chars().next() {
                        Some('{') => Match::Whole(span),
                        Some(_) => Match::No,
                        None => Match::Partial,
                    }
                }
                (_, found) => found,
            };
            (*marker, found)
        });
        longest(matches, is_last)
    }
}

/// Splits an opener before the JSON object that it leaves open.
fn split_at_object(opener: &Pattern) -> Option<(Pattern, Pattern)> {
    let parts = opener.parts();
    let is_word = |part: &Part, word: &str| matches!(part, Part::Word(own) if own == word);
    let start = parts.iter().rposition(|part| is_word(part, "{"))?;
    if parts[start..].iter().any(|part| is_word(part, "}")) {
        return None;
    }
    Some((Pattern::from_parts(&parts[..start]), Pattern::from_parts(&parts[start..])))
}
