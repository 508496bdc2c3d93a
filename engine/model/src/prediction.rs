//! A prediction layer: one more layer after the model's last, which drafts the token after the next for speculation.
//!
//! It reads a projection of the next token's embedding and the model's final hidden state, and it shares the model's
//! embedding and head. Its number is that of the layer after the last.

use crate::op::TensorSpec;
use crate::{Description, Layer, Part, Role};

impl Description {
    /// A layer by its number, which may be that of the prediction layer.
    pub fn layer(&self, layer: usize) -> &Layer {
        self.find_layer(layer).expect("the model has this layer")
    }

    pub(crate) fn find_layer(&self, layer: usize) -> Option<&Layer> {
        if layer == self.layers.len() { self.prediction_layer.as_ref() } else { self.layers.get(layer) }
    }

    pub fn is_in_prediction_layer(&self, role: Role) -> bool {
        role.layer() == Some(self.layers.len())
    }

    /// The tensors that the prediction layer has outside its blocks.
    pub(crate) fn prediction_tensors(&self) -> Vec<TensorSpec> {
        vec![
            TensorSpec::vector(Part::PredictionEmbeddingNorm, self.hidden),
            TensorSpec::vector(Part::PredictionStateNorm, self.hidden),
            TensorSpec::matrix(Part::PredictionInput, self.hidden, 2 * self.hidden),
            TensorSpec::vector(Part::PredictionNorm, self.hidden),
        ]
    }

    /// All roles of the prediction layer but its biases.
    pub(crate) fn prediction_weights(&self) -> Vec<Role> {
        if self.prediction_layer.is_none() {
            return Vec::new();
        }
        let layer = self.layers.len();
        let outside_blocks = self.prediction_tensors().into_iter().flat_map(|tensor| tensor.roles(layer));
        outside_blocks.chain(self.layer_weights(layer)).collect()
    }
}
