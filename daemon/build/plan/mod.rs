//! What a spec would build, decided from metadata alone.

mod choices;
mod load;
mod misfits;
mod serving;
mod types;

use bytesize::ByteSize;
use enginery_compiler::calibrate::{Cost, Method};
use enginery_compiler::gguf::Fallback;
use enginery_gate::{Corpus, Eval, Limits, Metric};
use enginery_model::Changes;
use enginery_model::files::GENERATION_CONFIG;
use enginery_runtime::{Load, Serving};
use serde::Serialize;

pub use self::choices::{Choices, Chooser};
use self::load::{BASE_MEMORY, load, memory};
use self::misfits::misfits;
use super::compile::ROUNDS;
use super::contents::{Contents, Survey, Types};
use super::recipe::Goal;
use super::{Checkpoint, Input};
use crate::error::Result;
use crate::host;
use crate::spec::{Job, Origin};

const MAX_REGRESSION: f64 = 0.01;
const EVAL_TOKENS: u32 = 128;

#[derive(Debug, Clone, Serialize)]
pub struct Plan {
    pub model: String,
    pub commit: Option<String>,
    pub architecture: serde_json::Value,
    pub parameters: u64,
    pub download_bytes: u64,
    /// The part of the download that the cache lacks.
    pub missing_bytes: u64,
    pub precision: Types,
    pub bits_per_weight: f64,
    pub fallbacks: Vec<Fallback>,
    pub engine_bytes: u64,
    pub build_memory_bytes: u64,
    /// With less than `build_memory_bytes`, the gate reads the engine from disk as it runs.
    pub least_memory_bytes: u64,
    pub serve_memory_bytes: u64,
    pub load: Load,
    pub serving: Serving,
    pub limits: Limits,
    /// Each key that the spec left out, with the value chosen for it.
    pub defaults: serde_json::Map<String, serde_json::Value>,
    pub warnings: Vec<String>,
    /// The spec's `validate.reference`.
    pub reference: Option<String>,
    /// The adapters and overrides that make the engine differ from `model`.
    pub changes: Vec<String>,
    #[serde(skip)]
    pub contents: Contents,
    #[serde(skip)]
    pub choices: Choices,
    /// A digest, where a draft may need it.
    #[serde(skip)]
    vocabulary: Option<String>,
    /// Null for weights that are not compiled here.
    pub method: Option<Method>,
    pub calibration: Option<Calibration>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Calibration {
    /// Where it comes from.
    pub text: String,
    pub tokens: usize,
    /// How many engines it may try.
    pub engines: usize,
    /// A rough estimate for this host, with all of those.
    pub seconds: u64,
    /// What it needs for a time, beside the engine.
    pub disk_bytes: u64,
}

impl Plan {
    /// Blocking. An error holds every problem that can be seen.
    pub fn new(job: &Job, input: &Input) -> Result<Self> {
        let (survey, sources, prebuilt) = match input {
            Input::Sources(sources) => (Survey::of_sources(job, sources)?, sources.all(), None),
            Input::Prebuilt(prebuilt) => (Survey::of_prebuilt(job, prebuilt)?, Vec::new(), Some(prebuilt)),
        };
        let (contents, model, spec) = (&survey.contents, &survey.contents.summary, &job.spec);
        let gated = prebuilt.and_then(|prebuilt| prebuilt.report.as_ref());
        let mut warnings: Vec<String> = contents.fallbacks.iter().map(ToString::to_string).collect();
        let load = load(job, model, &contents.precision.weights, &mut warnings);
        let [own, usual] =
            [survey.bits.0, survey.bits.1].map(|bits| Limits::defaults(model, bits, load.kv_cache));
        let usual = Limits { max_conversion_kl: own.max_conversion_kl, ..usual };
        let limits = limits(job, prebuilt.and_then(|prebuilt| prebuilt.limits()).unwrap_or(usual));
        let reference =
            gated.map_or(job.reference.as_ref().map(Origin::to_string), |report| report.reference.clone());
        let has_reference = prebuilt.is_some() || reference.is_some() || survey.choices.precision.is_some();

        let mut problems = misfits(job, &survey, load, has_reference);
        problems.extend(serving::misfits(job, input, &survey, load));
        problems.extend(prebuilt.iter().flat_map(|prebuilt| prebuilt.misfits(job)));
        let corpus =
            survey.text.as_ref().filter(|_| prebuilt.is_none()).map(|text| Corpus::new(text, load, &limits));
        let corpus = corpus.transpose().map_err(|problem| problems.push(problem));
        let (Ok(corpus), true) = (corpus, problems.is_empty()) else { return Err(problems.into()) };

        if let Some(text) = survey.text.as_ref().filter(|_| model.embedding.is_none()) {
            if text.template.is_none() && spec.serve.is_some() {
                warnings.push("the model has no chat template: only plain completions work without `model.chat_template`".into());
            }
            let unapplied = text.generation.unapplied.iter();
            warnings.extend(
                unapplied.map(|key| format!("`{key}` of {GENERATION_CONFIG} is not applied when serving")),
            );
        }
        warnings.extend(survey.warnings.clone());
        let (build_memory_bytes, serve_memory_bytes) = memory(model, contents.bytes, load);
        let serving = serving::serving(job, model, load);
        let adapters =
            sources.iter().rev().take(job.adapters.len()).flat_map(|adapter| &adapter.parts.headers);
        let adapters = adapters.map(|header| 4 * header.weights());
        let beside = serving.prefix_cache_bytes.saturating_add(adapters.sum());
        let serve_memory_bytes =
            serve_memory_bytes.saturating_add(beside).saturating_mul(serving.replicas as u64);
        let method = survey
            .choices
            .precision
            .map(|_| survey.choices.tuning.as_ref().map_or(Method::Rtn, |tuning| tuning.method));
        let (tokens, surveys) = (survey.choices.tokens(), survey.choices.goal().is_some());
        let engines = if matches!(survey.choices.goal(), Some(Goal::Gate(_))) { ROUNDS } else { 1 };
        let cost =
            survey.choices.tuning.as_ref().filter(|_| tokens > 0).map(|tuning| {
                Cost::of(model, (tuning.method, tuning.corrects_drift), tokens, surveys, engines)
            });
        let calibrating = cost.map_or(0, |cost| BASE_MEMORY + cost.memory_bytes);
        let calibration = cost.map(|cost| {
            let own = spec.quantization.calibration.as_ref().and_then(|own| own.file.clone());
            let text =
                job.dataset().map(|origin| origin.to_string()).or(own).unwrap_or("the built-in text".into());
            Calibration {
                text,
                tokens,
                engines,
                seconds: cost.seconds(host::threads()).ceil() as u64,
                disk_bytes: engines as u64 * contents.bytes + cost.disk_bytes,
            }
        });
        let pin = sources.first().and_then(|checkpoint| checkpoint.pin.as_ref());
        let pulled = if matches!(job.origin, Origin::Engine(_)) { contents.bytes } else { 0 };
        let missing = if prebuilt.is_some_and(|prebuilt| prebuilt.is_missing()) { pulled } else { 0 };
        let mut defaults =
            defaults(job, load, &limits, corpus.map(|corpus| corpus.tokens()), &survey.choices);
        let serve = job.spec.serve.as_ref().filter(|_| model.embedding.is_none());
        if serve.is_some_and(|serve| serve.prefix_cache.is_none()) {
            defaults
                .insert("serve.prefix_cache".into(), ByteSize(serving.prefix_cache_bytes).to_string().into());
        }
        defaults.retain(|key, _| applies(key, &survey, prebuilt.is_some(), has_reference));
        if let Some(weights) = defaults
            .get_mut("quantization.weights")
            .filter(|_| survey.choices.precision.is_some_and(|all| all.as_stored))
        {
            *weights = "as stored".into();
        }
        let plan = Self {
            model: job.origin.to_string(),
            commit: pin.map(|pin| pin.commit.clone()).or(gated.and_then(|report| report.commit.clone())),
            architecture: contents.architecture.clone(),
            parameters: model.parameters,
            download_bytes: pulled + sources.iter().copied().map(Checkpoint::download_bytes).sum::<u64>(),
            missing_bytes: missing + sources.iter().map(|checkpoint| checkpoint.missing_bytes).sum::<u64>(),
            precision: contents.precision.clone(),
            bits_per_weight: contents.bits_per_weight,
            fallbacks: contents.fallbacks.clone(),
            engine_bytes: contents.bytes,
            build_memory_bytes: if prebuilt.is_some() {
                serve_memory_bytes
            } else {
                build_memory_bytes.max(calibrating)
            },
            least_memory_bytes: memory(model, 0, load).0.max(calibrating),
            serve_memory_bytes,
            load,
            serving,
            vocabulary: survey
                .text
                .as_ref()
                .filter(|_| job.spec.serve.as_ref().is_some_and(|serve| !serve.gated_keys().is_empty()))
                .map(serving::vocabulary),
            limits,
            defaults,
            warnings,
            reference,
            changes: gated.map_or_else(|| changes(job), |report| report.changes.clone()),
            method,
            calibration,
            choices: survey.choices,
            contents: survey.contents,
        };
        if !job.adapters.is_empty() {
            plan.check_room(job, "serve.adapters")?;
        }
        Ok(plan)
    }

    /// For an engine of this size, which `weights: auto` settles only in the build.
    pub fn serve_memory(&self, engine_bytes: u64) -> u64 {
        let replicas = self.serving.replicas as u64;
        (self.serve_memory_bytes + replicas * engine_bytes).saturating_sub(replicas * self.engine_bytes)
    }

    /// The engine's size and type, in words.
    pub fn size(&self) -> String {
        match self.choices.goal() {
            Some(goal) => {
                let bound = if matches!(goal, Goal::Size(_)) { "at most" } else { "about" };
                format!("{bound} {}, in types that the build chooses", ByteSize(self.engine_bytes))
            }
            None => format!("{} in {}", ByteSize(self.engine_bytes), self.precision.weights),
        }
    }

    pub fn peak_memory(&self) -> u64 {
        self.build_memory_bytes.max(self.serve_memory_bytes)
    }
}

fn changes(job: &Job) -> Vec<String> {
    let Changes { lora, prompt_tuning, overrides, .. } = &job.changes;
    let lora = lora.iter().map(|(origin, scale)| format!("LoRA {origin} at scale {scale}"));
    let soft_prompt = prompt_tuning.iter().map(|origin| format!("soft prompt {origin}"));
    lora.chain(soft_prompt).chain(overrides.iter().map(|(key, value)| format!("{key}: {value}"))).collect()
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
        min_cosine: usual.min_cosine.map(|usual| own.min_cosine.unwrap_or(usual)),
        min_tokens_per_second: own.min_tokens_per_second,
        tokens: own.tokens,
        prompts: own.prompts.clone(),
        skip: own.skip.clone(),
        text: job.gate_text.clone(),
        ..usual
    }
}

/// Whether a default of this key has any effect.
fn applies(key: &str, survey: &Survey, is_prebuilt: bool, has_reference: bool) -> bool {
    let embeds = survey.contents.summary.embedding.is_some();
    match key {
        "quantization.kv_cache" => !embeds,
        _ if key.starts_with("target.") || key.starts_with("serve.") || key.starts_with("validate.eval") => {
            true
        }
        _ if is_prebuilt => false,
        "quantization.weights" => survey.choices.precision.is_some(),
        "quantization.method" => survey.choices.precision.is_some_and(|precision| !precision.as_stored),
        "validate.max_kl" | "validate.max_kl_p99" | "validate.min_top1" => has_reference && !embeds,
        "validate.max_perplexity" => !embeds,
        "validate.min_cosine" => has_reference,
        _ => true,
    }
}

fn defaults(
    job: &Job,
    load: Load,
    limits: &Limits,
    tokens: Option<usize>,
    choices: &Choices,
) -> serde_json::Map<String, serde_json::Value> {
    use serde_json::json;
    let (target, quantization, validate) = (&job.spec.target, &job.spec.quantization, &job.spec.validate);
    let rounds = quantization.weights.is_none_or(|weights| weights.format().bits() < 16);
    let (own, tuning) = (validate.eval.as_ref(), choices.tuning.as_ref());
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
        (
            "quantization.method",
            rounds && quantization.method.is_none(),
            json!(tuning.map_or(Method::Rtn, |tuning| tuning.method)),
        ),
        (
            "quantization.symmetric",
            quantization.group_size.is_some() && quantization.symmetric.is_none(),
            json!(true),
        ),
        (
            "quantization.correct_drift",
            quantization.correct_drift.is_none(),
            json!(tuning.filter(|tuning| tuning.method == Method::Gptq).map(|tuning| tuning.corrects_drift)),
        ),
        ("quantization.alpha", quantization.alpha.is_none(), json!(tuning.and_then(|tuning| tuning.alpha))),
        (
            "quantization.calibration.tokens",
            choices.tokens() > 0 && quantization.calibration.as_ref().is_none_or(|own| own.tokens.is_none()),
            json!(choices.tokens()),
        ),
        ("quantization.kv_cache", quantization.kv_cache.is_none(), json!(load.kv_cache)),
        ("validate.max_kl", validate.max_kl.is_none(), json!(limits.max_kl)),
        ("validate.max_kl_p99", validate.max_kl_p99.is_none(), json!(limits.max_kl_p99)),
        ("validate.min_top1", validate.min_top1.is_none(), json!(limits.min_top1)),
        ("validate.max_perplexity", validate.max_perplexity.is_none(), json!(limits.max_perplexity)),
        ("validate.min_cosine", validate.min_cosine.is_none(), json!(limits.min_cosine)),
        ("validate.tokens", validate.tokens.is_none(), json!(tokens)),
        ("validate.eval.metric", own.is_some_and(|own| own.metric.is_none()), json!(Metric::Contains)),
        (
            "validate.eval.max_regression",
            own.is_some_and(|own| own.max_regression.is_none()),
            json!(MAX_REGRESSION),
        ),
    ];
    let chosen = all.into_iter().filter(|(_, chosen, value)| *chosen && !value.is_null());
    chosen.map(|(key, _, value)| (key.into(), value)).collect()
}
