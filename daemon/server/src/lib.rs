//! `enginery serve`: a whole server for one engine, with OpenAI's and Anthropic's routes.
//!
//! Each API's module parses a body into a `ClientRequest`. That becomes a prompt and a request to the runtime. The
//! reply's text is parsed into reasoning, answer and tool calls, which the API's module writes in its own format. For
//! an exported engine, `proxy` passes requests on to the vendor's server.

pub mod anthropic;
mod blocking;
mod cache_salt;
mod client_request;
mod embedding_service;
pub mod embeddings;
mod engine;
mod fields;
mod headers;
mod loaded;
mod markup;
pub mod openai;
mod openai_ids;
mod prompt;
pub mod proxy;
mod reply;
pub mod rerank;
mod routes;
mod supervised;
mod tools;
mod vendor_chats;
mod watchdog;
mod weights_guard;
pub mod wire;

pub use self::headers::{ADAPTER_HEADER, WAITED_HEADER};
pub use self::loaded::LoadedEngine;
pub use self::supervised::{ReplicaRequest, ReplyStats};
pub use self::vendor_chats::VendorChatChecker;
