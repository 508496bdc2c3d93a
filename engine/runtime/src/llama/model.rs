use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use enginery_model::{Embedding, Problem, ROTATE_KEYS};
use llama_cpp_sys_2 as sys;
use serde_json::Value;

use super::long_rope::Threshold;
use super::{Devices, c_path, failure, init, kernels, owned};
use crate::ggml::Gguf;

static MEMORY: AtomicU64 = AtomicU64::new(u64::MAX);

/// Engines that take over half of this many bytes then stay mapped, so that they can be read from disk as they run.
pub fn fit_into(memory: u64) {
    MEMORY.store(memory, Ordering::Relaxed);
}

/// Loaded weights, which any number of contexts can share.
pub struct Model {
    model: NonNull<sys::llama_model>,
    pub(super) soft_prompt: Vec<f32>,
    /// They are freed with the model.
    pub(super) adapters: Vec<NonNull<sys::llama_adapter_lora>>,
    /// Set if the file has two sets of LongRoPE's factors.
    pub(super) long_rope: Option<Threshold>,
    pub(super) splits_tensors: bool,
    /// On GPUs or ranks, where each copy to or from the KV cache is a round trip.
    pub(crate) is_apart: bool,
}

// SAFETY: llama.cpp only reads a model once it is loaded.
unsafe impl Send for Model {}
// SAFETY: as above.
unsafe impl Sync for Model {}

impl Model {
    /// On the CPU, for a `batch_size` of 1.
    pub fn load(gguf: &Path) -> Result<Arc<Self>, Problem> {
        Self::on(&Devices::default(), gguf, &[], 1)
    }

    /// A context applies one of these LoRA files at a time, by its index. `batch_size` is the largest of any context's:
    /// with LongRoPE, the size of the pool for short texts is fixed when the weights are loaded.
    pub fn on(
        devices: &Devices,
        gguf: &Path,
        adapters: &[PathBuf],
        batch_size: usize,
    ) -> Result<Arc<Self>, Problem> {
        super::require_kernels()?;
        let hint = "check the free memory, then build the engine again";
        let (path, file) =
            (c_path(gguf)?, Gguf::open(gguf).map_err(|error| Problem::new(error.to_string(), hint))?);
        let has_room = gguf.metadata().is_ok_and(|file| file.len() < MEMORY.load(Ordering::Relaxed) / 2);
        let threshold = if file.has_two_ropes() { Some(Threshold::of(gguf, batch_size)?) } else { None };
        let model = devices.place(|mut parameters| {
            if let Some(threshold) = &threshold {
                parameters.kv_overrides = threshold.overrides.as_ptr();
            }
            parameters.use_extra_bufts = has_room && repacks(&file);
            // SAFETY: the path and what the parameters point to outlive the call, which copies what it keeps.
            unsafe { sys::llama_model_load_from_file(path.as_ptr(), parameters) }
        });
        let model = NonNull::new(model).ok_or_else(|| failure("load the engine", hint))?;
        let mut model = Self {
            model,
            soft_prompt: file.soft_prompt,
            adapters: Vec::new(),
            long_rope: threshold,
            splits_tensors: devices.splits_tensors(),
            is_apart: devices.are_apart(),
        };
        for path in adapters {
            // SAFETY: the model is alive, and the path outlives the call.
            let adapter = unsafe { sys::llama_adapter_lora_init(model.as_ptr(), c_path(path)?.as_ptr()) };
            model.adapters.push(NonNull::new(adapter).ok_or_else(|| failure("load an adapter", hint))?);
        }
        Ok(Arc::new(model))
    }

    /// Whether llama.cpp has this architecture. Only its message tells that from a model that lacks all else.
    pub fn knows(architecture: &str) -> bool {
        init();
        let Ok(name) = CString::new(architecture) else { return false };
        // SAFETY: the strings outlive the calls, and all that is made is freed. No tensor is reached, so none is set.
        unsafe {
            let metadata = sys::gguf_init_empty();
            sys::gguf_set_val_str(metadata, c"general.architecture".as_ptr(), name.as_ptr());
            let mut parameters = sys::llama_model_default_params();
            (parameters.vocab_only, parameters.n_gpu_layers) = (true, 0);
            sys::llama_model_free(sys::llama_model_init_from_user(metadata, None, null_mut(), parameters));
            sys::gguf_free(metadata);
        }
        !failure("", "").message.contains("model architecture")
    }

    pub(super) fn as_ptr(&self) -> *mut sys::llama_model {
        self.model.as_ptr()
    }

    pub fn vocabulary(&self) -> usize {
        // SAFETY: the model is alive, and owns its vocabulary.
        unsafe { sys::llama_vocab_n_tokens(sys::llama_model_get_vocab(self.as_ptr())) as usize }
    }

    pub fn has_adapters(&self) -> bool {
        !self.adapters.is_empty()
    }

    /// Whether some of its layers sum a text up in a state, in place of a key and a value for each position.
    pub fn is_recurrent(&self) -> bool {
        // SAFETY: the model is alive.
        unsafe { sys::llama_model_is_recurrent(self.as_ptr()) || sys::llama_model_is_hybrid(self.as_ptr()) }
    }

    /// How many positions of each text the soft prompt takes.
    pub(super) fn reserved(&self) -> usize {
        self.soft_prompt.len() / self.widths().0.max(1)
    }

    /// Whether all slots can draw on one pool of cells.
    pub(super) fn pools_cache(&self) -> bool {
        // A pool would give away the cells of a soft prompt once a window has slid past them.
        let keeps_soft_prompt = self.soft_prompt.is_empty() || self.window().is_none();
        !self.is_recurrent() && keeps_soft_prompt
    }

    pub(super) fn heads(&self) -> usize {
        // SAFETY: the model is alive.
        unsafe { sys::llama_model_n_head(self.as_ptr()) as usize }
    }

    /// Past a sliding window that llama.cpp does not apply, it would compute another model.
    pub fn positions(&self) -> usize {
        // SAFETY: the model is alive.
        let trained = unsafe { sys::llama_model_n_ctx_train(self.as_ptr()) as usize };
        let named = self.own_setting("attention.sliding_window").and_then(|size| size.parse().ok());
        named.filter(|size| *size > 0 && self.window().is_none()).map_or(trained, |size| trained.min(size))
    }

    /// Of the layers whose attention slides.
    pub(super) fn window(&self) -> Option<usize> {
        // SAFETY: the model is alive.
        Some(unsafe { sys::llama_model_n_swa(self.as_ptr()) } as usize).filter(|window| *window > 0)
    }

    /// YaRN and LongRoPE also stretch a key, and a shift would stretch all keys once more.
    pub(super) fn only_rotates(&self) -> bool {
        let scaling = |key: &str| self.own_setting(&format!("rope.scaling.{key}"));
        let stretches = scaling("type").is_some_and(|kind| kind == "yarn")
            || scaling("attn_factor").is_some()
            || self.long_rope.is_some();
        !stretches && self.setting("general.architecture").is_some_and(|name| ROTATE_KEYS.contains(&&*name))
    }

    /// The length of a token's vector where it enters the model, and where it leaves.
    pub(super) fn widths(&self) -> (usize, usize) {
        // SAFETY: the model is alive.
        unsafe {
            (
                sys::llama_model_n_embd_inp(self.as_ptr()) as usize,
                sys::llama_model_n_embd_out(self.as_ptr()) as usize,
            )
        }
    }

    /// Set for a model that gives vectors in place of text.
    pub fn embedding(&self) -> Option<Embedding> {
        Embedding::of_gguf(|key| {
            self.setting(key).map_or(Value::Null, |text| text.parse().unwrap_or(text.into()))
        })
    }

    /// One of the architecture's.
    fn own_setting(&self, key: &str) -> Option<String> {
        self.setting(&format!("{}.{key}", self.setting("general.architecture")?))
    }

    /// A single value of the file's header, as text.
    pub(super) fn setting(&self, key: &str) -> Option<String> {
        let key = CString::new(key).ok()?;
        // SAFETY: the buffer has the length that is passed, and gets a C string if the key is there.
        let read = |buffer: &mut [std::ffi::c_char]| unsafe {
            sys::llama_model_meta_val_str(self.as_ptr(), key.as_ptr(), buffer.as_mut_ptr(), buffer.len())
        };
        // It gives the value's whole length, however little room there is.
        let length = usize::try_from(read(&mut [0])).ok()?;
        let mut buffer = vec![0; length + 1];
        read(&mut buffer);
        // SAFETY: the buffer ends with a NUL.
        Some(unsafe { owned(buffer.as_ptr()) })
    }
}

/// llama.cpp copies some types into another order, for kernels of their own. For a dense q4_k model with AVX2 alone,
/// those decode a fifth slower than the plain ones, and read a prompt no faster.
fn repacks(file: &Gguf) -> bool {
    let has = |name| kernels().split(' ').any(|kernel| kernel == name);
    !(has("AVX2") && !has("AVX512") && file.is_dense_q4_k())
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: every context holds an `Arc` of its model, so none is left.
        unsafe { sys::llama_model_free(self.as_ptr()) }
    }
}
