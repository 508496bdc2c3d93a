//! GGUF files and storage types as ggml itself reads them, for checking what the compiler wrote.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use enginery_model::{Error, Problem, Result, SOFT_PROMPT_KEY};
use llama_cpp_sys_2 as sys;

use crate::llama::{c_path, failure, init, owned};

/// A storage type that ggml can turn into f32.
#[derive(Clone, Copy)]
pub struct Type {
    id: sys::ggml_type,
    block_weights: usize,
    block_bytes: usize,
    to_float: sys::ggml_to_float_t,
}

impl PartialEq for Type {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Type {
    pub fn new(id: u32) -> Option<Self> {
        init();
        // SAFETY: the id is within ggml's static table.
        let traits = (id < sys::GGML_TYPE_COUNT).then(|| unsafe { &*sys::ggml_get_type_traits(id) })?;
        (id == sys::GGML_TYPE_F32 || traits.to_float.is_some()).then_some(Self {
            id,
            block_weights: traits.blck_size as usize,
            block_bytes: traits.type_size,
            to_float: traits.to_float,
        })
    }

    /// The name of any type that a file may have, and the bytes of this many weights in rows of this length.
    pub fn measure(id: u32, weights: u64, row: u64) -> Option<(String, u64)> {
        init();
        // SAFETY: the id is within ggml's static table.
        let traits = (id < sys::GGML_TYPE_COUNT).then(|| unsafe { &*sys::ggml_get_type_traits(id) })?;
        let block = Some(traits.blck_size as u64).filter(|block| *block > 0 && row.is_multiple_of(*block))?;
        // SAFETY: a type that has blocks has a name.
        Some((unsafe { owned(traits.type_name) }.to_lowercase(), weights / block * traits.type_size as u64))
    }

    /// The significant bits of a stored weight.
    pub fn precision(self) -> i32 {
        match self.id {
            sys::GGML_TYPE_F32 => 24,
            sys::GGML_TYPE_F16 => 11,
            sys::GGML_TYPE_BF16 => 8,
            sys::GGML_TYPE_Q4_1 => 4,
            _ => (8 * self.block_bytes / self.block_weights) as i32,
        }
    }

    /// ggml's CPU kernels round a quantized matrix's input to eight bits, in blocks as long as its own.
    pub fn input_block(self) -> Option<usize> {
        (self.block_weights > 1).then_some(self.block_weights)
    }

    pub fn bytes(self, weights: usize) -> usize {
        assert!(weights.is_multiple_of(self.block_weights), "only whole blocks have a size");
        weights / self.block_weights * self.block_bytes
    }

    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(bytes.len() == self.bytes(out.len()) && bytes.as_ptr().cast::<u16>().is_aligned());
        match self.to_float {
            // SAFETY: the lengths agree, and the blocks are aligned for their f16 fields.
            Some(to_float) => unsafe { to_float(bytes.as_ptr().cast(), out.as_mut_ptr(), out.len() as i64) },
            None => {
                out.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, bytes)| *x = f32::from_le_bytes(*bytes))
            }
        }
    }

    /// What `llama-quantize` writes without calibration: the bar for our own quantizers.
    pub fn encode(self, weights: &[f32]) -> Vec<u8> {
        let mut out = vec![0u8; self.bytes(weights.len())];
        // SAFETY: `out` has room for one row of that length.
        unsafe {
            let (from, to) = (weights.as_ptr(), out.as_mut_ptr().cast());
            sys::ggml_quantize_chunk(self.id, from, to, 0, 1, weights.len() as i64, null());
        }
        out
    }
}

#[derive(Clone, Copy)]
pub struct Tensor {
    pub storage: Type,
    /// From the start of the file.
    pub offset: u64,
    pub weights: usize,
}

pub struct Gguf {
    path: PathBuf,
    file: File,
    tensors: BTreeMap<String, Tensor>,
    /// Empty if there is none.
    pub soft_prompt: Vec<f32>,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        init();
        let file = File::open(path).map_err(Error::io(path))?;
        let name = c_path(path)?;
        let (mut tensors, mut soft_prompt) = (BTreeMap::new(), Vec::new());
        let key = c_path(SOFT_PROMPT_KEY.as_ref())?;
        // SAFETY: the context is checked for null, indexed below its count, and freed after its last use.
        unsafe {
            let parameters = sys::gguf_init_params { no_alloc: true, ctx: null_mut() };
            let context = sys::gguf_init_from_file(name.as_ptr(), parameters);
            if context.is_null() {
                return Err(failure("read the engine's header", "build the engine again").into());
            }
            for index in 0..sys::gguf_get_n_tensors(context) {
                let Some(storage) = Type::new(sys::gguf_get_tensor_type(context, index)) else { continue };
                let offset = sys::gguf_get_data_offset(context) + sys::gguf_get_tensor_offset(context, index);
                let weights =
                    sys::gguf_get_tensor_size(context, index) / storage.block_bytes * storage.block_weights;
                let name = owned(sys::gguf_get_tensor_name(context, index));
                tensors.insert(name, Tensor { storage, offset: offset as u64, weights });
            }
            let key = sys::gguf_find_key(context, key.as_ptr());
            if key >= 0
                && sys::gguf_get_kv_type(context, key) == sys::GGUF_TYPE_ARRAY
                && sys::gguf_get_arr_type(context, key) == sys::GGUF_TYPE_FLOAT32
            {
                let values = sys::gguf_get_arr_data(context, key).cast::<f32>();
                soft_prompt.extend(
                    (0..sys::gguf_get_arr_n(context, key)).map(|index| values.add(index).read_unaligned()),
                );
            }
            sys::gguf_free(context);
        }
        Ok(Self { path: path.into(), file, tensors, soft_prompt })
    }

    /// Whether most of its weights are q4_k, and belong to no expert.
    pub(crate) fn is_dense_q4_k(&self) -> bool {
        let dense = self
            .tensors
            .iter()
            .filter(|(name, tensor)| tensor.storage.id == sys::GGML_TYPE_Q4_K && !name.contains("_exps"));
        2 * dense.map(|(_, tensor)| tensor.weights).sum::<usize>()
            > self.tensors.values().map(|tensor| tensor.weights).sum()
    }

    /// Whether it has LongRoPE factors for short and for long contexts, and they differ.
    pub(crate) fn has_two_ropes(&self) -> bool {
        let factors = |name| {
            let mut values = vec![0.0; self.tensor(name).ok()?.weights];
            self.read(name, 0, &mut values).ok().map(|()| values)
        };
        factors("rope_factors_long.weight") != factors("rope_factors_short.weight")
    }

    /// Those whose type ggml can decode.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), *tensor))
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor, Problem> {
        let missing = || Problem::new(format!("the engine has no tensor `{name}`"), "build the engine again");
        self.tensors.get(name).copied().ok_or_else(missing)
    }

    /// Fills `out` with the tensor's weights from the one at index `first`.
    pub fn read(&self, name: &str, first: usize, out: &mut [f32]) -> Result<()> {
        let bytes = self.read_bytes(name, first, out.len())?;
        self.tensor(name)?.storage.decode(&bytes, out);
        Ok(())
    }

    /// So many of the tensor's weights from the one at index `first`, as they are stored.
    pub fn read_bytes(&self, name: &str, first: usize, count: usize) -> Result<Vec<u8>> {
        let Tensor { storage, offset, weights } = self.tensor(name)?;
        let whole = |count: usize| count.is_multiple_of(storage.block_weights);
        if first + count > weights || !whole(first) || !whole(count) {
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
