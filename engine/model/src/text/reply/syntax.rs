//! How a model marks the parts of a reply.

use super::calls::CallSyntax;
use super::pattern::Pattern;

#[derive(Debug, Clone, Default)]
pub struct ReplySyntax {
    /// The ways to mark reasoning. The first is the usual one, and a prompt may open another.
    pub reasoning: Vec<Enclosure>,
    /// What may stand before an answer, and is no part of it. The first is what the template writes.
    pub answer_opens: Vec<Pattern>,
    pub answer_closes: Vec<Pattern>,
    pub calls: Option<CallSyntax>,
}

/// The markup around the reasoning.
#[derive(Debug, Clone, PartialEq)]
pub struct Enclosure {
    pub open: Pattern,
    pub close: Pattern,
}

impl Enclosure {
    pub fn new(open: &Pattern, close: &Pattern) -> Self {
        Self { open: open.trimmed(), close: close.trimmed() }
    }

    /// Whether it is one tag on each side, as opposed to a message of its own.
    pub fn is_pair_of_tags(&self) -> bool {
        [&self.open, &self.close].iter().all(|marker| matches!(marker.parts(), [only] if only.is_tag()))
    }
}

impl ReplySyntax {
    /// The reasoning that a prompt has opened for the model to go on with.
    pub fn reasoning_opened_by(&self, prompt: &str) -> Option<&Enclosure> {
        self.reasoning.iter().find(|reasoning| prompt.trim_end().ends_with(&reasoning.open.to_string()))
    }

    /// What must follow a prompt so that the next text is the answer's.
    pub fn way_to_answer(&self, prompt: &str) -> String {
        let mut markup = String::new();
        if let Some(reasoning) = self.reasoning_opened_by(prompt) {
            markup += &reasoning.close.to_string();
        }
        if let Some(open) = self.answer_opens.first()
            && !prompt.trim_end().ends_with(&open.trimmed().to_string())
        {
            markup += &open.to_string();
        }
        markup
    }

    /// The tags around reasoning that stands within a message's text.
    pub fn reasoning_tags(&self) -> Vec<String> {
        let pairs = self.reasoning.iter().filter(|reasoning| reasoning.is_pair_of_tags());
        pairs.flat_map(|reasoning| [reasoning.open.to_string(), reasoning.close.to_string()]).collect()
    }

    pub(in crate::text) fn add_reasoning(&mut self, reasoning: Enclosure) {
        if !self.reasoning.iter().any(|known| known.open == reasoning.open) {
            self.reasoning.push(reasoning);
        }
    }
}

/// Adds a pattern to alternatives, unless it is blank or differs from one of them only in white space.
pub(super) fn add_alternative(alternatives: &mut Vec<Pattern>, pattern: Pattern) {
    if !pattern.is_blank() && !alternatives.iter().any(|known| known.words().eq(pattern.words())) {
        alternatives.push(pattern);
    }
}
