//! Checkpoints in: what a model is, where its weights lie, and how it reads and writes text.

mod checkpoint;
mod config;
mod description;
pub mod digest;
mod error;
mod family;
pub mod files;
mod header;
mod layout;
pub mod text;

pub use checkpoint::{Checkpoint, Weights};
pub use description::{Description, Experts, Part, Role, Rope, RopeScaling, Scales};
pub use error::{Error, Problem, Result};
pub use files::Files;
pub use header::Header;
pub use layout::Layout;
