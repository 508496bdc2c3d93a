//! The writer for the embedded runtime: one standard GGUF file.

mod adapter;
mod blueprint;
mod header;
mod header_check;
mod ready;
mod settings;
mod stack;
mod tensors;
mod vocabulary;
mod write;

pub use self::adapter::adapter;
pub use self::blueprint::{Blueprint, Fallback};
pub use self::ready::Ready;
pub use self::stack::Stack;
pub use self::tensors::Types;
