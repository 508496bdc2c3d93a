//! The result of the sensitivity analysis.

use std::collections::BTreeMap;

use enginery_model::Role;
use serde::{Deserialize, Serialize};

use super::roles::label;
use crate::Format;

/// For each role and each type that fits its rows, the mean KL divergence that quantizing to it adds.
#[derive(Default, Serialize, Deserialize)]
pub struct QuantizationLosses(BTreeMap<String, BTreeMap<Format, f64>>);

impl QuantizationLosses {
    /// The loss is zero for an expert that no token reached.
    pub fn get(&self, role: Role, format: Format) -> f64 {
        self.0.get(&label(role)).and_then(|losses| losses.get(&format)).copied().unwrap_or(0.0)
    }

    pub(super) fn add(&mut self, role: Role, format: Format, loss: f64) {
        *self.0.entry(label(role)).or_default().entry(format).or_default() += loss;
    }

    /// Keeps the relative squared error that a tied embedding got when it was quantized as the head, until the cost of
    /// that error for token lookups is measured. The error is kept among the losses so that it is saved with the
    /// progress.
    pub(super) fn set_embedding_error(&mut self, format: Format, error: f64) {
        self.0.entry(embedding_error_key()).or_default().insert(format, error);
    }

    pub(super) fn take_embedding_errors(&mut self) -> BTreeMap<Format, f64> {
        self.0.remove(&embedding_error_key()).unwrap_or_default()
    }
}

fn embedding_error_key() -> String {
    format!("{}-error", label(Role::Embedding))
}
