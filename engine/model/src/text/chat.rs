//! Turns a chat into the text and the ids of a prompt.

use super::{Chat, Date, Message, Text};
use crate::{Problem, Result};

impl Chat {
    /// The same tools and variables, for other messages.
    pub fn with_messages(&self, messages: impl Into<serde_json::Value>) -> Self {
        Self {
            messages: messages.into(),
            tools: self.tools.clone(),
            generation_prompt: self.generation_prompt,
            variables: self.variables.clone(),
        }
    }
}

impl Text {
    /// The ids that ask the model for the next message, as `transformers` and the vendors' servers give them.
    /// Our own server gives [`ChatEncoder::served_ids`](super::ChatEncoder::served_ids).
    pub fn chat_prompt(&self, messages: &[Message], date: Date) -> Result<Vec<u32>, Problem> {
        self.chat_ids(
            &Chat { messages: serde_json::json!(messages), generation_prompt: true, ..Chat::default() },
            date,
        )
    }

    pub fn chat_ids(&self, chat: &Chat, date: Date) -> Result<Vec<u32>, Problem> {
        // The template writes whatever special tokens a chat needs.
        self.tokenizer.encode(&self.chat_text(chat, date)?)
    }

    pub fn chat_text(&self, chat: &Chat, date: Date) -> Result<String, Problem> {
        let template = self.template.as_ref().ok_or_else(|| {
            Problem::new(
                "this model has no chat template",
                "use plain completions, or name a template in the spec's `model.chat_template`",
            )
        })?;
        template.render_chat(chat, date)
    }
}
