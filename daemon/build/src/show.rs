//! Formats plans and reports for people. A field whose text is empty is left out.

use bytesize::ByteSize;
use enginery_artifact::{Placement, QuantizationReport, Report, TypeUsage};
use enginery_base::terminal::{approximate_duration, field_table, table};
use enginery_gate::Ran;
use enginery_model::counted;
use enginery_model::text::Capabilities;
use enginery_plan::{Download, HostMemory, Plan, PlannedKind};
use enginery_runtime::Tuning;

/// A report lists this many of the layers that lose most.
const WORST_LAYERS: usize = 5;

pub fn plan(plan: &Plan) -> String {
    let provenance = &plan.provenance;
    let summary = &plan.contents.summary;
    let scripts_left = plan.kind.export_summary().map(|export| export.left.join(", "));
    let serve_memory = match plan.memory.serve_bytes {
        0 => String::new(),
        bytes => format!("about {}", ByteSize(bytes)),
    };
    let defaults: Vec<String> = plan
        .defaults
        .iter()
        .map(|(key, value)| format!("{key}: {}", value.to_string().trim_matches('"')))
        .collect();
    field_table([
        ("model", at_commit(&provenance.model, provenance.commit.as_deref())),
        ("changes", provenance.changes.join("\n")),
        ("architecture", summary.to_string()),
        ("parameters", format!("{:.1}M", summary.parameters as f64 / 1e6)),
        ("chat", describe_capabilities(plan.capabilities)),
        ("download", describe_download(&plan.download)),
        ("engine", format!("{}, {} bits a weight", plan.describe_size(), plan.contents.bits_per_weight)),
        ("target", describe_placement(&plan.placement)),
        ("ranks", describe_ranks(plan)),
        ("experts", describe_host_experts(plan)),
        ("calibration", describe_calibration(plan)),
        ("tool", describe_tool(&plan.kind)),
        ("left to run", scripts_left.unwrap_or_default()),
        ("memory to build", describe_build_memory(plan.memory)),
        ("memory to serve", serve_memory),
        ("defaults", defaults.join("\n")),
        ("warnings", plan.warnings.join("\n")),
    ])
}

pub fn report(report: &Report) -> String {
    let quantization = report.quantization.as_ref();
    let load = report.load;
    let weights = format!(
        "{} in {}, {} bits a weight",
        ByteSize(report.bytes),
        report.precision.weights,
        report.bits_per_weight
    );
    let calibration = match quantization {
        Some(quantization) if quantization.tokens > 0 => {
            format!("{} on {} tokens", quantization.method, quantization.tokens)
        }
        _ => String::new(),
    };
    let replicas =
        if report.serving.replicas > 1 { report.serving.replicas.to_string() } else { String::new() };
    let draft = match &report.attached.draft {
        Some(draft) => format!("{}, at {:.2} of the engine's time a token", draft.model, draft.cost),
        None if report.serving.mtp => "the model's own prediction layer".into(),
        None => String::new(),
    };
    let tool = report.export.as_ref().and_then(|export| export.tool.as_ref());
    let published =
        report.published.as_ref().map(|published| at_commit(&published.hub, Some(&published.commit)));
    let details = field_table([
        ("model", at_commit(&report.model, report.commit.as_deref())),
        ("changes", report.changes.join("\n")),
        ("reference", report.reference.clone().unwrap_or_default()),
        ("commit", report.spec_commit.clone().unwrap_or_default()),
        ("weights", weights),
        ("chat", describe_capabilities(report.verdict.capabilities)),
        ("calibration", calibration),
        ("types", quantization.map(types_table).unwrap_or_default()),
        ("lose most", quantization.map(worst_layers_table).unwrap_or_default()),
        ("warnings", quantization.map(|quantization| quantization.warnings.join("\n")).unwrap_or_default()),
        ("fallbacks", report.fallbacks.iter().map(|fallback| format!("{fallback}\n")).collect()),
        (
            "load",
            format!(
                "{} of {} tokens, {} KV cache",
                counted(load.batch_size, "sequence"),
                load.sequence_length,
                load.kv_cache
            ),
        ),
        ("replicas", replicas),
        ("image", report.pod.as_ref().map(|pod| pod.conditions.image.clone()).unwrap_or_default()),
        ("tuning", report.tuning.as_ref().map(describe_tuning).unwrap_or_default()),
        ("draft", draft),
        ("target", describe_placement(&report.placement)),
        ("tool", tool.map(ToString::to_string).unwrap_or_default()),
        ("published", published.unwrap_or_default()),
        ("runtime", format!("{}\n{}", report.runtime, report.device)),
        ("compared", format!("{} tokens, {}", report.verdict.figures.tokens, report.created_at)),
        ("checks", checks_table(report)),
        ("flipped", flipped_cases_table(report)),
        ("steps", steps_table(report)),
    ]);
    let verdict = if report.verdict.passed { "passed" } else { "was REFUSED by" };
    format!("{}: the engine {} {verdict} the gate\n{details}", report.job, report.engine)
}

fn describe_capabilities(capabilities: Option<Capabilities>) -> String {
    capabilities.map(|capabilities| capabilities.to_string()).unwrap_or_default()
}

fn at_commit(model: &str, commit: Option<&str>) -> String {
    match commit {
        Some(commit) => format!("{model} at {commit:.12}"),
        None => model.into(),
    }
}

/// Returns an empty text for the default placement, which is the embedded runtime on one CPU.
fn describe_placement(placement: &Placement) -> String {
    if *placement == Placement::default() {
        return String::new();
    }
    let split = &placement.parallelism;
    let mut text = format!("{} on {}", placement.runtime, placement.hardware);
    let sizes = [
        ("tensor", split.tensor),
        ("pipeline", split.pipeline),
        ("expert", split.expert),
        ("virtual pipeline", split.virtual_pipeline),
    ];
    for (name, size) in sizes {
        if size > 1 {
            text += &format!(", {name} {size}");
        }
    }
    text
}

/// Consecutive ranks with the same needs share a line.
fn describe_ranks(plan: &Plan) -> String {
    let mut text = String::new();
    if plan.placement == Placement::default() {
        return text;
    }
    for group in plan.ranks.chunk_by(|left, right| left.layers == right.layers && left.memory == right.memory)
    {
        let first = &group[0];
        text += &first.rank.to_string();
        if let [_, .., last] = group {
            text += &format!(" to {}", last.rank);
        }
        text += &format!(
            ": {}, {} of weights, {} of KV cache, {} of buffers",
            counted(first.layers, "layer"),
            ByteSize(first.memory.weights_bytes),
            ByteSize(first.memory.kv_cache_bytes),
            ByteSize(first.memory.buffers_bytes)
        );
        if let Some(bytes) = first.headroom_bytes {
            text += &format!("; {} of headroom", ByteSize(bytes));
        }
        text += "\n";
    }
    text
}

fn describe_host_experts(plan: &Plan) -> String {
    let host_layers = plan.placement.host_expert_layers;
    if host_layers == 0 {
        return String::new();
    }
    let gpu_bytes: u64 = plan.contents.expert_bytes[host_layers..].iter().sum();
    let host_bytes = ByteSize(plan.host_expert_bytes());
    format!(
        "{host_bytes} in main memory (layers 0 to {}), {} on the GPU",
        host_layers - 1,
        ByteSize(gpu_bytes)
    )
}

fn describe_download(download: &Download) -> String {
    match (download.total_bytes, download.missing_bytes) {
        (0, _) => "nothing: the checkpoint is local".into(),
        (total, 0) => format!("{}, all in the cache", ByteSize(total)),
        (total, missing) => format!("{}, of which the cache lacks {}", ByteSize(total), ByteSize(missing)),
    }
}

fn describe_calibration(plan: &Plan) -> String {
    let (Some(calibration), Some(method)) = (&plan.calibration, plan.choices.method()) else {
        return String::new();
    };
    let duration = approximate_duration(calibration.seconds);
    let mut text =
        format!("{method} on {} tokens of {}, about {duration}", calibration.tokens, calibration.text);
    if calibration.engines > 1 {
        text += &format!(" if it tries all of {} engines", calibration.engines);
    }
    text
}

fn describe_tool(kind: &PlannedKind) -> String {
    let export = match kind {
        PlannedKind::Embedded => return String::new(),
        PlannedKind::Export(export) => export,
    };
    let mut text = export.summary.tool.as_ref().map_or("none here".into(), ToString::to_string);
    if let Some(needs) = export.tool_needs {
        text += &format!(
            "\nit compiles with about {} of memory and {} of disk",
            ByteSize(needs.memory_bytes),
            ByteSize(needs.disk_bytes)
        );
    }
    text
}

fn describe_build_memory(memory: HostMemory) -> String {
    if memory.build_bytes == memory.least_build_bytes {
        return format!("about {}", ByteSize(memory.build_bytes));
    }
    format!("about {}, at least {}", ByteSize(memory.build_bytes), ByteSize(memory.least_build_bytes))
}

fn describe_tuning(tuning: &Tuning) -> String {
    let Tuning { threads, micro_batch, flash_attention, step_costs, step_seconds } = tuning;
    let flash_attention = match flash_attention {
        Some(true) => "on",
        Some(false) => "off",
        None => "as usual",
    };
    let steps = match step_seconds {
        Some(seconds) => format!(
            "a step takes {:.1} ms for one token; for 1, 2, 3..., {step_costs:?} times that",
            1000.0 * seconds
        ),
        None => "not measured, as the machine was busy".into(),
    };
    format!("{threads} threads, micro-batch {micro_batch}, flash attention {flash_attention}\n{steps}")
}

fn types_table(quantization: &QuantizationReport) -> String {
    let mut rows = Vec::new();
    for TypeUsage { format, tensors: count, bytes } in quantization.usage_by_type() {
        rows.push([format.to_string(), counted(count, "tensor"), ByteSize(bytes).to_string()]);
    }
    table(&rows)
}

fn worst_layers_table(quantization: &QuantizationReport) -> String {
    let layers = quantization.layers.iter().take(WORST_LAYERS);
    let rows: Vec<_> = layers.map(|layer| [layer.name.clone(), format!("KL {:.5}", layer.kl)]).collect();
    table(&rows)
}

fn checks_table(report: &Report) -> String {
    let mut rows = Vec::new();
    for check in &report.verdict.checks {
        let result = match check.passed {
            Some(true) => "passed",
            Some(false) => "FAILED",
            None => "skipped",
        };
        let qualifier = match check.ran {
            Ran::Elsewhere => " elsewhere",
            Ran::Simulation => " in simulation",
            _ => "",
        };
        rows.push([check.name.to_string(), format!("{result}{qualifier}"), check.detail.clone()]);
    }
    table(&rows)
}

/// Lists the eval cases whose outcome differs from the baseline's.
fn flipped_cases_table(report: &Report) -> String {
    let mut rows = Vec::new();
    for flip in report.verdict.eval.iter().flat_map(|eval| &eval.flipped) {
        let direction = if flip.worse { "worse" } else { "better" };
        rows.push([
            flip.case.clone(),
            direction.into(),
            format!("{:?} became {:?}", flip.before, flip.after),
        ]);
    }
    table(&rows)
}

fn steps_table(report: &Report) -> String {
    let mut rows = Vec::new();
    for step in &report.steps {
        let peak_memory = step.peak_memory_bytes.map(|bytes| ByteSize(bytes).to_string());
        rows.push([step.name.clone(), format!("{:6.1} s", step.seconds), peak_memory.unwrap_or_default()]);
    }
    table(&rows)
}
