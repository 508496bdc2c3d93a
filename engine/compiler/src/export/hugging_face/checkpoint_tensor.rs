//! Puts the roles of a model together again into the tensors that its family's checkpoints have.

use std::collections::HashMap;

use enginery_model::{Description, Locate, Result, Role, TensorKind, TensorLocation, stored_shape};

use crate::export::artifact::ExportLayout;
use crate::export::packing::transpose;
use crate::export::scheme::FloatType;
use crate::export::source::ExportWeights;
use crate::export::tensor::{ExportTensor, Shares, Sink};
use crate::shard::TensorShard;

/// One tensor of a checkpoint. It may hold several roles, one after another or with their rows interleaved.
#[derive(Clone)]
pub struct CheckpointTensor {
    /// These are in the order of their first rows.
    pieces: Vec<Piece>,
}

/// A whole role, and its place in its tensor.
#[derive(Clone)]
pub struct Piece {
    pub share: TensorShard,
    pub location: TensorLocation,
}

pub fn checkpoint_tensors(
    artifact: &ExportLayout,
    model: &Description,
    locate: Locate,
) -> Vec<CheckpointTensor> {
    let mut tensors: Vec<CheckpointTensor> = Vec::new();
    let mut index_by_name = HashMap::new();
    for share in artifact.split.ranks().flat_map(|rank| artifact.split.shares(model, rank)) {
        let location = locate(model, share.role);
        let index = *index_by_name.entry(location.tensor.clone()).or_insert(tensors.len());
        if index == tensors.len() {
            tensors.push(CheckpointTensor { pieces: Vec::new() });
        }
        tensors[index].pieces.push(Piece { share, location });
    }
    for tensor in &mut tensors {
        tensor.pieces.sort_by_key(|piece| piece.location.first_row);
    }
    tensors
}

impl Piece {
    /// The location's `factor` stays in the values. It makes up for a runtime that gives the norms of latent attention
    /// the same epsilon as all others, and vLLM is such a runtime.
    fn write_floats(&self, source: &ExportWeights, float: FloatType, sink: Sink) -> Result<()> {
        source.write_floats(&self.share, float.format(), self.location.offset, sink)
    }
}

impl CheckpointTensor {
    /// The first role that it holds.
    pub fn role(&self) -> Role {
        self.pieces[0].share.role
    }

    /// The first role's location, which has the whole tensor's name and shape.
    pub fn location(&self) -> &TensorLocation {
        &self.pieces[0].location
    }

    pub fn module(&self) -> String {
        self.location().tensor.trim_end_matches(".weight").into()
    }

    /// Whether it is the weight of a module that runtimes take for a linear layer.
    pub fn is_linear(&self) -> bool {
        let is_matrix = matches!(self.role().kind(), TensorKind::Matrix | TensorKind::FloatMatrix);
        let is_table = self.role().layer().is_none() && self.role() != Role::Head;
        is_matrix && !is_table && self.location().shape.len() == 2
    }

    /// The runs of its roles' rows, in the order in which the tensor has them.
    pub fn shares(&self) -> Shares {
        let mut shares_by_stored_row = Vec::new();
        for Piece { share, location } in &self.pieces {
            let run_length = location.runs.map_or(share.rows.len(), |runs| runs.length);
            for first in share.rows.clone().step_by(run_length) {
                let run = TensorShard { rows: first..first + run_length, ..share.clone() };
                shares_by_stored_row.push((location.stored_row(first), run));
            }
        }
        shares_by_stored_row.sort_by_key(|(stored_row, _)| *stored_row);
        shares_by_stored_row.into_iter().map(|(_, share)| share).collect()
    }

    pub fn into_floats(self, dtype: FloatType) -> ExportTensor {
        // Biases for choosing experts and rates of decay are small, and differ in digits that 16 bits would lose.
        let is_sensitive = self.role().kind() == TensorKind::Vector && !self.role().is_bias();
        let float = if is_sensitive { FloatType::Float32 } else { dtype };
        let name = self.location().tensor.clone();
        let shape = stored_shape(self.location());
        let fill = move |source: &ExportWeights, sink: Sink| self.write_floats(source, float, sink);
        ExportTensor { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    fn write_floats(&self, source: &ExportWeights, float: FloatType, sink: Sink) -> Result<()> {
        let is_transposed = self.location().transposed;
        // Most tensors are written as they are read, so that even an embedding takes little memory.
        if !is_transposed && self.pieces.iter().all(|piece| piece.location.runs.is_none()) {
            return self.pieces.iter().try_for_each(|piece| piece.write_floats(source, float, sink));
        }
        let read = |piece: &Piece| {
            let mut bytes = Vec::new();
            piece.write_floats(source, float, &mut |band| {
                bytes.extend(band);
                Ok(())
            })?;
            Ok(bytes)
        };
        self.for_each_matrix(read, &mut |matrix| {
            if !is_transposed {
                return sink(matrix);
            }
            let values: Vec<&[u8]> = matrix.chunks(float.format().bytes(1)).collect();
            sink(&transpose(&values, self.pieces[0].share.columns.len()).concat())
        })
    }

    /// Gives `sink` the tensor's bytes, or those of each matrix if it is a stack of experts. `read` returns the bytes of
    /// a role, with the same number for each row.
    pub fn for_each_matrix(&self, read: impl Fn(&Piece) -> Result<Vec<u8>>, sink: Sink) -> Result<()> {
        let rows = match self.location().shape[..] {
            [_, rows, _] => rows,
            _ => self.location().shape[0],
        };
        let is_same_matrix =
            |a: &Piece, b: &Piece| a.location.first_row / rows == b.location.first_row / rows;
        for pieces in self.pieces.chunk_by(is_same_matrix) {
            let mut matrix = Vec::new();
            for piece in pieces {
                let bytes = read(piece)?;
                let row_bytes = bytes.len() / piece.share.rows.len();
                matrix.resize(rows * row_bytes, 0);
                for (row, values) in bytes.chunks(row_bytes).enumerate() {
                    let start = piece.location.stored_row(row) % rows * row_bytes;
                    matrix[start..][..row_bytes].copy_from_slice(values);
                }
            }
            sink(&matrix)?;
        }
        Ok(())
    }
}
