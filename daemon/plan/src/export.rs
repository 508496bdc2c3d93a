//! The plan of an engine for another runtime: its files, its split and its commands.

use enginery_artifact::export::commands::{BUILD_SCRIPT, LAUNCH_SCRIPT, STEP_TOKENS};
use enginery_artifact::export::{Export, Exported, LaunchOptions};
use enginery_artifact::{Contents, Family, Types};
use enginery_compiler::calibrate::Method;
use enginery_compiler::export::{Artifact, Float, Scheme, Writer};
use enginery_compiler::quantize::{Plain, Span};
use enginery_compiler::shard::{Axis, Misfit, Split};
use enginery_model::{Description, Problem, Summary};
use enginery_reference::Numbers;
use enginery_runtime::Load;
use enginery_spec::{Job, Runtime};
use serde_json::json;

use crate::aim::Aim;
use crate::choices::{Choices, Chooser};
use crate::layout::{Layouts, Need, Splitter};
use crate::load::load;
use crate::scheme::{GROUP_SIZES, Schemer};
use crate::survey::Survey;

/// What a vendor's runtime takes of a device for itself: its context, its kernels and its graphs.
pub const RUNTIME_BYTES: u64 = 1 << 30;
const NEURON_FAMILIES: [&str; 7] = ["llama", "mixtral", "granite", "phi3", "qwen2", "qwen3", "qwen3_moe"];

/// What a vendor's tool takes to compile an engine, roughly.
#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct ToolNeeds {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

struct Vendor<'a> {
    job: &'a Job,
    model: &'a Description,
    writer: Writer,
    scheme: Scheme,
    load: Load,
}

impl Vendor<'_> {
    fn with_groups(&self, split: &Split, size: usize) -> Artifact {
        let regrouped = |plain: Plain| {
            if let Span::Group(_) = plain.span { Plain { span: Span::Group(size), ..plain } } else { plain }
        };
        let scheme = Scheme { weights: self.scheme.weights.map(regrouped), ..self.scheme };
        Artifact { scheme, ..self.as_asked(split) }
    }

    fn as_asked(&self, split: &Split) -> Artifact {
        Artifact { writer: self.writer, scheme: self.scheme, split: split.clone() }
    }

    /// The group sizes that the format has and the split allows, from the largest.
    fn group_sizes(&self, split: &Split) -> impl Iterator<Item = usize> {
        let sizes = GROUP_SIZES
            .into_iter()
            .filter(|size| *size >= 64 || !matches!(self.writer, Writer::TensorRt { .. }));
        sizes.filter(|size| split.misfits(self.model, self.with_groups(split, *size).units()).is_empty())
    }

    /// With the split that the runtime runs.
    fn artifact(&self, split: &Split) -> Artifact {
        let is_open = self.job.spec.quantization.group_size.is_none() && !self.scheme.as_stored;
        let least = if matches!(self.writer, Writer::TensorRt { .. }) { 64 } else { 32 };
        match is_open {
            true => self.with_groups(split, self.group_sizes(split).next().unwrap_or(least)),
            false => self.as_asked(split),
        }
    }
}

impl Splitter for Vendor<'_> {
    fn misfits(&self, split: &Split) -> Vec<Misfit> {
        let (runtime, vocabulary) = (self.job.runtime(), self.model.vocabulary);
        let (is_neuron, is_mindspeed) = (runtime == Runtime::OptimumNeuron, runtime == Runtime::Mindspeed);
        let even = Split { layers_per_stage: Vec::new(), ..split.clone() }.stage_sizes(self.model.layers);
        let is_uneven = split.stage_sizes(self.model.layers) != even;
        let head_rows = self.artifact(split).units().rows * split.tensor;
        let all = [
            ("pipeline", is_neuron && split.pipeline > 1, format!("{runtime} has no pipeline stages")),
            ("expert", is_neuron && split.expert > 1, format!("{runtime} has no expert split")),
            (
                "expert",
                runtime == Runtime::Vllm && split.expert > 1 && split.expert != split.tensor,
                format!("vllm shares the experts out over all {} tensor ranks, or over none", split.tensor),
            ),
            (
                "virtual_pipeline",
                !is_mindspeed && split.virtual_pipeline > 1,
                format!("{runtime} has no virtual stages"),
            ),
            (
                "layers_per_stage",
                runtime == Runtime::TensorrtLlm && is_uneven,
                format!("{runtime} splits the layers evenly"),
            ),
            (
                "tensor",
                self.scheme.head && split.tensor > 1 && !vocabulary.is_multiple_of(head_rows),
                format!("a quantized head's {vocabulary} rows do not divide by {head_rows}"),
            ),
        ];
        let mut all: Vec<_> = all
            .into_iter()
            .filter(|(_, holds, _)| *holds)
            .map(|(field, _, cause)| Misfit { field, cause })
            .collect();
        let general = split.misfits(self.model, self.artifact(split).units());
        all.extend(
            general
                .into_iter()
                .filter(|misfit| all.iter().all(|own| own.field != misfit.field))
                .collect::<Vec<_>>(),
        );
        all
    }

    fn needs(&self, split: &Split) -> Vec<Need> {
        let (model, load, scheme) = (self.model, self.load, self.artifact(split).scheme);
        let (float, cells) =
            (scheme.dtype.format().bytes(1), load.batch_size.saturating_mul(load.sequence_length));
        let width = model.feed_forward * model.experts.map_or(1, |experts| experts.used) / split.tensor;
        let activations = float * cells.min(STEP_TOKENS) * (3 * width + 8 * model.hidden)
            + 8 * load.batch_size * model.vocabulary;
        let per_layer =
            2 * split.kv_heads(model) / split.tensor * model.head_size * scheme.kv_cache.map_or(float, |_| 1);
        let need = |rank: enginery_compiler::shard::Rank| Need {
            weights_bytes: split.shares(model, rank).iter().map(|share| scheme.bytes(share)).sum(),
            kv_cache_bytes: ((per_layer * split.layers(model.layers, rank.stage).count()) as u64)
                .saturating_mul(cells as u64),
            buffers_bytes: RUNTIME_BYTES + activations as u64,
        };
        split.ranks().step_by(split.world() / split.pipeline).map(need).collect()
    }

    fn way_out(&self, split: &Split) -> Option<String> {
        if split.misfits(self.model, self.artifact(split).units()).is_empty() {
            return None;
        }
        let is_given = matches!(self.scheme.weights?.span, Span::Group(_)) && !self.scheme.as_stored;
        let size = self
            .group_sizes(split)
            .next()
            .filter(|size| is_given && self.with_groups(split, *size) != self.artifact(split))?;
        Some(format!("set `quantization.group_size` to {size}"))
    }
}

impl Chooser<'_> {
    pub fn export(&self, mut warnings: Vec<String>) -> Result<Survey, Vec<Problem>> {
        let (job, aim, model, runtime) = (self.job, self.aim, &self.layout.description, self.aim.runtime);
        let (options, schemer) = (&job.spec.target.options, Schemer { job, aim, layout: self.layout });
        let writer = schemer.writer();
        let (scheme, usual) = (schemer.scheme(writer), self.usual_split(writer));
        let any = Artifact {
            writer,
            scheme: scheme.clone().unwrap_or(Scheme::floats(Float::Float16)),
            split: usual.clone(),
        };
        let neuron =
            (runtime == Runtime::OptimumNeuron && !NEURON_FAMILIES.contains(&model.family)).then(|| {
                format!("it takes {}, but this is a {} model", NEURON_FAMILIES.join(", "), model.family)
            });
        if let Some(cause) = neuron.or_else(|| any.misfit(model)) {
            let hint = "choose another runtime or `quantization`; docs/targets.md lists what each takes";
            return Err(vec![job.refusal(
                "target.runtime",
                &format!("is {runtime}, which cannot take this model: {cause}"),
                hint,
            )]);
        }
        // vLLM applies every sliding window, and the others none.
        let window = model
            .window
            .as_ref()
            .map(|window| window.size)
            .filter(|size| runtime != Runtime::Vllm && *size < model.positions);
        let summary = Summary { ignored_window: window, ..model.into() };
        let vendor =
            Vendor { job, model, writer, scheme: any.scheme, load: load(job, &summary, "", &mut warnings) };
        let layout = Layouts { job, aim, layers: model.layers, splitter: &vendor }.choose(usual);
        let mut problems =
            self.option_misfits(&any, vendor.load, layout.as_ref().ok().map(|(split, _)| split));
        problems.extend(scheme.err().into_iter().chain(layout.clone().err()).flatten());
        let (Ok((mut split, ranks)), true) = (layout, problems.is_empty()) else { return Err(problems) };
        split.shares_head &= can_share(writer, &split);

        let mut artifact = vendor.artifact(&split);
        if let Writer::HuggingFace(_) = writer {
            artifact.split = Split { shares_head: split.shares_head, ..Split::default() };
        }
        let serve = job.spec.serve.clone().unwrap_or_default();
        let launch = LaunchOptions {
            split,
            batch_size: vendor.load.batch_size,
            sequence_length: vendor.load.sequence_length,
            options: options.clone(),
            family: (runtime == Runtime::OptimumNeuron)
                .then(|| aim.device.and_then(|(_, device)| device.family).unwrap_or(Family::Inf2)),
            defaults: serve.defaults,
            use_cache: serve.use_cache.unwrap_or(true),
            flash_attention: job.flash_attention().unwrap_or(false),
        };
        let export = Export { runtime, artifact, launch, tool: aim.versions.cloned() };
        let choices = self.calibration(&export.artifact, &mut warnings)?;
        if runtime == Runtime::OptimumNeuron && aim.device.is_none() {
            warnings.push("it is compiled for inf2; `target.device` names another instance type".into());
        }
        if export.launch.split.tensor > model.kv_heads {
            warnings.push(format!(
                "the {} KV heads are repeated, so more tensor ranks do not shrink a rank's KV cache",
                model.kv_heads
            ));
        }

        let scheme = export.artifact.scheme;
        let bytes =
            export.artifact.files(model, &self.layout.config).iter().map(|file| file.weight_bytes()).sum();
        let whole = Split { shares_head: model.tied_head, ..Split::default() };
        let held: u64 =
            whole.ranks().flat_map(|rank| whole.shares(model, rank)).map(|share| scheme.bytes(&share)).sum();
        let contents = Contents {
            architecture: json!(model),
            precision: Types {
                weights: scheme.to_string(),
                head: if scheme.head { scheme.to_string() } else { scheme.dtype.to_string() },
            },
            bits_per_weight: (800.0 * held as f64 / summary.parameters as f64).round() / 100.0,
            fallbacks: Vec::new(),
            bytes,
            keeps_integers: scheme.as_stored,
            quantization: None,
            summary,
        };
        // Kept integers lose nothing against their own checkpoint.
        let bits = if scheme.as_stored && job.reference.is_none() { 8 } else { export.bits() };
        let bits =
            self.stored.filter(|_| job.reference.is_some()).map_or(bits, |stored| bits.min(stored.bits()));
        Ok(Survey {
            contents,
            choices: Choices { export: Some((export, ranks)), ..choices },
            text: None,
            bits: (bits, bits),
            reference: None,
            warnings,
        })
    }

    fn usual_split(&self, writer: Writer) -> Split {
        let options = &self.job.spec.target.options;
        Split {
            noop_layers: options.noop_layers.clone(),
            experts_apart: matches!(writer, Writer::Megatron { .. }),
            embedding: if let Writer::TensorRt { .. } = writer {
                options.parallel_embedding
            } else {
                Some(Axis::Vocabulary)
            },
            shares_head: self.layout.description.tied_head && options.shared_head != Some(false),
            vocabulary_multiple: options.vocabulary_multiple.unwrap_or(1),
            ..Split::default()
        }
    }

    fn option_misfits(&self, artifact: &Artifact, load: Load, split: Option<&Split>) -> Vec<Problem> {
        let (job, options) = (self.job, &self.job.spec.target.options);
        let (shares, key) = (options.shared_head == Some(true), "target.options.shared_head");
        let all = [
            (
                key,
                shares && !self.layout.description.tied_head,
                "is true, but the model's head differs from its embedding",
                "remove it",
            ),
            (
                key,
                shares && split.is_some_and(|split| !can_share(artifact.writer, split)),
                "is true, but no rank would have the same part of both",
                "remove it, or have one stage and `parallel_embedding: vocabulary`",
            ),
            (
                "quantization.lm_head",
                artifact.scheme.head
                    && !self.layout.description.vocabulary.is_multiple_of(artifact.units().rows),
                "cannot be packed, as the model's vocabulary does not fill whole words",
                "remove it",
            ),
            (
                "target.options.max_input_length",
                options.max_input_length >= Some(load.sequence_length),
                "leaves no room for a reply",
                "lower it, or raise `target.sequence_length`",
            ),
        ];
        all.into_iter()
            .filter(|(_, holds, ..)| *holds)
            .map(|(key, _, cause, hint)| job.refusal(key, cause, hint))
            .collect()
    }

    fn calibration(&self, artifact: &Artifact, warnings: &mut Vec<String>) -> Result<Choices, Vec<Problem>> {
        let asked = &self.job.spec.quantization;
        let (scheme, rounds) = (artifact.scheme, !artifact.forms(&self.layout.description).is_empty());
        let is_coarse =
            scheme.weights.is_some_and(|plain| plain.numbers == Numbers::Int4) && self.stored.is_none();
        let is_guided = is_coarse
            || asked.correct_drift.is_some()
            || (asked.calibration.is_some() && !scheme.has_static_scales());
        let method = asked.method.unwrap_or(if rounds && is_guided { Method::Gptq } else { Method::Rtn });
        let is_idle = asked.calibration.is_some() && method == Method::Rtn && !scheme.has_static_scales();
        if artifact.is_rounded_at_load()
            && (method != Method::Rtn || asked.correct_drift.is_some() || is_idle)
        {
            let cause =
                "calls for calibration, but TensorRT-LLM rounds weights per channel itself, as it loads them";
            return Err(vec![self.job.refusal(
                "quantization",
                cause,
                "use `method: rtn`, or `weights: int4` in groups",
            )]);
        } else if is_idle {
            return Err(vec![self.job.refusal(
                "quantization.calibration",
                "has no effect on `method: rtn`",
                "remove one of the two",
            )]);
        }
        let mut choices = Choices::default();
        if method != Method::Rtn || scheme.has_static_scales() {
            choices.windows = self.windows()?;
            warnings.extend(self.text_warnings(choices.tokens()));
        }
        if self.stored.is_some() && scheme.weights.is_some() && !scheme.as_stored {
            warnings.push("the checkpoint is quantized already, and is rounded a second time".into());
        }
        choices.tuning = (rounds || scheme.has_static_scales())
            .then(|| self.tuning(method, scheme.weights, &choices.windows, None));
        Ok(choices)
    }
}

/// TensorRT-LLM shares the two only where a rank has equal tensors for them.
fn can_share(writer: Writer, split: &Split) -> bool {
    let is_alike = split.pipeline == 1 && (split.tensor == 1 || split.embedding == Some(Axis::Vocabulary));
    is_alike || !matches!(writer, Writer::TensorRt { .. })
}

/// Why one that was built elsewhere does not suit the spec's device or tool.
pub fn adoption_misfits(export: &Export, job: &Job, aim: &Aim) -> Vec<Problem> {
    let lacking = aim
        .device_misfits(export.artifact.scheme)
        .into_iter()
        .map(|(_, cause, _)| ("target.device", format!("it {cause}")));
    let mut all: Vec<_> = lacking.collect();
    if let Some((name, device)) = aim.device {
        let needed = export.launch.split.world() * job.replicas();
        all.extend(
            device
                .count
                .filter(|count| needed > *count)
                .map(|count| ("target.device", format!("it takes {needed} devices, and {name} has {count}"))),
        );
        let family = export.launch.family.filter(|own| device.family.is_some_and(|other| other != *own));
        all.extend(family.map(|own| ("target.device", format!("it is for {}", json!(own)))));
    }
    if matches!(export.artifact.writer, Writer::TensorRt { .. }) && aim.has_builder() == Some(false) {
        all.push((
            "target.sdk",
            "it is a checkpoint of ranks, which TensorRT-LLM takes only up to 1.2".into(),
        ));
    }
    let hint = "name the checkpoint as the model, or take an engine that was built for this target";
    all.into_iter()
        .map(|(key, cause)| job.refusal(key, &format!("does not suit the engine: {cause}"), hint))
        .collect()
}

/// What this host would do with it.
pub fn exported(export: &Export, job: &Job, aim: &Aim) -> Exported {
    let (wants_server, tool) = (job.spec.serve.is_some(), aim.versions.cloned());
    let served = wants_server && tool.as_ref().is_some_and(|tool| tool.serves(export.runtime));
    let left = [
        (BUILD_SCRIPT, export.output().is_some() && export.tool.is_none()),
        (LAUNCH_SCRIPT, !served && (wants_server || tool.is_none())),
    ];
    let left = left.into_iter().filter(|(_, is_left)| *is_left).map(|(script, _)| script.into()).collect();
    Exported { form: export.artifact.scheme.to_string(), tool, served, left }
}

/// For weights of this size.
pub fn tool_needs(export: &Export, bytes: u64) -> Option<ToolNeeds> {
    let (memory_bytes, disk_bytes) = export.output().map(|_| match export.runtime {
        // Its compiler holds the whole model twice, and saves a sharded copy beside its own work.
        Runtime::OptimumNeuron => (2 * bytes + RUNTIME_BYTES, 3 * bytes),
        _ => (2 * bytes / export.launch.split.world() as u64 + RUNTIME_BYTES, bytes),
    })?;
    Some(ToolNeeds { memory_bytes, disk_bytes })
}
