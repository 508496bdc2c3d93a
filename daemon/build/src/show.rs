//! Plans and reports as people read them.

use bytesize::ByteSize;
use enginery_artifact::{Placement, Report};
use enginery_base::terminal::{fields, roughly, table};
use enginery_gate::Ran;
use enginery_plan::{Plan, Rank};
use enginery_runtime::Tuning;

fn at_commit(model: &str, commit: Option<&String>) -> String {
    commit.map_or(model.into(), |commit| format!("{model} at {commit:.12}"))
}

/// Empty for the embedded runtime on one CPU.
fn placement(placement: &Placement) -> String {
    let Placement { runtime, hardware, parallelism: split } = placement;
    let sizes = [
        ("tensor", split.tensor),
        ("pipeline", split.pipeline),
        ("expert", split.expert),
        ("virtual pipeline", split.virtual_pipeline),
    ];
    let sizes =
        sizes.into_iter().filter(|(_, size)| *size > 1).map(|(name, size)| format!(", {name} {size}"));
    if *placement == Placement::default() {
        String::new()
    } else {
        format!("{runtime} on {hardware}{}", sizes.collect::<String>())
    }
}

/// Ranks that need the same share a line.
fn ranks(plan: &Plan) -> String {
    let line = |alike: &[Rank]| {
        let (Rank { rank, layers, need, headroom_bytes, .. }, more) = (&alike[0], alike.len() - 1);
        let [weights, cache, buffers] =
            [need.weights_bytes, need.kv_cache_bytes, need.buffers_bytes].map(ByteSize);
        let headroom =
            headroom_bytes.map(|bytes| format!("; {} of headroom", ByteSize(bytes))).unwrap_or_default();
        let last = if more > 0 { format!(" to {}", rank + more) } else { String::new() };
        format!(
            "{rank}{last}: {layers} layers, {weights} of weights, {cache} of KV cache, {buffers} of buffers{headroom}\n"
        )
    };
    let shown = plan.ranks.chunk_by(|one, other| (one.layers, one.need) == (other.layers, other.need));
    shown.filter(|_| plan.placement != Placement::default()).map(line).collect()
}

pub fn plan(plan: &Plan) -> String {
    let calibration = plan.calibration.as_ref().zip(plan.method).map(|(calibration, method)| {
        let engines = match calibration.engines {
            1 => String::new(),
            most => format!(" if it tries all of {most} engines"),
        };
        format!(
            "{method} on {} tokens of {}, about {}{engines}",
            calibration.tokens,
            calibration.text,
            roughly(calibration.seconds)
        )
    });
    let download = match (plan.download_bytes, plan.missing_bytes) {
        (0, _) => "nothing: the checkpoint is local".into(),
        (all, 0) => format!("{}, all in the cache", ByteSize(all)),
        (all, missing) => format!("{}, of which the cache lacks {}", ByteSize(all), ByteSize(missing)),
    };
    let tool =
        plan.export.iter().map(|export| export.tool.as_ref().map_or("none here".into(), ToString::to_string));
    let needs = plan.tool.map(|needs| {
        format!(
            "it compiles with about {} of memory and {} of disk",
            ByteSize(needs.memory_bytes),
            ByteSize(needs.disk_bytes)
        )
    });
    let serving = Some(plan.serve_memory_bytes).filter(|bytes| *bytes > 0);
    let defaults =
        plan.defaults.iter().map(|(key, value)| format!("{key}: {}", value.to_string().trim_matches('"')));
    fields([
        ("model", at_commit(&plan.model, plan.commit.as_ref())),
        ("changes", plan.changes.join("\n")),
        ("architecture", plan.contents.summary.to_string()),
        ("parameters", format!("{:.1}M", plan.parameters as f64 / 1e6)),
        ("download", download),
        ("engine", format!("{}, {} bits a weight", plan.size(), plan.bits_per_weight)),
        ("target", placement(&plan.placement)),
        ("ranks", ranks(plan)),
        ("calibration", calibration.unwrap_or_default()),
        ("tool", tool.chain(needs).collect::<Vec<_>>().join("\n")),
        ("left to run", plan.export.as_ref().map(|export| export.left.join(", ")).unwrap_or_default()),
        (
            "memory to build",
            match [plan.build_memory_bytes, plan.least_memory_bytes].map(ByteSize) {
                [usual, least] if usual == least => format!("about {usual}"),
                [usual, least] => format!("about {usual}, at least {least}"),
            },
        ),
        ("memory to serve", serving.map(|bytes| format!("about {}", ByteSize(bytes))).unwrap_or_default()),
        ("defaults", defaults.collect::<Vec<_>>().join("\n")),
        ("warnings", plan.warnings.join("\n")),
    ])
}

pub fn report(report: &Report) -> String {
    let checks = report.verdict.checks.iter().map(|check| {
        let result = check.passed.map_or("skipped", |passed| if passed { "passed" } else { "FAILED" });
        let place = match check.ran {
            Ran::Elsewhere => " elsewhere",
            Ran::Simulation => " in simulation",
            _ => "",
        };
        [check.name.to_string(), format!("{result}{place}"), check.detail.clone()]
    });
    let flips = report.verdict.eval.iter().flat_map(|eval| &eval.flipped).map(|flip| {
        let way = if flip.worse { "worse" } else { "better" };
        [flip.case.clone(), way.into(), format!("{:?} became {:?}", flip.before, flip.after)]
    });
    let steps = report.steps.iter().map(|step| {
        let peak = step.peak_memory_bytes.map(|bytes| ByteSize(bytes).to_string());
        [step.name.clone(), format!("{:6.1} s", step.seconds), peak.unwrap_or_default()]
    });
    let account = report.quantization.as_ref();
    let method = account
        .filter(|account| account.tokens > 0)
        .map(|account| format!("{} on {} tokens", account.method, account.tokens));
    let types = account.into_iter().flat_map(|account| account.types());
    let types = types.map(|(format, count, bytes)| {
        [format.to_string(), format!("{count} tensors"), ByteSize(bytes).to_string()]
    });
    let layers = account
        .iter()
        .flat_map(|account| &account.layers)
        .take(5)
        .map(|layer| [layer.name.clone(), format!("KL {:.5}", layer.kl)]);
    let (load, verdict) = (report.load, if report.verdict.passed { "passed" } else { "was REFUSED by" });
    let details = fields([
        ("model", at_commit(&report.model, report.commit.as_ref())),
        ("changes", report.changes.join("\n")),
        ("reference", report.reference.clone().unwrap_or_default()),
        ("commit", report.spec_commit.clone().unwrap_or_default()),
        (
            "weights",
            format!(
                "{} in {}, {} bits a weight",
                ByteSize(report.bytes),
                report.precision.weights,
                report.bits_per_weight
            ),
        ),
        ("calibration", method.unwrap_or_default()),
        ("types", table(&types.collect::<Vec<_>>())),
        ("lose most", table(&layers.collect::<Vec<_>>())),
        ("warnings", account.map(|account| account.warnings.join("\n")).unwrap_or_default()),
        ("fallbacks", report.fallbacks.iter().map(|fallback| format!("{fallback}\n")).collect()),
        (
            "load",
            format!(
                "{} sequences of {} tokens, {} KV cache",
                load.batch_size, load.sequence_length, load.kv_cache
            ),
        ),
        (
            "replicas",
            Some(report.serving.replicas)
                .filter(|count| *count > 1)
                .map(|count| count.to_string())
                .unwrap_or_default(),
        ),
        ("image", report.pod.as_ref().map(|pod| pod.conditions.image.clone()).unwrap_or_default()),
        ("tuning", report.tuning.as_ref().map(tuning).unwrap_or_default()),
        (
            "draft",
            report
                .attached
                .draft
                .as_ref()
                .map(|draft| format!("{}, at {:.2} of the engine's time a token", draft.model, draft.cost))
                .unwrap_or_default(),
        ),
        ("target", placement(&report.placement)),
        (
            "tool",
            report
                .export
                .as_ref()
                .and_then(|export| Some(export.tool.as_ref()?.to_string()))
                .unwrap_or_default(),
        ),
        (
            "published",
            report
                .published
                .as_ref()
                .map(|there| at_commit(&there.hub, Some(&there.commit)))
                .unwrap_or_default(),
        ),
        ("runtime", format!("{}\n{}", report.runtime, report.device)),
        ("compared", format!("{} tokens, {}", report.verdict.figures.tokens, report.created_at)),
        ("checks", table(&checks.collect::<Vec<_>>())),
        ("flipped", table(&flips.collect::<Vec<_>>())),
        ("steps", table(&steps.collect::<Vec<_>>())),
    ]);
    format!("{}: the engine {} {verdict} the gate\n{details}", report.job, report.engine)
}

fn tuning(tuning: &Tuning) -> String {
    let Tuning { threads, micro_batch, flash_attention, step_costs, step_seconds } = tuning;
    let flash = flash_attention.map_or("as usual", |on| if on { "on" } else { "off" });
    let steps = step_seconds.map_or("not measured, as the machine was busy".into(), |seconds| {
        format!(
            "a step takes {:.1} ms for one token; for 1, 2, 3..., {step_costs:?} times that",
            1000.0 * seconds
        )
    });
    format!("{threads} threads, micro-batch {micro_batch}, flash attention {flash}\n{steps}")
}
