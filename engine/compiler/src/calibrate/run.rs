//! The pass over the model that quantizes it, one block after another.

use std::collections::{HashMap, HashSet};

use enginery_model::{BlockId, Description, Fold, Result, Role};
use enginery_reference::{Matrix, Reference, Stream};

use super::calibration::{Calibration, Method};
use super::fold::FoldedWeights;
use super::inputs::InputStats;
use super::notes::CalibrationFindings;
use super::observer::{ActivationObserver, Observations, ObservedInput};
use super::quantizer::BlockQuantizer;
use super::work::{ResidualStreams, ResumePoint};
use crate::quantize::QuantTarget;

impl Calibration<'_> {
    /// Runs the calibration, and writes to the work folder the bytes of each role that is quantized or rescaled. It
    /// resumes after the last layer that the folder has. `progress` gets the number of finished layers, at the start
    /// too.
    pub fn run(
        &self,
        forms: &HashMap<Role, QuantTarget>,
        progress: &mut dyn FnMut(usize),
    ) -> Result<CalibrationFindings> {
        let ResumePoint { finished_layers, mut streams, mut notes } = match self.work.load_progress()? {
            Some(resume_point) => resume_point,
            None => ResumePoint {
                finished_layers: 0,
                streams: self.embed_windows()?,
                notes: CalibrationFindings::default(),
            },
        };
        progress(finished_layers);
        let model = self.weights.description();
        for layer in finished_layers..model.layers.len() {
            for block in model.blocks_of_layer(layer) {
                streams = self.quantize_block(block, streams, forms, &mut notes)?;
            }
            self.work.save_progress(layer + 1, &streams, &notes)?;
            progress(layer + 1);
        }
        self.quantize_head(streams, forms, &mut notes)?;
        Ok(notes)
    }

    fn embed_windows(&self) -> Result<ResidualStreams> {
        let original = Stream::new(Reference::new(self.weights).embed(self.windows)?);
        let tracks_drift = self.method == Method::Gptq && self.corrects_drift;
        let quantized = tracks_drift.then(|| original.clone());
        Ok(ResidualStreams { original, quantized })
    }

    /// Takes the streams that enter the block, and returns those that leave it.
    fn quantize_block(
        &self,
        block: BlockId,
        streams: ResidualStreams,
        forms: &HashMap<Role, QuantTarget>,
        notes: &mut CalibrationFindings,
    ) -> Result<ResidualStreams> {
        let drift = self.correctable_drift(block, &streams);
        let ResidualStreams { mut original, mut quantized } = streams;

        let observer = ActivationObserver::new(self, quantized.is_some());
        if !self.windows.is_empty() {
            original = Reference::probed(self.weights, &observer).block(block, original, self.windows)?;
        }
        self.require_finite(&original.hidden, block)?;
        let Observations { mut inputs, cache_peaks } = observer.finish();

        let folded = self.fold_scales_into_block(block, &mut inputs, forms)?;
        for (role, input) in &inputs {
            notes.set_input_peak(*role, input.stats.peak());
        }
        for (role, peaks) in cache_peaks {
            notes.set_cache_peak(role, folded.output_peak(role, &peaks));
        }

        let quantizer = BlockQuantizer::new(self, &folded, forms, inputs, drift);
        if let Some(input) = quantized {
            quantized = Some(Reference::probed(&folded, &quantizer).block(block, input, self.windows)?);
        }
        quantizer.finish(self.weights.description().block_weights(block), folded.changed_roles(), notes)?;
        if let Some(output) = &quantized {
            self.require_finite(&output.hidden, block)?;
        }
        Ok(ResidualStreams { original, quantized })
    }

    /// How far the quantized model's stream has drifted from the original's, in units of a block's output.
    fn correctable_drift(&self, block: BlockId, streams: &ResidualStreams) -> Option<Matrix> {
        let model = self.weights.description();
        // A block can only compensate if its output is added to the stream without passing a norm.
        if model.block(block).norms.output.is_some() {
            return None;
        }
        let quantized = streams.quantized.as_ref()?;
        let drift = streams.original.hidden.clone().minus(&quantized.hidden);
        Some(drift.scaled(1.0 / model.scales.residual.unwrap_or(1.0)))
    }

    /// Returns the weights with the method's channel scales folded in, and rescales `inputs` to match.
    fn fold_scales_into_block(
        &self,
        block: BlockId,
        inputs: &mut HashMap<Role, ObservedInput>,
        forms: &HashMap<Role, QuantTarget>,
    ) -> Result<FoldedWeights<'_>> {
        let model = self.weights.description();
        let mut folded = FoldedWeights::new(self.weights);
        // A matrix without a target stays as the checkpoint has it, so no scale can be folded into it.
        let is_kept = |role: &Role| role.is_quantizable() && !forms.contains_key(role);
        for fold in model.folds(block) {
            if is_kept(&fold.source) || fold.readers.iter().any(is_kept) {
                continue;
            }
            let Some(stats) = input_stats(model, &fold, inputs) else { continue };
            let Some(scales) = self.channel_scales(&fold, &stats, forms)? else { continue };
            let owners: HashSet<Role> =
                fold.readers.iter().map(|reader| model.input_owner(*reader)).collect();
            for owner in owners {
                if let Some(input) = inputs.get_mut(&owner) {
                    input.divide_columns(&scales);
                }
            }
            folded.add(&fold, &scales);
        }
        Ok(folded)
    }

    /// Quantizes the head, if the method calibrates it. Otherwise the head is quantized without calibration when the
    /// engine is written.
    fn quantize_head(
        &self,
        streams: ResidualStreams,
        forms: &HashMap<Role, QuantTarget>,
        notes: &mut CalibrationFindings,
    ) -> Result<()> {
        let model = self.weights.description();
        let Some(form) = forms.get(&model.head()) else { return Ok(()) };
        let quantizer = BlockQuantizer::new(self, self.weights, forms, HashMap::new(), None);
        match self.method {
            Method::Rtn | Method::Smoothquant if form.plain.is_some() => {
                quantizer.finish(std::iter::once(model.head()), std::iter::empty(), notes)
            }
            Method::Gptq | Method::Awq if model.embedding.is_none() && form.is_quantized() => {
                let reference = Reference::new(self.weights);
                let original = reference.final_norm(streams.original.hidden)?;
                let quantized =
                    streams.quantized.map(|stream| reference.final_norm(stream.hidden)).transpose()?;
                quantizer.quantize_head(original, quantized, notes)
            }
            _ => Ok(()),
        }
    }
}

/// The statistics of what the fold's readers read, if any token has reached them.
fn input_stats(
    model: &Description,
    fold: &Fold,
    inputs: &HashMap<Role, ObservedInput>,
) -> Option<InputStats> {
    let first_reader = fold.readers[0];
    if !matches!(first_reader, Role::Expert { .. }) || !fold.source.is_vector() {
        return Some(inputs.get(&model.input_owner(first_reader))?.stats.clone());
    }
    // A norm feeds all experts, and each of them has seen only its own tokens.
    let parts: Vec<&InputStats> =
        fold.readers.iter().filter_map(|reader| Some(&inputs.get(reader)?.stats)).collect();
    InputStats::pooled(&parts)
}
