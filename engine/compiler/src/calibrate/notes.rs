//! What a calibration finds besides the weights: warnings, and the peaks that static scales come from.

use std::collections::{BTreeMap, BTreeSet};

use enginery_model::{Description, Part, Role, Weights};
use serde::{Deserialize, Serialize};

use super::roles::label;

const MAX_NAMED_TENSORS: usize = 3;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CalibrationFindings {
    /// The tensors that each warning is about.
    tensors: BTreeMap<WarningKind, BTreeSet<String>>,
    /// The largest magnitude of each input of a matrix, and of each layer's keys and values.
    peaks: BTreeMap<String, f32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum WarningKind {
    NoTokens,
    FewTokens,
    Singular,
    Zeros,
}

fn cache_label(role: Role) -> String {
    format!("cache-{}", label(role))
}

impl CalibrationFindings {
    /// The largest magnitude of the role's input. An expert that got no tokens has none.
    pub fn input_peak(&self, model: &Description, role: Role) -> Option<f32> {
        self.peaks.get(&label(model.input_owner(role))).copied()
    }

    /// The largest magnitude of a layer's keys or values.
    pub fn cache_peak(&self, layer: usize, part: Part) -> Option<f32> {
        self.peaks.get(&cache_label(Role::Weight { layer, part })).copied()
    }

    pub(super) fn set_input_peak(&mut self, owner: Role, peak: f32) {
        self.peaks.insert(label(owner), peak);
    }

    pub(super) fn set_cache_peak(&mut self, role: Role, peak: f32) {
        self.peaks.insert(cache_label(role), peak);
    }

    pub(super) fn add_warnings(
        &mut self,
        weights: &dyn Weights,
        warnings: impl IntoIterator<Item = (WarningKind, Role)>,
    ) {
        for (kind, role) in warnings {
            self.tensors.entry(kind).or_default().insert(weights.place(role));
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let warnings = self.tensors.iter().map(|(kind, tensors)| {
            let cause = match kind {
                WarningKind::NoTokens => "an expert got no calibration tokens, and is rounded without them",
                WarningKind::FewTokens => "an expert got few calibration tokens, and gains little from them",
                WarningKind::Singular => {
                    "the calibration text varies too little, which leaves a singular Hessian"
                }
                WarningKind::Zeros => "there are groups of weights that are all zero",
            };
            let names: Vec<&str> = tensors.iter().take(MAX_NAMED_TENSORS).map(String::as_str).collect();
            let mut warning = format!("{cause}: {}", names.join(", "));
            if tensors.len() > names.len() {
                warning += &format!(" and {} more", tensors.len() - names.len());
            }
            warning
        });
        warnings.collect()
    }
}
