//! What every other crate of the daemon uses: errors, the clock, host facts, secrets, child processes, digests, the
//! state folder and shared HTTP parts.

pub mod child;
pub mod clock;
pub mod digests;
pub mod engine_files;
pub mod error;
pub mod host;
pub mod http;
pub mod logging;
pub mod secrets;
mod signals;
pub mod state;
pub mod terminal;
