//! Makes a request's prompt: every message reaches it, and a client's text stays text.

mod boundaries;
mod fit;
mod trace;

use std::sync::Arc;

use axum::http::StatusCode;
use enginery_model::text::{Chat, ChatEncoder, Date, Text, Written};
use enginery_model::{Files, Problem};
use serde_json::{Value, json};

use self::boundaries::Layout;
use self::fit::{Fit, content, has_role};
use self::trace::{Tagged, Trace};
use super::fields::invalid;
use super::markup::Thoughts;
use crate::error::Result;
use crate::http::Rejection;
use crate::spec::{SpecialTokens, excerpt};

pub struct Prompt {
    pub ids: Vec<u32>,
    /// Of a chat, as the template wrote it. Empty for a raw prompt.
    pub text: String,
    /// See [`enginery_runtime::Request::boundaries`].
    pub boundaries: Vec<usize>,
}

pub struct Prompter {
    pub text: Arc<Text>,
    encoder: ChatEncoder,
}

impl Prompter {
    pub fn new(text: Arc<Text>, files: &Files, special_tokens: SpecialTokens) -> Result<Self> {
        let thoughts = text.template.as_ref().and_then(|template| Thoughts::of(&template.source));
        let marks: Vec<&str> = thoughts.iter().flat_map(|thoughts| [thoughts.open, thoughts.close]).collect();
        let encoder = ChatEncoder::new(text.clone(), files, &marks)?;
        let encoder = match special_tokens {
            SpecialTokens::Text => encoder,
            SpecialTokens::Parse => encoder.trusting_clients(),
        };
        Ok(Self { text, encoder })
    }

    pub fn of_ids(&self, ids: Vec<u32>) -> Prompt {
        let boundaries = boundaries::at_turn_markers(&ids, &self.encoder).into_iter().collect();
        Prompt { ids, text: String::new(), boundaries }
    }

    /// A raw prompt is the client's to structure, so its special tokens are parsed.
    pub fn of_text(&self, text: &str) -> Result<Prompt, Rejection> {
        Ok(self.of_ids(self.text.tokenizer.encode_prompt(text).map_err(refused)?))
    }

    /// Blocking. `prefill` is the start of the answer, or empty.
    pub fn of_chat(&self, chat: &Chat, prefill: &str) -> Result<Prompt, Rejection> {
        let messages = with_prefill(chat, prefill);
        let (writer, trace) = self.fitted_writer(chat, &messages, !prefill.is_empty())?;
        let written = self.write(&writer, chat, &messages)?;
        let encoded = self.encoder.encode(&written).map_err(refused)?;

        let layout = Layout { messages: &messages, text: &written.text, encoded: &encoded, trace: &trace };
        let mut boundaries = boundaries::at_turn_markers(&encoded.ids, &self.encoder);
        boundaries.extend(layout.at_messages());
        for other in writer.other_turns(chat, &messages) {
            boundaries.extend(layout.at_departure(&other));
        }
        Ok(Prompt { ids: encoded.ids, text: written.text, boundaries: boundaries.into_iter().collect() })
    }

    /// Blocking. The messages to send to a server that renders them itself, and parses every special token.
    pub fn for_vendor(&self, chat: &Chat, prefill: &str) -> Result<Value, Rejection> {
        let messages = with_prefill(chat, prefill);
        let (writer, _) = self.fitted_writer(chat, &messages, !prefill.is_empty())?;
        if let Some(token) = self.encoder.spelled_by_client(&self.write(&writer, chat, &messages)?) {
            let message = format!(
                "the chat spells the special token `{token}`, which this runtime cannot take as text: remove it, or \
                 set the spec's `serve.special_tokens: parse` if all clients and their texts are trusted"
            );
            return Err(Rejection::invalid(message).param("messages").hint("remove it from the text"));
        }
        Ok(writer.fitted(chat, messages_of(chat)).messages)
    }

    fn write(&self, writer: &Writer, chat: &Chat, messages: &[Value]) -> Result<Written, Rejection> {
        let whole = chat.with_messages(messages);
        self.encoder.write(&whole, |chat| writer.write(chat, messages_of(chat))).map_err(refused)
    }

    /// A writer under which the template shows every message, and where it shows them.
    fn fitted_writer(
        &self,
        chat: &Chat,
        messages: &[Value],
        has_prefill: bool,
    ) -> Result<(Writer<'_>, Trace), Rejection> {
        let writer = |fit| Writer { text: &self.text, fit, has_prefill };
        let usual = writer(self.text.template.as_ref().map(Fit::usual).unwrap_or_default());
        let failure = match usual.trace(chat, messages) {
            Ok(Trace { missing: Some(index), .. }) => left_out(&messages[index]),
            Ok(trace) => return Ok((usual, trace)),
            // The template's words may quote a message, which must come without its tags.
            Err(problem) => refused(usual.write(chat, messages).err().unwrap_or(problem)),
        };
        let attempt = |fit, messages: &[Value]| {
            writer(fit).trace(chat, messages).ok().filter(|trace| trace.missing.is_none())
        };
        let (fit, trace) = Fit::search(messages, attempt).ok_or(failure)?;
        Ok((writer(fit), trace))
    }
}

/// Renders messages in one way. Of the `Chat` that it is given, it takes all but the messages.
struct Writer<'a> {
    text: &'a Text,
    fit: Fit,
    /// The last message is the start of the answer.
    has_prefill: bool,
}

impl Writer<'_> {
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
        self.text.chat_text(&self.fitted(chat, messages), Date::Today)
    }

    fn fitted(&self, chat: &Chat, messages: &[Value]) -> Chat {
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
    fn other_turns(&self, chat: &Chat, messages: &[Value]) -> Vec<String> {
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

/// As a message, a prefill gets all that the client's other texts get.
fn with_prefill(chat: &Chat, prefill: &str) -> Vec<Value> {
    let mut messages = messages_of(chat).to_vec();
    if !prefill.is_empty() {
        messages.push(json!({ "role": "assistant", "content": prefill }));
    }
    messages
}

fn messages_of(chat: &Chat) -> &[Value] {
    chat.messages.as_array().map_or(&[], Vec::as_slice)
}

fn refused(problem: Problem) -> Rejection {
    Rejection::problem(StatusCode::BAD_REQUEST, problem)
}

fn left_out(message: &Value) -> Rejection {
    let role = message["role"].as_str().unwrap_or_default();
    let part = match content(message).trim() {
        "" => "call".to_owned(),
        text => format!("`{}`", excerpt(text)),
    };
    let cause = format!("has a message that this model's chat template would leave out: the {role}'s {part}");
    invalid("messages", &cause)
        .hint("send the chat without it, or name another template in `model.chat_template`")
}
