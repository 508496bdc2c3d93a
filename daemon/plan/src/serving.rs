//! How the engine is to be served, and what of `serve` its model cannot have.

use enginery_base::error::Result;
use enginery_model::text::{PieceKind, Text};
use enginery_model::{Changes, Layout, Problem, ROTATE_KEYS, Summary, digest};
use enginery_runtime::{Generation, Load, Serving};
use enginery_spec::Job;
use enginery_spec::quantization::size;

use crate::input::Input;
use crate::load::cache_bytes;
use crate::survey::Survey;
use crate::{Plan, adapter_text};

const MAX_USUAL_PREFIX_CACHE: u64 = 1 << 30;

pub fn serving(job: &Job, model: &Summary, load: Load) -> Serving {
    let (serve, replicas) = (job.spec.serve.clone().unwrap_or_default(), job.replicas());
    if model.embedding.is_some() || !job.runtime().is_embedded() {
        return Serving { replicas, ..Serving::default() };
    }
    let use_cache = serve.use_cache.unwrap_or(true);
    let cuts = use_cache && !model.has_own_caches;
    // `target.memory` is all given to the weights, the KV cache and the buffers.
    let has_room = cuts && job.spec.target.memory.is_none();
    let usual = cache_bytes(model, load, load.sequence_length.max(1024)) + 4 * 4 * model.vocabulary as u64;
    let usual = if has_room { usual.min(MAX_USUAL_PREFIX_CACHE) } else { 0 };
    Serving {
        use_cache,
        prefix_cache_bytes: serve.prefix_cache.as_deref().map_or(usual, |room| size(room).unwrap_or(0)),
        attention_sinks: serve.attention_sinks,
        lookup: serve.lookup.unwrap_or(cuts),
        replicas,
    }
}

pub fn misfits(job: &Job, input: &Input, survey: &Survey, load: Load) -> Vec<Problem> {
    let (model, mut problems) = (&survey.contents.summary, Vec::new());
    let mut refuse = |key: &str, cause: &str, hint: &str| {
        problems.push(job.place_of(key).problem(format!("`{key}`{cause}"), hint));
    };
    if model.embedding.is_some() {
        for key in job.spec.serve.iter().flat_map(|serve| serve.gated_keys()) {
            refuse(&format!("serve.{key}"), " has no effect on an embedding model", "remove it");
        }
        return problems;
    }
    if let Some((asked, _)) = load.flash_attention.zip(load.flash_attention_needed()).filter(|(a, b)| a != b)
    {
        let cause = format!(" cannot be {asked} with the {} KV cache", load.kv_cache);
        refuse("serve.flash_attention", &cause, "use `auto`, or `quantization.kv_cache: float16`");
    }
    for key in job.spec.serve.iter().flat_map(|serve| serve.cached_keys()).filter(|_| model.has_own_caches) {
        let cause = " has no effect with recurrent layers, or with a soft prompt under a sliding window";
        refuse(key, cause, "remove it");
    }
    if let Some(cause) = job.spec.serve.as_ref().and_then(|serve| excess_beams(&serve.defaults, model, load))
    {
        refuse("serve.defaults.num_beams", &cause, "lower it, or raise `target.batch_size`");
    }
    if let Some(sinks) = job.spec.serve.as_ref().and_then(|serve| serve.attention_sinks) {
        let (key, rope) = ("serve.attention_sinks", survey.contents.architecture.get("rope"));
        if 2 * sinks > load.sequence_length {
            let cause =
                format!(" is {sinks}, more than half of the {} tokens of a sequence", load.sequence_length);
            refuse(key, &cause, "4 are usually enough");
        } else if rope.is_some_and(|rope| rope.is_null()) || model.family.starts_with("gemma") {
            refuse(key, " needs rotary positions, and no sliding window", "remove it");
        } else if rope.is_none() && !ROTATE_KEYS.contains(&&*model.family) {
            refuse(
                key,
                &format!(" is not known to shift the keys of `{}` rightly", model.family),
                "remove it",
            );
        } else if model.short_rope_positions.is_some()
            || ["yarn", "long_rope"]
                .iter()
                .any(|kind| rope.is_some_and(|rope| rope["scaling"]["type"] == *kind))
        {
            refuse(key, " cannot shift the positions of YaRN or LongRoPE", "remove it");
        } else if load.kv_cache.is_quantized() {
            refuse(key, " cannot shift a quantized KV cache", "use `quantization.kv_cache: float16`");
        }
    }
    match input {
        _ if job.adapters.is_empty() => {}
        _ if model.soft_prompt > 0 => {
            let cause = " would not apply to the soft prompt, which is computed once";
            refuse("serve.adapters", cause, "merge one with `model.lora`, in a job of its own")
        }
        Input::Sources(sources) if survey.choices.precision.is_some() => {
            for (name, adapter) in &sources.adapters {
                let changes = Changes { overrides: job.changes.overrides.clone(), ..Changes::default() };
                let checked = Layout::check_unmerged(&sources.model.parts, changes, &adapter.parts);
                for Problem { message, hint } in checked.err().into_iter().flatten() {
                    refuse(&format!("serve.adapters.{name}"), &format!(": {message}"), &hint);
                }
                if let Some(text) = &survey.text
                    && let Err(Problem { message, hint }) =
                        adapter_text::check(job, sources, text, &adapter.parts.files)
                {
                    refuse(&format!("serve.adapters.{name}"), &format!(": {message}"), &hint);
                }
            }
        }
        _ => {
            refuse("serve.adapters", " are gated against the checkpoint", "name the checkpoint as the model")
        }
    }
    problems
}

/// Why even the shortest prompt would be refused for the job's own beams.
fn excess_beams(defaults: &Generation, model: &Summary, load: Load) -> Option<String> {
    let (beams, slots) = (defaults.beams(), load.batch_size);
    if model.has_own_caches {
        return (beams > slots)
            .then(|| format!(" is {beams}, but this model takes a slot for each, and has {slots}"));
    }
    let length = (defaults.max_new_tokens? as usize).min(load.sequence_length - 1);
    // With LongRoPE, the replies start in the smaller pool of the short factors.
    let short_positions = model.short_rope_positions.unwrap_or(usize::MAX).saturating_sub(model.soft_prompt);
    let short = Load { sequence_length: short_positions.min(load.sequence_length), ..load };
    let overflows = |pool: Load| beams * length.min(pool.sequence_length.saturating_sub(1)) >= pool.cells();
    (beams > 1 && (overflows(load) || overflows(short)))
        .then(|| format!(": the KV cache cannot hold {beams} replies of {length} tokens"))
}

/// Equal for models that split text alike. Their special tokens may differ.
pub fn vocabulary(text: &Text) -> String {
    let pieces = (0..text.tokenizer.size() as u32).filter_map(|id| Some((id, text.tokenizer.piece(id)?)));
    let plain =
        pieces.filter(|(_, piece)| piece.kind == PieceKind::Normal).map(|(id, piece)| (id, &piece.spelling));
    digest::of_value(&plain.collect::<Vec<_>>())
}

impl Plan {
    pub fn add_draft(&mut self, job: &Job, draft: &Self) -> Result<()> {
        let differs = self.vocabulary.as_ref().zip(draft.vocabulary.as_ref()).is_some_and(|(a, b)| a != b);
        if differs || draft.contents.summary.embedding.is_some() {
            let cause = format!("{} does not have the model's vocabulary", draft.model);
            let problem = job
                .place_of("serve.draft")
                .problem(format!("`serve.draft`: {cause}"), "name a smaller model of the same family");
            return Err(problem.into());
        }
        if 3 * draft.engine_bytes > self.engine_bytes {
            self.warnings
                .push("`serve.draft` is over a third of the engine's size, and will seldom pay".into());
        }
        self.pins.extend(draft.pins.clone());
        self.download_bytes += draft.download_bytes;
        self.missing_bytes += draft.missing_bytes;
        self.build_memory_bytes = self.build_memory_bytes.max(draft.build_memory_bytes);
        self.serve_memory_bytes += self.serving.replicas as u64 * draft.serve_memory_bytes;
        self.check_room(job, "serve.draft")
    }

    /// `weights: auto` does not count what is attached to an engine.
    pub(super) fn check_room(&self, job: &Job, key: &str) -> Result<()> {
        if self.room.is_none_or(|limit| self.serve_memory_bytes / self.serving.replicas as u64 <= limit) {
            return Ok(());
        }
        let limit = if job.spec.target.memory.is_some() { "target.memory" } else { "target.device" };
        Err(job
            .refusal(
                limit,
                &format!("leaves no room for `{key}`"),
                "raise it, or set `quantization.max_size`",
            )
            .into())
    }
}
