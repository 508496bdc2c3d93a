//! Checks a spec against the sizes and the kind of its model.

use enginery_artifact::EngineKind;
use enginery_model::{Embedding, ModelKind, Summary, counted};
use enginery_runtime::{InvalidSetting, Load};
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
    refuse_keys_without_effect(job, model, problems);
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

/// The dotted keys of the spec's limits that compare the engine with a reference, each with the kind of model that has it.
fn comparison_keys(job: &Job) -> impl Iterator<Item = (&'static str, ModelKind)> {
    let validate = &job.spec.validate;
    let limits = [
        ("validate.max_kl", validate.max_kl, ModelKind::Generator),
        ("validate.max_kl_p99", validate.max_kl_p99, ModelKind::Generator),
        ("validate.min_top1", validate.min_top1, ModelKind::Generator),
        ("validate.min_cosine", validate.min_cosine, ModelKind::Embedder),
        ("validate.max_score_error", validate.max_score_error, ModelKind::Reranker),
        ("validate.min_order", validate.min_order, ModelKind::Reranker),
    ];
    limits.into_iter().filter(|(_, limit, _)| limit.is_some()).map(|(key, _, kind)| (key, kind))
}

/// Refuses the keys that only other kinds of model can have.
fn refuse_keys_without_effect(job: &Job, model: &Summary, problems: &mut SpecProblems) {
    let spec = &job.spec;
    let kind = model.kind();
    if kind == ModelKind::Embedder && spec.model.follow.is_some() {
        let cause = "new weights of an embedding model would not match the vectors in your index";
        let hint = "remove it; run `enginery rebuild` when you are ready to embed everything again";
        problems.explain("model.follow", cause, hint);
    }
    let mut refuse_if = |is_useless: bool, key: &str| {
        if is_useless {
            problems.refuse_at_key(key, &format!("has no effect on {kind}"), REMOVE_IT);
        }
    };
    for (key, kind_with_key) in comparison_keys(job) {
        refuse_if(kind_with_key != kind, key);
    }
    if kind != ModelKind::Generator {
        let uses_template = model.embedding.as_ref().is_some_and(Embedding::uses_chat_template);
        refuse_if(spec.model.chat_template.is_some() && !uses_template, "model.chat_template");
        refuse_if(spec.quantization.kv_cache.is_some(), "quantization.kv_cache");
        refuse_if(spec.validate.max_perplexity.is_some(), "validate.max_perplexity");
        refuse_if(!spec.validate.prompts.is_empty(), "validate.prompts");
        refuse_if(spec.validate.eval.is_some(), "validate.eval");
    }
    for key in spec.serve.iter().flat_map(|serve| serve.keys_without_effect(kind)) {
        problems.refuse_at_key(key, &format!("has no effect on {kind}"), REMOVE_IT);
    }
}

/// Refuses the limits that compare the engine with a reference. It is called for a model that has no reference.
fn refuse_comparisons(job: &Job, model: &Summary, problems: &mut SpecProblems) {
    for (key, _) in comparison_keys(job).filter(|(_, kind)| *kind == model.kind()) {
        let cause = "needs a reference, and a ready GGUF has none";
        problems.refuse_at_key(key, cause, "name its original in `validate.reference`");
    }
}

fn check_reference(model: &Summary, reference: &Summary, load: Load, problems: &mut SpecProblems) {
    let embedding_size = |summary: &Summary| summary.embedding.as_ref().map(|_| summary.hidden);
    let compared_tokens = load.sequence_length.min(enginery_gate::WINDOW_TOKENS);
    let compared_positions = (compared_tokens + model.soft_prompt).min(model.positions);
    let is_comparable = reference.vocabulary == model.vocabulary
        && reference.kind() == model.kind()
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
        && let Some(InvalidSetting { key, range }) = serve.defaults.find_invalid_setting(tokenizer_tokens)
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
