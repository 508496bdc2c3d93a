//! The rules for the keys under `validate`.

use enginery_gate::{Metric, PromptCheck, Skip};

use super::violations::{REMOVE_IT, REMOVE_ONE, Violations};
use crate::keys::validate::{EvalKeys, Validate};

pub fn check(validate: &Validate, violations: &mut Violations) {
    let mut refuse_if_skipped = |key: &str, limit: Option<f64>, check: Skip| {
        if limit.is_some() && validate.skip.contains(&check) {
            violations.add(key, "is set, but `validate.skip` names its check", REMOVE_ONE);
        }
    };
    refuse_if_skipped("validate.max_kl", validate.max_kl, Skip::Kl);
    refuse_if_skipped("validate.max_kl_p99", validate.max_kl_p99, Skip::Kl);
    refuse_if_skipped("validate.min_top1", validate.min_top1, Skip::Top1);
    refuse_if_skipped("validate.min_cosine", validate.min_cosine, Skip::Cosine);
    refuse_if_skipped("validate.max_score_error", validate.max_score_error, Skip::Scores);
    refuse_if_skipped("validate.min_order", validate.min_order, Skip::Order);
    refuse_if_skipped("validate.max_perplexity", validate.max_perplexity, Skip::Perplexity);
    refuse_if_skipped("validate.min_tokens_per_second", validate.min_tokens_per_second, Skip::Speed);

    if let Some(eval) = &validate.eval {
        check_eval(eval, violations);
    }
    for (index, prompt) in validate.prompts.iter().enumerate() {
        check_prompt(index, prompt, violations);
    }
}

fn check_prompt(index: usize, prompt: &PromptCheck, violations: &mut Violations) {
    let mut refuse = |cause: &str, hint: &str| {
        let message = format!("`validate.prompts[{index}]` {cause}");
        violations.add_message(&format!("validate.prompts.{index}"), message, hint);
    };
    if prompt.chat.is_some() == prompt.prompt.is_some() {
        refuse("needs either `chat` or `prompt`", "`chat` goes through the chat template; `prompt` does not");
    }
    if prompt.contains.is_none() && prompt.call.is_none() {
        refuse("needs `contains` or `call`", "say what the reply must have");
    }
    if prompt.prompt.is_some() && !prompt.tools.is_empty() {
        refuse("has `tools`, which a plain `prompt` cannot offer", "use `chat`");
    }
    if let Some(call) = &prompt.call
        && !prompt.tools.iter().any(|tool| tool.name == call.name)
    {
        refuse(
            "expects a call of a tool that its `tools` do not have",
            "list the tool there, with its `parameters`",
        );
    }
}

fn check_eval(eval: &EvalKeys, violations: &mut Violations) {
    let measures_loss = eval.metric == Some(Metric::Loss);
    if measures_loss && eval.max_new_tokens.is_some() {
        violations.add("validate.eval.max_new_tokens", "has no effect on `loss`", REMOVE_IT);
    }
    if !measures_loss && eval.max_regression.is_some_and(|share| share > 1.0) {
        violations.add(
            "validate.eval.max_regression",
            "is a share of the cases, from 0 to 1",
            "write 5% as 0.05",
        );
    }
}
