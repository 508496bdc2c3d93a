//! The vendors' tools: their compilers and their servers. Only the daemon's config says how they are run, never a spec.

mod config;
mod process;
mod server;
mod version;

pub use self::config::{Tool, Tools};
pub use self::process::{Invocation, Running, supervise};
pub use self::server::{Nodes, Server};
