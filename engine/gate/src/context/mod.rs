//! The check `context`: is the engine still the model at the last positions that are served?

mod shared;
pub mod spread_text;
mod tail_text;
pub mod with_reference;
pub mod without_reference;
