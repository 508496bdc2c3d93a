//! Answers ggml's calls: as it loads weights, as it plans a graph, and for each op.

mod hook;
mod ops;
mod tensor;
#[cfg(test)]
mod tests;
mod weights;

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use llama_cpp_sys_2 as sys;

use self::hook::{Callbacks, GgmlThread};
use self::ops::WeightsOp;
use self::tensor::Tensor;
use self::weights::Weights;
use crate::Setup;
use crate::product::Kernel;

static SETUP: OnceLock<Option<Setup>> = OnceLock::new();

fn setup() -> Option<Setup> {
    SETUP.get().copied().flatten()
}

/// Hands the kernels to ggml, whose CPU backend must be loaded while no model is yet. Returns whether they are in use.
/// Only the first call has an effect.
pub fn install(setup: Setup) -> bool {
    let callbacks = Callbacks { takes_weights, packed_size, pack, plan, compute, prepare_memory };
    // SAFETY: This runs once, and the callbacks have the types that the hook declares.
    let try_to_install =
        || setup.instruction_set.is_available() && unsafe { hook::enginery_install(callbacks) };
    SETUP.get_or_init(|| try_to_install().then_some(setup)).is_some()
}

/// Whether matrices of this type are packed as they load.
pub fn takes_weights_of(kind: sys::ggml_type) -> bool {
    setup().is_some_and(|setup| setup.takes_products && Kernel::new(setup.instruction_set, kind).is_some())
}

/// llama.cpp asks this before it loads a weight, with the op that it expects to use it in, and again for each real op.
/// A real op is always possible, since [`plan`] unpacks what the kernels cannot read.
unsafe extern "C" fn takes_weights(op: &sys::ggml_tensor) -> bool {
    let mut sources = (0..op.src.len()).filter_map(|index| Tensor(op).source(index));
    let is_trial = |source: Tensor| {
        !source.0.buffer.is_null() && sys::ggml_backend_buffer_get_size(source.0.buffer) == 0
    };
    if !sources.any(is_trial) {
        return true;
    }
    let Some(first) = Tensor(op).source(0).filter(|first| is_trial(*first)) else { return false };
    Weights::new(first).is_some_and(|weights| WeightsOp::new(Tensor(op), &weights).is_some())
}

unsafe extern "C" fn packed_size(tensor: &sys::ggml_tensor) -> usize {
    Weights::new(Tensor(tensor)).map_or_else(|| sys::ggml_nbytes(tensor), |weights| weights.packed_bytes())
}

unsafe extern "C" fn prepare_memory(start: *mut u8, size: usize) {
    weights::prefer_huge_pages(start, size);
}

unsafe extern "C" fn pack(tensor: &mut sys::ggml_tensor, data: *const u8, offset: usize, size: usize) {
    assert!(offset == 0 && size == sys::ggml_nbytes(tensor), "llama.cpp loads each weight whole");
    weights::pack(tensor, std::slice::from_raw_parts(data, size));
}

fn packed_op(op: Tensor) -> Option<(Weights, WeightsOp)> {
    let weights = Weights::if_packed(op.source(0)?)?;
    let kind = WeightsOp::new(op, &weights)?;
    Some((weights, kind))
}

/// ggml calls this for each op before it runs a graph. Returns whether the kernels take the op.
unsafe extern "C" fn plan(op: &sys::ggml_tensor, threads: c_int, shared_bytes: &mut usize) -> bool {
    let taken = packed_op(Tensor(op));
    // A few architectures use a weight in another way than they have declared, such as through a view.
    let skipped_count = usize::from(taken.is_some());
    for source in op.src.iter().skip(skipped_count).filter(|source| !source.is_null()) {
        weights::unpack(*source);
    }
    if let Some((weights, kind)) = taken {
        *shared_bytes = kind.shared_bytes(&weights, threads as usize);
        return true;
    }
    *shared_bytes = 0;
    ops::attention(Tensor(op), 0).is_some()
}

unsafe extern "C" fn compute(
    op: &sys::ggml_tensor,
    index: c_int,
    count: c_int,
    shared: *mut u8,
    pool: *mut c_void,
) -> bool {
    let op = Tensor(op);
    let thread = GgmlThread { index, count, pool };
    if let Some((weights, kind)) = packed_op(op) {
        kind.compute(op, &weights, shared, &thread);
        return true;
    }
    setup().is_some_and(|setup| ops::compute_attention(op, setup.instruction_set, &thread))
}
