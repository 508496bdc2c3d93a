//! Finds runs of zero rows, and decides which of them neither chance nor padding explains.

use std::ops::Range;

use enginery_model::header::gguf::GgufTensorInfo;

use super::scan::RowKind;
use super::tensors::{is_vocabulary, rows_per_matrix};
use crate::engine_file::EngineFile;

/// A run is damage if the matrix's other dead rows would line up like that with less than this probability.
const MAX_CHANCE: f64 = 1e-9;
/// A vocabulary has stretches of tokens that no text holds, such as the bytes that UTF-8 never uses. So a run must
/// cover this many ordinary tokens to be damage.
const MIN_ZERO_TOKENS: usize = 64;
/// A run at the end of a vocabulary is padding if it covers fewer ordinary tokens than the vocabulary's size divided by
/// this number.
const PADDING_DIVISOR: usize = 16;
/// GGUF's type of a token that is neither special nor unused.
const NORMAL_TOKEN_TYPE: i32 = 1;

/// Two or more consecutive rows that hold only zeros.
pub struct ZeroRun<'a> {
    pub tensor: &'a GgufTensorInfo,
    pub rows: Range<usize>,
    /// Whether it is too long to be dead neurons or unused tokens that happen to be neighbours.
    is_improbable: bool,
}

impl ZeroRun<'_> {
    /// Whether both runs may have one cause. Padding and pruning take the same number of rows, or the same experts,
    /// from two matrices of a layer.
    fn mirrors(&self, other: &Self) -> bool {
        let experts = self.whole_experts();
        self.rows.len() == other.rows.len() || (experts.is_some() && experts == other.whole_experts())
    }

    /// Returns the experts that the run covers, unless it starts or ends inside one.
    fn whole_experts(&self) -> Option<Range<usize>> {
        let expert_rows = rows_per_matrix(self.tensor);
        if self.rows.start.is_multiple_of(expert_rows) && self.rows.end.is_multiple_of(expert_rows) {
            Some(self.rows.start / expert_rows..self.rows.end / expert_rows)
        } else {
            None
        }
    }
}

/// Returns those of a layer's runs that are improbable, and that no other run of the layer mirrors.
pub fn unexplained_runs<'r, 'a>(runs: &'r [ZeroRun<'a>]) -> Vec<&'r ZeroRun<'a>> {
    let is_mirrored =
        |index: usize| (0..runs.len()).any(|other| other != index && runs[index].mirrors(&runs[other]));
    let indices = (0..runs.len()).filter(|&index| runs[index].is_improbable && !is_mirrored(index));
    indices.map(|index| &runs[index]).collect()
}

pub fn find_zero_runs<'a>(
    file: &EngineFile,
    tensor: &'a GgufTensorInfo,
    rows: &[RowKind],
) -> Vec<ZeroRun<'a>> {
    let matrix_rows = rows_per_matrix(tensor);
    let dead_rows_by_matrix: Vec<usize> =
        rows.chunks(matrix_rows).map(|matrix| matrix.iter().filter(|row| row.is_dead()).count()).collect();

    let mut runs = Vec::new();
    let mut end = 0;
    for equal_rows in rows.chunk_by(|a, b| a == b) {
        let start = end;
        let length = equal_rows.len();
        end += length;
        if equal_rows[0] != RowKind::Zero || length == 1 {
            continue;
        }
        // Laplace's rule of succession estimates how likely a row is to be dead, from the rest of the matrix in
        // which the run starts.
        let rows_in_matrix = length.min(matrix_rows - start % matrix_rows);
        let other_dead_rows = dead_rows_by_matrix[start / matrix_rows] - rows_in_matrix;
        let other_rows = matrix_rows - rows_in_matrix;
        let dead_probability = (other_dead_rows + 1) as f64 / (other_rows + 2) as f64;
        let chance = rows.len() as f64 * dead_probability.powf(length as f64);

        let mut is_improbable = chance < MAX_CHANCE;
        if is_vocabulary(tensor) {
            let normal_tokens = count_normal_tokens(file, start..end);
            let is_padding = end == rows.len() && normal_tokens < rows.len() / PADDING_DIVISOR;
            is_improbable &= normal_tokens >= MIN_ZERO_TOKENS && !is_padding;
        }
        runs.push(ZeroRun { tensor, rows: start..end, is_improbable });
    }
    runs
}

/// Counts the tokens that are ordinary pieces of text. If the GGUF gives no types, all count.
fn count_normal_tokens(file: &EngineFile, tokens: Range<usize>) -> usize {
    let Some(types) = token_types(file) else { return tokens.len() };
    let types_in_range = types.iter().skip(tokens.start).take(tokens.len());
    types_in_range.filter(|bytes| i32::from_le_bytes(**bytes) == NORMAL_TOKEN_TYPE).count()
}

/// Returns each token's type, as the bytes of an `i32`.
fn token_types(file: &EngineFile) -> Option<&[[u8; 4]]> {
    let key = file.header.keys.iter().find(|key| key.name == "tokenizer.ggml.token_type")?;
    // The key's bytes end with the list.
    let list_start = key.bytes.len().checked_sub(size_of::<i32>() * file.summary.vocabulary)?;
    let (types, _) = key.bytes[list_start..].as_chunks();
    Some(types)
}
