//! `enginery serve`: a whole server for one engine, with the routes of OpenAI, Anthropic and Ollama.
//!
//! Each dialect's module parses a body into a `ClientRequest`, which for a chat holds a `Conversation`. That becomes a
//! prompt and a request to the runtime. The reply's text is parsed into reasoning, answer and tool calls, which the
//! dialect's module writes in its own format. For an exported engine, `proxy` passes requests on to the vendor's server.

pub mod anthropic;
mod blocking;
mod blocks;
mod cache_salt;
mod client_request;
mod conversation;
mod embedding_service;
pub mod embeddings;
mod engine;
mod fields;
pub mod grammar;
mod headers;
mod ignored;
mod loaded;
pub mod ollama;
pub mod openai;
mod openai_ids;
mod packed_reasoning;
mod prompt;
pub mod proxy;
mod reply;
pub mod rerank;
pub mod responses;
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
