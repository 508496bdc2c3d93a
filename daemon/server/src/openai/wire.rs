//! The JSON of OpenAI's completions.

use enginery_model::text::Tokenizer;
use enginery_runtime::{ScoredToken, TokenLogprobs};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A whole reply, or one chunk of a stream.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Completion {
    pub id: String,
    pub object: String,
    pub created: i64,
    pub model: String,
    /// The id of the engine that replied.
    pub system_fingerprint: String,
    pub choices: Vec<CompletionChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<CompletionUsage>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CompletionChoice {
    pub index: usize,
    #[serde(flatten)]
    pub content: ChoiceContent,
    pub logprobs: Option<Logprobs>,
    /// `stop`, `length` or `tool_calls`; null in all but a choice's last chunk.
    pub finish_reason: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChoiceContent {
    /// A plain completion has this.
    Text(String),
    /// A whole chat reply has this.
    Message(#[serde(serialize_with = "with_content")] AssistantMessage),
    /// A streamed chat reply has this.
    Delta(AssistantMessage),
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Words")]
pub struct AssistantMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call>,
}

/// Writes `content` even if it is null, because OpenAI's whole message always has that key.
fn with_content<S: serde::Serializer>(
    assistant_message: &AssistantMessage,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut message = serde_json::json!(assistant_message);
    message["content"] = assistant_message.content.clone().into();
    message.serialize(serializer)
}

/// In a stream, only a call's first part has its id, type and name.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    pub function: Function,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub arguments: String,
}

/// The model's own log-probabilities, before any sampling setting is applied.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Vec<Token>,
    },
    /// The first token of an echo has nulls.
    Plain {
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<Map<String, Value>>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Token {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Token>>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CompletionUsage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
    /// This is absent if no token came from the prefix cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens_details: Option<PromptTokensDetails>,
    /// This is absent if no draft token was checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionTokensDetails>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Cached")]
struct PromptTokensDetails {
    cached_tokens: usize,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Guessed")]
struct CompletionTokensDetails {
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
}

impl From<enginery_runtime::Usage> for CompletionUsage {
    fn from(usage: enginery_runtime::Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            total_tokens: usage.prompt + usage.completion,
            prompt_tokens_details: (usage.cached > 0)
                .then_some(PromptTokensDetails { cached_tokens: usage.cached }),
            completion_tokens_details: (usage.drafted > 0).then_some(CompletionTokensDetails {
                accepted_prediction_tokens: usage.drafts_accepted,
                rejected_prediction_tokens: usage.drafted - usage.drafts_accepted,
            }),
        }
    }
}

impl CompletionChoice {
    /// Appends a later chunk of the same choice.
    pub fn append(&mut self, delta: Self) {
        match (&mut self.content, delta.content) {
            (ChoiceContent::Text(text), ChoiceContent::Text(more)) => *text += &more,
            (ChoiceContent::Delta(message), ChoiceContent::Delta(more)) => message.append(more),
            _ => unreachable!("a reply has one kind of chunk"),
        }
        if let Some(more) = delta.logprobs {
            match &mut self.logprobs {
                Some(logprobs) => logprobs.append(more),
                None => self.logprobs = Some(more),
            }
        }
        self.finish_reason = delta.finish_reason;
    }

    /// Turns the sum of a chat's chunks into a whole message. One with calls and no text has null as its content.
    pub fn into_final(self) -> Self {
        let ChoiceContent::Delta(mut message) = self.content else { return self };
        if message.content.as_deref() == Some("") && !message.tool_calls.is_empty() {
            message.content = None;
        }
        Self { content: ChoiceContent::Message(message), ..self }
    }
}

impl AssistantMessage {
    fn append(&mut self, delta: Self) {
        if let Some(text) = delta.content {
            self.content.get_or_insert_default().push_str(&text);
        }
        if let Some(text) = delta.reasoning_content {
            self.reasoning_content.get_or_insert_default().push_str(&text);
        }
        for call in delta.tool_calls {
            match self.tool_calls.last_mut() {
                Some(last) if call.id.is_none() => last.function.arguments += &call.function.arguments,
                _ => self.tool_calls.push(Call { index: None, ..call }),
            }
        }
    }
}

impl Token {
    /// Describes a token. A special token has no bytes, so it is shown by its spelling. A part of a character is not
    /// valid UTF-8, so it is shown as `bytes:` with hex escapes.
    fn new(tokenizer: &Tokenizer, ScoredToken { token: id, logprob }: ScoredToken) -> Self {
        let (bytes, spelling) =
            tokenizer.piece(id).map_or((&[][..], ""), |piece| (&piece.bytes, &piece.spelling));
        let token = match std::str::from_utf8(bytes) {
            Ok("") => spelling.into(),
            Ok(text) => text.into(),
            Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
        };
        Self { token, logprob, bytes: bytes.into(), top_logprobs: None }
    }
}

impl Logprobs {
    pub fn for_chat(tokenizer: &Tokenizer, scores: &[TokenLogprobs]) -> Self {
        let content = scores.iter().map(|scored| Token {
            top_logprobs: Some(scored.top_logprobs.iter().map(|top| Token::new(tokenizer, *top)).collect()),
            ..Token::new(tokenizer, ScoredToken { token: scored.token, logprob: scored.logprob })
        });
        Self::Chat { content: content.collect() }
    }

    /// `offset` is the number of characters so far, and is advanced past these tokens.
    pub fn for_plain(tokenizer: &Tokenizer, scores: &[TokenLogprobs], offset: &mut usize) -> Self {
        let mut tokens = Vec::new();
        let mut token_logprobs = Vec::new();
        let mut top_logprobs = Vec::new();
        let mut text_offset = Vec::new();
        for TokenLogprobs { token, logprob, top_logprobs: likeliest } in scores {
            let chosen = Token::new(tokenizer, ScoredToken { token: *token, logprob: *logprob });
            if logprob.is_nan() {
                token_logprobs.push(None);
                top_logprobs.push(None);
            } else {
                let listed = likeliest.iter().map(|top| Token::new(tokenizer, *top)).chain([chosen.clone()]);
                token_logprobs.push(Some(*logprob));
                top_logprobs.push(Some(listed.map(|top| (top.token, top.logprob.into())).collect()));
            }
            text_offset.push(*offset);
            // Every byte starts a character, except UTF-8's continuation bytes.
            *offset += chosen.bytes.iter().filter(|byte| *byte & 0xc0 != 0x80).count();
            tokens.push(chosen.token);
        }
        Self::Plain { tokens, token_logprobs, top_logprobs, text_offset }
    }

    fn append(&mut self, more: Self) {
        match (self, more) {
            (Self::Chat { content }, Self::Chat { content: more }) => content.extend(more),
            (
                Self::Plain { tokens, token_logprobs, top_logprobs, text_offset },
                Self::Plain {
                    tokens: more_tokens,
                    token_logprobs: more_logprobs,
                    top_logprobs: more_top_logprobs,
                    text_offset: more_offsets,
                },
            ) => {
                tokens.extend(more_tokens);
                token_logprobs.extend(more_logprobs);
                top_logprobs.extend(more_top_logprobs);
                text_offset.extend(more_offsets);
            }
            _ => unreachable!("a reply has one kind of log-probabilities"),
        }
    }
}
