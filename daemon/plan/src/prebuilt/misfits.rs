//! Keys of a spec that would have given another engine than the one that it names.

use enginery_artifact::export::Export;
use enginery_compiler::Request;
use enginery_gate::{Name, Skip};
use enginery_model::{Problem, digest};
use enginery_spec::Job;
use enginery_spec::quantization::size;
use serde_json::{Value, json};

use super::Prebuilt;

/// Those that only an export has fixed, each with the export's value.
fn launch_misfits(job: &Job, export: &Export) -> Vec<(&'static str, Value)> {
    let (spec, launch, scheme) = (&job.spec, &export.launch, export.artifact.scheme);
    let (target, asked, split, serve) =
        (&spec.target, &spec.parallelism, &launch.split, spec.serve.clone().unwrap_or_default());
    let options = Some(&target.options).filter(|own| !own.is_empty());
    let all = [
        ("target.batch_size", json!(target.batch_size), json!(launch.batch_size)),
        ("target.sequence_length", json!(target.sequence_length), json!(launch.sequence_length)),
        ("target.dtype", json!(target.dtype), json!(scheme.dtype)),
        ("target.options", json!(options), json!(launch.options)),
        ("target.memory", json!(target.memory), Value::Null),
        ("parallelism.tensor", json!(asked.tensor), json!(split.tensor)),
        ("parallelism.pipeline", json!(asked.pipeline), json!(split.pipeline)),
        ("parallelism.expert", json!(asked.expert), json!(split.expert)),
        ("parallelism.virtual_pipeline", json!(asked.virtual_pipeline), json!(split.virtual_pipeline)),
        (
            "parallelism.layers_per_stage",
            json!(Some(&asked.layers_per_stage).filter(|all| !all.is_empty())),
            json!(split.layers_per_stage),
        ),
        ("parallelism.layout", json!(asked.layout), Value::Null),
        (
            "quantization.weights",
            json!(spec.quantization.weights),
            scheme.weights.map_or(json!(scheme.dtype), |plain| json!(plain.numbers)),
        ),
        ("quantization.kv_cache", json!(spec.quantization.kv_cache), json!(export.load().kv_cache)),
        (
            "serve.defaults",
            json!(Some(&serve.defaults).filter(|own| **own != Default::default())),
            json!(launch.defaults),
        ),
        ("serve.use_cache", json!(serve.use_cache), json!(launch.use_cache)),
        ("serve.flash_attention", json!(job.flash_attention()), json!(launch.flash_attention)),
    ];
    all.into_iter()
        .filter(|(_, asked, own)| !asked.is_null() && asked != own)
        .map(|(key, _, own)| (key, own))
        .collect()
}

impl Prebuilt {
    /// A spec that it shares with the daemon that built it may describe the engine, but cannot change it.
    pub fn misfits(&self, job: &Job) -> Vec<Problem> {
        let (recipe, report) = (&self.manifest.recipe, self.report.as_ref());
        let (weights, validate) = (self.manifest.weights_type(), &job.spec.validate);
        let text = |text: &Option<String>| text.as_ref().map(|text| digest::of_bytes(text.as_bytes()));
        let has_figure = |name| {
            report.is_some_and(|report| {
                report.verdict.checks.iter().any(|check| check.name == name && check.value.is_some())
            })
        };
        let (asked, tuning) = (&job.spec.quantization, recipe.tuning.as_ref());
        let (is_auto, is_plain) =
            tuning.map_or((false, false), |tuning| (tuning.goal.is_some(), tuning.plain.is_some()));
        let bytes = self.manifest.contents.as_ref().map_or(0, |contents| contents.bytes);
        let built = [
            ("quantization.method", asked.method.is_some_and(|method| method != recipe.method())),
            (
                "quantization.max_size",
                asked.max_size.as_deref().and_then(size).is_some_and(|limit| bytes > limit),
            ),
            (
                "quantization.weights",
                match (job.request(), recipe.precision) {
                    (Request::Nothing, _) => false,
                    _ if recipe.export.is_some() => false,
                    _ if asked.is_auto() || is_auto => asked.is_auto() != is_auto,
                    // A quantized checkpoint may have made it a type that holds its integers.
                    (Request::Bits(format), Some(built)) if built.weights != format => {
                        built.weights.bits() != format.bits()
                            || !(is_plain
                                || self.manifest.contents.as_ref().is_some_and(|all| all.keeps_integers))
                    }
                    (_, built) => built.map(|built| built.weights) != Some(job.format()),
                },
            ),
            (
                "model.overrides",
                !job.changes.overrides.is_empty() && job.changes.overrides != recipe.changes.overrides,
            ),
            ("model.lora", !job.changes.lora.is_empty()),
            ("model.prompt_tuning", job.changes.prompt_tuning.is_some()),
            ("model.chat_template", job.template.is_some() && text(&job.template) != recipe.chat_template),
        ];
        let gated = [
            (
                "quantization.kv_cache",
                recipe.export.is_none()
                    && report.is_some_and(|report| report.load.kv_cache != job.kv_cache(&weights)),
            ),
            (
                "validate.file",
                job.gate_text.is_some()
                    && job.text_sha256() != report.and_then(|report| report.text_sha256.clone()),
            ),
            (
                "validate.tokens",
                validate.tokens.is_some()
                    && validate.tokens != report.map(|report| report.verdict.figures.tokens),
            ),
            ("validate.max_kl", validate.max_kl.is_some() && !has_figure(Name::Kl)),
            ("validate.max_kl_p99", validate.max_kl_p99.is_some() && !has_figure(Name::KlP99)),
            ("validate.min_top1", validate.min_top1.is_some() && !has_figure(Name::Top1)),
            ("validate.min_cosine", validate.min_cosine.is_some() && !has_figure(Name::Cosine)),
            (
                "validate.reference",
                job.reference.as_ref().is_some_and(|origin| {
                    report.and_then(|report| report.reference.clone()) != Some(origin.to_string())
                }),
            ),
            ("validate.max_perplexity", validate.max_perplexity.is_some() && !has_figure(Name::Perplexity)),
        ];
        let details: Vec<_> = asked.details().into_iter().map(|key| format!("quantization.{key}")).collect();
        let built = built.into_iter().chain(details.iter().map(|key| (key.as_str(), true)));
        let all = built.map(|key| (key, "built")).chain(gated.map(|key| (key, "gated")));
        let problems = all.filter(|((_, differs), _)| *differs).map(|((key, _), verb)| {
            let theirs = match key {
                "quantization.weights" => format!("with {weights}"),
                "quantization.method" => format!("with {}", recipe.method()),
                "model.lora" | "model.prompt_tuning" => "elsewhere".into(),
                _ if details.iter().any(|detail| detail == key) => "elsewhere".into(),
                "quantization.kv_cache" => format!(
                    "with {}",
                    report.map(|report| report.load.kv_cache.to_string()).unwrap_or_default()
                ),
                _ => "without this".into(),
            };
            (key, format!("{verb} {theirs}"))
        });
        let launched =
            recipe.export.iter().flat_map(|export| launch_misfits(job, export)).map(|(key, own)| match own {
                Value::Null => (key, "built elsewhere".into()),
                own => (key, format!("built with {}", own.to_string().trim_matches('"'))),
            });
        let problems = problems.chain(launched).map(|(key, how)| {
            let message =
                format!("`{key}`: the engine {} was {how}, and has no checkpoint here", self.pin.id);
            job.place_of(key).problem(
                message,
                "make the key agree, or change it where the engine is built and take that engine",
            )
        });
        let mut problems: Vec<Problem> = problems.collect();
        if validate.skip.contains(&Skip::Generation) {
            let message =
                "`validate.skip`: `generation` is the one check that an engine from elsewhere must pass here";
            problems.push(job.place_of("validate.skip").problem(message, "take it off the list"));
        }
        problems
    }
}
