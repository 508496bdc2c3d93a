//! `weights: auto`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use enginery_compiler::Format;
use enginery_compiler::calibrate::{Calibration, Method, WorkFolder};
use enginery_model::{Checkpoint, Files, Weights};

use crate::support::*;

/// With rows that every type fits, and a first feed-forward block that hardly matters.
fn home() -> Home {
    let mut model = Tiny::with(json!({ "hidden_size": 256, "intermediate_size": 256 }));
    model.tensor("model.layers.0.mlp.down_proj.weight").iter_mut().for_each(|value| *value *= 0.01);
    Home::with(&model, "")
}

fn spec(home: &Home, quantization: &str, validate: &str, more: &str) {
    let quantization =
        format!("quantization: {{weights: auto, calibration: {{tokens: 1024}}, {quantization}}}");
    home.spec(
        "tiny.yaml",
        &format!("{quantization}\nvalidate: {{tokens: 512, skip: [generation, top1], {validate}}}\n{more}"),
    );
}

fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap()
}

#[test]
fn at_the_size_of_one_type_a_mixture_is_closer_and_the_report_tells_what_was_chosen() {
    let home = home();
    home.spec("tiny.yaml", "quantization: {weights: int5, calibration: {tokens: 1024}}\nvalidate: {tokens: 512, skip: [generation, top1]}");
    let even = home.build().json();
    spec(&home, &format!("max_size: {}", even["bytes"]), "", "");
    let (plan, mixed) = (home.run(&["plan", "jobs", "--json"]).json()["jobs"][0].take(), home.build().json());
    assert!((0.0..0.12).contains(&(number(&plan, "bits_per_weight") - number(&mixed, "bits_per_weight"))));
    assert_eq!(mixed["bytes"], home.path("out/model.gguf").metadata().unwrap().len());
    assert!((0.98..=1.0).contains(&(number(&mixed, "bytes") / number(&even, "bytes"))));
    assert!(number(&mixed, "kl_mean") < 0.9 * number(&even, "kl_mean"), "{mixed} {even}");

    let (tensors, layers) = (list(&mixed["quantization"]["tensors"]), list(&mixed["quantization"]["layers"]));
    assert_eq!(
        tensors.iter().find(|tensor| tensor["name"] == "blk.0.ffn_down.weight").unwrap()["type"],
        "q3_k"
    );
    let foretold: f64 = layers.iter().map(|layer| number(layer, "kl")).sum();
    assert!((0.5..2.0).contains(&(foretold / number(&mixed, "kl_mean"))), "{foretold}: {mixed}");
    assert!(layers.is_sorted_by(|a, b| number(a, "kl") >= number(b, "kl")));
    assert_has(
        home.run(&["build", "jobs/tiny.yaml", "--out", "out"]).ok(),
        &["lose most", text(&layers[0]["name"]), "q3_k"],
    );
}

#[test]
fn a_limit_on_kl_gives_a_small_engine_that_passes_it() {
    let home = home();
    let [tight, loose] = [0.005, 0.02].map(|limit| {
        spec(&home, "", &format!("max_kl: {limit}"), "");
        let report = home.build().json();
        assert!((0.6 * limit..=limit).contains(&number(&report, "kl_mean")), "{report}");
        number(&report, "bytes")
    });
    assert!(loose < tight);
    // Room is reserved for about that size, not for sixteen bits.
    let plan = home.run(&["plan", "jobs", "--json"]).json()["jobs"][0].take();
    assert_eq!([&plan["bits_per_weight"], &plan["calibration"]["engines"]], [8.5, 4.0]);
}

#[test]
fn the_engine_fills_the_memory_and_a_goal_out_of_reach_is_refused_with_the_nearest() {
    let home = home();
    home.spec("tiny.yaml", "quantization: q5_k\nserve: {prefix_cache: 0}");
    let rank = home.run(&["plan", "jobs", "--json"]).json()["jobs"][0]["ranks"][0].take();
    let parts = ["weights_bytes", "kv_cache_bytes", "buffers_bytes"].map(|key| number(&rank, key));
    let memory = parts.iter().sum::<f64>() as u64;
    let target = format!("target: {{memory: {memory}}}");
    spec(&home, "rules: [{match: '*.k_proj', weights: int8}]", "", &target);
    let report = home.build().json();
    assert!((0.0..20_000.0).contains(&(number(&rank, "weights_bytes") - number(&report, "bytes"))));
    assert!(number(&report, "serve_memory_bytes") <= memory as f64);
    let mut keys = list(&report["quantization"]["tensors"])
        .iter()
        .filter(|tensor| text(&tensor["name"]).contains("attn_k"));
    assert!(keys.all(|tensor| tensor["type"] == "q8_0"));

    home.spec("tiny.yaml", &target);
    home.run(&["plan", "jobs"]).fails(1, &["tiny.yaml:2: `target.memory` is", "`quantization: auto`"]);
    spec(&home, "max_size: 10kB", "", "");
    home.run(&["plan", "jobs"]).fails(1, &["but they take at least", "set it to 1MiB or more"]);
}

#[test]
fn every_kind_of_model_can_be_surveyed() {
    for name in [
        "families/mixtral",
        "families/gpt2",
        "families/gemma2",
        "adapters/prompt-llama3",
        "embeddings/bert-mean",
    ] {
        let case = Case::new(name, "quantization: q5_0");
        let size = case.plan()["engine_bytes"].take();
        case.spec(&format!(
            "quantization: {{weights: auto, max_size: {size}, calibration: {{tokens: 1024}}}}"
        ));
        let report = case.home.build().json();
        assert!(
            list(&report["quantization"]["layers"]).iter().all(|layer| number(layer, "kl") > 0.0),
            "{name}"
        );
    }
}

#[test]
fn a_survey_that_stops_anywhere_goes_on_from_there_to_the_same_losses() {
    let (home, mut model) = (Home::new(), Tiny::llama());
    model.tensor("model.layers.1.mlp.up_proj.weight").fill(0.0);
    model.save(home.path("model"));
    let weights = &Checkpoint::open(&Files::in_folder(&home.path("model")).unwrap()).unwrap();
    // The checkpoint seems to change after so many records of progress.
    let survey = |folder: &str, records: usize| {
        let (count, mut first) = (AtomicUsize::new(0), None);
        let work =
            &WorkFolder::open(&home.path(folder), move || count.fetch_add(1, Relaxed) < records).unwrap();
        let windows = &[&Vec::from_iter(0..64)[..]];
        let calibration =
            Calibration { weights, method: Method::Gptq, alpha: 0.0, corrects_drift: true, windows, work };
        let losses = calibration
            .measure_sensitivity(&[Format::Q4_0], &mut |done| first = first.or(Some(done)))
            .ok()?;
        let losses = weights.description().roles().map(|role| losses.get(role, Format::Q4_0) as f32);
        Some((losses.collect::<Vec<_>>(), first.unwrap()))
    };
    let (whole, _) = survey("whole", usize::MAX).unwrap();
    assert!(whole.iter().sum::<f32>() > 0.0);
    for (records, done) in [(0, 0), (2, 1), (4, 3), (5, 7), (7, 13)] {
        let folder = &format!("after-{records}");
        assert_eq!(survey(folder, records), None);
        assert_eq!(survey(folder, usize::MAX), Some((whole.clone(), done)));
    }
}

#[test]
fn against_a_ref_the_plan_knows_which_edits_give_another_engine() {
    let home = Home::with(&Tiny::llama(), "");
    let repo = Repo::new(&home);
    let spec = |validate: &str, more: &str| {
        let quantization = "{weights: auto, calibration: {tokens: 64}}";
        let keys = format!(
            "quantization: {quantization}\nvalidate: {{max_kl: 0.5, tokens: 64, {validate}}}\n{more}"
        );
        repo.spec("jobs/tiny.yaml", &keys);
        home.run(&["build", "work/jobs/tiny.yaml", "--out", "out", "--json"]).json()["engine"].take()
    };
    let first = spec("skip: [generation, top1]", "");
    repo.push();
    for (validate, more, is_other) in [
        ("skip: [generation], min_top1: 0.01", "", true),
        ("skip: [generation, top1]", "target: {sequence_length: 32}", true),
        ("skip: [generation, top1, speed]", "target: {batch_size: 1}", false),
    ] {
        assert_eq!(spec(validate, more) != first, is_other);
        let found = home.run(&["plan", "work/jobs", "--against", "main", "--json"]).json();
        assert_eq!(found["jobs"][0]["action"], if is_other { "rebuild" } else { "revalidate" });
    }
}
