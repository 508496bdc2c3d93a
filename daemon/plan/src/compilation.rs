//! A checkpoint that is to be compiled, and the calibration choices that GGUFs and exports have in common.

use enginery_artifact::{AutoGoal, RoundingRecipe};
use enginery_compiler::calibrate::{self, CalibrationSample, Method};
use enginery_compiler::quantize::PlainQuant;
use enginery_model::text::TextProcessor;
use enginery_model::{ModelLayout, Problem, Storage, digest};
use enginery_spec::Job;
use enginery_spec::quantization::CheckpointKind;

use crate::target::ResolvedTarget;

pub const ROUNDED_TWICE_WARNING: &str = "the checkpoint is quantized already, and is rounded a second time";
const DEFAULT_SMOOTHQUANT_ALPHA: f32 = 0.5;
/// A calibration text with fewer tokens gets a warning, unless the spec asks for so few.
const FEW_TOKENS: usize = 512;

pub struct Compilation<'a> {
    pub job: &'a Job,
    pub target: &'a ResolvedTarget<'a>,
    pub layout: &'a ModelLayout,
    pub text: &'a TextProcessor,
    /// How most of the weights are stored, if the checkpoint is quantized.
    pub quantized_storage: Option<Storage>,
    /// The spec's calibration text, which replaces the built-in one.
    pub samples: Option<&'a [CalibrationSample]>,
}

impl Compilation<'_> {
    pub fn checkpoint_kind(&self) -> CheckpointKind {
        if self.layout.description.embedding.is_some() {
            CheckpointKind::Embedding
        } else if self.quantized_storage.is_some() {
            CheckpointKind::Quantized
        } else {
            CheckpointKind::Floats
        }
    }

    pub fn rounding_recipe(
        &self,
        method: Method,
        plain: Option<PlainQuant>,
        windows: &[Vec<u32>],
        goal: Option<AutoGoal>,
    ) -> RoundingRecipe {
        let quantization = &self.job.spec.quantization;
        let alpha = quantization.alpha.unwrap_or(DEFAULT_SMOOTHQUANT_ALPHA);
        RoundingRecipe {
            method,
            plain,
            alpha: if method == Method::Smoothquant { Some(alpha) } else { None },
            corrects_drift: method == Method::Gptq && quantization.correct_drift.unwrap_or(plain.is_none()),
            text: if windows.is_empty() { None } else { Some(digest::of_value(&windows)) },
            goal,
        }
    }

    /// Tokenizes the calibration text, and warns if it is a poor one.
    pub fn calibration_windows(&self, warnings: &mut Vec<String>) -> Result<Vec<Vec<u32>>, Vec<Problem>> {
        let model = &self.layout.description;
        let samples = match self.samples {
            Some(samples) => samples,
            None => &calibrate::built_in_samples(self.text),
        };
        let calibration = self.job.spec.quantization.calibration.as_ref();
        let requested_tokens = calibration.and_then(|calibration| calibration.tokens);
        let positions = model.positions.saturating_sub(model.soft_prompt);
        let embedding = model.embedding.as_ref();
        let windows = calibrate::token_windows(self.text, samples, requested_tokens, positions, embedding);
        let windows = windows.map_err(|Problem { message, hint }| {
            let cause = format!("names a text that cannot be used: {message}");
            vec![self.job.key_problem("quantization.calibration", &cause, &hint)]
        })?;

        let tokens: usize = windows.iter().map(Vec::len).sum();
        match requested_tokens {
            Some(requested) if tokens < requested => warnings.push(format!(
                "the calibration text has only {tokens} tokens, not the {requested} of `calibration.tokens`"
            )),
            None if tokens < FEW_TOKENS => warnings.push(format!(
                "the calibration text has only {tokens} tokens, and thousands would give a closer engine"
            )),
            _ => {}
        }
        if self.calibrates_on_gate_text() {
            warnings.push(
                "the calibration text holds `validate.file`, so the gate's figures will be better than on new text"
                    .into(),
            );
        }
        Ok(windows)
    }

    fn calibrates_on_gate_text(&self) -> bool {
        let Some(gate_text) = self.job.gate_text.as_deref().map(str::trim) else { return false };
        let spec = &self.job.spec;
        let file = spec.quantization.calibration.as_ref().and_then(|calibration| calibration.file.as_ref());
        if file == spec.validate.file.as_ref() {
            return true;
        }
        let samples = self.samples.unwrap_or_default();
        samples
            .iter()
            .any(|sample| matches!(sample, CalibrationSample::Text(text) if text.contains(gate_text)))
    }
}
