//! The files that make up a checkpoint or an engine: their names, which of them a build needs, and how they are read.

mod choice;
mod companions;
mod decoding;
mod listing;
mod names;
mod reading;
mod redundant;
mod refusals;
mod selection;

pub use self::choice::WEIGHTS_KEY;
pub use self::companions::SmallFile;
pub use self::decoding::decode_text;
pub use self::listing::{Files, MAX_COMPANION_BYTES};
pub use self::names::*;
pub use self::reading::{read_limited, read_text};
pub use self::selection::FolderKind;
