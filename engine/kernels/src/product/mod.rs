//! Products of a matrix, or of a stack of experts, with the activations of tokens.

mod activations;
mod floats;
mod format;
mod layout;
mod panel;
mod quantized;
mod small_blocks;
mod super_blocks;
#[cfg(test)]
mod tests;
mod types;

pub use self::layout::Layout;
use self::panel::{PanelProduct, Token};
pub use self::types::Kernel;
use crate::threads::{Division, Thread, share, with_scratch};

/// Up to this many inputs, each thread rounds them all for itself, which is quicker than a barrier.
const MAX_PRIVATE_INPUTS: usize = 2;
/// A thread takes so many bytes of weights at a time if there are few tokens, so that it reads them in a long stream.
const STREAMED_BYTES: usize = 256 << 10;

pub struct Product<'a> {
    pub kernel: Kernel,
    /// The packed matrices, one after the other.
    pub weights: *const u8,
    pub rows: usize,
    pub columns: usize,
    /// Each has `columns` activations.
    pub inputs: &'a [*const f32],
    /// These are sorted by their matrix.
    pub uses: &'a [Use],
    /// The threads share this memory, which has two bytes for each activation. Rounded ones take less.
    pub shared: *mut u8,
}

/// One matrix times one input.
#[derive(Clone, Copy)]
pub struct Use {
    pub matrix: usize,
    pub input: usize,
    /// There is room here for `rows` results.
    pub output: *mut f32,
}

impl Product<'_> {
    /// Does this thread's share.
    pub unsafe fn compute(&self, thread: &dyn Thread) {
        let rounded_bytes = self.kernel.rounded_bytes(self.columns);
        let is_private = self.inputs.len() <= MAX_PRIVATE_INPUTS;
        let sizes = [self.kernel.expanded_panel_bytes(self.columns), MAX_PRIVATE_INPUTS * rounded_bytes];
        with_scratch(sizes, |[expanded, private]| {
            let rounded = if is_private { private } else { self.shared };
            let mut inputs: Vec<*const u8> = self.inputs.iter().map(|input| input.cast()).collect();
            if let Some(round) = self.kernel.round {
                let round_input = |index: usize| {
                    round(self.inputs[index], self.columns, rounded.add(index * rounded_bytes))
                };
                if is_private {
                    (0..inputs.len()).for_each(round_input);
                } else {
                    share(thread, inputs.len(), Division::Fixed, round_input);
                }
                for (index, input) in inputs.iter_mut().enumerate() {
                    *input = rounded.add(index * rounded_bytes);
                }
            }
            // The barrier of `OnDemand` is also what makes the other threads' rounding visible.
            self.multiply(
                thread,
                &inputs,
                if is_private { Division::Fixed } else { Division::OnDemand },
                expanded,
            );
        });
    }

    unsafe fn multiply(
        &self,
        thread: &dyn Thread,
        inputs: &[*const u8],
        division: Division,
        scratch: *mut u8,
    ) {
        let tokens: Vec<Token> =
            self.uses.iter().map(|each| Token { input: inputs[each.input], output: each.output }).collect();
        let mut matrices = Vec::new();
        let mut rest = &tokens[..];
        for uses in self.uses.chunk_by(|a, b| a.matrix == b.matrix) {
            matrices.push((uses[0].matrix, rest.split_off(..uses.len()).expect("each use has a token")));
        }

        let layout = self.kernel.layout(self.columns);
        let panels_per_matrix = self.rows.div_ceil(layout.panel_rows);
        let panel_count = matrices.len() * panels_per_matrix;
        let run = match division {
            Division::Fixed => 1,
            // Several runs for each thread are needed to even out the load.
            Division::OnDemand => {
                (STREAMED_BYTES / layout.panel_bytes()).min(panel_count / (16 * thread.count())).max(1)
            }
        };
        share(thread, panel_count.div_ceil(run), division, |item| {
            for index in item * run..panel_count.min((item + 1) * run) {
                let (matrix, tokens) = matrices[index / panels_per_matrix];
                let panel = index % panels_per_matrix;
                let first_row = panel * layout.panel_rows;
                (self.kernel.multiply)(&PanelProduct {
                    weights: self.weights.add((matrix * panels_per_matrix + panel) * layout.panel_bytes()),
                    columns: self.columns,
                    first_row,
                    row_count: layout.panel_rows.min(self.rows - first_row),
                    tokens,
                    scratch,
                });
            }
        });
    }
}
