//! What an op is given, with the steps that most ops take.

use enginery_model::{Description, Part, Result, Role};

use crate::matrix::Matrix;
use crate::reference::Reference;
use crate::token_rows::TokenRows;

#[derive(Clone, Copy)]
pub struct OpInput<'a> {
    pub reference: &'a Reference<'a>,
    pub layer: usize,
    /// The block's input, after its norm.
    pub x: &'a Matrix,
    pub windows: &'a [&'a [u32]],
}

impl<'a> OpInput<'a> {
    pub fn model(&self) -> &'a Description {
        self.reference.weights.description()
    }

    pub fn role(&self, part: Part) -> Role {
        Role::Weight { layer: self.layer, part }
    }

    pub fn token_rows(&self) -> TokenRows {
        TokenRows::new(self.reference, self.windows)
    }

    /// Multiplies by one of the layer's matrices, and adds its bias.
    pub fn linear(&self, x: &Matrix, part: Part) -> Result<Matrix> {
        self.reference.linear(x, self.role(part), None)
    }

    pub fn norm(&self, x: Matrix, part: Part) -> Result<Matrix> {
        self.reference.norm(x, self.role(part))
    }

    /// The gradient of the input `x` of one of the layer's norms, from that of its output.
    pub fn norm_backward(&self, x: &Matrix, part: Part, gradient: Matrix) -> Result<Matrix> {
        self.reference.norm_backward(x, self.role(part), gradient)
    }

    /// Reads all of one of the layer's small tensors.
    pub fn read(&self, part: Part) -> Result<Vec<f32>> {
        self.reference.weights.read_all(self.role(part))
    }
}
