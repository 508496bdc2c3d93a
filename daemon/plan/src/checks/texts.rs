//! Checks the texts that a spec gives the model: its chat template, its prompts and its eval cases.

use enginery_gate::{Eval, Limits};
use enginery_model::Problem;
use enginery_model::text::TextProcessor;
use enginery_spec::Job;

use crate::limits::eval;
use crate::problems::{REMOVE_IT, SpecProblems};

const TOO_LONG_HINT: &str = "change it, or raise `target.sequence_length`";

pub fn check_texts(
    job: &Job,
    text: &TextProcessor,
    sequence_length: usize,
    limits: &Limits,
    problems: &mut SpecProblems,
) {
    check_template(job, text, problems);
    for (index, prompt) in job.spec.validate.prompts.iter().enumerate() {
        let key = format!("validate.prompts[{index}]");
        match prompt.encode(text, limits) {
            Err(Problem { message, hint }) => problems.explain(&key, &message, &hint),
            Ok(ids) if ids.is_empty() || ids.len() >= sequence_length => {
                let cause = format!("has {} tokens, not 1 to {}", ids.len(), sequence_length - 1);
                problems.refuse_at_key(&key, &cause, TOO_LONG_HINT);
            }
            Ok(_) => {}
        }
    }
    if let Some(eval) = eval(job)
        && let Err(Problem { message, hint }) = check_eval_cases(&eval, text, sequence_length, limits)
    {
        problems.explain("validate.eval.file", &message, &hint);
    }
}

fn check_template(job: &Job, text: &TextProcessor, problems: &mut SpecProblems) {
    let serve = job.spec.serve.clone().unwrap_or_default();
    match &text.template {
        None => {
            let cause = "has no effect on a model without a chat template";
            if serve.special_tokens.is_some() {
                problems.refuse_at_key("serve.special_tokens", cause, REMOVE_IT);
            }
            if serve.system.is_some() {
                problems.refuse_at_key("serve.system", cause, REMOVE_IT);
            }
        }
        // The gate would not notice a template that drops messages: the engine and the reference share the template,
        // and both would still reply.
        Some(template) if template.drops_messages() => {
            let cause = "the template leaves the user's message out of the prompt";
            let hint = "the template must write each `message.content`; correct it, or name another";
            problems.explain("model.chat_template", cause, hint);
        }
        _ => {}
    }
}

/// Fails at the first case that cannot be run.
fn check_eval_cases(
    eval: &Eval,
    text: &TextProcessor,
    sequence_length: usize,
    limits: &Limits,
) -> Result<(), Problem> {
    let encoder = limits.chat_encoder(text)?;
    for case in eval.cases.iter() {
        let (prompt, expected) = case
            .encode(&encoder, eval.metric)
            .map_err(|Problem { message, hint }| Problem::new(format!("{}: {message}", case.id), hint))?;
        if prompt.is_empty() || prompt.len() + expected.len().max(1) > sequence_length {
            let tokens = prompt.len() + expected.len();
            let message =
                format!("{}: the case has {tokens} tokens, and the limit is {sequence_length}", case.id);
            return Err(Problem::new(message, TOO_LONG_HINT));
        }
    }
    Ok(())
}
