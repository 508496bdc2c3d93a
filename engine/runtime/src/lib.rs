//! llama.cpp behind a narrow trait, and the batching and sampling on top of it.
//!
//! A [`Server`] checks each [`Request`] and passes it to the scheduler's thread. The scheduler batches the tokens of
//! all requests and runs them on a [`Backend`], and the `search` module turns the logits into tokens and text.

mod backend;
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

pub use backend::{Backend, Capabilities, Entry};
pub use generation::{EarlyStopping, Generation};
pub use handle::Ticket;
pub use heaps::{limit_heaps, map_large_blocks, trim_heaps};
pub use heartbeat::Pulse;
pub use process::{enter_network_namespace, ignore_sighup};
pub use request::{Budget, CacheSalt, Event, EventSink, Finish, Refusal, ReplyPart, Request, Scored, Usage};
pub use schedule::Draft;
pub use search::{Grammar, no_token};
pub use server::Server;
pub use settings::{KvCache, Load, Serving};
pub use setup::Setup;
pub use tuning::Tuning;
