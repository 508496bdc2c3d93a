//! Takes an engine that was built elsewhere from the artifact store, the Hub or a folder.
//!
//! The engine is copied into the state folder, so that its release never needs its origin again.

mod copy;
mod locate;
mod location;
pub mod stored;

pub(crate) use self::locate::{PendingCopy, fetch_weights, locate};
pub(crate) use self::location::EngineLocation;
