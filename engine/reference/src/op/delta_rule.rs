//! The recurrence of a gated DeltaNet, one token after another, forward and backward.
//!
//! A head's state has a row for each feature of its values, and no row depends on another.

use std::ops::Range;

use enginery_model::DeltaNet;
use rayon::prelude::*;

use crate::matrix::{Matrix, dot};

/// What the recurrence reads, or the gradients of that. Each matrix has a row for each token.
pub struct Signals {
    pub queries: Matrix,
    pub keys: Matrix,
    pub values: Matrix,
    /// For each value head, how far its state is corrected toward the token's value, from 0 to 1.
    pub strengths: Matrix,
    /// For each value head, the logarithm of the share of its state that it keeps.
    pub log_decays: Matrix,
}

pub struct DeltaRule<'a> {
    pub op: &'a DeltaNet,
    /// The state starts from zero in each of these ranges of tokens.
    pub runs: &'a [Range<usize>],
    pub signals: Signals,
}

/// One value head in one run of tokens.
struct Task {
    tokens: Range<usize>,
    key_head: usize,
    value_head: usize,
}

impl DeltaRule<'_> {
    /// What each token's queries read from the states, with the value heads side by side.
    pub fn outputs(&self) -> Matrix {
        let mut outputs = self.signals.values.zeros_like();
        for (task, head) in self.map_tasks(|_, signals| signals.run()) {
            outputs.add_head(task.tokens.start, task.value_head, &head);
        }
        outputs
    }

    /// The gradients of the signals, from that of [`Self::outputs`].
    pub fn backward(&self, gradient: &Matrix) -> Signals {
        let heads = self.map_tasks(|task, signals| {
            signals.run_backward(&gradient.head(self.op.value_heads, task.tokens.clone(), task.value_head))
        });
        let mut sums = self.signals.zeros_like();
        for (Task { tokens, key_head, value_head }, head) in heads {
            sums.queries.add_head(tokens.start, key_head, &head.queries);
            sums.keys.add_head(tokens.start, key_head, &head.keys);
            sums.values.add_head(tokens.start, value_head, &head.values);
            sums.strengths.add_head(tokens.start, value_head, &head.strengths);
            sums.log_decays.add_head(tokens.start, value_head, &head.log_decays);
        }
        sums
    }

    /// Calls `compute` in parallel with each task and its part of the signals.
    fn map_tasks<T: Send>(&self, compute: impl Fn(&Task, Signals) -> T + Sync) -> Vec<(Task, T)> {
        let DeltaNet { key_heads, value_heads, .. } = *self.op;
        let run_task = |index: usize| {
            let tokens = &self.runs[index / value_heads];
            let value_head = index % value_heads;
            let key_head = self.op.key_head_of(value_head);
            let signals = Signals {
                queries: self.signals.queries.head(key_heads, tokens.clone(), key_head),
                keys: self.signals.keys.head(key_heads, tokens.clone(), key_head),
                values: self.signals.values.head(value_heads, tokens.clone(), value_head),
                strengths: self.signals.strengths.head(value_heads, tokens.clone(), value_head),
                log_decays: self.signals.log_decays.head(value_heads, tokens.clone(), value_head),
            };
            let task = Task { tokens: tokens.clone(), key_head, value_head };
            let result = compute(&task, signals);
            (task, result)
        };
        (0..self.runs.len() * value_heads).into_par_iter().map(run_task).collect()
    }
}

/// These methods are for the signals of one task.
impl Signals {
    fn zeros_like(&self) -> Self {
        Self {
            queries: self.queries.zeros_like(),
            keys: self.keys.zeros_like(),
            values: self.values.zeros_like(),
            strengths: self.strengths.zeros_like(),
            log_decays: self.log_decays.zeros_like(),
        }
    }

    fn decays(&self) -> Vec<f32> {
        self.log_decays.values.iter().map(|log| log.exp()).collect()
    }

    /// Takes a token into the state's row for one feature. Returns by how much the decayed row missed the value.
    fn advance(&self, row: &mut [f32], token: usize, feature: usize, decay: f32) -> f32 {
        let key = self.keys.row(token);
        let miss = self.values.row(token)[feature] - decay * dot(row, key);
        let correction = self.strengths.values[token] * miss;
        for (value, key) in row.iter_mut().zip(key) {
            *value = decay * *value + correction * key;
        }
        miss
    }

    fn run(&self) -> Matrix {
        let mut state = Matrix::zeros(self.values.columns, self.keys.columns);
        let mut outputs = Matrix::zeros(0, self.values.columns);
        for (token, decay) in self.decays().into_iter().enumerate() {
            for (feature, row) in state.values.chunks_mut(self.keys.columns).enumerate() {
                self.advance(row, token, feature, decay);
                outputs.values.push(dot(row, self.queries.row(token)));
            }
        }
        outputs
    }

    /// The backward pass needs the state at every token, so it takes one row of the state at a time.
    fn run_backward(&self, output_gradient: &Matrix) -> Self {
        let decays = self.decays();
        let mut gradients = self.zeros_like();
        for feature in 0..self.values.columns {
            let mut row = vec![0.0; self.keys.columns];
            // This has the row before the first token, and after each.
            let mut history = Matrix::zeros(1, row.len());
            let mut misses = Vec::new();
            for (token, decay) in decays.iter().enumerate() {
                misses.push(self.advance(&mut row, token, feature, *decay));
                history.values.extend(&row);
            }

            let mut row_gradient = vec![0.0; row.len()];
            for (token, &decay) in decays.iter().enumerate().rev() {
                let (before, after) = (history.row(token), history.row(token + 1));
                let key = self.keys.row(token);
                let strength = self.strengths.values[token];

                let read_gradient = output_gradient.row(token)[feature];
                add_scaled(gradients.queries.row_mut(token), read_gradient, after);
                add_scaled(&mut row_gradient, read_gradient, self.queries.row(token));

                let correction_gradient = dot(&row_gradient, key);
                let miss_gradient = strength * correction_gradient;
                gradients.strengths.values[token] += correction_gradient * misses[token];
                gradients.values.row_mut(token)[feature] = miss_gradient;
                add_scaled(gradients.keys.row_mut(token), strength * misses[token], &row_gradient);
                add_scaled(gradients.keys.row_mut(token), -decay * miss_gradient, before);

                for (gradient, key) in row_gradient.iter_mut().zip(key) {
                    *gradient = decay * (*gradient - miss_gradient * key);
                }
                gradients.log_decays.values[token] += dot(&row_gradient, before);
            }
        }
        gradients
    }
}

fn add_scaled(sums: &mut [f32], factor: f32, addends: &[f32]) {
    for (sum, addend) in sums.iter_mut().zip(addends) {
        *sum += factor * addend;
    }
}
