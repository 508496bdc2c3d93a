//! GGUF files and storage types as ggml itself reads them, for checking what the compiler wrote.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use enginery_model::{Error, Problem, Result, SOFT_PROMPT_KEY};
use llama_cpp_sys_2 as sys;

use crate::llama::{c_path, has_kernel, init, last_failure, string_from_c};

/// A storage type that ggml can turn into f32.
#[derive(Clone, Copy)]
pub struct GgmlType {
    id: sys::ggml_type,
    block_weights: usize,
    block_bytes: usize,
    to_float: sys::ggml_to_float_t,
}

impl PartialEq for GgmlType {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// ggml's description of the type with this id.
fn type_traits(id: u32) -> Option<&'static sys::ggml_type_traits> {
    init();
    if id >= sys::GGML_TYPE_COUNT {
        return None;
    }
    // SAFETY: The id is within ggml's static table.
    Some(unsafe { &*sys::ggml_get_type_traits(id) })
}

impl GgmlType {
    /// Returns `None` unless ggml can decode the type with this id.
    pub fn new(id: u32) -> Option<Self> {
        let traits = type_traits(id)?;
        if id != sys::GGML_TYPE_F32 && traits.to_float.is_none() {
            return None;
        }
        Some(Self {
            id,
            block_weights: traits.blck_size as usize,
            block_bytes: traits.type_size,
            to_float: traits.to_float,
        })
    }

    /// The name of any type that a file may have, and the size in bytes of this many weights. Returns `None` if the
    /// type is unknown, or if a row is not a whole number of its blocks.
    pub fn name_and_size(id: u32, weights: u64, row_length: u64) -> Option<StoredSize> {
        let traits = type_traits(id)?;
        let block_weights = traits.blck_size as u64;
        if block_weights == 0 || !row_length.is_multiple_of(block_weights) {
            return None;
        }
        // SAFETY: A type that has blocks has a name, which is a static C string.
        let name = unsafe { string_from_c(traits.type_name) };
        Some(StoredSize {
            type_name: name.to_lowercase(),
            bytes: weights / block_weights * traits.type_size as u64,
        })
    }

    /// The significant bits of a stored weight.
    pub fn significant_bits(self) -> i32 {
        match self.id {
            sys::GGML_TYPE_F32 => 24,
            sys::GGML_TYPE_F16 => 11,
            sys::GGML_TYPE_BF16 => 8,
            sys::GGML_TYPE_Q4_1 => 4,
            _ => (8 * self.block_bytes / self.block_weights) as i32,
        }
    }

    /// The length of the blocks in which ggml's CPU kernels round a quantized matrix's input to eight bits. It equals
    /// the length of the matrix's own blocks. The input of a float matrix is not rounded in blocks.
    pub fn input_block(self) -> Option<usize> {
        if self.block_weights > 1 { Some(self.block_weights) } else { None }
    }

    pub fn bytes(self, weights: usize) -> usize {
        assert!(weights.is_multiple_of(self.block_weights), "only whole blocks have a size");
        weights / self.block_weights * self.block_bytes
    }

    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(bytes.len() == self.bytes(out.len()) && bytes.as_ptr().cast::<u16>().is_aligned());
        match self.to_float {
            // SAFETY: The lengths agree, and the blocks are aligned for their f16 fields.
            Some(to_float) => unsafe { to_float(bytes.as_ptr().cast(), out.as_mut_ptr(), out.len() as i64) },
            None => {
                for (weight, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *weight = f32::from_le_bytes(*bytes);
                }
            }
        }
    }

    /// Quantizes as `llama-quantize` does without calibration. This is the baseline for our own quantizers.
    pub fn encode(self, weights: &[f32]) -> Vec<u8> {
        let mut out = vec![0u8; self.bytes(weights.len())];
        let row_length = weights.len() as i64;
        // SAFETY: `out` is large enough for one row of that length.
        unsafe {
            sys::ggml_quantize_chunk(
                self.id,
                weights.as_ptr(),
                out.as_mut_ptr().cast(),
                0,
                1,
                row_length,
                null(),
            )
        };
        out
    }
}

/// Where and how a GGUF file stores a tensor.
#[derive(Clone, Copy)]
pub struct GgufTensor {
    pub storage: GgmlType,
    /// The distance in bytes from the start of the file.
    pub offset: u64,
    pub weights: usize,
}

/// The result of [`GgmlType::name_and_size`].
pub struct StoredSize {
    pub type_name: String,
    pub bytes: u64,
}

/// An open GGUF file, whose header ggml has read.
pub struct Gguf {
    path: PathBuf,
    file: File,
    tensors: BTreeMap<String, GgufTensor>,
    /// The soft prompt's vectors, one after the other. It is empty if the engine has none.
    pub soft_prompt: Vec<f32>,
}

/// ggml's parsed header of a GGUF file. The pointer is never null.
struct GgufHeader(*mut sys::gguf_context);

impl GgufHeader {
    fn read(path: &Path) -> Result<Self, Problem> {
        let path = c_path(path)?;
        let parameters = sys::gguf_init_params { no_alloc: true, ctx: null_mut() };
        // SAFETY: The path is a C string that outlives the call.
        let context = unsafe { sys::gguf_init_from_file(path.as_ptr(), parameters) };
        if context.is_null() {
            return Err(last_failure("read the engine's header", "build the engine again"));
        }
        Ok(Self(context))
    }

    fn decodable_tensors(&self) -> BTreeMap<String, GgufTensor> {
        let mut tensors = BTreeMap::new();
        // SAFETY: The context is alive, and each index is below its count of tensors.
        unsafe {
            for index in 0..sys::gguf_get_n_tensors(self.0) {
                let Some(storage) = GgmlType::new(sys::gguf_get_tensor_type(self.0, index)) else { continue };
                let offset = sys::gguf_get_data_offset(self.0) + sys::gguf_get_tensor_offset(self.0, index);
                let blocks = sys::gguf_get_tensor_size(self.0, index) / storage.block_bytes;
                let name = string_from_c(sys::gguf_get_tensor_name(self.0, index));
                let weights = blocks * storage.block_weights;
                tensors.insert(name, GgufTensor { storage, offset: offset as u64, weights });
            }
        }
        tensors
    }

    /// The array of f32 under this key. It is empty if the key is missing or has another type.
    fn float_array(&self, key: &CStr) -> Vec<f32> {
        // SAFETY: The context is alive, and the array is read only after its type is checked, below its length.
        unsafe {
            let key_index = sys::gguf_find_key(self.0, key.as_ptr());
            let is_float_array = key_index >= 0
                && sys::gguf_get_kv_type(self.0, key_index) == sys::GGUF_TYPE_ARRAY
                && sys::gguf_get_arr_type(self.0, key_index) == sys::GGUF_TYPE_FLOAT32;
            if !is_float_array {
                return Vec::new();
            }
            let values = sys::gguf_get_arr_data(self.0, key_index).cast::<f32>();
            (0..sys::gguf_get_arr_n(self.0, key_index))
                .map(|index| values.add(index).read_unaligned())
                .collect()
        }
    }
}

impl Drop for GgufHeader {
    fn drop(&mut self) {
        // SAFETY: This is the context's only owner.
        unsafe { sys::gguf_free(self.0) }
    }
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        init();
        let file = File::open(path).map_err(Error::io(path))?;
        let header = GgufHeader::read(path)?;
        let soft_prompt = header.float_array(&c_path(SOFT_PROMPT_KEY.as_ref())?);
        Ok(Self { path: path.into(), file, tensors: header.decodable_tensors(), soft_prompt })
    }

    /// Whether most of the file's weights are q4_k and belong to no expert.
    pub(crate) fn is_dense_q4_k(&self) -> bool {
        let mut total_weights = 0;
        let mut dense_q4_k_weights = 0;
        for (name, tensor) in &self.tensors {
            total_weights += tensor.weights;
            if tensor.storage.id == sys::GGML_TYPE_Q4_K && !name.contains("_exps") {
                dense_q4_k_weights += tensor.weights;
            }
        }
        2 * dense_q4_k_weights > total_weights
    }

    /// Whether over a tenth of the file's weights have a type that is repacked here, for our kernels or for ggml's.
    pub(crate) fn has_many_repacked_weights(&self) -> bool {
        const EVERYWHERE: [sys::ggml_type; 4] =
            [sys::GGML_TYPE_Q4_0, sys::GGML_TYPE_Q4_K, sys::GGML_TYPE_IQ4_NL, sys::GGML_TYPE_MXFP4];
        const ON_ARM: [sys::ggml_type; 3] = [sys::GGML_TYPE_Q5_K, sys::GGML_TYPE_Q6_K, sys::GGML_TYPE_Q8_0];
        let has_avx512 = has_kernel("AVX512");
        let mut total_weights = 0;
        let mut repacked_weights = 0;
        for tensor in self.tensors.values() {
            let id = tensor.storage.id;
            total_weights += tensor.weights;
            if enginery_kernels::takes_weights_of(id)
                || EVERYWHERE.contains(&id)
                || (cfg!(target_arch = "aarch64") && ON_ARM.contains(&id))
                || (has_avx512 && id == sys::GGML_TYPE_Q2_K)
            {
                repacked_weights += tensor.weights;
            }
        }
        10 * repacked_weights > total_weights
    }

    /// Whether the file has different LongRoPE factors for short and for long contexts.
    pub(crate) fn has_two_sets_of_rope_factors(&self) -> bool {
        let factors = |name| {
            let mut values = vec![0.0; self.tensor(name).ok()?.weights];
            self.read(name, 0, &mut values).ok()?;
            Some(values)
        };
        factors("rope_factors_long.weight") != factors("rope_factors_short.weight")
    }

    /// The tensors whose type ggml can decode.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, GgufTensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), *tensor))
    }

    pub fn tensor(&self, name: &str) -> Result<GgufTensor, Problem> {
        let missing = || Problem::new(format!("the engine has no tensor `{name}`"), "build the engine again");
        self.tensors.get(name).copied().ok_or_else(missing)
    }

    /// Fills `out` with the tensor's weights, starting at the index `first`.
    pub fn read(&self, name: &str, first: usize, out: &mut [f32]) -> Result<()> {
        let bytes = self.read_bytes(name, first, out.len())?;
        self.tensor(name)?.storage.decode(&bytes, out);
        Ok(())
    }

    /// Reads `count` of the tensor's weights, starting at the index `first`.
    pub(crate) fn read_values(&self, name: &str, first: usize, count: usize) -> Result<Vec<f32>, Problem> {
        let bytes = self.read_bytes(name, first, count).map_err(|error| Vec::from(error).swap_remove(0))?;
        let mut values = vec![0.0; count];
        self.tensor(name)?.storage.decode(&bytes, &mut values);
        Ok(values)
    }

    /// Reads `count` of the tensor's weights as they are stored, starting at the index `first`.
    pub fn read_bytes(&self, name: &str, first: usize, count: usize) -> Result<Vec<u8>> {
        let GgufTensor { storage, offset, weights } = self.tensor(name)?;
        let is_whole_blocks = |count: usize| count.is_multiple_of(storage.block_weights);
        if first + count > weights || !is_whole_blocks(first) || !is_whole_blocks(count) {
            let message = format!("the engine's tensor `{name}` has the wrong shape");
            return Err(Problem::new(message, "build the engine again").into());
        }
        let mut bytes = vec![0; storage.bytes(count)];
        self.file
            .read_exact_at(&mut bytes, offset + storage.bytes(first) as u64)
            .map_err(Error::io(&self.path))?;
        Ok(bytes)
    }
}
