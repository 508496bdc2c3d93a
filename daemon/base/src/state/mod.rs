//! The state folder, which holds the database, the engines and the caches.

pub mod claims;
mod files;
mod folder;
pub mod private;
mod staging;

pub use self::files::{open_lock, sync, write_whole};
pub use self::folder::State;
pub use self::staging::Staging;
