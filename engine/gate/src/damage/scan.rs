//! One pass over a tensor's bytes and values, which collects the signs of damage.

use std::ops::Range;

use enginery_model::Result;
use enginery_runtime::ggml::Gguf;
use rayon::prelude::*;

use crate::statistics::{all_finite, max_abs};

/// This many equal bytes cover a whole block of any type, with its scale. Trained weights never give such a run,
/// except of zeros.
const MIN_RUN_BYTES: usize = 256;
/// A run of zeros that covers this many bytes of a row is too long to be chance, and counts as a hole in the row.
const MIN_HOLE_BYTES: usize = 32;
/// A neighbour's own run of zeros may start or end a few bytes apart, since a weight's bytes can be zero too.
const HOLE_MARGIN_BYTES: usize = MIN_HOLE_BYTES / 4;
/// A row whose weights are all smaller than this is dead.
const MIN_LIVE_WEIGHT: f32 = 1e-4;
const WEIGHTS_PER_TASK: usize = 1 << 16;
/// A row is compared with its neighbours, so a task needs several.
const MIN_ROWS_PER_TASK: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowKind {
    Zero,
    /// Its weights are so small that rounding may have made zeros of any part of it.
    NearZero,
    /// Most of its weights are zeros, so a long run of them means nothing.
    Sparse,
    Dense,
}

impl RowKind {
    /// Classifies a row. `hole_share` is the share of it that is known to be zeros, and is left out.
    fn classify(values: &[f32], hole_share: f64) -> Self {
        let nonzero = values.iter().filter(|value| **value != 0.0).count();
        if nonzero == 0 {
            Self::Zero
        } else if max_abs(values) < MIN_LIVE_WEIGHT {
            Self::NearZero
        } else if (nonzero as f64) < 0.5 * (1.0 - hole_share) * values.len() as f64 {
            Self::Sparse
        } else {
            Self::Dense
        }
    }

    pub fn is_dead(self) -> bool {
        matches!(self, Self::Zero | Self::NearZero)
    }
}

#[derive(Default)]
pub struct TensorScan {
    pub rows: Vec<RowKind>,
    pub has_non_finite: bool,
    /// A byte other than zero that fills a long run.
    pub fill_byte: Option<u8>,
    /// A row in which a long run of zeros starts or ends, although the rows beside it have weights there.
    pub torn_row: Option<usize>,
}

impl TensorScan {
    /// Scans a tensor, with a parallel task for each group of rows.
    pub fn read(file: &Gguf, name: &str, columns: usize) -> Result<Self> {
        let tensor = file.tensor(name)?;
        let rows = tensor.weights / columns;
        let rows_per_task = WEIGHTS_PER_TASK.div_ceil(columns).max(MIN_ROWS_PER_TASK);
        let task_count = (rows / rows_per_task).max(1);
        let run_task = |task: usize| -> Result<Self> {
            let first_row = task * rows_per_task;
            // The last task also takes the remainder, so that none has too few rows.
            let row_count = if task + 1 == task_count { rows - first_row } else { rows_per_task };
            let bytes = file.read_bytes(name, first_row * columns, row_count * columns)?;
            let mut values = vec![0.0; row_count * columns];
            tensor.storage.decode(&bytes, &mut values);
            let scan = Self::scan_rows(&bytes, &values, columns);
            Ok(Self { torn_row: scan.torn_row.map(|row| first_row + row), ..scan })
        };
        let parts: Vec<Self> = (0..task_count).into_par_iter().map(run_task).collect::<Result<_>>()?;

        let mut scan = Self::default();
        for part in parts {
            scan.rows.extend(part.rows);
            scan.has_non_finite |= part.has_non_finite;
            scan.fill_byte = scan.fill_byte.or(part.fill_byte);
            scan.torn_row = scan.torn_row.or(part.torn_row);
        }
        Ok(scan)
    }

    /// Scans whole rows, which are given both as stored and as decoded.
    fn scan_rows(bytes: &[u8], values: &[f32], columns: usize) -> Self {
        let kinds: Vec<RowKind> = values.chunks(columns).map(|row| RowKind::classify(row, 0.0)).collect();
        let rows = Rows { bytes, values, kinds: &kinds, columns, row_bytes: bytes.len() / kinds.len() };
        let mut fill_byte = None;
        let mut torn_row = None;
        for run in constant_runs(bytes) {
            if bytes[run.start] != 0 {
                fill_byte = Some(bytes[run.start]);
            } else if torn_row.is_none() {
                torn_row = rows.find_torn_row(&run);
            }
        }
        Self { rows: kinds, has_non_finite: !all_finite(values), fill_byte, torn_row }
    }
}

/// The rows of one task.
struct Rows<'a> {
    bytes: &'a [u8],
    values: &'a [f32],
    kinds: &'a [RowKind],
    columns: usize,
    row_bytes: usize,
}

impl Rows<'_> {
    /// Returns the first or the last row of a run of zero bytes, if the run tears it.
    fn find_torn_row(&self, zero_bytes: &Range<usize>) -> Option<usize> {
        let first_row = zero_bytes.start / self.row_bytes;
        let last_row = (zero_bytes.end - 1) / self.row_bytes;
        [first_row, last_row].into_iter().find(|&row| self.is_torn(row, zero_bytes))
    }

    /// A row is torn if the run leaves a hole in it, the rest of it is dense, and its neighbours have no such hole.
    fn is_torn(&self, row: usize, zero_bytes: &Range<usize>) -> bool {
        let row_start = row * self.row_bytes;
        let hole_start = zero_bytes.start.max(row_start) - row_start;
        let hole_end = zero_bytes.end.min(row_start + self.row_bytes) - row_start;
        let hole = hole_start..hole_end;

        let values = &self.values[row * self.columns..][..self.columns];
        let hole_share = hole.len() as f64 / self.row_bytes as f64;
        hole.len() >= MIN_HOLE_BYTES
            && RowKind::classify(values, hole_share) == RowKind::Dense
            && self.neighbours_have_weights(row, hole)
    }

    /// Whether the nearest live rows have weights where this row has its hole. Padding and pruning zero whole
    /// columns, so with those the neighbours have the hole too.
    fn neighbours_have_weights(&self, row: usize, hole: Range<usize>) -> bool {
        // A vector has no neighbours that could excuse a hole.
        if self.kinds.len() == 1 {
            return true;
        }
        let above = (0..row).rev().find(|&index| !self.kinds[index].is_dead());
        let below = (row + 1..self.kinds.len()).find(|&index| !self.kinds[index].is_dead());
        if above.is_none() && below.is_none() {
            return false;
        }
        let inner_hole = hole.start + HOLE_MARGIN_BYTES..hole.end - HOLE_MARGIN_BYTES;
        [above, below].into_iter().flatten().all(|neighbour| {
            let neighbour_bytes = &self.bytes[neighbour * self.row_bytes..];
            neighbour_bytes[inner_hole.clone()].iter().any(|byte| *byte != 0)
        })
    }
}

/// Finds the runs of at least [`MIN_RUN_BYTES`] equal bytes.
fn constant_runs(bytes: &[u8]) -> Vec<Range<usize>> {
    // Every such run holds a whole aligned chunk of half that length, so the search starts only from those.
    const CHUNK_BYTES: usize = MIN_RUN_BYTES / 2;
    let (chunks, _) = bytes.as_chunks::<CHUNK_BYTES>();
    let mut runs = Vec::new();
    let mut run_end = 0;
    for (index, chunk) in chunks.iter().enumerate() {
        let offset = index * CHUNK_BYTES;
        let is_same = |byte: &&u8| **byte == chunk[0];
        if offset < run_end || chunk.iter().any(|byte| *byte != chunk[0]) {
            continue;
        }
        let run_start = offset - bytes[..offset].iter().rev().take_while(is_same).count();
        run_end = offset + bytes[offset..].iter().take_while(is_same).count();
        if run_end - run_start >= MIN_RUN_BYTES {
            runs.push(run_start..run_end);
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortest_run_is_found_at_every_alignment() {
        for start in 0..MIN_RUN_BYTES {
            let mut bytes: Vec<u8> = (0..1024).map(|index| 1 + (index % 200) as u8).collect();
            let run = start..start + MIN_RUN_BYTES;
            bytes[start..run.end - 1].fill(0);
            assert!(constant_runs(&bytes).is_empty());
            bytes[run.clone()].fill(0);
            assert_eq!(constant_runs(&bytes), [run]);
        }
    }

    #[test]
    fn a_hole_in_one_row_is_a_tear_but_one_in_every_row_is_not() {
        const COLUMNS: usize = 256;
        let find_torn_row = |rows_with_hole: Range<usize>| {
            let mut values: Vec<f32> = (0..4 * COLUMNS).map(|index| 0.1 + index as f32).collect();
            for row in rows_with_hole {
                values[row * COLUMNS..][100..200].fill(0.0);
            }
            TensorScan::scan_rows(bytemuck::cast_slice(&values), &values, COLUMNS).torn_row
        };
        assert_eq!(find_torn_row(2..3), Some(2));
        assert_eq!(find_torn_row(0..4), None);
    }
}
