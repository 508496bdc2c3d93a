//! Compares a suspect tensor of a ready GGUF with the model that the GGUF was made from.

use enginery_model::{Result, Role, Shape, Weights};

use crate::weights::gguf::GgufWeights;

/// A row's squared error may be this share of its squared length. For a blank row the share is 1, and for an unrelated
/// row it is higher.
const MAX_SQUARED_ERROR: f32 = 0.8;
/// Each weight may add this much squared error, so that a row of nearly zeros may be rounded to zeros.
const NEGLIGIBLE_SQUARED_ERROR: f32 = 1e-8;

/// The weights of a ready GGUF, and those of the model that it was made from.
#[derive(Clone, Copy)]
pub struct OriginalModel<'a> {
    pub gguf: &'a GgufWeights<'a>,
    pub weights: &'a dyn Weights,
}

impl OriginalModel<'_> {
    /// Whether the original has this tensor, and each of the GGUF's rows is nearer to it than a blank or unrelated
    /// row would be.
    pub fn has_same_tensor(&self, tensor: &str) -> Result<bool> {
        let model = self.weights.description();
        let roles: Vec<Role> = model.roles().filter(|&role| self.gguf.name(role) == tensor).collect();
        for &role in &roles {
            if !self.has_same_rows(role)? {
                return Ok(false);
            }
        }
        Ok(!roles.is_empty())
    }

    fn has_same_rows(&self, role: Role) -> Result<bool> {
        let Shape { rows, columns } = self.weights.description().shape(role);
        let mut actual = vec![0.0f32; columns];
        let mut expected = vec![0.0f32; columns];
        for row in 0..rows {
            self.gguf.read(role, row, &mut actual)?;
            self.weights.read(role, row, &mut expected)?;
            let squared_error: f32 = actual.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let squared_length: f32 = expected.iter().map(|value| value * value).sum();
            if squared_error > MAX_SQUARED_ERROR * squared_length + NEGLIGIBLE_SQUARED_ERROR * columns as f32
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
