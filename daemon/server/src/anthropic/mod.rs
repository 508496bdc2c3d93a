//! Anthropic's messages, whole or streamed.

mod handlers;
pub(crate) mod request;
mod tools;
mod turns;
mod writer;

pub use self::handlers::Counted;
pub(crate) use self::handlers::{count_tokens, messages};
pub use self::request::MessagesRequest;
pub use self::turns::is_billing_header;
pub use self::writer::MessagesReply;
