//! A model that llama.cpp has loaded, and the facts that it reports about it.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use enginery_model::{
    Embedding, OWN_CACHE_ARCHITECTURES, Problem, SHIFTABLE_ARCHITECTURES, YARN_TRUNCATE_KEY,
};
use llama_cpp_sys_2 as sys;
use serde_json::Value;

use super::devices::Devices;
use super::ffi::{c_path, string_from_c};
use super::library::{has_kernel, init, require_kernels};
use super::log::last_failure;
use super::rope_threshold::RopeThreshold;
use super::yarn_ramp::YarnCorrection;
use crate::ggml::Gguf;

static MEMORY_LIMIT: AtomicU64 = AtomicU64::new(u64::MAX);

/// Declares how many bytes of memory this process has. If an engine takes over half of that, llama.cpp does not repack
/// (copy) its weights. They stay mapped, so that they can be read from disk as the engine runs.
pub fn set_memory_limit(memory: u64) {
    MEMORY_LIMIT.store(memory, Ordering::Relaxed);
}

/// Loaded weights, which any number of contexts can share.
pub struct LlamaModel {
    model: NonNull<sys::llama_model>,
    /// The file that was loaded, for the tensors that are applied outside llama.cpp.
    pub(super) file: Gguf,
    pub(super) soft_prompt: Vec<f32>,
    /// llama.cpp frees the adapters with the model.
    pub(super) adapters: Vec<NonNull<sys::llama_adapter_lora>>,
    /// This is set if the file has two sets of LongRoPE's factors.
    pub(super) long_rope: Option<RopeThreshold>,
    /// This is set if the model's YaRN has a ramp that llama.cpp would round.
    pub(super) yarn_correction: Option<YarnCorrection>,
    pub(super) splits_tensors: bool,
    loads_prediction_layer: bool,
    /// Whether the model is on GPUs or ranks (processes that each hold a part of it), where each copy to or from the KV
    /// cache is a round trip.
    pub(crate) is_offloaded: bool,
}

// SAFETY: llama.cpp only reads a model once it is loaded.
unsafe impl Send for LlamaModel {}
// SAFETY: A loaded model is never changed, so threads can share it.
unsafe impl Sync for LlamaModel {}

impl LlamaModel {
    /// Loads a model on the CPU, for a `batch_size` of 1.
    pub fn load(gguf: &Path) -> Result<Arc<Self>, Problem> {
        Self::load_on(&Devices::default(), gguf, &[], 1)
    }

    /// Loads a model and its LoRA `adapters`, of which a context applies one at a time, by its index. `batch_size` must
    /// be the largest of any context's, because with LongRoPE the size of the pool for short texts is fixed here.
    pub fn load_on(
        devices: &Devices,
        gguf: &Path,
        adapters: &[PathBuf],
        batch_size: usize,
    ) -> Result<Arc<Self>, Problem> {
        require_kernels()?;
        let hint = "check the free memory, then build the engine again";
        let path = c_path(gguf)?;
        let mut file = Gguf::open(gguf).map_err(|error| Problem::new(error.to_string(), hint))?;
        let memory_limit = MEMORY_LIMIT.load(Ordering::Relaxed);
        let copy_fits_in_memory = gguf.metadata().is_ok_and(|metadata| metadata.len() < memory_limit / 2);
        let threshold = if file.has_two_sets_of_rope_factors() {
            Some(RopeThreshold::read(gguf, batch_size)?)
        } else {
            None
        };
        let model = devices.with_model_parameters(|mut parameters| {
            if let Some(threshold) = &threshold {
                parameters.kv_overrides = threshold.overrides.as_ptr();
            }
            parameters.use_extra_bufts = copy_fits_in_memory && benefits_from_repacking(&file);
            if parameters.use_extra_bufts && !devices.is_offloaded() && file.has_many_repacked_weights() {
                // A mapped file would stay resident beside the copy, so the process would hold its weights twice.
                parameters.load_mode = sys::LLAMA_LOAD_MODE_NONE;
            }
            // SAFETY: The path and what the parameters point to outlive the call, which copies what it keeps.
            unsafe { sys::llama_model_load_from_file(path.as_ptr(), parameters) }
        });
        let model = NonNull::new(model).ok_or_else(|| last_failure("load the engine", hint))?;
        let mut model = Self {
            model,
            soft_prompt: std::mem::take(&mut file.soft_prompt),
            file,
            adapters: Vec::new(),
            long_rope: threshold,
            yarn_correction: None,
            splits_tensors: devices.splits_tensors(),
            loads_prediction_layer: devices.loads_prediction_layer(),
            is_offloaded: devices.is_offloaded(),
        };
        if model.has_exact_yarn_ramp() {
            model.yarn_correction = Some(YarnCorrection::default());
        }
        for path in adapters {
            // SAFETY: The model is alive, and the path outlives the call.
            let adapter = unsafe { sys::llama_adapter_lora_init(model.as_ptr(), c_path(path)?.as_ptr()) };
            model.adapters.push(NonNull::new(adapter).ok_or_else(|| last_failure("load an adapter", hint))?);
        }
        Ok(Arc::new(model))
    }

    /// Whether llama.cpp has this architecture. This loads a model that has nothing but the architecture's name, which
    /// always fails, and looks at whether the error is about the architecture.
    pub fn supports_architecture(architecture: &str) -> bool {
        init();
        let Ok(name) = CString::new(architecture) else { return false };
        // SAFETY: The strings outlive the calls, and all that is made is freed. No tensor is reached, so none is set.
        unsafe {
            let metadata = sys::gguf_init_empty();
            sys::gguf_set_val_str(metadata, c"general.architecture".as_ptr(), name.as_ptr());
            let mut parameters = sys::llama_model_default_params();
            parameters.vocab_only = true;
            parameters.n_gpu_layers = 0;
            sys::llama_model_free(sys::llama_model_init_from_user(metadata, None, null_mut(), parameters));
            sys::gguf_free(metadata);
        }
        // Only the logged cause matters, so the action and the hint are empty.
        !last_failure("", "").message.contains("model architecture")
    }

    pub(super) fn as_ptr(&self) -> *mut sys::llama_model {
        self.model.as_ptr()
    }

    pub fn vocabulary_size(&self) -> usize {
        // SAFETY: The model is alive, and owns its vocabulary.
        unsafe { sys::llama_vocab_n_tokens(sys::llama_model_get_vocab(self.as_ptr())) as usize }
    }

    pub fn has_adapters(&self) -> bool {
        !self.adapters.is_empty()
    }

    /// Whether some of its layers sum a text up in a state, in place of a key and a value for each position.
    pub fn is_recurrent(&self) -> bool {
        // SAFETY: The model is alive.
        unsafe { sys::llama_model_is_recurrent(self.as_ptr()) || sys::llama_model_is_hybrid(self.as_ptr()) }
    }

    /// Whether the file has a prediction layer, and it was loaded.
    pub fn has_prediction_layer(&self) -> bool {
        // SAFETY: The model is alive.
        self.loads_prediction_layer && unsafe { sys::llama_model_n_layer_nextn(self.as_ptr()) } > 0
    }

    /// How many positions of each text the soft prompt takes.
    pub(super) fn soft_prompt_length(&self) -> usize {
        self.soft_prompt.len() / self.input_width().max(1)
    }

    /// Whether all slots can draw on one pool of cells.
    pub(super) fn can_pool_cache(&self) -> bool {
        // Slots share a soft prompt's cells, but each would need a copy of the state after it, even while it is idle.
        let has_state = self.is_recurrent() || self.sliding_window().is_some();
        if has_state && !self.soft_prompt.is_empty() {
            return false;
        }
        self.metadata("general.architecture").is_none_or(|name| !OWN_CACHE_ARCHITECTURES.contains(&&*name))
    }

    pub(super) fn attention_heads(&self) -> usize {
        // SAFETY: The model is alive.
        unsafe { sys::llama_model_n_head(self.as_ptr()) as usize }
    }

    /// The most tokens that the model can attend to. If the file names a sliding window that llama.cpp does not apply,
    /// this is at most that window, because on a longer text llama.cpp would attend to tokens that the model should not
    /// see.
    pub fn max_positions(&self) -> usize {
        // SAFETY: The model is alive.
        let trained_length = unsafe { sys::llama_model_n_ctx_train(self.as_ptr()) as usize };
        let named_window =
            self.architecture_metadata("attention.sliding_window").and_then(|size| size.parse().ok());
        match named_window {
            Some(window) if window > 0 && self.sliding_window().is_none() => trained_length.min(window),
            _ => trained_length,
        }
    }

    /// The size of the sliding window that llama.cpp applies in some or all layers.
    pub(super) fn sliding_window(&self) -> Option<usize> {
        // SAFETY: The model is alive.
        let window = unsafe { sys::llama_model_n_swa(self.as_ptr()) } as usize;
        if window > 0 { Some(window) } else { None }
    }

    fn has_exact_yarn_ramp(&self) -> bool {
        self.metadata("general.architecture").is_some_and(|name| name == "gpt-oss")
            && self.architecture_metadata("rope.scaling.type").is_some_and(|kind| kind == "yarn")
            && self.metadata(YARN_TRUNCATE_KEY).is_none_or(|truncate| truncate != "true")
    }

    /// Whether a key's position is nothing but a rotation, so that the key can be shifted. YaRN and LongRoPE also scale
    /// a key, and a shift would scale all keys once more.
    pub(super) fn only_rotates_keys(&self) -> bool {
        let scales_keys = self.architecture_metadata("rope.scaling.type").is_some_and(|kind| kind == "yarn")
            || self.architecture_metadata("rope.scaling.attn_factor").is_some()
            || self.long_rope.is_some();
        !scales_keys
            && self
                .metadata("general.architecture")
                .is_some_and(|name| SHIFTABLE_ARCHITECTURES.contains(&&*name))
    }

    /// One of the bounds of YaRN's ramp, `fast` or `slow`, if the file has it.
    pub(super) fn yarn_beta(&self, bound: &str) -> Option<f32> {
        let beta: f32 =
            self.architecture_metadata(&format!("rope.scaling.yarn_beta_{bound}"))?.parse().ok()?;
        (beta.is_normal() && beta > 0.0).then_some(beta)
    }

    /// The length of a token's vector where it enters the model.
    pub(super) fn input_width(&self) -> usize {
        // SAFETY: The model is alive.
        unsafe { sys::llama_model_n_embd_inp(self.as_ptr()) as usize }
    }

    /// The length of a token's vector where it leaves the model.
    pub(super) fn output_width(&self) -> usize {
        // SAFETY: The model is alive.
        unsafe { sys::llama_model_n_embd_out(self.as_ptr()) as usize }
    }

    /// The settings of an embedding model, or `None` for a model that generates text.
    pub fn embedding(&self) -> Option<Embedding> {
        Embedding::from_gguf(|key| {
            self.metadata(key).map_or(Value::Null, |text| text.parse().unwrap_or(text.into()))
        })
    }

    /// A value of the file's header whose key starts with the architecture's name.
    fn architecture_metadata(&self, key: &str) -> Option<String> {
        self.metadata(&format!("{}.{key}", self.metadata("general.architecture")?))
    }

    /// A single value of the file's header, as text.
    pub(super) fn metadata(&self, key: &str) -> Option<String> {
        let key = CString::new(key).ok()?;
        // SAFETY: The buffer has the length that is passed, and gets a C string if the key is there.
        let read = |buffer: &mut [std::ffi::c_char]| unsafe {
            sys::llama_model_meta_val_str(self.as_ptr(), key.as_ptr(), buffer.as_mut_ptr(), buffer.len())
        };
        // llama.cpp returns the value's whole length, however small the buffer is.
        let length = usize::try_from(read(&mut [0])).ok()?;
        let mut buffer = vec![0; length + 1];
        read(&mut buffer);
        // SAFETY: The buffer ends with a NUL.
        Some(unsafe { string_from_c(buffer.as_ptr()) })
    }
}

/// Whether llama.cpp should repack the weights, which copies some types into another order for special kernels. For a
/// dense q4_k model on a CPU with AVX2 but no AVX-512, ggml's special kernels decode a fifth slower than its plain ones,
/// and read a prompt no faster.
fn benefits_from_repacking(file: &Gguf) -> bool {
    if enginery_kernels::takes_weights_of(sys::GGML_TYPE_Q4_K) {
        return true;
    }
    !(has_kernel("AVX2") && !has_kernel("AVX512") && file.is_dense_q4_k())
}

impl Drop for LlamaModel {
    fn drop(&mut self) {
        // SAFETY: Every context holds an `Arc` of its model, so none is left.
        unsafe { sys::llama_model_free(self.as_ptr()) }
    }
}
