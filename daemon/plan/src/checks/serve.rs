//! Checks a spec's `serve` against what the embedded runtime can do with the model.

use enginery_model::{ModelChanges, ModelLayout, Problem, SHIFTABLE_ARCHITECTURES, Summary};
use enginery_runtime::{Generation, Load};
use enginery_spec::Job;
use serde_json::Value;

use super::adapter_text::check_adapter_text;
use crate::cache_memory::slots;
use crate::input::PlanInput;
use crate::inspection::Inspection;
use crate::problems::{REMOVE_IT, SpecProblems};

pub fn check_serve(
    job: &Job,
    input: &PlanInput,
    inspection: &Inspection,
    load: Load,
    problems: &mut SpecProblems,
) {
    let Some(serve) = &job.spec.serve else { return };
    let model = &inspection.contents.summary;
    if model.embedding.is_some() {
        for key in serve.gated_keys() {
            problems.refuse_at_key(
                &format!("serve.{key}"),
                &format!("has no effect on {}", model.kind()),
                REMOVE_IT,
            );
        }
        return;
    }
    if let (Some(requested), Some(needed)) = (load.flash_attention, load.required_flash_attention())
        && requested != needed
    {
        let cause = format!("cannot be {requested} with the {} KV cache", load.kv_cache);
        problems.refuse_at_key(
            "serve.flash_attention",
            &cause,
            "use `auto`, or `quantization.kv_cache: float16`",
        );
    }
    if model.has_own_caches {
        for key in serve.keys_needing_kv_cache() {
            let model_kind = if model.soft_prompt > 0 {
                "a soft prompt under a sliding window".into()
            } else {
                format!("the architecture `{}`", model.family)
            };
            let cause = format!("has no effect with {model_kind}, whose sequences cannot be cut or saved");
            problems.refuse_at_key(key, &cause, REMOVE_IT);
        }
    }
    if job.drafts_with_prediction_layer() {
        check_prediction_layer(model, problems);
    }
    check_beams(&serve.defaults, model, load, problems);
    if let Some(sinks) = serve.attention_sinks {
        check_attention_sinks(sinks, inspection, load, problems);
    }
    if !job.adapters.is_empty() {
        check_adapters(job, input, inspection, problems);
    }
}

/// A checkpoint without a prediction layer is refused as it is read, so this is mainly for ready GGUFs and engines.
fn check_prediction_layer(model: &Summary, problems: &mut SpecProblems) {
    const KEY: &str = "serve.draft";
    if model.state_sizes().prediction_values == 0 {
        let cause = "is `mtp`, but the model has no prediction layer that the runtime can run";
        problems.refuse_at_key(KEY, cause, "remove it, or name a smaller model as `{hub: owner/name}`");
    } else if model.soft_prompt > 0 {
        problems.refuse_at_key(
            KEY,
            "is `mtp`, but the prediction layer cannot read a soft prompt",
            REMOVE_IT,
        );
    }
}

/// Refuses a default beam count with which even the shortest prompt would be refused.
fn check_beams(defaults: &Generation, model: &Summary, load: Load, problems: &mut SpecProblems) {
    const KEY: &str = "serve.defaults.num_beams";
    const HINT: &str = "lower it, or raise `target.batch_size`";
    let beams = defaults.beams();
    let slots = slots(model, load);
    if beams > slots && beams <= Generation::MAX_BEAMS {
        let cause = format!("is {beams}, but this model takes a slot for each, and has {slots}");
        return problems.refuse_at_key(KEY, &cause, HINT);
    }
    if model.has_own_caches {
        return;
    }
    let Some(max_new_tokens) = defaults.max_new_tokens else { return };
    let reply_length = (max_new_tokens as usize).min(load.sequence_length - 1);
    // With LongRoPE, the replies start in the smaller cache of the short factors.
    let short_positions = model.short_rope_positions.unwrap_or(usize::MAX).saturating_sub(model.soft_prompt);
    let short_load = Load { sequence_length: short_positions.min(load.sequence_length), ..load };
    let overflows =
        |cache: Load| beams * reply_length.min(cache.sequence_length.saturating_sub(1)) >= cache.cells();
    if beams > 1 && (overflows(load) || overflows(short_load)) {
        problems.explain(
            KEY,
            &format!("the KV cache cannot hold {beams} replies of {reply_length} tokens"),
            HINT,
        );
    }
}

/// Attention sinks shift the cached keys to new positions, which only plain rotary positions allow.
fn check_attention_sinks(sinks: usize, inspection: &Inspection, load: Load, problems: &mut SpecProblems) {
    const KEY: &str = "serve.attention_sinks";
    let model = &inspection.contents.summary;
    let sizes = model.state_sizes();
    // The key `rope` is missing from a ready GGUF's architecture, and null for a model without rotary positions.
    let rope = inspection.contents.architecture.get("rope");
    let scaling = rope.and_then(|rope| rope["scaling"]["type"].as_str());
    if 2 * sinks > load.sequence_length {
        let cause =
            format!("is {sinks}, more than half of the {} tokens of a sequence", load.sequence_length);
        problems.refuse_at_key(KEY, &cause, "4 are usually enough");
    } else if sizes.is_recurrent() {
        problems.refuse_at_key(KEY, "has no effect with recurrent layers", REMOVE_IT);
    } else if rope.is_some_and(Value::is_null) || sizes.window.is_some() || model.family.starts_with("gemma")
    {
        problems.refuse_at_key(KEY, "needs rotary positions, and no sliding window", REMOVE_IT);
    } else if rope.is_none() && !SHIFTABLE_ARCHITECTURES.contains(&&*model.family) {
        let cause = format!("is not known to shift the keys of `{}` rightly", model.family);
        problems.refuse_at_key(KEY, &cause, REMOVE_IT);
    } else if inspection.contents.architecture.get("layer_kinds").is_some() {
        problems.refuse_at_key(KEY, "needs the same plain attention in every layer", REMOVE_IT);
    } else if model.short_rope_positions.is_some() || matches!(scaling, Some("yarn" | "long_rope")) {
        problems.refuse_at_key(KEY, "cannot shift the positions of YaRN or LongRoPE", REMOVE_IT);
    } else if load.kv_cache.is_quantized() {
        problems.refuse_at_key(
            KEY,
            "cannot shift a quantized KV cache",
            "use `quantization.kv_cache: float16`",
        );
    }
}

fn check_adapters(job: &Job, input: &PlanInput, inspection: &Inspection, problems: &mut SpecProblems) {
    const KEY: &str = "serve.adapters";
    if inspection.contents.summary.soft_prompt > 0 {
        let cause = "would not apply to the soft prompt, which is computed once";
        return problems.refuse_at_key(KEY, cause, "merge one with `model.lora`, in a job of its own");
    }
    let sources = match input {
        PlanInput::Sources(sources) if inspection.choices.is_compiled() => sources,
        _ => {
            let hint = "name the checkpoint as the model";
            return problems.refuse_at_key(KEY, "are gated against the checkpoint", hint);
        }
    };
    for (name, adapter) in &sources.adapters {
        let changes = ModelChanges { overrides: job.changes.overrides.clone(), ..ModelChanges::default() };
        let shape_check = ModelLayout::check_unmerged(&sources.model.parts, changes, &adapter.parts);
        let mut adapter_problems = shape_check.err().unwrap_or_default();
        if let Some(text) = &inspection.text {
            adapter_problems.extend(check_adapter_text(job, sources, text, &adapter.parts.files).err());
        }
        for Problem { message, hint } in adapter_problems {
            problems.explain(&format!("{KEY}.{name}"), &message, &hint);
        }
    }
}
