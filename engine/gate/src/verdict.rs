use enginery_model::Problem;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Evaluation, Limits, Skip};

/// The checks, with the more basic first: the first that fails is the likeliest cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Name {
    Weights,
    Finite,
    Tokenizer,
    Settings,
    Conversion,
    Perplexity,
    Activations,
    Context,
    Kl,
    KlP99,
    Top1,
    Cosine,
    Generation,
    Turns,
    Prompt,
    Speed,
    Eval,
    Adapter,
}

/// Every check but `activations`, `turns`, `prompt`, `eval` and `adapter`, with the word that leaves it out.
const STANDING: [(Name, Option<Skip>); 13] = [
    (Name::Weights, None),
    (Name::Finite, None),
    (Name::Tokenizer, Some(Skip::Tokenizer)),
    (Name::Settings, Some(Skip::Settings)),
    (Name::Conversion, Some(Skip::Conversion)),
    (Name::Perplexity, Some(Skip::Perplexity)),
    (Name::Context, Some(Skip::Context)),
    (Name::Kl, Some(Skip::Kl)),
    (Name::KlP99, Some(Skip::Kl)),
    (Name::Top1, Some(Skip::Top1)),
    (Name::Cosine, Some(Skip::Cosine)),
    (Name::Generation, Some(Skip::Generation)),
    (Name::Speed, Some(Skip::Speed)),
];

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ran {
    /// On the runtime that will serve the engine.
    Runtime,
    /// On the reference, with the engine's files and its runtime's rounding.
    Simulation,
    /// On the same bytes, where the engine was built.
    Elsewhere,
    Skipped,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub name: Name,
    pub ran: Ran,
    /// Null if it was skipped.
    pub passed: Option<bool>,
    pub value: Option<f64>,
    pub limit: Option<f64>,
    /// How many positions its longest text spanned, if it ran the model on texts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reach: Option<usize>,
    pub detail: String,
    /// What to try, if it failed.
    pub hint: Option<String>,
}

impl Check {
    pub(crate) fn new(name: Name, passed: bool, detail: impl Into<String>, hint: &str) -> Self {
        let hint = (!passed).then(|| hint.to_owned());
        Self {
            name,
            ran: Ran::Runtime,
            passed: Some(passed),
            value: None,
            limit: None,
            reach: None,
            detail: detail.into(),
            hint,
        }
    }

    pub(crate) fn at_most(name: Name, what: &str, value: f64, limit: f64, hint: &str) -> Self {
        // Written so that NaN fails.
        let passed = value <= limit;
        let side = match passed {
            true => "within".into(),
            false if limit == 0.0 => "above".into(),
            false => format!("{} times", short(value / limit)),
        };
        let detail = format!("{what} is {}, {side} the limit of {}", short(value), short(limit));
        Self::new(name, passed, detail, hint).measured(value, Some(limit))
    }

    pub(crate) fn at_least(name: Name, what: &str, value: f64, limit: f64, hint: &str) -> Self {
        let passed = value >= limit;
        let side = if passed { "no less than".into() } else { format!("{} below", short(limit - value)) };
        let detail = format!("{what} is {}, {side} the minimum of {}", short(value), short(limit));
        Self::new(name, passed, detail, hint).measured(value, Some(limit))
    }

    pub(crate) fn measured(self, value: f64, limit: Option<f64>) -> Self {
        Self { value: value.is_finite().then_some(value), limit, ..self }
    }

    pub(crate) fn reaching(self, positions: usize) -> Self {
        Self { reach: Some(positions), ..self }
    }

    pub(crate) fn skipped(name: Name, reason: &str) -> Self {
        Self { ran: Ran::Skipped, passed: None, ..Self::new(name, true, reason, "") }
    }
}

/// Three significant digits.
pub(crate) fn short(value: f64) -> String {
    match format!("{value:.2e}").parse::<f64>() {
        Ok(rounded) if rounded == 0.0 || (1e-4..1e7).contains(&rounded) => rounded.to_string(),
        _ => format!("{value:.1e}"),
    }
}

/// A figure is null if its check did not run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    /// Mean KL(reference || engine), in nats.
    pub kl_mean: Option<f64>,
    pub kl_p99: Option<f64>,
    /// The share of positions at which both give the same likeliest token.
    pub top1: Option<f64>,
    /// For an embedding model, the lowest similarity of a text's vector with the reference's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cosine: Option<f64>,
    /// The engine's, on plain English.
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
}

impl Verdict {
    pub(crate) fn new(limits: &Limits) -> Self {
        let skipped = STANDING.iter().filter(|(_, word)| word.is_some_and(|word| !limits.applies(word)));
        let checks = skipped.map(|(name, _)| Check::skipped(*name, "named in `validate.skip`")).collect();
        Self { checks, ..Self::default() }
    }

    pub(crate) fn add(&mut self, check: Check) {
        self.checks.push(check);
    }

    /// In place of any check of that name.
    pub(crate) fn replace(&mut self, check: Check) {
        self.checks.retain(|other| other.name != check.name);
        self.add(check);
    }

    /// For checks that have nothing to compare with.
    pub(crate) fn skip_if(&mut self, is_skipped: bool, names: &[Name], reason: &str) {
        let open: Vec<_> = names
            .iter()
            .filter(|name| is_skipped && self.checks.iter().all(|check| check.name != **name))
            .collect();
        open.into_iter().for_each(|name| self.add(Check::skipped(*name, reason)));
    }

    pub(crate) fn find(&self, name: Name) -> Option<&Check> {
        self.checks.iter().find(|check| check.name == name)
    }

    pub(crate) fn value(&self, name: Name) -> Option<f64> {
        self.find(name)?.value
    }

    /// Notes how many positions those of these checks that ran here have looked at.
    pub(crate) fn note_reach(&mut self, names: &[Name], positions: usize) {
        for check in &mut self.checks {
            if names.contains(&check.name) && check.ran == Ran::Runtime {
                check.reach = Some(positions);
            }
        }
    }

    pub(crate) fn has_failed(&self, name: Name) -> bool {
        self.failures().any(|check| check.name == name)
    }

    pub(crate) fn has_failure(&self) -> bool {
        self.failures().next().is_some()
    }

    /// An engine passes only if every check is accounted for.
    pub(crate) fn close(mut self, limits: &Limits) -> Self {
        self.passed = !self.has_failure();
        for (name, word) in STANDING {
            if word.is_some_and(|word| !limits.concerns(word)) {
                self.checks.retain(|check| check.name != name);
            } else if self.checks.iter().all(|check| check.name != name) {
                self.add(Check::skipped(name, "not reached"));
                self.passed = false;
            }
        }
        self.checks.sort_by_key(|check| check.name);
        self
    }

    pub fn failures(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| check.passed == Some(false))
    }

    /// What failed and by how much, with the advice for the likeliest cause.
    pub fn refusal(&self) -> Option<Problem> {
        let all: Vec<String> =
            self.failures().map(|check| format!("{}: {}", check.name, check.detail)).collect();
        let hint = self.failures().find_map(|check| check.hint.clone()).unwrap_or_default();
        (!self.passed).then(|| Problem::new(format!("the gate refused the engine: {}", all.join("; ")), hint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nan_meets_no_limit() {
        assert_eq!(Check::at_most(Name::Kl, "KL", f64::NAN, 1.0, "").passed, Some(false));
        assert_eq!(Check::at_least(Name::Top1, "top-1", f64::NAN, 0.0, "").passed, Some(false));
    }

    #[test]
    fn a_check_that_never_ran_fails_the_verdict() {
        let limits = Limits::defaults(&Default::default(), 8, enginery_runtime::KvCache::Float16);
        assert!(!Verdict::default().close(&limits).passed);
    }
}
