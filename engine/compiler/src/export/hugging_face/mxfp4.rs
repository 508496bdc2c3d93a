//! Writes a stack of experts in MXFP4 as gpt-oss's checkpoint has it: a tensor of codes, and one of scales.

use enginery_model::{BLOCK, Problem, Result};
use safetensors::Dtype;

use super::checkpoint_tensor::{CheckpointTensor, Piece};
use crate::export::source::ExportWeights;
use crate::export::tensor::{ExportTensor, Sink};

/// The magnitudes of the four-bit floats (E2M1), by their codes.
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const SIGN_BIT: u8 = 8;

/// Returns the bytes that one role has in a tensor.
type ReadBytes = fn(&ExportWeights, &Piece) -> Result<Vec<u8>>;

pub fn tensors(stack: &CheckpointTensor) -> [ExportTensor; 2] {
    let location = stack.location();
    let mut scales_shape = location.shape.clone();
    *scales_shape.last_mut().expect("a matrix has columns") /= BLOCK;
    let codes_shape = [&scales_shape[..], &[BLOCK / 2]].concat();
    let tensor = |suffix: &str, shape: Vec<usize>, read: ReadBytes| {
        let stack = stack.clone();
        let fill = move |source: &ExportWeights, sink: Sink| {
            stack.for_each_matrix(|piece| read(source, piece), sink)
        };
        ExportTensor {
            name: format!("{}_{suffix}", location.tensor),
            dtype: Dtype::U8,
            shape,
            fill: Box::new(fill),
        }
    };
    [tensor("blocks", codes_shape, read_codes), tensor("scales", scales_shape, read_exponents)]
}

fn read_scales(source: &ExportWeights, piece: &Piece) -> Result<Vec<f32>> {
    let mut scales = vec![0.0; piece.share.weights() / BLOCK];
    source.checkpoint.read_scales(piece.share.role, 0, &mut scales)?;
    Ok(scales)
}

/// A scale is a power of two, which is stored as the exponent of its f32.
fn read_exponents(source: &ExportWeights, piece: &Piece) -> Result<Vec<u8>> {
    Ok(read_scales(source, piece)?.iter().map(|scale| (scale.to_bits() >> 23) as u8).collect())
}

/// Two codes share a byte, with the first in its lower half.
fn read_codes(source: &ExportWeights, piece: &Piece) -> Result<Vec<u8>> {
    let role = piece.share.role;
    let weights = source.checkpoint.read_all(role)?;
    let mut bytes = Vec::with_capacity(weights.len() / 2);
    for (block, scale) in weights.chunks(BLOCK).zip(read_scales(source, piece)?) {
        for pair in block.chunks(2) {
            let (Some(low), Some(high)) = (code(pair[0] / scale), code(pair[1] / scale)) else {
                let message = format!("`{}` holds NaN or infinity", source.checkpoint.name(role));
                return Err(Problem::new(message, "fetch the checkpoint again, or use another").into());
            };
            bytes.push(high << 4 | low);
        }
    }
    Ok(bytes)
}

fn code(value: f32) -> Option<u8> {
    let magnitude = MAGNITUDES.iter().position(|magnitude| *magnitude == value.abs())? as u8;
    Some(if value.is_sign_negative() { magnitude | SIGN_BIT } else { magnitude })
}
