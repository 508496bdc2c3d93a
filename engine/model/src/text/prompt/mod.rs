//! Renders a chat so that every message reaches the prompt. Both the server and the gate, which checks an engine's
//! accuracy, render their chats here.

mod fit;
mod messages;
mod rewrite;
mod trace;

use std::ops::Deref;

use serde_json::{Value, json};

pub use self::fit::TemplateFit;
pub use self::messages::{content, has_role, messages_of};
use self::rewrite::ChatRewrite;
use self::trace::TaggedMessages;
pub use self::trace::{MessageTag, PromptTrace, TagPosition};
use super::processor::no_template;
use super::{Chat, ChatEncoder, Message, RenderedPrompt, TemplateDate, TextProcessor};
use crate::{Problem, Result};

/// Why no rewrite lets the template render a chat.
pub enum RenderFailure {
    /// The template leaves out the message with this index.
    LeftOut(usize),
    /// The template raises an error.
    Refused(Problem),
}

/// Renders messages with one rewrite. Its methods take the tools and variables from `chat`, and the messages
/// separately.
pub struct PromptRenderer<'a> {
    text: &'a TextProcessor,
    fit: &'a TemplateFit,
    rewrite: ChatRewrite,
    /// Whether the last message is the start of the answer.
    has_prefill: bool,
    date: TemplateDate,
}

impl<'a> PromptRenderer<'a> {
    /// Finds a rewrite under which the template shows every message, and traces where it shows them.
    pub fn for_chat(
        text: &'a TextProcessor,
        fit: &'a TemplateFit,
        chat: &Chat,
        messages: &[Value],
        has_prefill: bool,
        date: TemplateDate,
    ) -> Result<(Self, PromptTrace), RenderFailure> {
        let writer = |rewrite| Self { text, fit, rewrite, has_prefill, date };
        let as_sent = writer(ChatRewrite::default());
        let traced = match as_sent.trace(chat, messages) {
            Ok(trace) if trace.missing.is_none() => return Ok((as_sent, trace)),
            traced => traced,
        };
        let attempt = |rewrite, messages: &[Value]| {
            writer(rewrite).trace(chat, messages).ok().filter(|trace| trace.missing.is_none())
        };
        if let Some(trace) = attempt(fit.usual_rewrite, messages) {
            return Ok((writer(fit.usual_rewrite), trace));
        }
        let (rewrite, trace) = ChatRewrite::search(messages, attempt).ok_or_else(|| match traced {
            Ok(trace) => RenderFailure::LeftOut(trace.missing.unwrap_or_default()),
            // The template's error may quote a message, so it is rendered again without the tags.
            Err(problem) => {
                RenderFailure::Refused(as_sent.render_with_prefill(chat, messages).err().unwrap_or(problem))
            }
        })?;
        Ok((writer(rewrite), trace))
    }

    /// Renders the prompt, and notes which parts of it are a client's.
    pub fn render_prompt(
        &self,
        encoder: &ChatEncoder<impl Deref<Target = TextProcessor>>,
        chat: &Chat,
        messages: &[Value],
    ) -> Result<RenderedPrompt, Problem> {
        encoder
            .render(&chat.with_messages(messages), |chat| self.render_with_prefill(chat, messages_of(chat)))
    }

    fn render_with_prefill(&self, chat: &Chat, messages: &[Value]) -> Result<String, Problem> {
        let (prefill, earlier) = match messages.split_last() {
            Some(split) if self.has_prefill => split,
            _ => return self.render(chat, messages),
        };
        let prompt = self.render(chat, earlier)?;
        // A prefilled answer must not land inside a reasoning block that the template opened.
        let markup = self.fit.syntax().way_to_answer(&prompt);
        Ok(prompt + &markup + content(prefill))
    }

    fn render(&self, chat: &Chat, messages: &[Value]) -> Result<String, Problem> {
        self.text.chat_text(&self.rewritten_chat(chat, messages), self.date)
    }

    /// The chat as the template gets it.
    pub fn rewritten_chat(&self, chat: &Chat, messages: &[Value]) -> Chat {
        self.rewrite.apply(chat, messages, self.fit)
    }

    fn trace(&self, chat: &Chat, messages: &[Value]) -> Result<PromptTrace, Problem> {
        let tagged = TaggedMessages::new(messages);
        Ok(tagged.read(&self.render_with_prefill(chat, &tagged.messages)?))
    }

    /// The prompts of the neighbouring requests in this conversation: the one that got the assistant's last
    /// message, and one that follows this one.
    pub fn neighbouring_prompts(&self, chat: &Chat, messages: &[Value]) -> NeighbouringPrompts {
        let messages = &messages[..messages.len() - usize::from(self.has_prefill)];
        let last_reply = messages.iter().rposition(|message| has_role(message, "assistant"));
        let exchange = ["assistant", "user"].map(|role| json!({ "role": role, "content": "a" }));
        NeighbouringPrompts {
            previous: last_reply.and_then(|index| self.render(chat, &messages[..index]).ok()),
            next: self.render(chat, &[messages, &exchange].concat()).ok(),
        }
    }
}

/// The prompts of a chat's previous and next turn, as far as its template renders them.
pub struct NeighbouringPrompts {
    pub previous: Option<String>,
    pub next: Option<String>,
}

impl<T: Deref<Target = TextProcessor>> ChatEncoder<T> {
    /// Puts the default system message before messages that have no system message.
    pub fn with_default_system(&self, mut messages: Vec<Value>) -> Vec<Value> {
        if let Some(text) = &self.default_system
            && !messages.iter().any(|message| has_role(message, "system"))
        {
            messages.insert(0, json!({ "role": "system", "content": text }));
        }
        messages
    }

    /// What the template needs of a chat. It fails for a model that has none.
    pub fn fit(&self) -> Result<&TemplateFit, Problem> {
        Ok(&self.text().format().ok_or_else(no_template)?.fit)
    }

    /// The prompt that our server renders for these messages. `tools` is null, or a list in OpenAI's format.
    pub fn render_served(
        &self,
        messages: &[Message],
        tools: Value,
        date: TemplateDate,
    ) -> Result<RenderedPrompt, Problem> {
        let messages = self.with_default_system(messages.iter().map(|message| json!(message)).collect());
        let chat = Chat { messages: messages.into(), tools, generation_prompt: true, ..Chat::default() };
        match PromptRenderer::for_chat(self.text(), self.fit()?, &chat, messages_of(&chat), false, date) {
            Ok((writer, _)) => writer.render_prompt(self, &chat, messages_of(&chat)),
            Err(RenderFailure::Refused(problem)) => Err(problem),
            Err(RenderFailure::LeftOut(index)) => Err(Problem::new(
                format!("the chat template would leave out message {} of the chat", index + 1),
                "remove that message, or name another template in `model.chat_template`",
            )),
        }
    }

    /// The ids that a server gives the model for these messages.
    pub fn served_ids(&self, messages: &[Message], date: TemplateDate) -> Result<Vec<u32>, Problem> {
        Ok(self.encode(&self.render_served(messages, Value::Null, date)?)?.ids)
    }
}
