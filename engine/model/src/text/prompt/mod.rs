//! Writes a chat so that every message reaches the prompt. The server and the gate both do it here.

mod fit;
mod trace;

use std::ops::Deref;

use serde_json::{Value, json};

use self::fit::Fit;
pub use self::fit::{content, has_role};
use self::trace::Tagged;
pub use self::trace::{Place, Tag, Trace};
use super::marks::Thoughts;
use super::{Chat, ChatEncoder, Date, Message, Text, Written};
use crate::{Problem, Result};

/// Why there is no way to write a chat.
pub enum Unfit {
    /// The template leaves out the message with this index.
    LeftOut(usize),
    Refused(Problem),
}

/// Renders messages in one way. Of the `Chat` that it is given, it takes all but the messages.
pub struct Writer<'a> {
    text: &'a Text,
    fit: Fit,
    /// The last message is the start of the answer.
    has_prefill: bool,
    date: Date,
}

impl<'a> Writer<'a> {
    /// A writer under which the template shows every message, and where it shows them.
    pub fn fitted_to(
        text: &'a Text,
        chat: &Chat,
        messages: &[Value],
        has_prefill: bool,
        date: Date,
    ) -> Result<(Self, Trace), Unfit> {
        let writer = |fit| Self { text, fit, has_prefill, date };
        let usual = writer(text.template.as_ref().map(Fit::usual).unwrap_or_default());
        let failure = match usual.trace(chat, messages) {
            Ok(Trace { missing: Some(index), .. }) => Unfit::LeftOut(index),
            Ok(trace) => return Ok((usual, trace)),
            // The template's words may quote a message, which must come without its tags.
            Err(problem) => Unfit::Refused(usual.write(chat, messages).err().unwrap_or(problem)),
        };
        let attempt = |fit, messages: &[Value]| {
            writer(fit).trace(chat, messages).ok().filter(|trace| trace.missing.is_none())
        };
        let (fit, trace) = Fit::search(messages, attempt).ok_or(failure)?;
        Ok((writer(fit), trace))
    }

    /// The prompt's text, with what is a client's in it.
    pub fn written(
        &self,
        encoder: &ChatEncoder<impl Deref<Target = Text>>,
        chat: &Chat,
        messages: &[Value],
    ) -> Result<Written, Problem> {
        encoder.write(&chat.with_messages(messages), |chat| self.write(chat, messages_of(chat)))
    }

    fn write(&self, chat: &Chat, messages: &[Value]) -> Result<String, Problem> {
        let Some((prefill, earlier)) = messages.split_last().filter(|_| self.has_prefill) else {
            return self.render(chat, messages);
        };
        let mut prompt = self.render(chat, earlier)?;
        // A prefilled answer must not land inside a reasoning block that the template opened.
        if let Some(thoughts) = Thoughts::of(&prompt)
            && prompt.trim_end().ends_with(thoughts.open)
        {
            prompt.push_str(thoughts.close);
        }
        Ok(prompt + content(prefill))
    }

    fn render(&self, chat: &Chat, messages: &[Value]) -> Result<String, Problem> {
        self.text.chat_text(&self.fitted(chat, messages), self.date)
    }

    /// The chat as the template gets it.
    pub fn fitted(&self, chat: &Chat, messages: &[Value]) -> Chat {
        match &self.text.template {
            Some(template) => self.fit.apply(chat, messages, template),
            None => chat.with_messages(messages),
        }
    }

    fn trace(&self, chat: &Chat, messages: &[Value]) -> Result<Trace, Problem> {
        let tagged = Tagged::new(messages);
        Ok(tagged.read(&self.write(chat, &tagged.messages)?))
    }

    /// The prompts of the request that got the assistant's last message, and of one that follows this.
    pub fn other_turns(&self, chat: &Chat, messages: &[Value]) -> Vec<String> {
        let messages = &messages[..messages.len() - usize::from(self.has_prefill)];
        let mut prompts = Vec::new();
        if let Some(last_reply) = messages.iter().rposition(|message| has_role(message, "assistant")) {
            prompts.extend(self.render(chat, &messages[..last_reply]).ok());
        }
        let exchange = ["assistant", "user"].map(|role| json!({ "role": role, "content": "a" }));
        prompts.extend(self.render(chat, &[messages, &exchange].concat()).ok());
        prompts
    }
}

impl<T: Deref<Target = Text>> ChatEncoder<T> {
    /// The prompt that a server writes for these messages.
    pub fn write_served(&self, messages: &[Message], date: Date) -> Result<Written, Problem> {
        let chat = Chat { messages: json!(messages), generation_prompt: true, ..Chat::default() };
        match Writer::fitted_to(self.text(), &chat, messages_of(&chat), false, date) {
            Ok((writer, _)) => writer.written(self, &chat, messages_of(&chat)),
            Err(Unfit::Refused(problem)) => Err(problem),
            Err(Unfit::LeftOut(index)) => Err(Problem::new(
                format!("the chat template would leave out message {} of the chat", index + 1),
                "remove that message, or name another template in `model.chat_template`",
            )),
        }
    }

    /// The ids that a server gives the model for these messages.
    pub fn served_ids(&self, messages: &[Message], date: Date) -> Result<Vec<u32>, Problem> {
        Ok(self.encode(&self.write_served(messages, date)?)?.ids)
    }
}

pub fn messages_of(chat: &Chat) -> &[Value] {
    chat.messages.as_array().map_or(&[], Vec::as_slice)
}
