//! CPU kernels for the two ops that take nearly all of a step's time: products with weights, and attention.
//!
//! llama.cpp still builds and runs the graph. Once [`install`] is called, ggml offers each op to these kernels first,
//! on its own threads, and loads weights through them so that they can rearrange the bytes.
//!
//! Each kernel is written once, over the trait `Isa`, and the instruction set is chosen at run time. No result depends
//! on the number of threads. Only x86-64 under Linux has these kernels; elsewhere ggml's own run.

// Nearly every line of a kernel is an intrinsic or follows a pointer, so whole functions are unsafe, not blocks.
#![allow(unsafe_op_in_unsafe_fn)]
// An index that picks a register out of several arrays at once is clearer than zipped iterators.
#![allow(clippy::needless_range_loop)]

#[cfg(has_kernels)]
mod attention;
#[cfg(has_kernels)]
mod ggml;
mod instruction_set;
#[cfg(has_kernels)]
mod isa;
#[cfg(has_kernels)]
mod product;
#[cfg(has_kernels)]
mod threads;

#[cfg(has_kernels)]
pub use self::ggml::{install, takes_weights_of};
pub use self::instruction_set::InstructionSet;

/// This goes up whenever a result of a kernel may change, since a report is valid only for one version.
pub const VERSION: u32 = 1;

/// Which ops the kernels take over.
#[derive(Debug, Clone, Copy)]
pub struct Setup {
    pub instruction_set: InstructionSet,
    /// Attention is always taken. Products are left to ggml where its own are faster.
    pub takes_products: bool,
}

#[cfg(not(has_kernels))]
pub fn install(_: Setup) -> bool {
    false
}

#[cfg(not(has_kernels))]
pub fn takes_weights_of(_: llama_cpp_sys_2::ggml_type) -> bool {
    false
}
