//! What a spec would build, decided from metadata alone.

use enginery_compiler::Precision;
use enginery_compiler::gguf::{Blueprint, Fallback};
use enginery_gate::{Corpus, Eval, Limits, Metric};
use enginery_model::files::{CONFIG, GENERATION_CONFIG};
use enginery_model::text::{Template, Text};
use enginery_model::{Description, Layout, Problem};
use enginery_runtime::Load;
use serde::Serialize;

use super::{Checkpoint, Input};
use crate::error::{Error, Result};
use crate::spec::{Job, Origin};

const BATCH_SIZE: usize = 4;
const SEQUENCE_LENGTH: usize = 4096;
const MAX_REGRESSION: f64 = 0.01;
const EVAL_TOKENS: u32 = 128;
/// The program, the tokenizer and llama.cpp's own copy of the vocabulary.
const BASE_MEMORY: u64 = 128 << 20;

#[derive(Debug, Clone, Serialize)]
pub struct Plan {
    pub model: String,
    pub commit: Option<String>,
    pub architecture: Description,
    pub parameters: u64,
    pub download_bytes: u64,
    /// The part of the download that the cache lacks.
    pub missing_bytes: u64,
    pub precision: Precision,
    pub bits_per_weight: f64,
    pub fallbacks: Vec<Fallback>,
    pub engine_bytes: u64,
    pub build_memory_bytes: u64,
    pub serve_memory_bytes: u64,
    pub load: Load,
    pub limits: Limits,
    /// Each key that the spec left out, with the value chosen for it.
    pub defaults: serde_json::Map<String, serde_json::Value>,
    pub warnings: Vec<String>,
}

impl Plan {
    /// Blocking. An error holds every problem that can be seen.
    pub fn new(job: &Job, input: &Input) -> Result<Self> {
        let (files, checkpoint, prebuilt) = match input {
            Input::Checkpoint(checkpoint) => (&checkpoint.files, Some(checkpoint), None),
            Input::Prebuilt(prebuilt) => (&prebuilt.files, None, Some(prebuilt)),
        };
        let model = files.object(CONFIG).map_err(Error::from).and_then(|config| match checkpoint {
            Some(checkpoint) => Ok(Layout::new(config, &checkpoint.headers)?.description),
            None => Ok(Description::of_config(config)?),
        });
        let (model, text) = match (model, Text::load(files, job.template.as_deref())) {
            (Ok(model), Ok(text)) => (model, text),
            (Ok(_), Err(error)) => return Err(error.into()),
            (Err(mut error), text) => {
                error.problems.extend(text.err().into_iter().flat_map(|error| Error::from(error).problems));
                return Err(error);
            }
        };

        let spec = &job.spec;
        let gated = prebuilt.and_then(|prebuilt| prebuilt.report.as_ref());
        let precision =
            prebuilt.map_or(Precision::new(job.format()), |prebuilt| prebuilt.manifest.recipe.precision);
        let load = Load {
            batch_size: spec.target.batch_size.unwrap_or(BATCH_SIZE),
            sequence_length: spec.target.sequence_length.unwrap_or(SEQUENCE_LENGTH.min(model.positions)),
            kv_cache: job.kv_cache(precision.weights),
        };
        let usual = prebuilt.and_then(|prebuilt| prebuilt.limits());
        let limits = limits(
            job,
            usual.unwrap_or_else(|| Limits::defaults(&model, precision.weights.bits(), load.kv_cache)),
        );

        let mut problems = misfits(job, &model, &text, load);
        problems.extend(prebuilt.iter().flat_map(|prebuilt| prebuilt.misfits(job)));
        let corpus = checkpoint.map(|_| Corpus::new(&model, &text, load, &limits)).transpose();
        let corpus = corpus.map_err(|problem| problems.push(problem));
        let blueprint = Blueprint::new(&model, &text, precision).map_err(|problem| problems.push(problem));
        let (Ok(corpus), Ok(blueprint), true) = (corpus, blueprint, problems.is_empty()) else {
            return Err(problems.into());
        };

        let mut warnings: Vec<String> = blueprint.fallbacks().iter().map(ToString::to_string).collect();
        if text.template.is_none() && spec.serve.is_some() {
            warnings.push(
                "the model has no chat template: only plain completions work without `model.chat_template`"
                    .into(),
            );
        }
        let unapplied = text.generation.unapplied.iter();
        warnings.extend(
            unapplied.map(|key| format!("`{key}` of {GENERATION_CONFIG} is not applied when serving")),
        );
        if prebuilt.is_some() && gated.is_none() {
            warnings.push("no report came with the engine, so nothing shows that it passed a gate".into());
        }
        let (build_memory_bytes, serve_memory_bytes) = memory(&model, blueprint.bytes(), load);
        let pin = checkpoint.and_then(|checkpoint| checkpoint.pin.as_ref());
        let is_pulled = matches!(job.origin, Origin::Engine(_));
        let pulled =
            prebuilt.filter(|_| is_pulled).map(|prebuilt| (blueprint.bytes(), prebuilt.is_missing()));
        let (pulled, is_missing) = pulled.unwrap_or_default();
        Ok(Self {
            model: job.origin.to_string(),
            commit: pin.map(|pin| pin.commit.clone()).or(gated.and_then(|report| report.commit.clone())),
            parameters: model.parameters(),
            download_bytes: checkpoint.map_or(pulled, Checkpoint::download_bytes),
            missing_bytes: checkpoint
                .map_or(if is_missing { pulled } else { 0 }, |checkpoint| checkpoint.missing_bytes),
            precision,
            bits_per_weight: (blueprint.bits_per_weight() * 100.0).round() / 100.0,
            fallbacks: blueprint.fallbacks(),
            engine_bytes: blueprint.bytes(),
            build_memory_bytes: if prebuilt.is_some() { serve_memory_bytes } else { build_memory_bytes },
            serve_memory_bytes,
            defaults: defaults(job, load, &limits, corpus.map(|corpus| corpus.tokens())),
            architecture: model,
            load,
            limits,
            warnings,
        })
    }

    pub fn peak_memory(&self) -> u64 {
        self.build_memory_bytes.max(self.serve_memory_bytes)
    }
}

/// The spec's `validate.eval`, as yet without a baseline.
pub fn eval(job: &Job) -> Option<Eval> {
    let own = job.spec.validate.eval.as_ref()?;
    Some(Eval {
        cases: job.cases.clone()?,
        metric: own.metric.unwrap_or(Metric::Contains),
        max_regression: own.max_regression.unwrap_or(MAX_REGRESSION),
        max_new_tokens: own.max_new_tokens.unwrap_or(EVAL_TOKENS),
        baseline: None,
    })
}

fn limits(job: &Job, usual: Limits) -> Limits {
    let own = &job.spec.validate;
    let usual = own.max_kl.map_or(usual.clone(), |max_kl| usual.with_max_kl(max_kl));
    Limits {
        max_kl_p99: own.max_kl_p99.unwrap_or(usual.max_kl_p99),
        min_top1: own.min_top1.unwrap_or(usual.min_top1),
        max_perplexity: own.max_perplexity.or(usual.max_perplexity),
        min_tokens_per_second: own.min_tokens_per_second,
        tokens: own.tokens,
        prompts: own.prompts.clone(),
        skip: own.skip.clone(),
        text: job.gate_text.clone(),
        ..usual
    }
}

/// Settings of the spec that this model cannot have.
fn misfits(job: &Job, model: &Description, text: &Text, load: Load) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut refuse = |key: &str, cause: String, hint: &str| {
        problems.push(job.place_of(key).problem(format!("`{key}`{cause}"), hint));
    };
    let (length, positions) = (load.sequence_length, model.positions);
    if length > positions {
        let cause = format!(" is {length}, but the model has {positions} positions");
        refuse("target.sequence_length", cause, &format!("set it to {positions} or less"));
    } else if load.cells() > Load::MAX_CELLS {
        let cause = format!(": the KV cache cannot hold {} sequences of {length} tokens", load.batch_size);
        let most = Load::MAX_CELLS / length.next_multiple_of(256);
        refuse("target.batch_size", cause, &format!("set it to {most} or less"));
    }
    if load.kv_cache.is_quantized() && !model.head_size.is_multiple_of(32) {
        let cause =
            format!(": {} needs a head size that divides by 32, not {}", load.kv_cache, model.head_size);
        refuse("quantization.kv_cache", cause, "use `kv_cache: float16`");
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
    let defaults = job.spec.serve.as_ref().map(|serve| &serve.defaults);
    if let Some((key, range)) = defaults.and_then(|defaults| defaults.fault(text.tokenizer.size())) {
        refuse(
            &format!("serve.defaults.{key}"),
            format!(" must be {range}"),
            "correct it, or remove the key",
        );
    }
    for (index, prompt) in job.spec.validate.prompts.iter().enumerate() {
        let key = format!("validate.prompts[{index}]");
        match prompt.ids(text) {
            Err(Problem { message, hint }) => refuse(&key, format!(": {message}"), &hint),
            Ok(ids) if !(1..length).contains(&ids.len()) => {
                let cause = format!(" has {} tokens, not 1 to {}", ids.len(), length - 1);
                refuse(&key, cause, "change it, or raise `target.sequence_length`");
            }
            Ok(_) => {}
        }
    }
    let misfit = eval(job).and_then(|eval| {
        eval.cases.iter().find_map(|case| match case.ids(text, eval.metric) {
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
    problems
}

/// To build and to serve, with every slot full.
fn memory(model: &Description, engine: u64, load: Load) -> (u64, u64) {
    let [hidden, vocabulary, width] =
        [model.hidden, model.vocabulary, model.feed_forward].map(|size| size as u64);
    let active = width * model.experts.map_or(1, |experts| experts.used as u64);
    let per_token = (2 * model.layers * model.kv_heads * model.head_size) as u64;
    let cache = |cells: usize| load.kv_cache.bytes(per_token.saturating_mul(cells as u64));
    let running = BASE_MEMORY + engine + 4 * 512 * (3 * active + 8 * hidden);
    let serve = running.saturating_add(cache(load.cells()));
    let reference = BASE_MEMORY + 4 * (hidden * width + 2048 * (3 * width + 8 * hidden));
    // A window's logits are held five times: by llama.cpp twice, and for both sides and the first window.
    let compare = running + cache(512) + 4 * 5 * 512 * vocabulary;
    (reference.max(compare).max(serve), serve)
}

/// An engine that was built elsewhere has no `tokens` to compare.
fn defaults(
    job: &Job,
    load: Load,
    limits: &Limits,
    tokens: Option<usize>,
) -> serde_json::Map<String, serde_json::Value> {
    use serde_json::json;
    let (target, quantization, validate) = (&job.spec.target, &job.spec.quantization, &job.spec.validate);
    let rounds = quantization.weights.is_none_or(|weights| weights.format().bits() < 16);
    let own = validate.eval.as_ref();
    let all = [
        (
            "model.revision",
            matches!(job.origin, Origin::Hub { .. }) && job.spec.model.revision.is_none(),
            json!("main"),
        ),
        ("target.hardware", target.hardware.is_none(), json!("cpu")),
        ("target.runtime", target.runtime.is_none(), json!("embedded")),
        ("target.batch_size", target.batch_size.is_none(), json!(load.batch_size)),
        ("target.sequence_length", target.sequence_length.is_none(), json!(load.sequence_length)),
        ("quantization.weights", quantization.weights.is_none(), json!("int8")),
        ("quantization.method", rounds && quantization.method.is_none(), json!("rtn")),
        ("quantization.kv_cache", quantization.kv_cache.is_none(), json!(load.kv_cache)),
        ("validate.max_kl", validate.max_kl.is_none(), json!(limits.max_kl)),
        ("validate.max_kl_p99", validate.max_kl_p99.is_none(), json!(limits.max_kl_p99)),
        ("validate.min_top1", validate.min_top1.is_none(), json!(limits.min_top1)),
        ("validate.max_perplexity", validate.max_perplexity.is_none(), json!(limits.max_perplexity)),
        ("validate.tokens", validate.tokens.is_none(), json!(tokens)),
        ("validate.eval.metric", own.is_some_and(|own| own.metric.is_none()), json!(Metric::Contains)),
        (
            "validate.eval.max_regression",
            own.is_some_and(|own| own.max_regression.is_none()),
            json!(MAX_REGRESSION),
        ),
    ];
    let applies = |key: &str| {
        tokens.is_some()
            || ["target.", "quantization.kv_cache", "validate.eval"]
                .iter()
                .any(|start| key.starts_with(start))
    };
    let chosen = all.into_iter().filter(|(key, chosen, value)| *chosen && !value.is_null() && applies(key));
    chosen.map(|(key, _, value)| (key.into(), value)).collect()
}
