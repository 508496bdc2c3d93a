//! The checkpoint's prediction layer, which drafts the token after the next.

use enginery_model::{Part, Result, Role};

use crate::matrix::Matrix;
use crate::reference::Reference;
use crate::stream::Stream;

impl Reference<'_> {
    /// The input of the head for each token of a text but the last. Row `i` comes from the final hidden state at token
    /// `i` and from token `i + 1`, and predicts token `i + 2`. `states` are the text's [`Self::states`].
    ///
    /// The model must have a prediction layer, and the text at least two tokens.
    pub fn prediction_states(&self, ids: &[u32], states: &[f32]) -> Result<Vec<f32>> {
        let model = self.weights.description();
        let layer = model.layers.len();
        let role = |part| Role::Weight { layer, part };
        let next_ids = [&ids[1..]];

        let embedded = self.norm(self.embed(&next_ids)?, role(Part::PredictionEmbeddingNorm))?;
        let states = Matrix { values: states[..embedded.values.len()].to_vec(), columns: model.hidden };
        let states = self.norm(states, role(Part::PredictionStateNorm))?;
        let halves = (0..states.rows()).flat_map(|token| [embedded.row(token), states.row(token)]);
        let joined = Matrix::from_rows(2 * model.hidden, halves);

        let mut stream = Stream::new(self.linear(&joined, role(Part::PredictionInput), None)?);
        for block in model.blocks_of_layer(layer) {
            stream = self.block(block, stream, &next_ids)?;
        }
        Ok(self.norm(stream.hidden, role(Part::PredictionNorm))?.values)
    }
}
