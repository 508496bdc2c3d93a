//! The digests by which the daemon tells whether an edit to a spec needs a new build.
//!
//! Users' databases hold these digests, so they must never change for the same spec. Each optional group of keys is
//! therefore hashed on top of the digest so far, and only if the spec uses it.

use std::collections::BTreeMap;

use enginery_base::clock;
use enginery_compiler::calibrate::Method;
use enginery_gate::{Skip, WINDOW_TOKENS};
use enginery_model::digest;
use enginery_runtime::Generation;
use serde::{Deserialize, Serialize};

use crate::job::Job;
use crate::keys::Spec;
use crate::keys::serve::Mtp;
use crate::keys::serve::SpecialTokens;
use crate::keys::target::RuntimeKind;
use crate::keys::validate::Validate;
use crate::labels::Labels;
use crate::origin::Origin;
use crate::quantization::{self, CheckpointKind, Quantization};

/// What the daemon stores about a spec, besides the digest of its inputs and `serve`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSettings {
    pub labels: Labels,
    pub suspend: bool,
    /// The interval of `model.follow`, in milliseconds.
    pub follow: Option<i64>,
    /// A digest of what the spec says about the recipe. It stays the same when the checkpoint changes upstream.
    pub shape: String,
    /// The origins of `serve.adapters`, by the adapters' names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adapters: BTreeMap<String, String>,
}

impl Job {
    /// Returns a digest of all that a build depends on. Names, locations and the keys under `serve` that only need a
    /// reload are not part of it.
    pub fn inputs_digest(&self) -> String {
        let Spec { target, parallelism, publish, serve, .. } = &self.spec;
        let mut inputs = digest::of_value(&(
            &self.origin,
            &self.template,
            &self.gate_text,
            target,
            self.quantization_without_paths(),
            self.validate_without_paths(),
        ));
        if !self.changes.is_empty() || self.reference.is_some() {
            inputs = digest::of_value(&(inputs, &self.changes, &self.reference));
        }
        match self.runtime().kind() {
            RuntimeKind::Embedded if publish.is_none() && parallelism.splitting_keys().is_empty() => {}
            // An embedded engine has no launch command that could hold the generation defaults.
            RuntimeKind::Embedded => inputs = digest::of_value(&(inputs, (parallelism, publish, None::<()>))),
            RuntimeKind::Export => {
                inputs = digest::of_value(&(inputs, (parallelism, publish, self.generation_defaults())))
            }
        }
        if self.gate_parses_special_tokens() {
            inputs = digest::of_value(&(inputs, SpecialTokens::Parse));
        }
        if let Some(system) = self.gate_system_message() {
            inputs = digest::of_value(&(inputs, "system", system));
        }
        let serve = serve.clone().unwrap_or_default();
        if !serve.gated_keys().is_empty() || self.replicas() != 1 {
            let gated_values = (
                self.flash_attention(),
                serve.use_cache,
                serve.prefix_cache,
                serve.attention_sinks,
                serve.lookup,
            );
            inputs = digest::of_value(&(inputs, gated_values, &self.adapters, &self.draft, self.replicas()));
        }
        if self.drafts_with_prediction_layer() {
            inputs = digest::of_value(&(inputs, Mtp::Mtp));
        }
        inputs
    }

    pub fn settings(&self) -> JobSettings {
        let follow =
            self.spec.model.follow.as_ref().and_then(|interval| clock::parse_duration(interval).ok());
        JobSettings {
            labels: self.spec.labels.clone(),
            suspend: self.spec.suspend,
            follow: follow.map(|interval| interval.as_millis() as i64),
            shape: self.shape_digest(),
            adapters: self.adapters.iter().map(|(name, origin)| (name.clone(), origin.to_string())).collect(),
        }
    }

    /// Computes [`JobSettings::shape`]. Origins go in by name, so that a change to their files does not show.
    fn shape_digest(&self) -> String {
        let mut shape = digest::of_value(&(self.origin.to_string(), &self.template, self.weights_format()));

        let quantization = Quantization { kv_cache: None, ..self.quantization_without_paths() };
        // The checkpoint is not known here, so the default method is that for a text generator with float weights.
        let method = quantization.method(CheckpointKind::Floats);
        let goal = self.auto_weights_goal(self.reference.as_ref().map(Origin::to_string));
        if !quantization.detail_keys().is_empty() || method != Method::Rtn || goal.is_some() {
            shape = digest::of_value(&(shape, method, Quantization { method: None, ..quantization }, goal));
        }
        match self.runtime().kind() {
            RuntimeKind::Embedded => {}
            // An export's folder holds its launch command, which depends on all of these keys.
            RuntimeKind::Export => {
                shape = digest::of_value(&(
                    shape,
                    self.generation_defaults(),
                    &self.spec.target,
                    &self.spec.parallelism,
                    self.quantization_without_paths(),
                ));
            }
        }
        let changes = self.changes.with_adapters(self.changes.adapters().map(Origin::to_string));
        if !changes.is_empty() {
            shape = digest::of_value(&(shape, changes));
        }
        if self.drafts_with_prediction_layer() {
            shape = digest::of_value(&(shape, Mtp::Mtp));
        }
        shape
    }

    /// For `weights: auto`, returns a digest of the goal that the search must meet besides `max_size`. `reference` is
    /// the value that stands for `validate.reference` in the digest.
    pub(crate) fn auto_weights_goal(&self, reference: impl Serialize) -> Option<String> {
        let Spec { target, parallelism, quantization, validate, .. } = &self.spec;
        if !quantization.is_auto() {
            return None;
        }
        // The search has not chosen a type for the weights yet, so the type's name is empty.
        let kv_cache = self.kv_cache("");
        if let Some(memory) = &target.memory {
            let bytes = quantization::parse_size(memory);
            let memory_goal = digest::of_value(&(bytes, target.batch_size, target.sequence_length, kv_cache));
            if parallelism.splitting_keys().is_empty() {
                return Some(memory_goal);
            }
            return Some(digest::of_value(&(memory_goal, parallelism)));
        }
        if quantization.max_size.is_some() {
            return Some("size".into());
        }
        let top1_limit = (validate.skip.contains(&Skip::Top1), validate.min_top1);
        let window = target.sequence_length.map_or(WINDOW_TOKENS, |length| length.min(WINDOW_TOKENS));
        let compared_text = (&self.gate_text, validate.tokens, window);
        if let Some(max_score_error) = validate.max_score_error {
            let order_limit = (validate.skip.contains(&Skip::Order), validate.min_order);
            return Some(digest::of_value(&(max_score_error, order_limit, compared_text, reference)));
        }
        Some(digest::of_value(&(
            validate.max_kl,
            validate.max_kl_p99,
            top1_limit,
            compared_text,
            kv_cache,
            reference,
        )))
    }

    fn generation_defaults(&self) -> Option<&Generation> {
        self.spec.serve.as_ref().map(|serve| &serve.defaults)
    }

    /// Returns `quantization` with the digest of a local calibration file in place of its path.
    fn quantization_without_paths(&self) -> Quantization {
        let mut quantization = self.spec.quantization.clone();
        if let Some(calibration) = &mut quantization.calibration
            && let Some(samples) = &self.samples
        {
            calibration.file = Some(digest::of_value(samples));
        }
        quantization
    }

    /// Returns `validate` with the digest of the cases in place of their path. The text and the reference are left
    /// out, as the caller hashes them separately.
    fn validate_without_paths(&self) -> Validate {
        let mut validate = Validate { file: None, reference: None, ..self.spec.validate.clone() };
        if let Some(eval) = &mut validate.eval {
            eval.file = digest::of_value(&self.cases);
        }
        validate
    }
}
