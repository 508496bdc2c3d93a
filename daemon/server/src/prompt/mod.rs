//! Builds a request's prompt. Every message reaches the prompt, and a client's text never becomes a special token.

mod boundaries;
mod infill;
mod recent;

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use enginery_artifact::LaunchSettings;
use enginery_base::error::Result;
use enginery_base::http::Rejection;
use enginery_model::Problem;
use enginery_model::text::prompt::{
    PromptRenderer, PromptTrace, RenderFailure, TemplateFit, content, messages_of,
};
use enginery_model::text::{Chat, ChatEncoder, TemplateDate, TextProcessor};
use enginery_runtime::{CacheSalt, Request};
use enginery_spec::{SpecialTokens, excerpt};
use serde_json::{Value, json};

use self::boundaries::ChatLayout;
use self::infill::InfillFormat;
use self::recent::RecentPrompts;
use crate::client_request::RawPrompt;
use crate::fields::invalid_field;

#[derive(Default)]
pub struct Prompt {
    pub ids: Vec<u32>,
    /// A chat's text as the template wrote it. It is empty for a raw prompt.
    pub text: String,
    /// See [`enginery_runtime::Request::boundaries`].
    pub boundaries: Vec<usize>,
    /// See [`enginery_runtime::Request::next_turn_start`].
    pub next_turn_start: Option<usize>,
    /// See [`enginery_runtime::Request::preamble_length`].
    pub preamble_length: usize,
    /// The tokens that end a reply to this prompt, besides the usual ones.
    pub end_tokens: Vec<u32>,
}

impl Prompt {
    /// Puts the prompt into a request that has everything else.
    pub fn into_request(self, mut request: Request) -> Request {
        if !self.end_tokens.is_empty() {
            request.settings.stop_token_ids.get_or_insert_default().extend(self.end_tokens);
        }
        Request {
            prompt: self.ids,
            boundaries: self.boundaries,
            next_turn_start: self.next_turn_start,
            preamble_length: self.preamble_length,
            ..request
        }
    }
}

pub struct PromptBuilder {
    pub text: Arc<TextProcessor>,
    encoder: ChatEncoder,
    recent: RecentPrompts,
    infill_format: OnceLock<Option<InfillFormat>>,
}

impl PromptBuilder {
    pub fn new(text: Arc<TextProcessor>, launch: &LaunchSettings) -> Result<Self> {
        let tokenization = &launch.tokenization;
        let trusts_clients = tokenization.special_tokens == SpecialTokens::Parse;
        let mut encoder = ChatEncoder::new(text.clone())?.trusting_clients(trusts_clients);
        encoder.default_system = tokenization.system.clone();
        let recent = RecentPrompts::new(launch.serving.prefix_cache_bytes > 0);
        Ok(Self { text, encoder, recent, infill_format: OnceLock::new() })
    }

    pub fn default_system(&self) -> Option<&str> {
        self.encoder.default_system.as_deref()
    }

    pub fn infill_format(&self) -> Option<&InfillFormat> {
        self.infill_format.get_or_init(|| InfillFormat::detect(&self.text.tokenizer)).as_ref()
    }

    /// Tokenizes a raw prompt. The client writes all of its structure, so special tokens in it are parsed.
    pub fn raw_prompt(&self, raw: &RawPrompt) -> Result<Prompt, Rejection> {
        let encode = |text: &str| self.text.tokenizer.encode_prompt(text).map_err(bad_request);
        let mut end_tokens = Vec::new();
        let ids = match raw {
            RawPrompt::Ids(ids) => ids.clone(),
            RawPrompt::Text(text) => encode(text)?,
            RawPrompt::Infill { prefix, suffix } => {
                let Some(format) = self.infill_format() else {
                    let cause = "needs a model that has tokens for filling in a text";
                    return Err(invalid_field("suffix", cause).hint("leave it out, or name a model for code"));
                };
                end_tokens = format.end_tokens.clone();
                encode(&format.prompt(prefix, suffix))?
            }
        };
        let boundaries = boundaries::at_turn_markers(&ids, &self.encoder).into_iter().collect();
        Ok(Prompt { ids, boundaries, end_tokens, ..Prompt::default() })
    }

    /// Renders and tokenizes a chat, which blocks. `prefill` is the start of the answer, or empty.
    pub fn chat_prompt(
        &self,
        chat: &Chat,
        prefill: &str,
        salt: Option<&CacheSalt>,
    ) -> Result<Prompt, Rejection> {
        let messages = self.encoder.with_default_system(with_prefill(chat, prefill));
        let fit = self.encoder.fit().map_err(bad_request)?;
        let (writer, trace) = self.fitted_writer(fit, chat, &messages, !prefill.is_empty())?;
        let written = writer.render_prompt(&self.encoder, chat, &messages).map_err(bad_request)?;
        let tokenized = self.recent.tokenize(&self.encoder, written, salt).map_err(bad_request)?;
        let text = &tokenized.rendered.text;
        let encoded = &tokenized.encoded;

        let layout = ChatLayout { messages: &messages, text, encoded, trace: &trace };
        let mut boundaries = boundaries::at_turn_markers(&encoded.ids, &self.encoder);
        boundaries.extend(layout.at_messages());
        let neighbours = writer.neighbouring_prompts(chat, &messages);
        let next_turn_start = neighbours.next.and_then(|prompt| layout.at_departure(&prompt));
        boundaries.extend(next_turn_start);
        boundaries.extend(neighbours.previous.and_then(|prompt| layout.at_departure(&prompt)));
        // The boundary at the message's own start would depend on how its first word is tokenized.
        let preamble_length =
            boundaries.range(..layout.first_user_message_start()).next_back().copied().unwrap_or(0);
        Ok(Prompt {
            ids: encoded.ids.clone(),
            text: text.clone(),
            boundaries: boundaries.into_iter().collect(),
            next_turn_start,
            preamble_length,
            end_tokens: Vec::new(),
        })
    }

    /// The messages to send to a server that renders them itself and parses every special token. The call blocks.
    pub fn messages_for_vendor(&self, chat: &Chat, prefill: &str) -> Result<Value, Rejection> {
        let messages = with_prefill(chat, prefill);
        let fit = self.encoder.fit().map_err(bad_request)?.for_vendor();
        let (writer, _) = self.fitted_writer(&fit, chat, &messages, !prefill.is_empty())?;
        let written = writer.render_prompt(&self.encoder, chat, &messages).map_err(bad_request)?;
        if let Some(token) = self.encoder.spelled_by_client(&written) {
            let message = format!(
                "the chat spells the special token `{token}`, which this runtime cannot take as text: remove it, or \
                 set the spec's `serve.special_tokens: parse` if all clients and their texts are trusted"
            );
            return Err(Rejection::invalid(message).param("messages").hint("remove it from the text"));
        }
        Ok(writer.rewritten_chat(chat, messages_of(chat)).messages)
    }

    /// Finds a way to render the chat in which the template leaves out no message.
    fn fitted_writer<'a>(
        &'a self,
        fit: &'a TemplateFit,
        chat: &Chat,
        messages: &[Value],
        has_prefill: bool,
    ) -> Result<(PromptRenderer<'a>, PromptTrace), Rejection> {
        PromptRenderer::for_chat(&self.text, fit, chat, messages, has_prefill, TemplateDate::Today).map_err(
            |unfit| match unfit {
                RenderFailure::LeftOut(index) => left_out_error(&messages[index]),
                RenderFailure::Refused(problem) => bad_request(problem),
            },
        )
    }
}

/// Appends the prefill as a message, so that it is checked and escaped like the client's other texts.
fn with_prefill(chat: &Chat, prefill: &str) -> Vec<Value> {
    let mut messages = messages_of(chat).to_vec();
    if !prefill.is_empty() {
        messages.push(json!({ "role": "assistant", "content": prefill }));
    }
    messages
}

fn bad_request(problem: Problem) -> Rejection {
    Rejection::from_problem(StatusCode::BAD_REQUEST, problem)
}

fn left_out_error(message: &Value) -> Rejection {
    let role = message["role"].as_str().unwrap_or_default();
    let part = match content(message).trim() {
        "" => "call".to_owned(),
        text => format!("`{}`", excerpt(text)),
    };
    let cause = format!("has a message that this model's chat template would leave out: the {role}'s {part}");
    invalid_field("messages", &cause)
        .hint("send the chat without it, or name another template in `model.chat_template`")
}
