//! Watches a block of the original model run.

use std::collections::HashMap;
use std::sync::Mutex;

use enginery_model::{Part, Result, Role, Weights};
use enginery_reference::{Matrix, Probe, Routed, product_of};

use super::Method;
use super::inputs::{self, Input};

pub struct Witness<'a> {
    weights: &'a dyn Weights,
    method: Method,
    steers: bool,
    seen: Mutex<HashMap<Role, Seen>>,
    caches: Mutex<HashMap<Role, Vec<f32>>>,
}

/// Of one site.
pub struct Seen {
    pub input: Input,
    /// For `gptq`: the whole input, or the output where the rounded model is steered to that, which is narrower.
    pub kept: Option<Matrix>,
    /// For an expert, the token of each row.
    pub tokens: Option<Vec<usize>>,
    pub is_output: bool,
}

impl<'a> Witness<'a> {
    pub fn new(weights: &'a dyn Weights, method: Method, steers: bool) -> Self {
        Self { weights, method, steers, seen: Mutex::default(), caches: Mutex::default() }
    }

    /// Also gives the largest magnitude of each feature that went into the KV cache.
    pub fn finish(self) -> (HashMap<Role, Seen>, HashMap<Role, Vec<f32>>) {
        (self.seen.into_inner().unwrap(), self.caches.into_inner().unwrap())
    }
}

impl Probe for Witness<'_> {
    fn product(&self, role: Role, x: &Matrix, routed: Routed) -> Result<Matrix> {
        let (y, is_output) = (product_of(self.weights, role, x)?, self.steers && inputs::is_last(role));
        if inputs::site(role) == role {
            let input = Input::of(x, &inputs::shares(x, routed), self.method == Method::Awq);
            let is_kept = self.method == Method::Gptq && role.part() != Some(Part::Router);
            let kept = is_kept.then(|| if is_output { y.clone() } else { x.clone() });
            let tokens = routed.map(|routed| routed.iter().map(|(token, _)| *token).collect());
            self.seen.lock().unwrap().insert(role, Seen { input, kept, tokens, is_output });
        }
        Ok(y)
    }

    fn cached(&self, layer: usize, part: Part, values: Matrix) -> Matrix {
        let peaks = Input::of(&values, &vec![0.0; values.rows()], false).peaks;
        self.caches.lock().unwrap().insert(Role::Weight { layer, part }, peaks);
        values
    }
}

impl Seen {
    /// Follows a fold.
    pub fn divide(&mut self, scales: &[f32]) {
        self.input.divide(scales);
        self.kept.iter_mut().filter(|_| !self.is_output).for_each(|input| inputs::divide(input, scales));
    }
}
