//! The result of one check, as it appears in a report.

use enginery_model::{Error, Problem};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The checks, with the more basic first: the first that fails is the likeliest cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Name")]
pub enum CheckName {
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
    Scores,
    Order,
    Generation,
    Turns,
    Calls,
    Prompt,
    Speed,
    Eval,
    Adapter,
}

impl CheckName {
    /// The checks that compare the engine's outputs for the corpus with the reference's.
    pub(crate) const COMPARISONS: [Self; 6] =
        [Self::Kl, Self::KlP99, Self::Top1, Self::Cosine, Self::Scores, Self::Order];
}

impl std::fmt::Display for CheckName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

/// Where a check ran.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ran {
    /// It ran on the runtime that will serve the engine.
    Runtime,
    /// It ran on the reference, with the engine's files and its runtime's rounding.
    Simulation,
    /// It ran on the same bytes, where the engine was built.
    Elsewhere,
    Skipped,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub name: CheckName,
    pub ran: Ran,
    /// It is null if the check was skipped.
    pub passed: Option<bool>,
    pub value: Option<f64>,
    pub limit: Option<f64>,
    /// How many positions the check's longest text spanned, if it ran the model on texts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reach: Option<usize>,
    pub detail: String,
    /// What to try, if the check failed.
    pub hint: Option<String>,
}

impl Check {
    /// Makes a check that ran on the runtime. The hint is kept only if it failed.
    pub(crate) fn new(name: CheckName, passed: bool, detail: impl Into<String>, hint: &str) -> Self {
        Self {
            name,
            ran: Ran::Runtime,
            passed: Some(passed),
            value: None,
            limit: None,
            reach: None,
            detail: detail.into(),
            hint: if passed { None } else { Some(hint.to_owned()) },
        }
    }

    pub(crate) fn passed(name: CheckName, detail: impl Into<String>) -> Self {
        Self::new(name, true, detail, "")
    }

    pub(crate) fn failed(name: CheckName, detail: impl Into<String>, hint: &str) -> Self {
        Self::new(name, false, detail, hint)
    }

    pub(crate) fn skipped(name: CheckName, reason: &str) -> Self {
        Self { ran: Ran::Skipped, passed: None, ..Self::passed(name, reason) }
    }

    pub(crate) fn skipped_by_spec(name: CheckName) -> Self {
        Self::skipped(name, "named in `validate.skip`")
    }

    /// Returns the check, or a failed one with the problem that kept it from running.
    pub(crate) fn or_failed(name: CheckName, result: Result<Self, Problem>) -> Self {
        result.unwrap_or_else(|problem| Self::failed(name, problem.message, &problem.hint))
    }

    /// Makes a check that passes if `value` is at most `limit`. Its detail starts with `subject`.
    pub(crate) fn at_most(name: CheckName, subject: &str, value: f64, limit: f64, hint: &str) -> Self {
        // The comparison has this form so that NaN fails.
        let passed = value <= limit;
        let relation = if passed {
            "within".into()
        } else if limit == 0.0 {
            "above".into()
        } else {
            format!("{} times", three_digits(value / limit))
        };
        let detail =
            format!("{subject} is {}, {relation} the limit of {}", three_digits(value), three_digits(limit));
        Self::new(name, passed, detail, hint).with_value(value, Some(limit))
    }

    /// Makes a check that passes if `value` is at least `limit`. Its detail starts with `subject`.
    pub(crate) fn at_least(name: CheckName, subject: &str, value: f64, limit: f64, hint: &str) -> Self {
        // The comparison has this form so that NaN fails.
        let passed = value >= limit;
        let relation =
            if passed { "no less than".into() } else { format!("{} below", three_digits(limit - value)) };
        let detail = format!(
            "{subject} is {}, {relation} the minimum of {}",
            three_digits(value),
            three_digits(limit)
        );
        Self::new(name, passed, detail, hint).with_value(value, Some(limit))
    }

    /// Records the measured value. NaN and infinity become null, since JSON cannot hold them.
    pub(crate) fn with_value(self, value: f64, limit: Option<f64>) -> Self {
        Self { value: value.is_finite().then_some(value), limit, ..self }
    }

    pub(crate) fn with_reach(self, positions: usize) -> Self {
        Self { reach: Some(positions), ..self }
    }

    pub(crate) fn in_simulation(self) -> Self {
        Self { ran: Ran::Simulation, ..self }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.passed == Some(false)
    }
}

/// Converts any error, one of I/O too, into a problem that can fail a check.
pub(crate) fn into_problem(error: Error) -> Problem {
    Vec::from(error).swap_remove(0)
}

/// Formats a figure with three significant digits. A very small or very large one gets two, and an exponent.
pub(crate) fn three_digits(value: f64) -> String {
    match format!("{value:.2e}").parse::<f64>() {
        Ok(rounded) if rounded == 0.0 || (1e-4..1e7).contains(&rounded) => rounded.to_string(),
        _ => format!("{value:.1e}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nan_meets_no_limit() {
        assert!(Check::at_most(CheckName::Kl, "KL", f64::NAN, 1.0, "").has_failed());
        assert!(Check::at_least(CheckName::Top1, "top-1", f64::NAN, 0.0, "").has_failed());
    }

    #[test]
    fn a_failed_check_says_by_how_much() {
        let too_high = Check::at_most(CheckName::Kl, "KL", 0.123456, 0.02, "");
        assert_eq!(too_high.detail, "KL is 0.123, 6.17 times the limit of 0.02");
        let too_low = Check::at_least(CheckName::Top1, "top-1", 0.75, 0.9, "");
        assert_eq!(too_low.detail, "top-1 is 0.75, 0.15 below the minimum of 0.9");
    }
}
