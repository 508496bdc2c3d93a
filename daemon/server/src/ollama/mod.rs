//! Ollama's routes under `/api`.

mod embed;
mod handlers;
pub mod models;
mod options;
mod request;
mod writer;

pub use self::embed::{EmbedReply, EmbedRequest};
pub(crate) use self::embed::{embed, embed_one};
pub(crate) use self::handlers::{chat, generate};
pub use self::request::{ChatRequest, GenerateRequest};

/// The spec decides how long a model stays loaded, with `serve.idle_unload`.
const ADVISORY_FIELDS: &[&str] = &["keep_alive"];
