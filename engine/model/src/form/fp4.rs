//! Finds the tensors of a matrix of four-bit floats: MXFP4 as gpt-oss and compressed-tensors store it, and NVFP4 as
//! ModelOpt and compressed-tensors do. The names and types of the tensors tell the format.

use safetensors::Dtype;

use super::error::take_typed;
use super::{TensorError, take_float};
use crate::Shape;
use crate::family::TensorLocation;
use crate::tensor::{BLOCK, Fp4Kind, Fp4Tensor, GlobalScale, StoredTensor, TensorTable, rows_and_columns};

/// The field in which gpt-oss has the codes of a stack of experts follows the stack's name with this.
pub const BLOCKS_SUFFIX: &str = "_blocks";

/// Returns `None` if the tensor at this location is not stored as four-bit floats.
pub fn take_fp4(
    table: &mut TensorTable,
    location: &TensorLocation,
) -> Result<Option<Fp4Tensor>, TensorError> {
    if table.contains_key(&format!("{}{BLOCKS_SUFFIX}", location.tensor)) {
        return take_blocks(table, location).map(Some);
    }
    let module = location.module();
    let dtype_of = |field: &str| table.get(&format!("{module}.{field}")).map(|stored| stored.dtype);
    let (codes_field, kind) = if dtype_of("weight_packed") == Some(Dtype::U8) {
        if dtype_of("weight_scale") == Some(Dtype::U8) {
            ("weight_packed", Fp4Kind::Mxfp4)
        } else {
            let divisor = take_single_float(table, &format!("{module}.weight_global_scale"))?;
            ("weight_packed", Fp4Kind::Nvfp4(GlobalScale::Divisor(divisor)))
        }
    } else if dtype_of("weight") == Some(Dtype::U8) && dtype_of("weight_scale") == Some(Dtype::F8_E4M3) {
        let factor = take_single_float(table, &format!("{module}.weight_scale_2"))?;
        ("weight", Fp4Kind::Nvfp4(GlobalScale::Factor(factor)))
    } else {
        return Ok(None);
    };

    let codes_name = format!("{module}.{codes_field}");
    let Shape { rows, columns } = rows_and_columns(&location.shape);
    let blocks = blocks_per_row(&codes_name, columns, kind.block_size())?;
    let scale_dtype = match kind {
        Fp4Kind::Mxfp4 => Dtype::U8,
        Fp4Kind::Nvfp4(_) => Dtype::F8_E4M3,
    };
    let codes = take_typed(table, &codes_name, &[rows, columns / 2], &[Dtype::U8])?;
    let scales = take_typed(table, &format!("{module}.weight_scale"), &[rows, blocks], &[scale_dtype])?;
    Ok(Some(Fp4Tensor { codes, scales, kind }))
}

/// Reads the form of gpt-oss, in which the codes have an axis for the blocks of a row. The outputs come first, even
/// where the same tensor of floats has the inputs first.
fn take_blocks(table: &mut TensorTable, location: &TensorLocation) -> Result<Fp4Tensor, TensorError> {
    let codes_name = format!("{}{BLOCKS_SUFFIX}", location.tensor);
    let Shape { rows, columns } = rows_and_columns(&location.shape);
    let blocks = blocks_per_row(&codes_name, columns, BLOCK)?;
    let outer_axes = &location.shape[..location.shape.len() - 1];
    let scales_shape = [outer_axes, &[blocks]].concat();
    let codes_shape = [outer_axes, &[blocks, BLOCK / 2]].concat();
    let codes = take_typed(table, &codes_name, &codes_shape, &[Dtype::U8])?;
    let scales = take_typed(table, &format!("{}_scales", location.tensor), &scales_shape, &[Dtype::U8])?;
    Ok(Fp4Tensor {
        codes: StoredTensor { shape: vec![rows, columns / 2], ..codes },
        scales,
        kind: Fp4Kind::Mxfp4,
    })
}

fn blocks_per_row(name: &str, columns: usize, block_size: usize) -> Result<usize, TensorError> {
    if columns.is_multiple_of(block_size) {
        return Ok(columns / block_size);
    }
    Err(TensorError::WrongShape(format!(
        "`{name}` has blocks of {block_size}, which do not divide {columns} inputs"
    )))
}

fn take_single_float(table: &mut TensorTable, name: &str) -> Result<StoredTensor, TensorError> {
    let stored = take_float(table, name, None)?;
    if stored.count() != 1 {
        return Err(TensorError::wrong_shape(name, &stored.shape, &[1]));
    }
    Ok(stored)
}
