//! The writer for the embedded runtime: one standard GGUF file.

mod adapter;
mod architecture;
mod architectures;
mod blueprint;
mod embedding;
mod header;
mod header_check;
mod names;
mod ready;
mod row_order;
mod settings;
mod stack;
mod tensors;
mod value_heads;
mod vocabulary;
mod write;

pub use self::adapter::lora_adapter_file;
pub use self::blueprint::{Blueprint, TypeFallback};
pub use self::ready::PrebuiltGguf;
pub use self::stack::QuantizableTensor;
pub use self::tensors::TypeOverrides;
pub use self::value_heads::TiledWeights;
