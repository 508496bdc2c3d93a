//! Finds the operation at which an engine's numbers stop being finite.

use std::ffi::c_void;
use std::sync::Arc;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::{Context, Model, owned};
use crate::{Backend, Entry, Load};

/// Where these tokens first give NaN or infinity, in llama.cpp's words.
pub fn first_overflow(
    model: &Arc<Model>,
    load: Load,
    threads: usize,
    ids: &[u32],
) -> Result<Option<String>, Problem> {
    let mut found: Option<String> = None;
    let mut context = Context::with(model, load, threads, |parameters| {
        parameters.cb_eval = Some(watch);
        parameters.cb_eval_user_data = (&raw mut found).cast();
    })?;
    let entry =
        |(position, token): (usize, &u32)| Entry { token: *token, position, slot: 0, wants_logits: true };
    let entries: Vec<Entry> = ids.iter().enumerate().map(entry).collect();
    entries.chunks(context.max_entries()).try_for_each(|batch| context.decode(batch))?;
    drop(context);
    Ok(found.map(|name| match name.rsplit_once('-') {
        Some((operation, layer)) if layer.parse::<usize>().is_ok() => {
            format!("`{operation}` of layer {layer}")
        }
        _ => format!("`{name}`"),
    }))
}

/// First it is asked whether it wants to see a result, then it sees it.
unsafe extern "C" fn watch(tensor: *mut sys::ggml_tensor, asks: bool, found: *mut c_void) -> bool {
    // SAFETY: llama.cpp passes a live tensor, on the thread that decodes, and `found` outlives the context.
    unsafe {
        let (found, name) = (&mut *found.cast::<Option<String>>(), owned(sys::ggml_get_name(tensor)));
        if asks {
            // Masks hold infinity on purpose, and have no layer.
            let is_result = name.starts_with("result")
                || name.rsplit_once('-').is_some_and(|(_, layer)| layer.parse::<usize>().is_ok());
            return found.is_none()
                && is_result
                && (*tensor).type_ == sys::GGML_TYPE_F32
                && sys::ggml_is_contiguous(tensor);
        }
        let mut values = vec![0f32; sys::ggml_nelements(tensor) as usize];
        sys::ggml_backend_tensor_get(tensor, values.as_mut_ptr().cast(), 0, 4 * values.len());
        if values.iter().any(|value| !value.is_finite()) {
            found.get_or_insert(name);
        }
        true
    }
}
