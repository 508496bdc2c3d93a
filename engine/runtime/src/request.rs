//! A request to a server, and the events in which the server answers it.

use std::sync::Arc;

use enginery_model::text::reply::AnswerFinder;
use enginery_model::{Problem, digest};

use crate::{Generation, Grammar};

/// How many requests may wait for a slot.
pub const MAX_WAITING: usize = 256;

/// A request to continue a prompt.
#[derive(Debug, Clone, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub settings: Generation,
    /// The reply is the assistant's turn, so a text that ends a turn in the chat template ends it too.
    pub is_chat: bool,
    /// The reply goes on past the model's own end tokens.
    pub ignore_eos: bool,
    /// No end token comes before this many tokens. It overrides the checkpoint's own minimum.
    pub min_new_tokens: Option<usize>,
    /// How many replies to return; the default is one. A beam search returns its best ones.
    pub choices: Option<usize>,
    /// Asks for each token's log-probability, and for this many of the likeliest tokens at its position.
    pub logprobs: Option<usize>,
    /// Asks for the prompt's log-probabilities too. The reply may then have no tokens.
    pub echo: bool,
    pub grammar: Option<Grammar>,
    /// The special tokens that appear in the reply's text by their spelling. Other special tokens add no text.
    pub visible_special_tokens: Vec<u32>,
    /// This tells the reasoning from the answer. The stop strings of `settings` apply only to the answer.
    pub answer_finder: Option<AnswerFinder>,
    /// This has no effect without an `answer_finder`.
    pub reasoning_budget: Option<ReasoningBudget>,
    /// The index of the LoRA adapter to apply.
    pub adapter: Option<usize>,
    /// The lengths, in ascending order, at which a prefix of the prompt consists of whole messages. Reuse of a cached
    /// prefix may end there.
    pub boundaries: Vec<usize>,
    /// How many of the prompt's tokens the chat's next turn will start with, if that is known. It is one of the
    /// `boundaries`.
    pub next_turn_start: Option<usize>,
    /// How many of the prompt's tokens come before the user's first words, such as tools and a system message. Other
    /// chats are likely to start with them. It is 0 or one of the `boundaries`.
    pub preamble_length: usize,
    /// Only requests with the same salt, or with none, share cached prefixes.
    pub cache_salt: Option<CacheSalt>,
}

impl Request {
    pub(crate) fn choice_count(&self) -> usize {
        self.choices.unwrap_or(1)
    }
}

/// A client's secret that separates its cached prefixes from others'. Only its digest is kept, so no log can show it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CacheSalt(Arc<str>);

impl CacheSalt {
    pub fn new(secret: &str) -> Self {
        Self(digest::of_bytes(secret.as_bytes()).into())
    }
}

/// Forces the model to end its reasoning once the reply has this many `tokens`.
#[derive(Debug, Clone)]
pub struct ReasoningBudget {
    pub tokens: usize,
    /// The tokens that end the reasoning.
    pub close: Vec<u32>,
}

impl ReasoningBudget {
    /// The token that must come next in a reply that is still reasoning, once it has used up its tokens.
    pub(crate) fn forced_token(&self, reply: &[u32]) -> Option<u32> {
        if reply.len() < self.tokens {
            return None;
        }
        let written = (0..self.close.len()).rev().find(|count| reply.ends_with(&self.close[..*count]))?;
        Some(self.close[written])
    }
}

/// What a server sends while it works on a request. `Done` or `Failed` comes last.
#[derive(Debug, Clone, PartialEq)]
pub enum ReplyEvent {
    /// The log-probabilities of all the prompt's tokens but the first, for a request with `echo` and `logprobs`.
    Prompt(Vec<TokenLogprobs>),
    Part(ReplyPart),
    Done(Usage),
    Failed(Problem),
}

/// What one token adds to a reply. Text that may be a part of a character or of a stop string comes with a later token.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ReplyPart {
    /// The index of the reply among those of the request.
    pub choice: usize,
    pub text: String,
    pub logprobs: Option<TokenLogprobs>,
    pub finish: Option<FinishReason>,
}

/// The log-probabilities at one position. They are the model's own, before any sampling setting is applied.
#[derive(Debug, Clone, PartialEq)]
pub struct TokenLogprobs {
    pub token: u32,
    pub logprob: f32,
    /// The likeliest tokens, in descending order.
    pub top_logprobs: Vec<ScoredToken>,
}

/// A token with its log-probability.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ScoredToken {
    pub token: u32,
    pub logprob: f32,
}

/// Why a reply ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FinishReason {
    EndToken,
    /// The reply reached this stop string of the request.
    StopText(String),
    Length,
}

/// The token counts of a finished request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: usize,
    /// How many of the prompt's tokens came from the prefix cache.
    pub cached: usize,
    pub completion: usize,
    /// How many draft tokens the model checked.
    pub drafted: usize,
    /// How many of the draft tokens were accepted.
    pub drafts_accepted: usize,
    /// The reply came all at once, at the end of a beam search.
    pub is_beam_search: bool,
}

/// Receives a request's events, and cancels the request by returning false. It runs on the scheduler's thread, so it
/// must not block.
pub type EventSink = Box<dyn FnMut(ReplyEvent) -> bool + Send>;

/// Why a server did not accept a request.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum SubmitError {
    // Anthropic's clients look for the words "prompt is too long".
    #[error("the prompt is too long: its {prompt} tokens leave no room for a reply in a context of {limit}")]
    TooLong { prompt: usize, limit: usize },
    #[error("`{field}` must be {range}")]
    Invalid { field: &'static str, range: String },
    #[error("the output cannot be held to this format: {0}")]
    Grammar(String),
    #[error("{} requests are waiting already", MAX_WAITING)]
    Busy,
    #[error("the engine has stopped")]
    Stopped,
}
