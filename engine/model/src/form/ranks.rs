//! Joins the shards of a checkpoint that was saved with tensor parallelism.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::TensorError;
use crate::Shape;
use crate::tensor::{ColumnConcat, RowConcat, SharedTensor, rows_and_columns};

/// One rank's part of a tensor.
pub struct RankShard {
    pub tensor: SharedTensor,
    pub shape: Vec<usize>,
}

/// Makes a tensor of `shape` from equal shards, by rows or by columns. If each rank has all of it, the first is used.
pub fn join_shards(name: &str, shards: Vec<RankShard>, shape: &[usize]) -> Result<SharedTensor, TensorError> {
    let (mut parts, shapes): (Vec<_>, BTreeSet<_>) =
        shards.into_iter().map(|shard| (shard.tensor, shard.shape)).unzip();
    if shapes.len() > 1 {
        return Err(TensorError::WrongShape(format!("the shards of `{name}` are {shapes:?}")));
    }
    let count = parts.len();
    let expected = rows_and_columns(shape);
    let Shape { rows, columns } = shapes.first().map_or(Shape::default(), |shape| rows_and_columns(shape));
    if expected == (Shape { rows, columns }) {
        Ok(parts.swap_remove(0))
    } else if expected == (Shape { rows: count * rows, columns }) {
        Ok(Arc::new(RowConcat { parts, rows_per_part: rows, columns }))
    } else if expected == (Shape { rows, columns: count * columns }) {
        Ok(Arc::new(ColumnConcat { parts, columns_per_part: columns }))
    } else {
        Err(TensorError::WrongShape(format!("`{name}` is {count} times [{rows}, {columns}], not {shape:?}")))
    }
}
