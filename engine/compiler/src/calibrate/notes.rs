//! What a calibration finds beside the weights.

use std::collections::{BTreeMap, BTreeSet};

use enginery_model::{Part, Role, Weights};
use serde::{Deserialize, Serialize};

use super::inputs::site;
use super::work::label;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// The tensors that each note is about.
    tensors: BTreeMap<Note, BTreeSet<String>>,
    /// The largest magnitude of each input of a matrix, and of each layer's keys and values: the static scales.
    pub(super) peaks: BTreeMap<String, f32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Note {
    NoTokens,
    FewTokens,
    Singular,
    Zeros,
}

pub(super) fn cache_label(role: Role) -> String {
    format!("cache-{}", label(role))
}

impl Notes {
    /// An expert that got no tokens has none.
    pub fn input_peak(&self, role: Role) -> Option<f32> {
        self.peaks.get(&label(site(role))).copied()
    }

    /// Of a layer's keys or values.
    pub fn cache_peak(&self, layer: usize, part: Part) -> Option<f32> {
        self.peaks.get(&cache_label(Role::Weight { layer, part })).copied()
    }

    pub(super) fn add(&mut self, weights: &dyn Weights, all: impl IntoIterator<Item = (Note, Role)>) {
        for (note, role) in all {
            self.tensors.entry(note).or_default().insert(weights.place(role));
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let warnings = self.tensors.iter().map(|(note, tensors)| {
            let what = match note {
                Note::NoTokens => "an expert got no calibration tokens, and is rounded without them",
                Note::FewTokens => "an expert got few calibration tokens, and gains little from them",
                Note::Singular => "the calibration text varies too little, which leaves a singular Hessian",
                Note::Zeros => "there are groups of weights that are all zero",
            };
            let first = tensors.iter().take(3).cloned().collect::<Vec<_>>().join(", ");
            let more =
                if tensors.len() > 3 { format!(" and {} more", tensors.len() - 3) } else { String::new() };
            format!("{what}: {first}{more}")
        });
        warnings.collect()
    }
}
