//! Along which axis the tensor ranks divide a layer's matrices.

use enginery_model::Part;

#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    /// Each rank computes some of the outputs, from the whole input.
    Rows,
    /// Each rank has some of the inputs, and the ranks' outputs are added.
    Columns,
}

/// Returns `None` for a tensor that every rank has whole, or that is too small to matter.
pub fn cut_of(part: Part) -> Option<Cut> {
    use Part::*;
    match part {
        Query | Key | Value | QueryUp | KeyUp | ValueUp => Some(Cut::Rows),
        Gate | Up | SharedGate | SharedUp => Some(Cut::Rows),
        DeltaQuery | DeltaKey | DeltaValue | AttentionGate | StateInput => Some(Cut::Rows),
        ShortConvInputGate | ShortConvOutputGate | ShortConvValues => Some(Cut::Rows),
        Output | Down | SharedDown | StateOutput | ShortConvOutput => Some(Cut::Columns),
        _ => None,
    }
}
