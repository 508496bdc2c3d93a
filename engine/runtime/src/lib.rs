//! Puts llama.cpp behind a narrow trait, and builds batching and sampling on top of it.
//!
//! An [`InferenceServer`] checks each [`Request`] and passes it to the scheduler's thread. The scheduler batches the
//! tokens of all requests and runs them on a [`Backend`], and the `search` module turns the logits into tokens and
//! text.

mod backend;
mod environment;
mod generation;
pub mod ggml;
mod handle;
mod heaps;
mod heartbeat;
mod limits;
pub mod llama;
mod process;
mod quota;
mod request;
mod schedule;
mod search;
mod server;
mod settings;
mod setup;
mod tuning;

pub use backend::{Backend, BatchEntry, Capabilities};
pub use environment::set_default_variable;
pub use generation::{EarlyStopping, Generation, InvalidSetting};
pub use handle::RequestHandle;
pub use heaps::{limit_heaps, map_large_blocks, trim_heaps};
pub use heartbeat::Heartbeat;
pub use process::{enter_network_namespace, ignore_sighup};
pub use request::{
    CacheSalt, EventSink, FinishReason, ReasoningBudget, ReplyEvent, ReplyPart, Request, ScoredToken,
    SubmitError, TokenLogprobs, Usage,
};
pub use schedule::DraftModel;
pub use search::{Grammar, GrammarCompiler, GrammarMatcher, no_token_allowed};
pub use server::{InferenceServer, WholeReply};
pub use settings::{KvCache, Load, Serving};
pub use setup::ServerSetup;
pub use tuning::Tuning;
