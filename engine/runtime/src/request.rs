//! What a server is asked, and what it answers.

use enginery_model::{Problem, digest};

use crate::{Generation, Grammar};

#[derive(Debug, Clone, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub settings: Generation,
    /// The reply is the assistant's turn, so a text that ends a turn in the chat template ends it too.
    pub is_chat: bool,
    /// Goes on past the model's own end tokens.
    pub ignore_eos: bool,
    /// How many replies; one by default. Of a beam search, the best.
    pub choices: Option<usize>,
    /// Asks for each token's log-probability, and for this many of the likeliest in its place.
    pub logprobs: Option<usize>,
    /// Asks for the prompt's log-probabilities too. The reply may then have no tokens.
    pub echo: bool,
    pub grammar: Option<Grammar>,
    /// Special tokens that the reply's text shows.
    pub spelled: Vec<u32>,
    pub budget: Option<Budget>,
    pub adapter: Option<usize>,
    /// The lengths, in order, at which the prompt has only whole messages. Reuse of a prefix may end there.
    pub boundaries: Vec<usize>,
    /// Only requests with the same salt, or with none, share prefixes.
    pub cache_salt: Option<CacheSalt>,
}

/// A client's secret, of which only the digest is kept, so that no log can get it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CacheSalt(std::sync::Arc<str>);

impl CacheSalt {
    pub fn new(secret: &str) -> Self {
        Self(digest::of_bytes(secret.as_bytes()).into())
    }
}

/// Ends the reasoning after so many tokens of the reply.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub tokens: usize,
    /// The token that starts the reasoning, unless the prompt has done so.
    pub open: Option<u32>,
    pub close: u32,
}

impl Budget {
    pub(crate) fn is_spent(&self, reply: &[u32]) -> bool {
        reply.len() >= self.tokens
            && self.open.is_none_or(|open| reply.contains(&open))
            && !reply.contains(&self.close)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// With `echo` and `logprobs`: all of the prompt's tokens but the first.
    Prompt(Vec<Scored>),
    Part(Part),
    Done(Usage),
    Failed(Problem),
}

/// What one token adds to a reply. Text that may be half a character or a stop string comes with a later one.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Part {
    pub choice: usize,
    pub text: String,
    pub scored: Option<Scored>,
    pub finish: Option<Finish>,
}

/// Log-probabilities are the model's own, before any setting.
#[derive(Debug, Clone, PartialEq)]
pub struct Scored {
    pub token: u32,
    pub logprob: f32,
    pub likeliest: Vec<(u32, f32)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    StopText(String),
    Length,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: usize,
    /// Of the prompt's tokens, those from the prefix cache.
    pub cached: usize,
    pub completion: usize,
    pub guessed: usize,
    pub guessed_right: usize,
    /// The reply came all at once, at the end of a beam search.
    pub searched: bool,
}

/// Hears a reply on the scheduler's thread, so it must not block. `Done` or `Failed` comes last.
/// It ends the reply by returning false.
pub type Sink = Box<dyn FnMut(Event) -> bool + Send>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    // Anthropic's clients look for the words "prompt is too long".
    #[error("the prompt is too long: its {prompt} tokens leave no room for a reply in a context of {limit}")]
    TooLong { prompt: usize, limit: usize },
    #[error("`{field}` must be {range}")]
    Invalid { field: &'static str, range: String },
    #[error("the output cannot be held to this format: {0}")]
    Grammar(String),
    #[error("{} requests are waiting already", crate::server::MAX_WAITING)]
    Busy,
    #[error("the engine has stopped")]
    Stopped,
}
