//! The result of the check `eval` in a report, and how it follows from the scores of the single cases.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::cases::{Eval, Metric};
use crate::check::three_digits;

/// A report lists this many flipped cases, the worst first.
const MAX_FLIPS: usize = 100;
/// A flipped case shows this much of each reply.
const SHOWN_REPLY_CHARACTERS: usize = 200;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Evaluation {
    pub metric: Metric,
    pub cases: usize,
    /// The share of right replies, or the loss in nats a token.
    pub score: f64,
    /// The engine that was the release.
    pub baseline: Option<String>,
    pub baseline_score: Option<f64>,
    /// How much worse the score is than the baseline's. It is negative if the score is better.
    pub regression: Option<f64>,
    /// The cases that became wrong or right, or whose loss moved by more than the limit.
    pub flipped: Vec<Flip>,
}

/// A case on which the engine and the baseline differ.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Flip {
    /// The case's `id`, or its line.
    pub case: String,
    pub worse: bool,
    /// The start of the baseline's reply, or its loss.
    pub before: String,
    /// The start of the engine's reply, or its loss.
    pub after: String,
}

/// How one engine did on one case.
pub struct CaseScore {
    /// For the loss, the nats of `expected`. Otherwise it is 1 for a wrong reply and 0 for a right one.
    pub cost: f64,
    /// How much the case counts in the mean: the tokens of `expected` for the loss, and otherwise 1.
    pub weight: f64,
    /// The generated reply. It is `None` if the metric is the loss, which generates nothing.
    pub reply: Option<String>,
}

impl Evaluation {
    /// Sums up the scores of all cases. Both sides' losses are divided by the engine's tokens, so that another
    /// tokenizer does not move them.
    pub(crate) fn new(eval: &Eval, engine: &[CaseScore], baseline: Option<&[CaseScore]>) -> Self {
        let total_weight: f64 = engine.iter().map(|score| score.weight).sum();
        let mean_score = |scores: &[CaseScore]| match eval.metric {
            Metric::Loss => total_cost(scores) / total_weight,
            Metric::Exact | Metric::Contains => (total_weight - total_cost(scores)) / total_weight,
        };
        Self {
            metric: eval.metric,
            cases: engine.len(),
            score: mean_score(engine),
            baseline: eval.baseline.as_ref().map(|baseline| baseline.engine.clone()),
            baseline_score: baseline.map(mean_score),
            regression: baseline.map(|baseline| (total_cost(engine) - total_cost(baseline)) / total_weight),
            flipped: find_flips(eval, engine, baseline.unwrap_or_default()),
        }
    }
}

fn total_cost(scores: &[CaseScore]) -> f64 {
    scores.iter().map(|score| score.cost).sum()
}

fn find_flips(eval: &Eval, engine: &[CaseScore], baseline: &[CaseScore]) -> Vec<Flip> {
    let threshold = if eval.metric == Metric::Loss { eval.max_regression } else { 0.0 };
    let mut flips_with_regression = Vec::new();
    for ((case, after), before) in eval.cases.iter().zip(engine).zip(baseline) {
        let regression = (after.cost - before.cost) / after.weight;
        if regression.abs() > threshold {
            let flip = Flip {
                case: case.id.clone(),
                worse: regression > 0.0,
                before: describe_score(before, after.weight),
                after: describe_score(after, after.weight),
            };
            flips_with_regression.push((flip, regression));
        }
    }
    flips_with_regression.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    flips_with_regression.into_iter().take(MAX_FLIPS).map(|(flip, _)| flip).collect()
}

/// Returns the start of the reply, or else the loss per token, given the number of `tokens`.
fn describe_score(score: &CaseScore, tokens: f64) -> String {
    match &score.reply {
        Some(reply) => reply.chars().take(SHOWN_REPLY_CHARACTERS).collect(),
        None => three_digits(score.cost / tokens),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::eval::cases::Case;

    #[test]
    fn losses_are_divided_by_the_engine_s_tokens_and_the_worst_flip_comes_first() {
        let case =
            |id: &str| Case { id: id.into(), chat: None, messages: None, prompt: None, expected: "".into() };
        let cases = vec![case("better"), case("same"), case("worse")];
        let eval =
            Eval { cases, metric: Metric::Loss, max_regression: 0.1, max_new_tokens: 1, baseline: None };
        let engine = [1.0, 2.0, 9.0].map(|cost| CaseScore { cost, weight: 2.0, reply: None });
        let baseline = [2.0, 2.0, 5.0].map(|cost| CaseScore { cost, weight: 7.0, reply: None });

        let evaluation = Evaluation::new(&eval, &engine, Some(&baseline));
        assert_eq!(evaluation.score, 2.0);
        assert_eq!(evaluation.baseline_score, Some(1.5));
        assert_eq!(evaluation.regression, Some(0.5));
        let flips: Vec<_> = evaluation.flipped.iter().map(|flip| (flip.case.as_str(), flip.worse)).collect();
        assert_eq!(flips, [("worse", true), ("better", false)]);
    }
}
