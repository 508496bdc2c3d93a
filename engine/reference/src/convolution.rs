//! What the ops that carry a state from token to token share.

use std::ops::Range;

use crate::matrix::Matrix;
use crate::reference::Reference;

impl Reference<'_> {
    /// The ranges of rows that lie at consecutive positions of one window. A state starts afresh with each, because the
    /// token after a gap is read as the start of a text.
    pub fn runs(&self, windows: &[&[u32]]) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        let mut first_row = 0;
        for ids in windows {
            let positions = self.row_positions(ids.len());
            for run in positions.chunk_by(|a, b| a + 1 == *b) {
                runs.push(first_row..first_row + run.len());
                first_row += run.len();
            }
        }
        runs
    }
}

/// Convolves each column of `x` over the tokens of its run. The kernel has a row for each column, whose last tap is for
/// the token itself and whose earlier taps are for the tokens before it.
pub fn causal_convolution(x: &Matrix, kernel: &Matrix, runs: &[Range<usize>]) -> Matrix {
    let taps = kernel.transposed();
    Matrix::zeros(x.rows(), x.columns).map_rows(|token, sums| {
        let earlier_tokens = (run_of(token, runs).start..=token).rev();
        add_taps(sums, x, &taps, earlier_tokens);
    })
}

/// The gradient of [`causal_convolution`]'s `x`, from that of its result.
pub fn causal_convolution_backward(gradient: &Matrix, kernel: &Matrix, runs: &[Range<usize>]) -> Matrix {
    let taps = kernel.transposed();
    Matrix::zeros(gradient.rows(), gradient.columns).map_rows(|token, sums| {
        let later_tokens = token..run_of(token, runs).end;
        add_taps(sums, gradient, &taps, later_tokens);
    })
}

fn run_of(token: usize, runs: &[Range<usize>]) -> &Range<usize> {
    &runs[runs.partition_point(|run| run.end <= token)]
}

/// Adds the first token's row times the last tap, the next token's row times the tap before that, and so on.
fn add_taps(sums: &mut [f32], x: &Matrix, taps: &Matrix, tokens: impl Iterator<Item = usize>) {
    for (tap, token) in (0..taps.rows()).rev().zip(tokens) {
        for ((sum, value), weight) in sums.iter_mut().zip(x.row(token)).zip(taps.row(tap)) {
            *sum += value * weight;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn column(values: &[f32]) -> Matrix {
        Matrix { values: values.to_vec(), columns: 1 }
    }

    #[test]
    fn a_convolution_and_its_gradient_stay_within_a_run() {
        let kernel = Matrix { values: vec![100.0, 10.0, 1.0], columns: 3 };
        let x = column(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        let runs = [0..4, 4..6];
        assert_eq!(causal_convolution(&x, &kernel, &runs).values, [1.0, 12.0, 123.0, 234.0, 5.0, 56.0]);
        let gradient = causal_convolution_backward(&x, &kernel, &runs);
        assert_eq!(gradient.values, [321.0, 432.0, 43.0, 4.0, 65.0, 6.0]);
    }
}
