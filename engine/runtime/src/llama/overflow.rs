//! Finds the operation at which an engine's numbers stop being finite.

use std::ffi::c_void;
use std::sync::Arc;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::context::LlamaContext;
use super::ffi::string_from_c;
use super::model::LlamaModel;
use crate::{Backend, BatchEntry, Load};

/// Decodes the tokens, and names the first operation that gives NaN or infinity, by llama.cpp's name for it.
pub fn first_overflow(
    model: &Arc<LlamaModel>,
    load: Load,
    threads: usize,
    ids: &[u32],
) -> Result<Option<String>, Problem> {
    let mut first_bad_tensor: Option<String> = None;
    let mut context = LlamaContext::unpooled(model, load, threads, |parameters| {
        parameters.cb_eval = Some(inspect_tensor);
        parameters.cb_eval_user_data = (&raw mut first_bad_tensor).cast();
    })?;
    let entries: Vec<BatchEntry> = ids
        .iter()
        .zip(0..)
        .map(|(&token, position)| BatchEntry { token, position, slot: 0, wants_logits: true })
        .collect();
    for batch in entries.chunks(context.max_entries()) {
        context.decode(batch)?;
    }
    drop(context);
    Ok(first_bad_tensor.map(|name| match split_off_layer(&name) {
        Some((operation, layer)) => format!("`{operation}` of layer {layer}"),
        None => format!("`{name}`"),
    }))
}

/// Splits a name such as `ffn_out-3` into the operation and the layer.
fn split_off_layer(name: &str) -> Option<(&str, usize)> {
    let (operation, layer) = name.rsplit_once('-')?;
    Some((operation, layer.parse().ok()?))
}

/// llama.cpp calls this twice for a tensor: with `is_query` to ask whether this callback wants to see it, and if the
/// answer is yes, again once its values are computed.
unsafe extern "C" fn inspect_tensor(
    tensor: *mut sys::ggml_tensor,
    is_query: bool,
    user_data: *mut c_void,
) -> bool {
    // SAFETY: llama.cpp passes a live tensor, on the thread that decodes, and `user_data` outlives the context.
    unsafe {
        let first_bad_tensor = &mut *user_data.cast::<Option<String>>();
        let name = string_from_c(sys::ggml_get_name(tensor));
        if is_query {
            // Masks hold infinity on purpose, so they are skipped. They are recognized by having no layer in their
            // names.
            let is_activation = name.starts_with("result") || split_off_layer(&name).is_some();
            return first_bad_tensor.is_none()
                && is_activation
                && (*tensor).type_ == sys::GGML_TYPE_F32
                && sys::ggml_is_contiguous(tensor);
        }
        let mut values = vec![0f32; sys::ggml_nelements(tensor) as usize];
        sys::ggml_backend_tensor_get(tensor, values.as_mut_ptr().cast(), 0, size_of_val(&values[..]));
        if values.iter().any(|value| !value.is_finite()) {
            first_bad_tensor.get_or_insert(name);
        }
        true
    }
}
