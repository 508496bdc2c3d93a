//! OpenAI's chat and plain completions, whole or streamed.

mod handlers;
pub mod messages;
pub mod request;
pub mod wire;
mod writer;

pub(crate) use self::handlers::{chat, complete};
