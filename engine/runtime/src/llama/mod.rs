//! The embedded llama.cpp.

mod context;
mod devices;
mod embedder;
mod ffi;
mod library;
mod log;
mod long_rope;
mod model;
mod overflow;
mod own_kernels;
mod parameters;
mod prediction;
mod rope_threshold;
mod score_head;
mod segments;
mod state;
mod vocabulary;
mod waiting;
mod yarn_ramp;

pub use context::LlamaContext;
pub use devices::{DeviceSplit, Devices, Gpu, MAX_RANKS, gpus, serve_rank, supports_ranks};
pub use embedder::Embedder;
pub(crate) use ffi::{c_path, string_from_c};
pub(crate) use library::{has_kernel, init};
pub use library::{kernels, require_kernels, version};
pub(crate) use log::last_failure;
pub use long_rope::create_backend;
pub use model::{LlamaModel, set_memory_limit};
pub use overflow::first_overflow;
pub use own_kernels::{own_kernels, wanted_instruction_set};
pub use prediction::PredictingBackend;
pub use vocabulary::OpenEngine;
