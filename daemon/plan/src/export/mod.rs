//! Plans an engine for a vendor's runtime: its number formats, its files, its split and its launch options.

mod ops;
mod planner;
mod scheme;
mod split;
mod unsupported;
mod unused_keys;
mod vllm;

pub use self::planner::plan_export;
pub use self::split::RUNTIME_BYTES;
