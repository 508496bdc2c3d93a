//! llama.cpp behind a narrow trait, and the batching and sampling on top of it.

mod backend;
pub mod ggml;
pub mod llama;
mod reply;
mod sampling;
mod scheduler;
mod server;
mod settings;

pub use backend::{Backend, Entry};
pub use scheduler::{Event, Finish, Request, Sink, Usage};
pub use server::{Refusal, Server, Ticket};
pub use settings::{Generation, KvCache, Load};
