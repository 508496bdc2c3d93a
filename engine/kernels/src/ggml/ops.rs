//! Recognizes the ops of ggml that the kernels can compute, and translates them.

use llama_cpp_sys_2 as sys;

use super::tensor::Tensor;
use super::weights::Weights;
use crate::InstructionSet;
use crate::attention::{Attention, CacheFormat, Strided, WIDTH_MULTIPLE};
use crate::product::{Product, Use};
use crate::threads::{Division, Thread, share};

/// An op whose first operand is weights.
pub enum WeightsOp<'a> {
    Product {
        inputs: Tensor<'a>,
    },
    /// `choices` has a row of experts for each token. The inputs are one for each token, or one for each choice.
    Experts {
        inputs: Tensor<'a>,
        choices: Tensor<'a>,
    },
    /// An embedding is looked up in the packed matrix, so that a tied head needs no second copy.
    Rows {
        indexes: Tensor<'a>,
    },
}

impl<'a> WeightsOp<'a> {
    pub fn new(op: Tensor<'a>, weights: &Weights) -> Option<Self> {
        let operand = op.source(1)?;
        if !op.has_float_rows() {
            return None;
        }
        match op.0.op {
            sys::GGML_OP_MUL_MAT if weights.matrices == 1 && operand.has_float_rows() => {
                Some(Self::Product { inputs: operand })
            }
            sys::GGML_OP_MUL_MAT_ID if operand.has_float_rows() => {
                Some(Self::Experts { inputs: operand, choices: op.source(2)? })
            }
            sys::GGML_OP_GET_ROWS if weights.matrices == 1 && operand.row_count() == 1 => {
                Some(Self::Rows { indexes: operand })
            }
            _ => None,
        }
    }

    /// The bytes of memory that the threads share. A later op of the same graph may have the weights unpacked, so this
    /// is enough for ggml's own kernels too. What stays unused takes no memory.
    pub fn shared_bytes(&self, weights: &Weights, threads: usize) -> usize {
        const GGML_BYTES_PER_THREAD: usize = 1 << 20;
        const GGML_BYTES_PER_EXPERT: usize = 128;
        let (inputs, choice_count) = match self {
            Self::Product { inputs } => (inputs, 0),
            Self::Experts { inputs, choices } => (inputs, choices.shape()[0] * choices.row_count()),
            Self::Rows { .. } => return 0,
        };
        let lists_bytes = weights.matrices * (choice_count * size_of::<u64>() + GGML_BYTES_PER_EXPERT);
        inputs.row_count() * weights.columns * size_of::<u16>()
            + lists_bytes
            + threads * GGML_BYTES_PER_THREAD
    }

    pub unsafe fn compute(&self, op: Tensor, weights: &Weights, shared: *mut u8, thread: &dyn Thread) {
        let (inputs, uses) = match *self {
            Self::Rows { indexes } => return look_up_rows(op, weights, indexes, thread),
            Self::Product { inputs } => {
                let uses = op.rows().enumerate().map(|(input, output)| Use {
                    matrix: 0,
                    input,
                    output: output.cast(),
                });
                (inputs, uses.collect())
            }
            Self::Experts { inputs, choices } => (inputs, uses_of_experts(op, weights, inputs, choices)),
        };
        let inputs: Vec<*const f32> = inputs.rows().map(|row| row.cast_const().cast()).collect();
        let Weights { kernel, rows, columns, data, .. } = *weights;
        Product { kernel, weights: data, rows, columns, inputs: &inputs, uses: &uses, shared }
            .compute(thread);
    }
}

unsafe fn uses_of_experts(op: Tensor, weights: &Weights, inputs: Tensor, choices: Tensor) -> Vec<Use> {
    let [choice_count, token_count, ..] = choices.shape();
    let inputs_per_token = inputs.shape()[1];
    let mut uses = Vec::with_capacity(choice_count * token_count);
    for token in 0..token_count {
        for choice in 0..choice_count {
            let matrix = *choices.at([choice, token, 0, 0]).cast::<i32>() as usize;
            assert!(matrix < weights.matrices, "the router has chosen an expert that does not exist");
            let input = token * inputs_per_token + choice % inputs_per_token;
            uses.push(Use { matrix, input, output: op.at([0, choice, token, 0]).cast() });
        }
    }
    uses.sort_by_key(|each| each.matrix);
    uses
}

unsafe fn look_up_rows(op: Tensor, weights: &Weights, indexes: Tensor, thread: &dyn Thread) {
    let kind = op.source(0).expect("the weights are the first operand").kind();
    // Floats make the row aligned for every type of block.
    let mut row = vec![0.0_f32; weights.layout.row_bytes.div_ceil(size_of::<f32>())];
    share(thread, indexes.shape()[0], Division::Fixed, |position| {
        let index = *indexes.at([position, 0, 0, 0]).cast::<i32>() as usize;
        assert!(index < weights.rows, "a token has no embedding");
        let bytes = std::slice::from_raw_parts_mut(row.as_mut_ptr().cast(), weights.layout.row_bytes);
        weights.layout.unpack_row(weights.packed(), index, bytes);
        let output = op.at([0, position, 0, 0]).cast::<f32>();
        match (*sys::ggml_get_type_traits(kind)).to_float {
            Some(to_float) => to_float(row.as_ptr().cast(), output, weights.columns as i64),
            None => output.copy_from_nonoverlapping(row.as_ptr(), weights.columns),
        }
    });
}

/// Translates flash attention for one of its streams, which are the sequences that have KV caches of their own.
pub fn attention(op: Tensor, stream: usize) -> Option<Attention> {
    if op.0.op != sys::GGML_OP_FLASH_ATTN_EXT {
        return None;
    }
    let [queries, keys, values] = [op.source(0)?, op.source(1)?, op.source(2)?];
    let mask = op.source(3);
    let format = match keys.kind() {
        sys::GGML_TYPE_F16 => CacheFormat::F16,
        sys::GGML_TYPE_Q8_0 => CacheFormat::Q8_0,
        sys::GGML_TYPE_Q4_0 => CacheFormat::Q4_0,
        _ => return None,
    };
    let [key_width, tokens, heads, streams] = queries.shape();
    let [value_width, cells, kv_heads, kv_streams] = values.shape();
    let [scale, alibi_bias, soft_cap] =
        [0, 1, 2].map(|index| f32::from_bits(op.0.op_params[index].cast_unsigned()));
    // SAFETY: The call takes no pointers.
    let item_bytes = unsafe { sys::ggml_type_size(keys.kind()) };
    let is_supported = queries.has_float_rows()
        && op.has_float_rows()
        && op.is_contiguous()
        && values.kind() == keys.kind()
        && keys.0.nb[0] == item_bytes
        && values.0.nb[0] == item_bytes
        && keys.shape()[1..] == values.shape()[1..]
        && kv_streams == streams
        && cells > 0
        && key_width.is_multiple_of(WIDTH_MULTIPLE)
        && value_width.is_multiple_of(WIDTH_MULTIPLE)
        && alibi_bias == 0.0
        && mask.is_none_or(|mask| mask.kind() == sys::GGML_TYPE_F16 && mask.shape()[2] == 1)
        && op.source(5).is_none();
    if !is_supported {
        return None;
    }
    let strided = |tensor: Tensor| Strided {
        start: tensor.at([0, 0, 0, stream % tensor.shape()[3]]),
        position_stride: tensor.0.nb[1],
        head_stride: tensor.0.nb[2],
    };
    Some(Attention {
        tokens,
        cells,
        heads,
        kv_heads,
        key_width,
        value_width,
        queries: strided(queries),
        keys: strided(keys),
        values: strided(values),
        format,
        mask: mask.map(strided),
        sinks: op.source(4).map(|sinks| sinks.0.data.cast_const().cast()),
        scale,
        soft_cap,
        output: op.at([0, 0, 0, stream]).cast(),
    })
}

/// Returns whether the op is attention that the kernels take, and then computes this thread's share.
pub unsafe fn compute_attention(op: Tensor, set: InstructionSet, thread: &dyn Thread) -> bool {
    let streams: Option<Vec<Attention>> = (0..op.shape()[3]).map(|stream| attention(op, stream)).collect();
    streams.is_some_and(|streams| {
        crate::attention::compute(&streams, set, thread);
        true
    })
}
