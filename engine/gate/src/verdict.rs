//! The result of the whole gate: every check, the main figures, and whether the engine passed.

use enginery_model::Problem;
use enginery_model::text::Capabilities;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::check::{Check, CheckName, Ran};
use crate::eval::evaluation::Evaluation;
use crate::limits::{Limits, Skip};

/// The checks that a verdict must account for, each with the word in `validate.skip` that leaves it out. Only some
/// models and specs have the others: `activations`, `turns`, `calls`, `prompt`, `eval` and `adapter`.
const REQUIRED_CHECKS: [(CheckName, Option<Skip>); 15] = [
    (CheckName::Weights, None),
    (CheckName::Finite, None),
    (CheckName::Tokenizer, Some(Skip::Tokenizer)),
    (CheckName::Settings, Some(Skip::Settings)),
    (CheckName::Conversion, Some(Skip::Conversion)),
    (CheckName::Perplexity, Some(Skip::Perplexity)),
    (CheckName::Context, Some(Skip::Context)),
    (CheckName::Kl, Some(Skip::Kl)),
    (CheckName::KlP99, Some(Skip::Kl)),
    (CheckName::Top1, Some(Skip::Top1)),
    (CheckName::Cosine, Some(Skip::Cosine)),
    (CheckName::Scores, Some(Skip::Scores)),
    (CheckName::Order, Some(Skip::Order)),
    (CheckName::Generation, Some(Skip::Generation)),
    (CheckName::Speed, Some(Skip::Speed)),
];

/// The main figures of a report. A figure is null if its check did not run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    /// Mean KL(reference || engine), in nats.
    pub kl_mean: Option<f64>,
    pub kl_p99: Option<f64>,
    /// The share of positions at which the engine and the reference give the same likeliest token.
    pub top1: Option<f64>,
    /// For an embedding model, the lowest similarity of a text's vector with the reference's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cosine: Option<f64>,
    /// For a reranker, the root mean square error of its scores, relative to the spread of the reference's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score_error: Option<f64>,
    /// For a reranker, the share of comparisons of two scores in which it agrees with the reference.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<f64>,
    /// The engine's perplexity on plain English.
    pub perplexity: Option<f64>,
    pub reference_perplexity: Option<f64>,
    pub tokens_per_second: Option<f64>,
    /// How many positions were compared.
    pub tokens: usize,
    /// Up to which position `context` compared the engine with its reference.
    #[serde(default)]
    pub reach: Option<usize>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Verdict {
    pub passed: bool,
    #[serde(flatten)]
    pub figures: Figures,
    pub checks: Vec<Check>,
    /// The result of `validate.eval`.
    pub eval: Option<Evaluation>,
    /// What the model can do in a chat. It is left out if the model has no template, or the gate did not get so far.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<Capabilities>,
}

impl Verdict {
    /// Starts a verdict in which the checks that do not apply are marked as skipped.
    pub(crate) fn new(limits: &Limits) -> Self {
        let mut verdict = Self::default();
        for (name, skip) in REQUIRED_CHECKS {
            if skip.is_some_and(|skip| !limits.applies(skip)) {
                verdict.add(Check::skipped_by_spec(name));
            }
        }
        verdict
    }

    pub(crate) fn add(&mut self, check: Check) {
        self.checks.push(check);
    }

    /// Adds the check `speed`, and records its value among the figures.
    pub(crate) fn add_speed(&mut self, check: Check) {
        self.figures.tokens_per_second = check.value;
        self.add(check);
    }

    /// Adds the check in place of any that has the same name.
    pub(crate) fn replace(&mut self, check: Check) {
        self.remove(check.name);
        self.add(check);
    }

    fn remove(&mut self, name: CheckName) {
        self.checks.retain(|check| check.name != name);
    }

    /// Marks those of the checks as skipped that the verdict does not have yet.
    pub(crate) fn skip_missing(&mut self, names: &[CheckName], reason: &str) {
        for &name in names {
            if !self.has(name) {
                self.add(Check::skipped(name, reason));
            }
        }
    }

    pub(crate) fn find(&self, name: CheckName) -> Option<&Check> {
        self.checks.iter().find(|check| check.name == name)
    }

    pub(crate) fn has(&self, name: CheckName) -> bool {
        self.find(name).is_some()
    }

    /// Records how many positions these checks looked at. Checks that were skipped or ran elsewhere are left alone.
    pub(crate) fn set_reach(&mut self, names: &[CheckName], positions: usize) {
        for check in &mut self.checks {
            if names.contains(&check.name) && check.ran == Ran::Runtime {
                check.reach = Some(positions);
            }
        }
    }

    pub(crate) fn has_failed(&self, name: CheckName) -> bool {
        self.failures().any(|check| check.name == name)
    }

    pub(crate) fn has_failure(&self) -> bool {
        self.failures().next().is_some()
    }

    /// Decides whether the engine passed, and sorts the checks. It passes only if no check failed and every
    /// required check either ran or was skipped for a reason.
    pub(crate) fn finalize(mut self, limits: &Limits) -> Self {
        self.passed = !self.has_failure();
        for (name, skip) in REQUIRED_CHECKS {
            if skip.is_some_and(|skip| !limits.model_has_check(skip)) {
                self.remove(name);
            } else if !self.has(name) {
                self.add(Check::skipped(name, "not reached"));
                self.passed = false;
            }
        }
        self.checks.sort_by_key(|check| check.name);
        self
    }

    pub fn failures(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| check.has_failed())
    }

    /// For a refused engine, says what failed and by how much, with the hint for the likeliest cause.
    pub fn refusal(&self) -> Option<Problem> {
        if self.passed {
            return None;
        }
        let failures: Vec<String> =
            self.failures().map(|check| format!("{}: {}", check.name, check.detail)).collect();
        let hint = self.failures().find_map(|check| check.hint.clone()).unwrap_or_default();
        Some(Problem::new(format!("the gate refused the engine: {}", failures.join("; ")), hint))
    }
}

#[cfg(test)]
mod tests {
    use enginery_runtime::KvCache;

    use super::*;

    #[test]
    fn an_engine_passes_only_if_every_required_check_ran() {
        let limits = Limits::defaults(&Default::default(), 8, KvCache::Float16);
        let mut complete = Verdict::default();
        for (name, _) in REQUIRED_CHECKS {
            complete.add(Check::passed(name, ""));
        }
        let complete = complete.finalize(&limits);
        assert!(complete.passed);

        for check in &complete.checks {
            let mut incomplete = complete.clone();
            incomplete.remove(check.name);
            assert!(!incomplete.finalize(&limits).passed, "{}", check.name);
        }
    }
}
