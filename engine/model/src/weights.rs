//! The trait through which the compiler and the reference read a model's weights.

use crate::{Description, Problem, Quantizers, Result, Role, Shape};

/// A model's weights as f32, in the row order of `transformers`.
pub trait Weights: Sync {
    fn description(&self) -> &Description;

    /// The name under which a user finds the role's tensor.
    fn name(&self, role: Role) -> String;

    /// Names the role for a message. For an expert, the text includes the expert's number, since one tensor may hold
    /// all of a layer's experts.
    fn place(&self, role: Role) -> String {
        match role {
            Role::Expert { expert, .. } => format!("expert {expert} in `{}`", self.name(role)),
            _ => format!("`{}`", self.name(role)),
        }
    }

    /// Fills `out` with whole rows, starting at `first_row`.
    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()>;

    fn read_all(&self, role: Role) -> Result<Vec<f32>> {
        let Shape { rows, columns } = self.description().shape(role);
        let mut out = vec![0.0; rows * columns];
        self.read(role, 0, &mut out)?;
        Ok(out)
    }

    /// Like [`Self::read`], for the scale of each block of a role that is stored as integers or as MXFP4.
    fn read_scales(&self, role: Role, _first_row: usize, _out: &mut [f32]) -> Result<()> {
        Err(Problem::malformed(&self.name(role), "it is not stored as integers").into())
    }

    /// How the checkpoint quantizes activations, if it does.
    fn quantizers(&self) -> Option<&Quantizers> {
        None
    }
}
