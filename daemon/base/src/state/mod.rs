//! The state folder, which holds the database, the engines and the caches.

pub mod claims;
mod files;
mod folder;
pub mod private;
mod staging;

pub use self::files::{open_lock_file, sync_to_disk, write_atomically};
pub use self::folder::StateFolder;
pub use self::staging::Staging;
