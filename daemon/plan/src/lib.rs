//! What a spec would build, decided from metadata alone.

mod adapter_text;
mod aim;
mod checkpoint;
mod choices;
mod context;
mod decoding;
mod defaults;
pub mod derived_text;
mod embedded;
mod export;
mod input;
mod layout;
mod load;
mod misfits;
mod prebuilt;
mod scheme;
mod seating;
mod serving;
mod sources;
pub mod survey;
pub mod template;
mod types;
mod vllm;

use bytesize::ByteSize;
use enginery_artifact::export::Exported;
use enginery_artifact::{Contents, Goal, LicenseSource, Pin, Placement, Types};
use enginery_base::error::Result;
use enginery_base::host;
use enginery_compiler::calibrate::{Cost, Method};
use enginery_compiler::gguf::Fallback;
use enginery_gate::{Corpus, Eval, Limits, Metric};
use enginery_model::{Changes, Problem};
use enginery_runtime::{Load, Serving};
use enginery_spec::{Hardware, Job, Origin};
use serde::Serialize;

pub use self::aim::{Aim, Site};
pub use self::checkpoint::{Checkpoint, Folder};
pub use self::choices::{Choices, Chooser, ROUNDS};
pub use self::context::require_followed_config;
use self::export::{ToolNeeds, adoption_misfits};
pub use self::input::Input;
pub use self::layout::Rank;
use self::load::{BASE_MEMORY, load};
use self::misfits::misfits;
pub use self::prebuilt::Prebuilt;
use self::seating::Seating;
pub use self::sources::{Sources, within};
use self::survey::Survey;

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
    pub placement: Placement,
    /// What each device of one replica needs.
    pub ranks: Vec<Rank>,
    /// Null for the embedded runtime.
    pub export: Option<Exported>,
    /// Null unless the runtime has a tool that compiles.
    pub tool: Option<ToolNeeds>,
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
    pub license: Option<LicenseSource>,
    #[serde(skip)]
    pub contents: Contents,
    #[serde(skip)]
    pub choices: Choices,
    /// A digest, where a draft may need it.
    #[serde(skip)]
    vocabulary: Option<String>,
    /// What one replica may have, with its adapters and its draft.
    #[serde(skip)]
    room: Option<u64>,
    /// What the build needs, and this host lacks.
    #[serde(skip)]
    pub lack: Option<Problem>,
    /// Of all that it takes from the Hub.
    #[serde(skip)]
    pub pins: Vec<Pin>,
    /// To build and for one replica, on a host that has the runtime's tool.
    #[serde(skip)]
    tool_memory: Option<[u64; 2]>,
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
    pub fn new(job: &Job, input: &Input, site: &Site) -> Result<Self> {
        let aim = &Aim::new(job, site)?;
        let (survey, sources, prebuilt) = match input {
            Input::Sources(sources) => (Survey::of_sources(job, aim, sources)?, sources.all(), None),
            Input::Prebuilt(prebuilt) => (Survey::of_prebuilt(job, prebuilt)?, Vec::new(), Some(prebuilt)),
        };
        let (contents, model, spec) = (&survey.contents, &survey.contents.summary, &job.spec);
        let gated = prebuilt.and_then(|prebuilt| prebuilt.report.as_ref());
        let mut warnings: Vec<String> = contents.fallbacks.iter().map(ToString::to_string).collect();
        let adopted = prebuilt.and_then(|prebuilt| prebuilt.for_tool(aim.versions.cloned()).1.export);
        let export = adopted.clone().or(survey.choices.export.as_ref().map(|(export, _)| export.clone()));
        let mut load = export.as_ref().map_or_else(
            || load(job, model, &contents.precision.weights, &mut warnings),
            |export| export.load(),
        );
        let [own, usual] =
            [survey.bits.0, survey.bits.1].map(|bits| Limits::defaults(model, bits, load.kv_cache));
        let usual = Limits { max_conversion_kl: own.max_conversion_kl, ..usual };
        let limits = limits(job, prebuilt.and_then(|prebuilt| prebuilt.limits()).unwrap_or(usual));
        let reference =
            gated.map_or(job.reference.as_ref().map(Origin::to_string), |report| report.reference.clone());
        let has_reference = prebuilt.is_some() || reference.is_some() || survey.choices.is_compiled();

        let mut problems = misfits(job, &survey, load, &limits, has_reference);
        if export.is_none() {
            problems.extend(serving::misfits(job, input, &survey, load));
        }
        if model.embedding.is_none() {
            problems.extend(decoding::misfits(job, input, export.as_ref())?);
        }
        problems.extend(aim.tool_fault.clone());
        problems.extend(adopted.iter().flat_map(|export| adoption_misfits(export, job, aim)));
        problems.extend(prebuilt.iter().flat_map(|prebuilt| prebuilt.misfits(job)));
        let corpus =
            survey.text.as_ref().filter(|_| prebuilt.is_none()).map(|text| Corpus::new(text, load, &limits));
        let corpus = corpus.transpose().map_err(|problem| problems.push(problem));
        let seating = match &export {
            Some(export) => Ok(Seating::exported(job, aim, &survey, export)),
            None => Seating::embedded(job, aim, &survey, load, &mut warnings),
        };
        let seating = seating.map_err(|all| problems.extend(all));
        let (Ok(corpus), Ok(seating), true) = (corpus, seating, problems.is_empty()) else {
            return Err(problems.into());
        };

        let lacks_template = survey.text.as_ref().is_some_and(|text| text.template.is_none());
        if lacks_template && model.embedding.is_none() && spec.serve.is_some() {
            warnings.push(
                "the model has no chat template: only plain completions work without `model.chat_template`"
                    .into(),
            );
        }
        warnings.extend(survey.warnings.clone());
        let Seating {
            placement,
            ranks,
            export,
            tool,
            memory: [build_memory, least_memory, own_memory],
            tool_memory,
            lack,
        } = seating;
        warnings.extend(lack.iter().map(|lack| format!("this host cannot build it: {}", lack.message)));
        if export.is_none() && placement.parallelism.tensor > 1 {
            load.flash_attention = Some(true);
        }
        let serving = serving::serving(job, model, load);
        let adapters =
            sources.iter().rev().take(job.adapters.len()).flat_map(|adapter| &adapter.parts.headers);
        let adapters = adapters.map(|header| 4 * header.weights());
        let serve_memory_bytes =
            own_memory.saturating_add(adapters.sum()).saturating_mul(serving.replicas as u64);
        let room =
            ranks.iter().filter_map(|rank| rank.headroom_bytes).min().map(|headroom| own_memory + headroom);
        let method = survey
            .choices
            .is_compiled()
            .then(|| survey.choices.tuning.as_ref().map_or(Method::Rtn, |tuning| tuning.method));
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
                // An export's rounded weights wait as floats.
                disk_bytes: if export.is_some() {
                    4 * model.parameters
                } else {
                    engines as u64 * contents.bytes
                } + cost.disk_bytes,
            }
        });
        let pin = sources
            .first()
            .and_then(|checkpoint| checkpoint.pin.as_ref())
            .or(prebuilt.and_then(|prebuilt| prebuilt.on_hub.as_ref()));
        let pulled = if prebuilt.is_some() && !matches!(job.origin, Origin::Folder { .. }) {
            contents.bytes
        } else {
            0
        };
        let missing = if prebuilt.is_some_and(|prebuilt| prebuilt.is_missing) { pulled } else { 0 };
        let mut plan = Self {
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
            build_memory_bytes: if prebuilt.is_some() && export.is_none() {
                serve_memory_bytes
            } else {
                build_memory.max(calibrating)
            },
            least_memory_bytes: least_memory.max(calibrating),
            serve_memory_bytes,
            placement,
            ranks,
            export,
            tool,
            room,
            lack,
            pins: input.pins(),
            tool_memory,
            load,
            serving,
            vocabulary: survey
                .text
                .as_ref()
                .filter(|_| job.spec.serve.as_ref().is_some_and(|serve| !serve.gated_keys().is_empty()))
                .map(serving::vocabulary),
            limits,
            defaults: Default::default(),
            warnings,
            reference,
            changes: gated.map_or_else(|| changes(job), |report| report.changes.clone()),
            license: LicenseSource::of(&job.origin, pin.map(|pin| pin.commit.as_str()), gated),
            method,
            calibration,
            choices: survey.choices,
            contents: survey.contents,
        };
        plan.defaults = plan.defaults(job, corpus.map(|corpus| corpus.tokens()), prebuilt.is_some());
        if !job.adapters.is_empty() {
            plan.check_room(job, "serve.adapters")?;
        }
        Ok(plan)
    }

    /// For an engine of this size, which `weights: auto` settles only in the build.
    pub fn serve_memory(&self, engine_bytes: u64) -> u64 {
        let replicas =
            if self.placement.hardware == Hardware::Cpu { self.serving.replicas as u64 } else { 0 };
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

    /// To build and for one replica, on another host.
    pub fn memory_beside_tool(&self, has_tool: bool) -> [u64; 2] {
        let [build, serve] = self
            .tool_memory
            .filter(|_| has_tool)
            .unwrap_or([0, self.serve_memory_bytes / self.serving.replicas as u64]);
        [self.build_memory_bytes.max(build), serve]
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
        parses_special_tokens: job.gate_parses_special_tokens(),
        text: job.gate_text.clone(),
        ..usual
    }
}
