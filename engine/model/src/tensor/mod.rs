//! Tensors that are read a few rows at a time as f32, however the checkpoint stores them.

mod fp4;
mod interface;
mod packed;
mod quantized;
mod storage;
mod stored;
mod transposed;
mod views;

pub use fp4::{Fp4Kind, Fp4Tensor, GlobalScale, NVFP4_BLOCK};
pub use interface::{LoraUpdate, Plane, SharedTensor, Tensor};
pub use packed::{PackedAcrossRows, PackedAlongRows};
pub use quantized::{ColumnGroups, QuantizedTensor};
pub use storage::{BLOCK, Storage};
pub use stored::{Shard, StoredTensor, TensorTable, rows_and_columns};
pub use views::{ColumnConcat, RowConcat, RowRun, RowSelection};
