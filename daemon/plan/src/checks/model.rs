//! Checks a spec against the sizes and the kind of its model.

use enginery_artifact::EngineKind;
use enginery_model::{Summary, counted};
use enginery_runtime::Load;
use enginery_spec::Job;

use crate::input::PlanInput;
use crate::inspection::Inspection;
use crate::problems::{REMOVE_IT, SpecProblems};

/// ggml quantizes a KV cache in blocks of this many values, and a block must not span two heads.
const KV_BLOCK_SIZE: usize = 32;

pub fn check_model(
    job: &Job,
    input: &PlanInput,
    inspection: &Inspection,
    kind: EngineKind,
    load: Load,
    problems: &mut SpecProblems,
) {
    let model = &inspection.contents.summary;
    check_load(model, load, problems);
    match kind {
        EngineKind::Embedded => check_kv_blocks(model, load, problems),
        EngineKind::Export(_) => {}
    }
    if model.embedding.is_some() {
        refuse_generation_keys(job, problems);
    } else {
        refuse_embedding_keys(job, problems);
    }
    let has_reference =
        input.prebuilt().is_some() || job.reference.is_some() || inspection.choices.is_compiled();
    if !has_reference {
        refuse_comparisons(job, model, problems);
    }
    if let Some(reference) = &inspection.reference {
        check_reference(model, reference, load, problems);
    }
    check_vocabulary(job, inspection, problems);
}

fn check_load(model: &Summary, load: Load, problems: &mut SpecProblems) {
    let length = load.sequence_length;
    let positions = model.positions.saturating_sub(model.soft_prompt);
    if length > positions {
        let cause = format!("is {length}, but the model has {positions} positions");
        problems.refuse_at_key("target.sequence_length", &cause, &format!("set it to {positions} or less"));
        return;
    }
    let with_soft_prompt = Load { sequence_length: length + model.soft_prompt, ..load };
    if with_soft_prompt.cells() > Load::MAX_CELLS {
        let cause =
            format!("the KV cache cannot hold {} of {length} tokens", counted(load.batch_size, "sequence"));
        let max_batch_size =
            Load::MAX_CELLS / with_soft_prompt.sequence_length.next_multiple_of(Load::CELL_STEP);
        problems.explain("target.batch_size", &cause, &format!("set it to {max_batch_size} or less"));
    }
}

fn check_kv_blocks(model: &Summary, load: Load, problems: &mut SpecProblems) {
    if load.kv_cache.is_quantized() && !model.head_size.is_multiple_of(KV_BLOCK_SIZE) {
        let cause = format!(
            "{} needs a head size that divides by {KV_BLOCK_SIZE}, not {}",
            load.kv_cache, model.head_size
        );
        problems.explain("quantization.kv_cache", &cause, "use `kv_cache: float16`");
    }
}

/// Refuses the keys that only a model that generates text can have.
fn refuse_generation_keys(job: &Job, problems: &mut SpecProblems) {
    let spec = &job.spec;
    if spec.model.follow.is_some() {
        let cause = "new weights of an embedding model would not match the vectors in your index";
        let hint = "remove it; run `enginery rebuild` when you are ready to embed everything again";
        problems.explain("model.follow", cause, hint);
    }
    let mut refuse_if = |is_set: bool, key: &str| {
        if is_set {
            problems.refuse_at_key(key, "has no effect on an embedding model", REMOVE_IT);
        }
    };
    refuse_if(spec.validate.max_kl.is_some(), "validate.max_kl");
    refuse_if(spec.validate.max_kl_p99.is_some(), "validate.max_kl_p99");
    refuse_if(spec.validate.min_top1.is_some(), "validate.min_top1");
    refuse_if(spec.model.chat_template.is_some(), "model.chat_template");
    refuse_if(spec.quantization.kv_cache.is_some(), "quantization.kv_cache");
    refuse_if(spec.validate.max_perplexity.is_some(), "validate.max_perplexity");
    refuse_if(!spec.validate.prompts.is_empty(), "validate.prompts");
    refuse_if(spec.validate.eval.is_some(), "validate.eval");
    if let Some(serve) = &spec.serve {
        refuse_if(serve.defaults != Default::default(), "serve.defaults");
        refuse_if(serve.special_tokens.is_some(), "serve.special_tokens");
    }
}

/// Refuses the keys that only an embedding model can have.
fn refuse_embedding_keys(job: &Job, problems: &mut SpecProblems) {
    const CAUSE: &str = "has no effect on a model that generates text";
    if job.spec.validate.min_cosine.is_some() {
        problems.refuse_at_key("validate.min_cosine", CAUSE, REMOVE_IT);
    }
    if job.spec.serve.as_ref().is_some_and(|serve| serve.token_ids.is_some()) {
        problems.refuse_at_key("serve.token_ids", CAUSE, REMOVE_IT);
    }
}

/// Refuses the limits that compare the engine with a reference. It is called for a model that has no reference.
fn refuse_comparisons(job: &Job, model: &Summary, problems: &mut SpecProblems) {
    let validate = &job.spec.validate;
    let mut refuse_if = |is_set: bool, key: &str| {
        if is_set {
            let cause = "needs a reference, and a ready GGUF has none";
            problems.refuse_at_key(key, cause, "name its original in `validate.reference`");
        }
    };
    if model.embedding.is_some() {
        refuse_if(validate.min_cosine.is_some(), "validate.min_cosine");
    } else {
        refuse_if(validate.max_kl.is_some(), "validate.max_kl");
        refuse_if(validate.max_kl_p99.is_some(), "validate.max_kl_p99");
        refuse_if(validate.min_top1.is_some(), "validate.min_top1");
    }
}

fn check_reference(model: &Summary, reference: &Summary, load: Load, problems: &mut SpecProblems) {
    let embedding_size = |summary: &Summary| summary.embedding.as_ref().map(|_| summary.hidden);
    let compared_tokens = load.sequence_length.min(enginery_gate::WINDOW_TOKENS);
    let compared_positions = (compared_tokens + model.soft_prompt).min(model.positions);
    let is_comparable = reference.vocabulary == model.vocabulary
        && embedding_size(reference) == embedding_size(model)
        && reference.positions >= compared_positions;
    if !is_comparable {
        let cause = format!("is another model: {reference}; not {model}");
        problems.refuse_at_key("validate.reference", &cause, "name the model that this one was made from");
    }
}

fn check_vocabulary(job: &Job, inspection: &Inspection, problems: &mut SpecProblems) {
    let model_tokens = inspection.contents.summary.vocabulary;
    let tokenizer_tokens = inspection.text.as_ref().map_or(model_tokens, |text| text.tokenizer.size());
    if let Some(serve) = &job.spec.serve
        && let Some((key, range)) = serve.defaults.find_invalid_setting(tokenizer_tokens)
    {
        let hint = "correct it, or remove the key";
        problems.refuse_at_key(&format!("serve.defaults.{key}"), &format!("must be {range}"), hint);
    }
    if tokenizer_tokens > model_tokens {
        let key = if inspection.reference.is_some() { "validate.reference" } else { "model.file" };
        let cause = format!("the tokenizer has {tokenizer_tokens} tokens, but the GGUF {model_tokens}");
        problems.explain(key, &cause, "check that the tokenizer belongs to this model");
    }
}
