//! The forward pass, from token ids to hidden states and logits.

use enginery_model::text::ROBERTA_PADDING;
use enginery_model::{BlockId, Embedding, Part, Problem, Result, Role};

use crate::matrix::{Matrix, add_into};
use crate::op;
use crate::op_input::OpInput;
use crate::reference::{Reference, soft_cap};
use crate::stream::Stream;

impl Reference<'_> {
    /// The final hidden states of each window: `tokens × hidden` values. `progress` gets the number of finished layers.
    pub fn states(&self, windows: &[&[u32]], progress: &mut dyn FnMut(usize)) -> Result<Vec<Vec<f32>>> {
        let model = self.weights.description();
        let mut stream = Stream::new(self.embed(windows)?);
        for layer in 0..model.layers.len() {
            for block in model.blocks_of_layer(layer) {
                stream = self.block(block, stream, windows)?;
            }
            progress(layer + 1);
        }
        let mut values = self.final_norm(stream.hidden)?.values.into_iter();
        let mut states = Vec::new();
        for ids in windows {
            let token_values = values.by_ref().skip(model.soft_prompt * model.hidden);
            states.push(token_values.take(ids.len() * model.hidden).collect());
        }
        Ok(states)
    }

    /// Turns the last layer's output into the head's input.
    pub fn final_norm(&self, x: Matrix) -> Result<Matrix> {
        if self.weights.description().final_norm { self.norm(x, Role::FinalNorm) } else { Ok(x) }
    }

    /// Names the first part of the model that gives NaN or infinity for these tokens.
    pub fn first_overflow(&self, ids: &[u32]) -> Result<String> {
        let model = self.weights.description();
        let mut stream = Stream::new(self.embed(&[ids])?);
        let mut place = "the embedding".to_owned();
        for block in model.blocks() {
            if !stream.hidden.is_finite() {
                return Ok(place);
            }
            stream = self.block(block, stream, &[ids])?;
            place = model.block_name(block);
        }
        Ok(if stream.hidden.is_finite() { "the head".into() } else { place })
    }

    /// `tokens × vocabulary` logits, from rows of [`Self::states`].
    pub fn logits(&self, states: &[f32]) -> Result<Vec<f32>> {
        let model = self.weights.description();
        let x = Matrix { values: states.to_vec(), columns: model.hidden };
        let logits = self.matmul(&x.scaled(1.0 / model.scales.logits.unwrap_or(1.0)), model.head(), None)?;
        Ok(logits.map_rows(|_, row| soft_cap(row, model.logit_cap)).values)
    }

    /// The first layer's input, with a row for each position of each window.
    pub fn embed(&self, windows: &[&[u32]]) -> Result<Matrix> {
        let model = self.weights.description();
        let mut x = Matrix::zeros(0, model.hidden);
        for ids in windows {
            x.values.extend(self.embed_window(ids)?);
        }
        let x = x.scaled(model.scales.embedding.unwrap_or(1.0));
        if model.embedding_norm { self.norm(x, Role::EmbeddingNorm) } else { Ok(x) }
    }

    fn embed_window(&self, ids: &[u32]) -> Result<Vec<f32>> {
        let model = self.weights.description();
        // `transformers` gives the padding token a special position embedding, which no engine reproduces.
        if model.family == "xlm-roberta" && ids.contains(&ROBERTA_PADDING) {
            return Err(Problem::new("a text holds the padding token", "leave it out").into());
        }
        let mut tokens = Matrix::zeros(ids.len(), model.hidden);
        for (row, id) in tokens.values.chunks_mut(model.hidden).zip(ids) {
            self.weights.read(Role::Embedding, *id as usize, row)?;
        }
        let mut window = vec![0.0; model.soft_prompt * model.hidden];
        if model.soft_prompt > 0 {
            self.weights.read(Role::SoftPrompt, 0, &mut window)?;
        }
        window.extend(tokens.scaled(model.scales.lookup.unwrap_or(1.0)).values);

        let mut addend = vec![0.0; model.hidden];
        if model.token_types > 0 {
            let separator = model.embedding.as_ref().and_then(Embedding::segment_separator);
            self.weights.read(Role::TokenTypes, 0, &mut addend)?;
            for (row, id) in window.chunks_mut(model.hidden).zip(ids) {
                add_into(row, &addend);
                if Some(*id) == separator {
                    self.weights.read(Role::TokenTypes, 1, &mut addend)?;
                }
            }
        }
        if model.learned_positions {
            for (row, position) in window.chunks_mut(model.hidden).zip(self.row_positions(ids.len())) {
                self.weights.read(Role::Positions, position, &mut addend)?;
                add_into(row, &addend);
            }
        }
        Ok(window)
    }

    /// Runs one block of a layer, with its norms and its residual connection.
    pub fn block(&self, id: BlockId, stream: Stream, windows: &[&[u32]]) -> Result<Stream> {
        let model = self.weights.description();
        let block = model.block(id);
        let Stream { hidden, mut shared } = stream;
        let x = self.block_norm(hidden.clone(), id, block.norms.input)?;
        let input = OpInput { reference: self, layer: id.layer, x: &x, windows };
        let update = self.block_norm(op::forward(&block.op, input, &mut shared)?, id, block.norms.output)?;
        let residual = model.scales.residual.unwrap_or(1.0) as f32;
        let sum = hidden.zip_with(&update, |hidden, update| hidden + residual * update);
        let result = self.block_norm(sum, id, block.norms.sum)?;
        Ok(Stream { hidden: result.scaled(self.result_scale(id)?), shared })
    }

    /// The factor by which a block multiplies its result.
    pub(crate) fn result_scale(&self, id: BlockId) -> Result<f64> {
        if !self.weights.description().block(id).scales_result {
            return Ok(1.0);
        }
        Ok(self.weights.read_all(Role::Weight { layer: id.layer, part: Part::LayerScale })?[0].into())
    }

    /// Applies one of a block's norms, if the block has it.
    pub(crate) fn block_norm(&self, x: Matrix, id: BlockId, norm: Option<Part>) -> Result<Matrix> {
        match norm {
            Some(part) => self.norm(x, Role::Weight { layer: id.layer, part }),
            None => Ok(x),
        }
    }
}
