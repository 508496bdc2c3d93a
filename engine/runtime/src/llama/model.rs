use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::{c_path, failure, init, kernels};
use crate::ggml::Gguf;

/// Loaded weights, which any number of contexts can share.
pub struct Model(NonNull<sys::llama_model>);

// SAFETY: llama.cpp only reads a model once it is loaded.
unsafe impl Send for Model {}
// SAFETY: as above.
unsafe impl Sync for Model {}

impl Model {
    pub fn load(gguf: &Path) -> Result<Arc<Self>, Problem> {
        init();
        let (path, repacks) = (c_path(gguf)?, repacks(gguf));
        // SAFETY: the path outlives the call, and the default parameters point to nothing.
        let model = unsafe {
            let mut parameters = sys::llama_model_default_params();
            parameters.n_gpu_layers = 0;
            parameters.use_extra_bufts = repacks;
            sys::llama_model_load_from_file(path.as_ptr(), parameters)
        };
        let model = NonNull::new(model).map(|model| Arc::new(Self(model)));
        model.ok_or_else(|| failure("load the engine", "check the free memory, then build the engine again"))
    }

    pub(super) fn as_ptr(&self) -> *mut sys::llama_model {
        self.0.as_ptr()
    }

    pub fn vocabulary(&self) -> usize {
        // SAFETY: the model is alive, and owns its vocabulary.
        unsafe { sys::llama_vocab_n_tokens(sys::llama_model_get_vocab(self.as_ptr())) as usize }
    }

    /// The ids that stock llama.cpp gives a plain prompt, from the vocabulary inside the GGUF.
    pub fn tokenize(&self, text: &str) -> Vec<u32> {
        // No token is shorter than a byte, but a space may become the three bytes of `▁`.
        let mut ids = vec![0; 3 * text.len() + 8];
        let (Ok(length), Ok(room)) = (i32::try_from(text.len()), i32::try_from(ids.len())) else {
            return Vec::new();
        };
        // SAFETY: both buffers have the lengths that are passed.
        let count = unsafe {
            let vocabulary = sys::llama_model_get_vocab(self.as_ptr());
            sys::llama_tokenize(vocabulary, text.as_ptr().cast(), length, ids.as_mut_ptr(), room, true, true)
        };
        ids[..count.max(0) as usize].iter().map(|id| *id as u32).collect()
    }
}

/// llama.cpp reorders some types for kernels of their own. For a dense q4_k model with AVX2 alone,
/// those decode a fifth slower than the plain ones, and read a prompt no faster.
fn repacks(gguf: &Path) -> bool {
    let has = |name| kernels().split(' ').any(|kernel| kernel == name);
    !(has("AVX2") && !has("AVX512") && Gguf::open(gguf).is_ok_and(|file| file.is_dense_q4_k()))
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: every context holds an `Arc` of its model, so none is left.
        unsafe { sys::llama_model_free(self.as_ptr()) }
    }
}
