//! One pass over a tensor's bytes and values.

use std::ops::Range;

use enginery_model::Result;
use enginery_runtime::ggml::Gguf;
use rayon::prelude::*;

/// So many equal bytes cover a whole block of any type, with its scale. Trained weights never give that, but for zeros.
const MIN_RUN_BYTES: usize = 256;
/// So many zero bytes at a row's edge are no chance.
const MIN_TORN_BYTES: usize = 32;
/// A row with no larger weight is dead. Rounding may have made zeros of any part of it.
const FAINT: f32 = 1e-4;
const TASK_WEIGHTS: usize = 1 << 16;
/// A row is judged by its neighbours, so a task needs some.
const MIN_TASK_ROWS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Row {
    Zero,
    Faint,
    /// Most of its weights are zeros, so a long run of them means nothing.
    Sparse,
    Dense,
}

#[derive(Default)]
pub struct Scan {
    pub rows: Vec<Row>,
    pub has_nan: bool,
    /// A byte other than zero that fills a long run.
    pub fill: Option<u8>,
    /// A row that a long run of zeros starts or ends in, where the rows beside it have weights.
    pub torn_row: Option<usize>,
}

impl Scan {
    pub fn of(file: &Gguf, name: &str, columns: usize) -> Result<Self> {
        let tensor = file.tensor(name)?;
        let rows = tensor.weights / columns;
        let step = TASK_WEIGHTS.div_ceil(columns).max(MIN_TASK_ROWS);
        let tasks = (rows / step).max(1);
        let scans = (0..tasks).into_par_iter().map(|task| -> Result<Self> {
            let first = task * step;
            let count = if task + 1 == tasks { rows - first } else { step };
            let bytes = file.read_bytes(name, first * columns, count * columns)?;
            let mut values = vec![0.0; count * columns];
            tensor.storage.decode(&bytes, &mut values);
            let scan = Self::of_rows(&bytes, &values, columns);
            Ok(Self { torn_row: scan.torn_row.map(|row| first + row), ..scan })
        });
        let mut whole = Self::default();
        for scan in scans.collect::<Result<Vec<_>>>()? {
            whole.rows.extend(scan.rows);
            whole.has_nan |= scan.has_nan;
            whole.fill = whole.fill.or(scan.fill);
            whole.torn_row = whole.torn_row.or(scan.torn_row);
        }
        Ok(whole)
    }

    fn of_rows(bytes: &[u8], values: &[f32], columns: usize) -> Self {
        let rows: Vec<Row> = values.chunks(columns).map(kind_of_row).collect();
        let has_nan = !values.iter().all(|value| value.is_finite());
        let mut scan = Self { rows, has_nan, ..Self::default() };
        let row_bytes = bytes.len() / scan.rows.len();
        for run in constant_runs(bytes) {
            if bytes[run.start] != 0 {
                scan.fill = Some(bytes[run.start]);
                continue;
            }
            let edges = [run.start / row_bytes, (run.end - 1) / row_bytes];
            let torn = edges.into_iter().find(|row| {
                let start = row * row_bytes;
                let hole = run.start.max(start) - start..run.end.min(start + row_bytes) - start;
                let rest =
                    kind_of_rest(&values[row * columns..][..columns], hole.len() as f64 / row_bytes as f64);
                hole.len() >= MIN_TORN_BYTES && rest == Row::Dense && scan.is_alone(bytes, *row, hole)
            });
            scan.torn_row = scan.torn_row.or(torn);
        }
        scan
    }

    /// Whether the nearest living rows have weights where this one has a hole. Padding and pruning zero whole columns.
    fn is_alone(&self, bytes: &[u8], row: usize, hole: Range<usize>) -> bool {
        let row_bytes = bytes.len() / self.rows.len();
        let is_alive = |other: &usize| matches!(self.rows[*other], Row::Sparse | Row::Dense);
        let neighbours = [(0..row).rev().find(is_alive), (row + 1..self.rows.len()).find(is_alive)];
        // A neighbour's run may start a few bytes later, since a weight's own bytes can be zero.
        let inner = hole.start + MIN_TORN_BYTES / 4..hole.end - MIN_TORN_BYTES / 4;
        let has_weights =
            |other: usize| bytes[other * row_bytes..][inner.clone()].iter().any(|byte| *byte != 0);
        let is_vector = self.rows.len() == 1;
        (is_vector || neighbours != [None; 2]) && neighbours.into_iter().flatten().all(has_weights)
    }
}

fn kind_of_row(values: &[f32]) -> Row {
    kind_of_rest(values, 0.0)
}

/// Leaves out a share of the row that is known to be zeros.
fn kind_of_rest(values: &[f32], hole_share: f64) -> Row {
    let peak = values.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()));
    let nonzero = values.iter().filter(|value| **value != 0.0).count();
    if nonzero == 0 {
        Row::Zero
    } else if peak < FAINT {
        Row::Faint
    } else if (nonzero as f64) < 0.5 * (1.0 - hole_share) * values.len() as f64 {
        Row::Sparse
    } else {
        Row::Dense
    }
}

/// Every long run of one byte holds a whole aligned piece of half its length, so only those are looked at.
fn constant_runs(bytes: &[u8]) -> Vec<Range<usize>> {
    const PIECE: usize = MIN_RUN_BYTES / 2;
    let mut runs: Vec<Range<usize>> = Vec::new();
    let mut seen = 0;
    for (index, piece) in bytes.as_chunks::<PIECE>().0.iter().enumerate() {
        let at = index * PIECE;
        if at < seen || piece.iter().any(|byte| *byte != piece[0]) {
            continue;
        }
        let start = at - bytes[..at].iter().rev().take_while(|byte| **byte == piece[0]).count();
        seen = at + bytes[at..].iter().take_while(|byte| **byte == piece[0]).count();
        if seen - start >= MIN_RUN_BYTES {
            runs.push(start..seen);
        }
    }
    runs
}
