//! The sensitivity analysis, which estimates how much KL divergence each matrix would add in each type.
//!
//! One backward pass, from noise with the covariance of the model's own predictions, tells how much an error in each
//! output of each matrix costs at each token. This file runs and resumes that pass, and hands the gradients to the meter.

use enginery_model::{BlockId, Problem, Result, Role};
use enginery_reference::{Matrix, Reference, Stream, dot};

use super::calibration::Calibration;
use super::losses::QuantizationLosses;
use super::sensitivity_meter::{GradientSquares, SensitivityMeter};
use super::work::Snapshot;
use crate::Format;

/// The analysis reads about this many tokens of the calibration text.
pub const SENSITIVITY_TOKENS: usize = 2048;
/// The number of tokens whose logits are in memory at once.
pub const HEAD_TOKENS: usize = 512;
const RESULT_FILE: &str = "losses";
/// Holds the number of blocks that the backward pass has left, the losses so far, and the gradient.
const BACKWARD_FILE: &str = "back";

impl Calibration<'_> {
    /// Runs the analysis, or resumes it from the work folder. `progress` counts four units for each block: one in the
    /// forward pass, and three in the backward pass.
    pub fn measure_sensitivity(
        &self,
        formats: &[Format],
        progress: &mut dyn FnMut(usize),
    ) -> Result<QuantizationLosses> {
        if let Some(Snapshot { value: losses, .. }) = self.work.load(RESULT_FILE)? {
            return Ok(losses);
        }
        let model = self.weights.description();
        let reference = Reference::new(self.weights);
        let all_tokens: usize = self.windows.iter().map(|ids| ids.len()).sum();
        let windows: Vec<&[u32]> =
            self.windows.iter().copied().step_by(all_tokens.div_ceil(SENSITIVITY_TOKENS)).collect();
        let tokens = windows.iter().map(|ids| model.soft_prompt + ids.len()).sum();
        let mut meter =
            SensitivityMeter { calibration: self, formats, tokens, losses: QuantizationLosses::default() };

        let blocks: Vec<BlockId> = model.blocks().collect();
        let block_count = blocks.len();
        let (blocks_left, mut gradient) = match self.resume_backward_pass(&mut meter.losses)? {
            Some(resumed) => resumed,
            None => {
                let output = self.forward_saving_inputs(&windows, progress)?;
                let gradient = self.head_gradient(&mut meter, &reference.final_norm(output.clone())?)?;
                (block_count, Stream::new(reference.final_norm_backward(&output, gradient)?))
            }
        };
        for index in (0..blocks_left).rev() {
            progress(block_count + 3 * (block_count - 1 - index));
            gradient = self.measure_block(index, blocks[index], &windows, gradient, &mut meter)?;
            self.work.save(BACKWARD_FILE, &(index, &meter.losses), &gradient.matrices())?;
            self.work.remove(&input_file(index));
        }
        meter.measure_lookups(&windows, &gradient.hidden)?;
        self.work.save(RESULT_FILE, &meter.losses, &[])?;
        self.work.remove(BACKWARD_FILE);
        Ok(meter.losses)
    }

    /// If a backward pass can go on, restores its `losses`, and returns the number of blocks left and its gradient.
    fn resume_backward_pass(&self, losses: &mut QuantizationLosses) -> Result<Option<(usize, Stream)>> {
        if let Some(Snapshot { value: (blocks_left, saved_losses), matrices }) =
            self.work.load::<(usize, QuantizationLosses)>(BACKWARD_FILE)?
            && (0..blocks_left).all(|index| self.work.has(&input_file(index)))
            && let Some(gradient) = Stream::from_matrices(matrices)
        {
            *losses = saved_losses;
            return Ok(Some((blocks_left, gradient)));
        }
        Ok(None)
    }

    /// Returns the last layer's output. Each block's input is saved for the backward pass.
    fn forward_saving_inputs(&self, windows: &[&[u32]], progress: &mut dyn FnMut(usize)) -> Result<Matrix> {
        let blocks: Vec<BlockId> = self.weights.description().blocks().collect();
        let reference = Reference::new(self.weights);
        let last_saved =
            (0..blocks.len()).take_while(|index| self.work.has(&input_file(*index))).last().unwrap_or(0);
        let (first, mut stream) = match self.load_block_input(last_saved)? {
            Some(stream) => (last_saved, stream),
            None => (0, Stream::new(reference.embed(windows)?)),
        };
        for (index, &block) in blocks.iter().enumerate().skip(first) {
            progress(index);
            self.work.save(&input_file(index), &(), &stream.matrices())?;
            stream = reference.block(block, stream, windows)?;
            self.require_finite(&stream.hidden, block)?;
        }
        Ok(stream.hidden)
    }

    fn load_block_input(&self, index: usize) -> Result<Option<Stream>> {
        Ok(self
            .work
            .load::<()>(&input_file(index))?
            .and_then(|snapshot| Stream::from_matrices(snapshot.matrices)))
    }

    /// Measures the head, and returns the gradient of its input `states`.
    fn head_gradient(&self, meter: &mut SensitivityMeter, states: &Matrix) -> Result<Matrix> {
        let model = self.weights.description();
        if model.embedding.is_some() {
            // An embedding model has no head. Its loss is the squared error of a state of length one.
            return Ok(states.clone().map_rows(|token, row| {
                let inverse_length = dot(row, row).max(1e-30).sqrt().recip();
                for (column, value) in row.iter_mut().enumerate() {
                    *value = inverse_length * random_sign(token, column);
                }
            }));
        }
        let reference = Reference::new(self.weights);
        let mut gradient = Matrix::zeros(0, states.columns);
        let mut squares = GradientSquares::default();
        for batch in states.values.chunks(HEAD_TOKENS * states.columns) {
            let first_token = gradient.rows();
            let logits = Matrix { values: reference.logits(batch)?, columns: model.vocabulary };
            let noise = logits.map_rows(|token, row| fisher_noise(first_token + token, row, model.logit_cap));
            let noise = noise.scaled(1.0 / model.scales.logits.unwrap_or(1.0));
            squares.add(&noise);
            let batch = Matrix { values: batch.to_vec(), columns: states.columns };
            let batch_gradient =
                reference.linear_backward(&[(model.head(), &noise)], &batch, &mut |_, _| Ok(()))?;
            gradient.values.extend(batch_gradient.values);
        }
        meter.measure(&[(model.head(), squares)], states, None)?;
        Ok(gradient)
    }

    /// Measures the block's matrices, given the gradient of its output. Returns the gradient of its input.
    fn measure_block(
        &self,
        index: usize,
        block: BlockId,
        windows: &[&[u32]],
        gradient: Stream,
        meter: &mut SensitivityMeter,
    ) -> Result<Stream> {
        let Some(block_input) = self.load_block_input(index)? else {
            self.work.remove(&input_file(index));
            return Err(Problem::new("a file of the calibration is damaged", "build again").into());
        };
        let folds = self.weights.description().folds(block);
        Reference::new(self.weights).block_backward(
            block,
            &block_input,
            windows,
            gradient,
            &mut |outputs, x| {
                if let [(Role::PerLayerEmbedding, gradient)] = outputs {
                    return meter.measure_per_layer_lookups(windows, x, gradient);
                }
                let readers: Vec<_> =
                    outputs.iter().map(|(role, gradient)| (*role, GradientSquares::new(gradient))).collect();
                let (first_reader, _) = outputs[0];
                meter.measure(&readers, x, folds.iter().find(|fold| fold.readers.contains(&first_reader)))
            },
        )
    }
}

fn input_file(block_index: usize) -> String {
    format!("input-{block_index}")
}

/// Replaces logits with a gradient whose covariance is their Fisher matrix.
fn fisher_noise(token: usize, logits: &mut [f32], soft_cap: Option<f64>) {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    // These become the square roots of the probabilities.
    let mut roots: Vec<f32> = logits.iter().map(|logit| ((logit - peak) / 2.0).exp()).collect();
    let length = dot(&roots, &roots).sqrt();
    for root in &mut roots {
        *root /= length;
    }
    let projection: f32 =
        roots.iter().enumerate().map(|(column, root)| root * random_sign(token, column)).sum();
    for (column, (logit, root)) in logits.iter_mut().zip(roots).enumerate() {
        let cap_slope = soft_cap.map_or(1.0, |cap| 1.0 - (*logit / cap as f32).powi(2));
        *logit = cap_slope * root * (random_sign(token, column) - root * projection);
    }
}

/// Gives 1 or -1 from a hash of its arguments, so that the result is repeatable.
fn random_sign(token: usize, column: usize) -> f32 {
    let mixed = ((token as u64) << 32 | column as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    if (mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 63 == 0 { 1.0 } else { -1.0 }
}
