//! OpenAI's completions.

use enginery_model::text::Tokenizer;
use enginery_runtime::Scored;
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
    pub choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Choice {
    pub index: usize,
    #[serde(flatten)]
    pub said: Said,
    pub logprobs: Option<Logprobs>,
    /// `stop`, `length` or `tool_calls`; null in all but a choice's last chunk.
    pub finish_reason: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Said {
    /// In a plain completion.
    Text(String),
    /// In a whole chat reply.
    Message(#[serde(serialize_with = "with_content")] Words),
    /// In a streamed chat reply.
    Delta(Words),
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Words {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call>,
}

/// OpenAI's whole message always has the key.
fn with_content<S: serde::Serializer>(words: &Words, serializer: S) -> Result<S::Ok, S::Error> {
    let mut message = serde_json::json!(words);
    message["content"] = words.content.clone().into();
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

/// The model's own, before any setting.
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
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
    /// Absent if the prefix cache had nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens_details: Option<Cached>,
    /// Absent if no token was guessed.
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<Guessed>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
struct Cached {
    cached_tokens: usize,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
struct Guessed {
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
}

impl From<enginery_runtime::Usage> for Usage {
    fn from(usage: enginery_runtime::Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            total_tokens: usage.prompt + usage.completion,
            prompt_tokens_details: (usage.cached > 0).then_some(Cached { cached_tokens: usage.cached }),
            completion_tokens_details: (usage.guessed > 0).then_some(Guessed {
                accepted_prediction_tokens: usage.guessed_right,
                rejected_prediction_tokens: usage.guessed - usage.guessed_right,
            }),
        }
    }
}

impl Choice {
    /// Adds a later chunk.
    pub fn add(&mut self, delta: Self) {
        match (&mut self.said, delta.said) {
            (Said::Text(text), Said::Text(more)) => *text += &more,
            (Said::Delta(words), Said::Delta(more)) => {
                more.content.into_iter().for_each(|more| *words.content.get_or_insert_default() += &more);
                more.reasoning_content
                    .into_iter()
                    .for_each(|more| *words.reasoning_content.get_or_insert_default() += &more);
                for call in more.tool_calls {
                    match words.tool_calls.last_mut().filter(|_| call.id.is_none()) {
                        Some(last) => last.function.arguments += &call.function.arguments,
                        None => words.tool_calls.push(Call { index: None, ..call }),
                    }
                }
            }
            _ => unreachable!("a reply has one kind of chunk"),
        }
        match (&mut self.logprobs, delta.logprobs) {
            (Some(own), Some(more)) => own.add(more),
            (own, more) => *own = own.take().or(more),
        }
        self.finish_reason = delta.finish_reason;
    }

    pub fn whole(self) -> Self {
        let Said::Delta(mut words) = self.said else { return self };
        words.content.take_if(|text| text.is_empty() && !words.tool_calls.is_empty());
        Self { said: Said::Message(words), ..self }
    }
}

impl Token {
    /// A special token has no bytes, and a part of a character has no text: both are spelt out.
    fn new(tokenizer: &Tokenizer, (id, logprob): (u32, f32)) -> Self {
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
    pub fn of_chat(tokenizer: &Tokenizer, scores: &[Scored]) -> Self {
        let content = scores.iter().map(|scored| Token {
            top_logprobs: Some(scored.likeliest.iter().map(|other| Token::new(tokenizer, *other)).collect()),
            ..Token::new(tokenizer, (scored.token, scored.logprob))
        });
        Self::Chat { content: content.collect() }
    }

    /// `offset` counts the characters so far.
    pub fn plain(tokenizer: &Tokenizer, scores: &[Scored], offset: &mut usize) -> Self {
        let (mut tokens, mut token_logprobs, mut top_logprobs, mut text_offset): (
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
        ) = Default::default();
        for Scored { token, logprob, likeliest } in scores {
            let (own, is_known) = (Token::new(tokenizer, (*token, *logprob)), !logprob.is_nan());
            let all = likeliest.iter().map(|other| Token::new(tokenizer, *other)).chain([own.clone()]);
            top_logprobs.push(is_known.then(|| all.map(|one| (one.token, one.logprob.into())).collect()));
            token_logprobs.push(is_known.then_some(*logprob));
            text_offset.push(*offset);
            *offset += own.bytes.iter().filter(|byte| *byte & 0xc0 != 0x80).count();
            tokens.push(own.token);
        }
        Self::Plain { tokens, token_logprobs, top_logprobs, text_offset }
    }

    fn add(&mut self, more: Self) {
        match (self, more) {
            (Self::Chat { content }, Self::Chat { content: more }) => content.extend(more),
            (
                Self::Plain { tokens, token_logprobs, top_logprobs, text_offset },
                Self::Plain { tokens: a, token_logprobs: b, top_logprobs: c, text_offset: d },
            ) => {
                tokens.extend(a);
                token_logprobs.extend(b);
                top_logprobs.extend(c);
                text_offset.extend(d);
            }
            _ => unreachable!("a reply has one kind of them"),
        }
    }
}
