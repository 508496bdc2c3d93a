//! Checks a spec against the prebuilt engine that it names.
//!
//! The spec may be shared with the daemon that built the engine. So its keys may describe the engine, but cannot change
//! it.

use enginery_artifact::EngineKind;
use enginery_artifact::export::ExportRecipe;
use enginery_compiler::PrecisionRequest;
use enginery_compiler::export::Writer;
use enginery_gate::{CheckName, Skip};
use enginery_model::{Problem, digest};
use enginery_spec::Job;
use enginery_spec::quantization::parse_size;
use serde::Serialize;
use serde_json::{Value, json};

use crate::prebuilt::Prebuilt;
use crate::problems::SpecProblems;
use crate::target::{CatalogEntry, ResolvedTarget};

const BUILT_ELSEWHERE: &str = "built elsewhere";
const BUILT_WITHOUT: &str = "built without this";
const GATED_WITHOUT: &str = "gated without this";

pub fn check_prebuilt(job: &Job, target: &ResolvedTarget, prebuilt: &Prebuilt) -> Vec<Problem> {
    let mut check = PrebuiltCheck { job, prebuilt, problems: SpecProblems::new(job) };
    match prebuilt.manifest.recipe.kind() {
        EngineKind::Embedded => {
            check.build_keys();
            check.kv_cache();
            check.gate_keys();
        }
        EngineKind::Export(export) => {
            check.export_target(export, target);
            check.build_keys();
            check.gate_keys();
            check.launch_keys(export);
        }
    }
    if job.spec.validate.skip.contains(&Skip::Generation) {
        let cause = "`generation` is the one check that an engine from elsewhere must pass here";
        check.problems.explain("validate.skip", cause, "take it off the list");
    }
    check.problems.into_vec()
}

struct PrebuiltCheck<'a> {
    job: &'a Job,
    prebuilt: &'a Prebuilt,
    problems: SpecProblems<'a>,
}

impl PrebuiltCheck<'_> {
    /// Refuses a key that would have given another engine. `how` says how this one was made.
    fn conflict(&mut self, key: &str, how: &str) {
        let cause = format!("the engine {} was {how}, and has no checkpoint here", self.prebuilt.pin.id);
        let hint = "make the key agree, or change it where the engine is built and take that engine";
        self.problems.explain(key, &cause, hint);
    }

    /// Checks the keys that shape the weights.
    fn build_keys(&mut self) {
        let job = self.job;
        let manifest = &self.prebuilt.manifest;
        let recipe = &manifest.recipe;
        let spec = &job.spec.quantization;
        if spec.method.is_some_and(|method| method != recipe.method()) {
            self.conflict("quantization.method", &format!("built with {}", recipe.method()));
        }
        let engine_bytes = manifest.contents.bytes;
        if spec.max_size.as_deref().and_then(parse_size).is_some_and(|limit| engine_bytes > limit) {
            self.conflict("quantization.max_size", BUILT_WITHOUT);
        }
        if self.asks_for_other_weights() {
            self.conflict("quantization.weights", &format!("built with {}", manifest.weights_type()));
        }
        if !job.changes.overrides.is_empty() && job.changes.overrides != recipe.changes.overrides {
            self.conflict("model.overrides", BUILT_WITHOUT);
        }
        if !job.changes.lora.is_empty() {
            self.conflict("model.lora", BUILT_ELSEWHERE);
        }
        if job.changes.prompt_tuning.is_some() {
            self.conflict("model.prompt_tuning", BUILT_ELSEWHERE);
        }
        if let Some(template) = &job.template
            && recipe.chat_template != Some(digest::of_bytes(template.as_bytes()))
        {
            self.conflict("model.chat_template", BUILT_WITHOUT);
        }
        for key in spec.detail_keys() {
            self.conflict(&format!("quantization.{key}"), BUILT_ELSEWHERE);
        }
    }

    fn asks_for_other_weights(&self) -> bool {
        let manifest = &self.prebuilt.manifest;
        let recipe = &manifest.recipe;
        let request = self.job.weights_request();
        // For an export, `launch_keys` checks the type of the weights.
        if matches!(request, PrecisionRequest::Unspecified) || matches!(recipe.kind(), EngineKind::Export(_))
        {
            return false;
        }
        let asks_for_auto = self.job.spec.quantization.is_auto();
        let was_auto = recipe.rounding.as_ref().is_some_and(|rounding| rounding.goal.is_some());
        if asks_for_auto || was_auto {
            return asks_for_auto != was_auto;
        }
        let Some(built) = recipe.precision.map(|precision| precision.weights) else { return true };
        if let PrecisionRequest::Bits(format) = request
            && built != format
        {
            // Plain groups, or the integers of a quantized checkpoint, may have needed another type of that width.
            let has_plain_groups = recipe.rounding.as_ref().is_some_and(|rounding| rounding.plain.is_some());
            let keeps_integers = manifest.contents.keeps_integers;
            return built.bits() != format.bits() || !(has_plain_groups || keeps_integers);
        }
        built != self.job.weights_format()
    }

    fn kv_cache(&mut self) {
        let Some(report) = &self.prebuilt.report else { return };
        if report.load.kv_cache != self.job.kv_cache(&self.prebuilt.manifest.weights_type()) {
            self.conflict("quantization.kv_cache", &format!("gated with {}", report.load.kv_cache));
        }
    }

    /// Checks the keys that would need a new comparison with the reference, which this host does not have.
    fn gate_keys(&mut self) {
        let job = self.job;
        let validate = &job.spec.validate;
        let report = self.prebuilt.report.as_ref();
        if job.gate_text.is_some()
            && job.gate_text_sha256() != report.and_then(|report| report.text_sha256.clone())
        {
            self.conflict("validate.file", GATED_WITHOUT);
        }
        if validate.tokens.is_some() && validate.tokens != report.map(|report| report.verdict.figures.tokens)
        {
            self.conflict("validate.tokens", GATED_WITHOUT);
        }
        self.require_figure("validate.max_kl", validate.max_kl, CheckName::Kl);
        self.require_figure("validate.max_kl_p99", validate.max_kl_p99, CheckName::KlP99);
        self.require_figure("validate.min_top1", validate.min_top1, CheckName::Top1);
        self.require_figure("validate.min_cosine", validate.min_cosine, CheckName::Cosine);
        self.require_figure("validate.max_score_error", validate.max_score_error, CheckName::Scores);
        self.require_figure("validate.min_order", validate.min_order, CheckName::Order);
        if let Some(origin) = &job.reference
            && report.and_then(|report| report.reference.clone()) != Some(origin.to_string())
        {
            self.conflict("validate.reference", GATED_WITHOUT);
        }
        self.require_figure("validate.max_perplexity", validate.max_perplexity, CheckName::Perplexity);
    }

    /// A limit can only be applied to a figure that the engine's own gate measured.
    fn require_figure(&mut self, key: &str, limit: Option<f64>, name: CheckName) {
        let mut checks = self.prebuilt.report.iter().flat_map(|report| &report.verdict.checks);
        if limit.is_some() && !checks.any(|check| check.name == name && check.value.is_some()) {
            self.conflict(key, GATED_WITHOUT);
        }
    }

    /// Checks the keys that an export has fixed in its files and its commands.
    fn launch_keys(&mut self, export: &ExportRecipe) {
        let spec = &self.job.spec;
        let target = &spec.target;
        let parallelism = &spec.parallelism;
        let launch = &export.launch;
        let split = &launch.split;
        let scheme = export.artifact.scheme;
        self.require_equal("target.batch_size", target.batch_size, launch.batch_size);
        self.require_equal("target.sequence_length", target.sequence_length, launch.sequence_length);
        self.require_equal("target.dtype", target.dtype, scheme.dtype);
        if !target.options.is_empty() {
            self.require_equal("target.options", Some(&target.options), &launch.options);
        }
        if target.memory.is_some() {
            self.conflict("target.memory", BUILT_ELSEWHERE);
        }
        self.require_equal("parallelism.tensor", parallelism.tensor, split.tensor);
        self.require_equal("parallelism.pipeline", parallelism.pipeline, split.pipeline);
        self.require_equal("parallelism.expert", parallelism.expert, split.expert);
        self.require_equal(
            "parallelism.virtual_pipeline",
            parallelism.virtual_pipeline,
            split.virtual_pipeline,
        );
        if !parallelism.layers_per_stage.is_empty() {
            let stages = Some(&parallelism.layers_per_stage);
            self.require_equal("parallelism.layers_per_stage", stages, &split.layers_per_stage);
        }
        if parallelism.layout.is_some() {
            self.conflict("parallelism.layout", BUILT_ELSEWHERE);
        }
        let weights = scheme.weights.map_or(json!(scheme.dtype), |plain| json!(plain.numbers));
        self.require_equal("quantization.weights", spec.quantization.weights, weights);
        self.require_equal(
            "quantization.kv_cache",
            spec.quantization.kv_cache,
            export.load_settings().kv_cache,
        );
        if let Some(serve) = &spec.serve {
            if serve.defaults != Default::default() {
                self.require_equal("serve.defaults", Some(&serve.defaults), &launch.defaults);
            }
            self.require_equal("serve.use_cache", serve.use_cache, launch.use_cache);
        }
        self.require_equal("serve.flash_attention", self.job.flash_attention(), launch.flash_attention);
    }

    /// Refuses the key if the spec sets it to another value than the export was built with. The values are compared as
    /// JSON, since a spec and an export have different types for some of them.
    fn require_equal(&mut self, key: &str, requested: Option<impl Serialize>, built: impl Serialize) {
        let Some(requested) = requested else { return };
        let built: Value = json!(built);
        if json!(requested) != built {
            self.conflict(key, &format!("built with {}", built.to_string().trim_matches('"')));
        }
    }

    /// Checks that the spec's device and tool can run the export.
    fn export_target(&mut self, export: &ExportRecipe, target: &ResolvedTarget) {
        let needed = export.launch.split.world_size() * self.job.replicas();
        let mut refuse = |key: &str, reason: &str| {
            let hint = "name the checkpoint as the model, or take an engine that was built for this target";
            self.problems.refuse(key, &format!("does not suit the engine: {reason}"), hint);
        };
        for format in target.unsupported_formats(export.artifact.scheme) {
            refuse("target.device", &format!("it {}", format.cause));
        }
        if let Some(CatalogEntry { name, device }) = target.device {
            if let Some(count) = device.count
                && needed > count
            {
                refuse("target.device", &format!("it takes {needed} devices, and {name} has {count}"));
            }
            if let (Some(built_for), Some(family)) = (export.launch.family, device.family)
                && built_for != family
            {
                refuse("target.device", &format!("it is for {}", json!(built_for)));
            }
        }
        if matches!(export.artifact.writer, Writer::TensorRt { .. }) && target.lacks_trtllm_build() {
            refuse("target.sdk", "it is a checkpoint of ranks, which TensorRT-LLM takes only up to 1.2");
        }
    }
}
