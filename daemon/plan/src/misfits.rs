//! Settings of a spec that its model cannot have.

use enginery_gate::Limits;
use enginery_model::text::{Template, Text};
use enginery_model::{Problem, Summary};
use enginery_runtime::Load;
use enginery_spec::Job;

use crate::eval;
use crate::survey::Survey;

pub fn misfits(job: &Job, survey: &Survey, load: Load, limits: &Limits, has_reference: bool) -> Vec<Problem> {
    let model = &survey.contents.summary;
    let mut problems = Vec::new();
    let mut refuse = |key: &str, cause: String, hint: &str| {
        problems.push(job.place_of(key).problem(format!("`{key}`{cause}"), hint));
    };
    let (length, positions) = (load.sequence_length, model.positions.saturating_sub(model.soft_prompt));
    if length > positions {
        let cause = format!(" is {length}, but the model has {positions} positions");
        refuse("target.sequence_length", cause, &format!("set it to {positions} or less"));
    } else if (Load { sequence_length: length + model.soft_prompt, ..load }).cells() > Load::MAX_CELLS {
        let cause = format!(": the KV cache cannot hold {} sequences of {length} tokens", load.batch_size);
        let most = Load::MAX_CELLS / (length + model.soft_prompt).next_multiple_of(256);
        refuse("target.batch_size", cause, &format!("set it to {most} or less"));
    }
    if job.runtime().is_embedded() && load.kv_cache.is_quantized() && !model.head_size.is_multiple_of(32) {
        let cause =
            format!(": {} needs a head size that divides by 32, not {}", load.kv_cache, model.head_size);
        refuse("quantization.kv_cache", cause, "use `kv_cache: float16`");
    }
    idle_keys(job, model, has_reference, &mut refuse);
    if let Some(reference) = &survey.reference {
        let sizes = |model: &Summary| (model.vocabulary, model.embedding.as_ref().map(|_| model.hidden));
        if sizes(reference) != sizes(model)
            || reference.positions
                < (length + model.soft_prompt).min(model.positions).min(512 + model.soft_prompt)
        {
            refuse(
                "validate.reference",
                format!(" is another model: {reference}; not {model}"),
                "name the model that this one was made from",
            );
        }
    }
    let vocabulary = survey.text.as_ref().map_or(model.vocabulary, |text| text.tokenizer.size());
    let defaults = job.spec.serve.as_ref().map(|serve| &serve.defaults);
    if let Some((key, range)) = defaults.and_then(|defaults| defaults.fault(vocabulary)) {
        refuse(
            &format!("serve.defaults.{key}"),
            format!(" must be {range}"),
            "correct it, or remove the key",
        );
    }
    if vocabulary > model.vocabulary {
        let cause = format!(": the tokenizer has {vocabulary} tokens, but the GGUF {}", model.vocabulary);
        let key = if survey.reference.is_some() { "validate.reference" } else { "model.file" };
        refuse(key, cause, "check that the tokenizer belongs to this model");
    }
    if let Some(text) = survey.text.as_ref().filter(|_| model.embedding.is_none()) {
        texts(job, text, length, limits, &mut refuse);
    }
    problems
}

/// Keys that would have no effect on a model of this kind.
fn idle_keys(job: &Job, model: &Summary, has_reference: bool, refuse: &mut impl FnMut(&str, String, &str)) {
    let (spec, validate, embeds) = (&job.spec, &job.spec.validate, model.embedding.is_some());
    if embeds && spec.model.follow.is_some() {
        let cause = ": new weights of an embedding model would not match the vectors in your index".into();
        refuse(
            "model.follow",
            cause,
            "remove it; run `enginery rebuild` when you are ready to embed everything again",
        );
    }
    let compared = [
        ("validate.max_kl", validate.max_kl.is_some()),
        ("validate.max_kl_p99", validate.max_kl_p99.is_some()),
        ("validate.min_top1", validate.min_top1.is_some()),
    ];
    let generating = [
        ("model.chat_template", spec.model.chat_template.is_some()),
        ("quantization.kv_cache", spec.quantization.kv_cache.is_some()),
        ("validate.max_perplexity", validate.max_perplexity.is_some()),
        ("validate.prompts", !validate.prompts.is_empty()),
        ("validate.eval", validate.eval.is_some()),
        ("serve.defaults", spec.serve.as_ref().is_some_and(|serve| serve.defaults != Default::default())),
        ("serve.special_tokens", spec.serve.as_ref().is_some_and(|serve| serve.special_tokens.is_some())),
    ];
    let cosine = [("validate.min_cosine", validate.min_cosine.is_some())];
    let embedding = [("serve.token_ids", spec.serve.as_ref().is_some_and(|serve| serve.token_ids.is_some()))];
    let (foreign, own, kind) = match embeds {
        true => ([&compared[..], &generating].concat(), &cosine[..], "an embedding model"),
        false => ([cosine, embedding].concat(), &compared[..], "a model that generates text"),
    };
    for (key, _) in foreign.iter().filter(|(_, is_set)| *is_set) {
        refuse(key, format!(" has no effect on {kind}"), "remove it");
    }
    for (key, _) in own.iter().filter(|(_, is_set)| *is_set && !has_reference) {
        refuse(
            key,
            " needs a reference, and a ready GGUF has none".into(),
            "name its original in `validate.reference`",
        );
    }
}

/// What the spec has the model read.
fn texts(
    job: &Job,
    text: &Text,
    length: usize,
    limits: &Limits,
    refuse: &mut impl FnMut(&str, String, &str),
) {
    if text.template.is_none() && job.spec.serve.as_ref().is_some_and(|serve| serve.special_tokens.is_some())
    {
        refuse(
            "serve.special_tokens",
            " has no effect on a model without a chat template".into(),
            "remove it",
        );
    }
    // Engine and reference would share such a template, and the model would still say something.
    if text.template.as_ref().is_some_and(Template::drops_messages) {
        let hint = "the template must write each `message.content`; correct it, or name another";
        refuse(
            "model.chat_template",
            ": the template leaves the user's message out of the prompt".into(),
            hint,
        );
    }
    for (index, prompt) in job.spec.validate.prompts.iter().enumerate() {
        let key = format!("validate.prompts[{index}]");
        match prompt.ids(text, limits) {
            Err(Problem { message, hint }) => refuse(&key, format!(": {message}"), &hint),
            Ok(ids) if !(1..length).contains(&ids.len()) => {
                let cause = format!(" has {} tokens, not 1 to {}", ids.len(), length - 1);
                refuse(&key, cause, "change it, or raise `target.sequence_length`");
            }
            Ok(_) => {}
        }
    }
    let misfit = eval(job).and_then(|eval| {
        let encoder = match limits.chat_encoder(text) {
            Ok(encoder) => encoder,
            Err(Problem { message, hint }) => return Some((message, hint)),
        };
        eval.cases.iter().find_map(|case| match case.ids(&encoder, eval.metric) {
            Err(Problem { message, hint }) => Some((format!("{}: {message}", case.id), hint)),
            Ok((prompt, expected)) if prompt.is_empty() || prompt.len() + expected.len().max(1) > length => {
                Some((
                    format!(
                        "{}: the case has {} tokens, and the limit is {length}",
                        case.id,
                        prompt.len() + expected.len()
                    ),
                    "change it, or raise `target.sequence_length`".into(),
                ))
            }
            Ok(_) => None,
        })
    });
    misfit.into_iter().for_each(|(cause, hint)| refuse("validate.eval.file", format!(": {cause}"), &hint));
}
