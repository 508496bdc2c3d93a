//! llama.cpp behind a narrow trait, and the batching and sampling on top of it.

mod backend;
mod generation;
pub mod ggml;
mod heaps;
pub mod llama;
mod process;
mod pulse;
mod quota;
mod request;
mod schedule;
mod search;
mod server;
mod settings;
mod tuning;

pub use backend::{Abilities, Backend, Entry};
pub use generation::{EarlyStopping, Generation};
pub use heaps::{limit_heaps, map_large_blocks, trim_heaps};
pub use process::{enter_network_namespace, ignore_sighup};
pub use pulse::Pulse;
pub use request::{Budget, CacheSalt, Event, Finish, Part, Refusal, Request, Scored, Sink, Usage};
pub use schedule::Draft;
pub use search::{Grammar, no_token};
pub use server::{Server, Setup, Ticket};
pub use settings::{KvCache, Load, Serving};
pub use tuning::Tuning;
