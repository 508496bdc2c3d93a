//! The embedded runtime over several ranks, which on a CPU are processes.

use rustix::process::Signal;

use crate::support::*;

fn figure(report: &Value, name: &str) -> f64 {
    check(report, name)["value"].as_f64().unwrap()
}

/// Each split passes the gate with the very file of the unsplit engine, and nearly its figures.
pub fn assert_splits_agree(home: &Home, spec: &str, splits: &[(&str, u64)]) {
    let build = |more: &str| {
        home.write("jobs/tiny.yaml", format!("{spec}\n{more}"));
        home.build().json()
    };
    let whole = build("");
    for (split, ranks) in splits {
        let report = build(&format!("parallelism: {split}"));
        let [own, usual] = [&report, &whole].map(|report| figure(report, "kl"));
        println!("{split}: KL {own}, and {usual} unsplit");
        assert!(report["ranks"] == *ranks && report["engine_sha256"] == whole["engine_sha256"]);
        assert!((own - usual).abs() < 0.1 * usual + 1e-6, "{split}");
    }
}

#[test]
fn tensors_and_layers_split_evenly_or_not() {
    let splits = [("{tensor: 2}", 2), ("{tensor: 3}", 3), ("{tensor: 4}", 4), ("{pipeline: 2}", 2)];
    for name in ["wide/tied", "wide/mixtral"] {
        let spec = "extends: ../_short.yaml\nquantization: q4_0\nvalidate: {skip: [generation, top1, speed]}";
        assert_splits_agree(&Case::new(name, "").home, spec, &splits);
    }
}

#[test]
fn a_split_of_every_family_gives_the_unsplit_logits() {
    let spec = "quantization: float16\nvalidate: {skip: [generation, top1, speed]}";
    for split in ["{tensor: 2}", "{pipeline: 2}"] {
        Case::each("families", &format!("{spec}\nparallelism: {split}"), |case| {
            let has_alibi = read_json(case.home.path("model/config.json"))["model_type"] == "bloom";
            if !has_alibi || split.contains("pipeline") {
                assert_eq!(case.home.build().json()["ranks"], 2);
            } else {
                case.assert_plan_fails(&["`parallelism.tensor` is 2", "{pipeline: 2}"]);
            }
        });
    }
}

#[test]
fn a_split_engine_replies_like_the_whole_one_and_its_ranks_end_with_it() {
    let spec = "quantization: float16\ntarget: {sequence_length: 128}\nserve: {attention_sinks: 4}";
    let case = Case::new("wide/tied", "");
    case.untuned_spec(spec);
    for (name, split) in [("by-tensor", "{tensor: 2}"), ("by-layer", "{layers_per_stage: [3, 1]}")] {
        case.home.write(&format!("jobs/{name}.yaml"), format!("extends: tiny.yaml\nparallelism: {split}"));
    }
    let daemon = case.home.daemon();
    let replies = |model: &str| {
        daemon.ready(model);
        // The second starts from the prefix cache, and the last outgrows the context.
        [(70, 1, 8), (80, 1, 8), (20, 3, 8), (120, 1, 30)].map(|(length, beams, tokens)| {
            let prompt: Vec<u32> = (0..length).map(|index| (37 * index + 11) % 300).collect();
            let asked = json!({ "model": model, "prompt": prompt, "temperature": 0, "num_beams": beams, "max_tokens": tokens });
            daemon.post("/v1/completions", asked).said()
        })
    };
    let whole = replies("tiny");
    assert_eq!([replies("by-tensor"), replies("by-layer")], [whole.clone(), whole.clone()]);

    let replica = daemon.status("by-tensor")["replica"].as_u64().unwrap();
    let ranks = children_of(replica);
    assert_eq!(ranks.len(), 2);
    signal(ranks[0], Signal::KILL);
    let back = daemon.sees("by-tensor", |job| job["replica"].as_u64().is_some_and(|other| other != replica));
    assert_eq!(replies("by-tensor"), whole);
    let ranks = [ranks, children_of(back["replica"].as_u64().unwrap())].concat();
    drop(daemon);
    until(|| ranks.iter().filter(|rank| is_alive(**rank)).count(), |count| *count == 0);

    case.home.run(&["build", "jobs/by-layer.yaml", "--out", "out"]).ok();
    let alone = Daemon::start(&case.home, &["serve", "out"]);
    assert_eq!(alone.children().len(), 2);
}

#[test]
fn the_plan_refuses_what_ggml_cannot_split_and_warns_of_what_is_slower() {
    let case = Case::new("wide/mixtral", "parallelism: {tensor: 3}");
    assert_has(&case.plan()["warnings"], &["the split will only be slower"]);
    let refused = [
        ("parallelism: {expert: 2}", "has no expert split"),
        ("parallelism: {pipeline: 2, virtual_pipeline: 2}", "has no virtual stages"),
        ("parallelism: {tensor: 2, pipeline: 2}", "tensors or layers, not both"),
        ("parallelism: {tensor: 2}\nquantization: q4_k", "a single block of q4_k"),
        ("parallelism: {tensor: 5}", "set it to 4"),
        ("parallelism: {pipeline: 3}", "set it to 2"),
        ("parallelism: {layers_per_stage: [1, 2]}", "remove the key, which gives [1, 1]"),
        ("parallelism: {tensor: 2}\nserve: {flash_attention: false}", "needs flash attention"),
        ("parallelism: {tensor: 2, layout: auto}", "no effect beside `layout: auto`"),
    ];
    for (spec, words) in refused {
        case.spec(spec);
        case.assert_plan_fails(&["tiny.yaml:2", words]);
    }
}

#[test]
fn a_gpu_without_flash_attention_for_the_heads_splits_only_layers() {
    let on = |hardware: &str| format!("target: {{hardware: {hardware}}}\nparallelism: {{tensor: 2}}");
    let ranks = |name: &str, hardware: &str| list(&Case::new(name, &on(hardware)).plan()["ranks"]).len();
    for hardware in ["cuda", "rocm"] {
        let words = format!("ggml lacks on {hardware} for heads of size 16");
        Case::new("families/llama3", &on(hardware)).assert_plan_fails(&[&words, "{pipeline: 2}"]);
        assert_eq!(ranks("wide/tied", hardware), 2);
    }
    assert_eq!(ranks("families/llama3", "vulkan"), 2);
}

#[test]
fn the_plan_warns_of_a_prefix_cache_on_a_gpu_without_flash_attention() {
    let all = [
        ("families/llama3", "cuda", "", true),
        ("families/llama3", "cuda", "serve: {prefix_cache: 0}", false),
        ("wide/tied", "cuda", "", false),
        ("wide/tied", "cuda", "quantization: float32", true),
        ("wide/tied", "vulkan", "serve: {flash_attention: false}", true),
        ("wide/tied", "cpu", "quantization: float32", false),
    ];
    for (name, hardware, more, warns) in all {
        let plan = Case::new(name, &format!("target: {{hardware: {hardware}}}\n{more}")).plan();
        assert_eq!(
            plan["warnings"].to_string().contains("prefix_cache: 0"),
            warns,
            "{name} {hardware} {more}"
        );
    }
}

#[test]
fn devices_that_are_not_here_can_be_planned_for_but_stop_a_build_before_its_download() {
    let (case, hub) = Case::new("wide/tied", "").on_hub(&["model"]);
    // No build of Enginery has both.
    let hardware = if cfg!(feature = "metal") { "rocm" } else { "metal" };
    case.home.write(
        "jobs/tiny.yaml",
        format!("model: acme/model\ntarget: {{hardware: {hardware}}}\nparallelism: {{tensor: 4}}"),
    );
    let words = format!("calls for 4 {hardware} devices, but this host has 0");
    assert_has(&case.plan()["warnings"], &[&words]);
    case.home.build().fails(1, &[&words, "ENGINERY_FEATURES"]);
    assert!(hub.downloads().is_empty());
}
