//! The vendors' tools: their compilers and their servers. Only the daemon's config says how they are run, never a spec.

mod config;
mod process;
mod server;
mod version;

pub use self::config::{VendorTool, VendorTools};
pub use self::process::{Invocation, ToolProcess, supervise};
pub use self::server::{NodeGroup, VendorServer};
