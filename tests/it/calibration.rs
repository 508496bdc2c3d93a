//! Calibrated methods, their texts, and their work on disk.

use std::fs;

use enginery_runtime::ggml::{GgmlType, Gguf};

use crate::support::*;

const FEW: &str = "calibration: {tokens: 1024}";
const SHORT_GATE: &str = "validate: {tokens: 256, skip: [generation, top1]}";

fn kl(report: &Value) -> f64 {
    report["kl_mean"].as_f64().unwrap()
}

fn warnings(report: &Value) -> String {
    report["quantization"]["warnings"].to_string()
}

#[test]
fn gptq_brings_every_family_closer_than_plain_rounding() {
    Case::each("families", "quantization: q4_0", |case| {
        let plain = kl(&case.home.build().json());
        case.spec("quantization: {weights: q4_0, calibration: {tokens: 2048}}");
        let calibrated = kl(&case.home.build().json());
        assert!(calibrated < 0.95 * plain, "{calibrated} against {plain}");
    });
}

/// At eight bits and with the strongest scales, a fold that changed the model would stand out.
#[test]
fn folding_scales_leaves_every_family_the_same_model() {
    let spec = "quantization: {method: smoothquant, alpha: 1, calibration: {tokens: 256}}";
    Case::each("families", spec, |case| assert!(kl(&case.home.build().json()) < 0.005));
    Case::each("embeddings", spec, |case| _ = case.home.build().ok());
}

#[test]
fn each_method_and_form_takes_effect_and_is_reported() {
    let (case, mut files) = (Case::new("families/granite", ""), Vec::new());
    for (keys, method, weights) in [
        ("weights: int4", "gptq", "q4_k"),
        ("weights: int4, correct_drift: false", "gptq", "q4_k"),
        ("weights: int4, method: awq", "awq", "q4_k"),
        ("weights: int4, group_size: 64", "gptq", "q4_0"),
        ("weights: int4, group_size: 64, correct_drift: true", "gptq", "q4_0"),
        ("weights: int4, group_size: -1, symmetric: false, method: awq", "awq", "q4_1"),
        ("method: smoothquant", "smoothquant", "q8_0"),
        ("method: smoothquant, alpha: 0.8", "smoothquant", "q8_0"),
        ("method: smoothquant, activations: {type: int8, per_channel: false}", "smoothquant", "q8_0"),
    ] {
        case.spec(&format!("quantization: {{{keys}, {FEW}}}"));
        let (plan, report) = (case.plan(), case.home.build().json());
        assert_eq!(
            [&plan["method"], &report["quantization"]["method"], &report["precision"]["weights"]],
            [method, method, weights]
        );
        assert_eq!([&plan["calibration"]["tokens"], &report["quantization"]["tokens"]], [1024; 2]);
        assert!(plan["engine_bytes"] == report["bytes"] && plan["calibration"]["seconds"].as_u64() > Some(0));
        assert!(!files.contains(&report["engine_sha256"]), "{keys}");
        files.push(report["engine_sha256"].clone());
    }
    assert_eq!(names(case.home.path("state/cache/calibration")), [""; 0]);
}

#[test]
fn a_group_has_one_scale_and_the_plan_says_how_it_is_stored() {
    let model = Tiny::with(json!({ "intermediate_size": 320 }));
    let home = Home::with(
        &model,
        &format!("quantization: {{weights: int4, method: rtn, group_size: 128}}\n{SHORT_GATE}"),
    );
    assert_has(home.run(&["plan", "jobs"]).ok(), &["the groups are stored in q4_0"]);
    home.build().ok();
    let mut row = [0.0; 320];
    Gguf::open(&home.path("out/model.gguf")).unwrap().read("blk.0.ffn_down.weight", 0, &mut row).unwrap();
    for group in row.chunks(128) {
        let values: std::collections::BTreeSet<u32> =
            group.iter().map(|value| (value + 0.0).to_bits()).collect();
        assert!((8..=16).contains(&values.len()));
    }
}

#[test]
fn the_head_the_embedding_and_rules_get_their_types() {
    let rules = "[{match: 'blk.0.ffn_down', weights: float16}, {match: '*.down_proj', weights: int8}]";
    let spec =
        format!("quantization: {{weights: int4, lm_head: bfloat16, embedding: q5_0, rules: {rules}, {FEW}}}");
    let case = Case::new("families/llama3", &spec);
    let (report, file) = (case.home.build().json(), Gguf::open(&case.home.path("out/model.gguf")).unwrap());
    for (name, number, word) in [
        ("output", 30, "bf16"),
        ("token_embd", 6, "q5_0"),
        ("blk.0.ffn_down", 1, "f16"),
        ("blk.1.ffn_down", 8, "q8_0"),
        ("blk.1.ffn_up", 20, "iq4_nl"),
    ] {
        let name = format!("{name}.weight");
        assert!(file.tensor(&name).unwrap().storage == GgmlType::new(number).unwrap(), "{name}");
        assert!(
            list(&report["quantization"]["tensors"])
                .iter()
                .any(|tensor| tensor["name"] == name && tensor["type"] == word)
        );
    }
}

#[test]
fn what_the_runtime_lacks_or_would_have_no_effect_is_refused() {
    const FP8: &[&str] =
        &["the embedded runtime has no FP8", "the nearest form is `int8`", "vllm and tensorrt-llm"];
    let case = Case::new("families/qwen2", "");
    let cases: [(&str, &[&str]); 29] = [
        ("fp8", FP8),
        ("{kv_cache: FP8}", FP8),
        ("{activations: {type: fp8}}", FP8),
        ("{rules: [{match: '*', weights: fp8}]}", FP8),
        (
            "{method: smoothquant, activations: {per_token: false}}",
            &["no static scales", "`per_token: true`", "tensorrt-llm"],
        ),
        ("{group_size: 64, symmetric: false}", &["no int8 with zero points"]),
        ("{weights: int4, method: smoothquant}", &["needs `weights: int8`"]),
        ("{weights: int4, alpha: 0.5}", &["`quantization.alpha` has no effect"]),
        ("{weights: int4, group_size: 100}", &["must be 32, 64"]),
        ("{weights: int5, group_size: 64}", &["is for `weights: int4` or `int8`"]),
        ("{method: rtn, calibration: {tokens: 64}}", &["has no effect on `method: rtn`"]),
        ("{method: awq, correct_drift: true}", &["has no effect without `gptq`"]),
        ("{weights: int4, max_size: 1GB}", &["has no effect without `weights: auto`"]),
        (
            "{weights: int4, group_size: 64, rules: [{match: 'blk.*', weights: int4}]}",
            &["no matrix of a layer is left"],
        ),
        ("auto", &["has no goal"]),
        (
            "{rules: [{match: down_proj, weights: int6}]}",
            &["tiny.yaml:2", "matches no matrix", "model.layers.0.mlp.down_proj"],
        ),
        (
            "{rules: [{match: '*', weights: int6}, {match: '*.up_proj', weights: int4}]}",
            &["have a type already"],
        ),
        ("{lm_head: int8, embedding: int4}", &["one tensor for both"]),
        ("{lm_head: int8, rules: [{match: lm_head, weights: int6}]}", &["as from `quantization.lm_head`"]),
        ("{weights: float16, method: gptq}", &["has no effect on float weights"]),
        ("FP8_DYNAMIC", FP8),
        ("awq", &["`quantization: {weights: int4, method: awq}`"]),
        ("W4A16", &["group_size: 128"]),
        ("Q4_K_M", &["`int4`", "`max_size`"]),
        ("{weights: q2_k}", &["the smallest type is `int3`"]),
        ("{ignore: [lm_head]}", &["`lm_head: float16`"]),
        ("{rules: [{match: *.down_proj, weights: int6}]}", &["in quotes"]),
        ("{rules: [{match: 're:.*down_proj', weights: int6}]}", &["`*` for any text", "blk.0.ffn_down"]),
        ("{calibration: {hub: a/b, file: train.parquet}}", &["Parquet and compressed files are not read"]),
    ];
    for (quantization, words) in cases {
        case.spec(&format!("quantization: {quantization}"));
        case.assert_plan_fails(words);
    }
}

#[test]
fn damage_to_a_calibrated_engine_does_not_pass_for_a_scale_or_for_rounding() {
    type Damage = fn(&mut [u8]);
    let triple: Damage = |norm| {
        let tripled = 3.0 * f32::from_le_bytes(norm[..4].try_into().unwrap());
        norm[..4].copy_from_slice(&tripled.to_le_bytes());
    };
    let cases: [(&str, &str, Damage, &str); 2] = [
        ("weights: int4", "blk.0.ffn_norm.weight", triple, "column 0 of `blk.0.ffn_gate.weight`"),
        (
            "weights: int4, group_size: 128",
            "blk.1.ffn_up.weight",
            |rows| rows[36..72].fill(0),
            "row 1 of `blk.1.ffn_up.weight`",
        ),
    ];
    for (keys, tensor, damage, words) in cases {
        let case = Case::new("families/llama3", &format!("quantization: {{{keys}, {FEW}}}"));
        let (home, report) = (&case.home, case.home.build().json());
        let engine = format!("state/engines/{}", text(&report["engine"]));
        let gguf = home.path(&format!("{engine}/model.gguf"));
        let mut bytes = fs::read(&gguf).unwrap();
        damage(&mut bytes[Gguf::open(&gguf).unwrap().tensor(tensor).unwrap().offset as usize..]);
        fs::write(&gguf, &bytes).unwrap();
        // As if the compiler had written it so.
        let manifest = fs::read_to_string(home.path(&format!("{engine}/manifest.json"))).unwrap();
        home.write(
            &format!("{engine}/manifest.json"),
            manifest.replace(text(&report["engine_sha256"]), &enginery_model::digest::of_bytes(&bytes)),
        );
        home.build().fails(1, &["the gate refused the engine: weights", words]);
    }
}

#[test]
fn rows_that_round_to_nothing_do_not_hide_their_scales_from_the_gate() {
    let mut model = Tiny::llama();
    let up = model.tensor("model.layers.0.mlp.up_proj.weight");
    let quarter = up.len() / 4;
    up[..quarter].iter_mut().for_each(|value| *value *= 1e-8);
    Home::with(&model, &format!("quantization: {{method: smoothquant, {FEW}}}\n{SHORT_GATE}")).build().ok();
}

#[test]
fn an_expert_without_tokens_gets_plain_rounding_and_a_warning() {
    // A constant first feature, which the router of expert 0 dislikes.
    let mut model = Tiny::granite();
    let hidden = model.config["hidden_size"].as_u64().unwrap() as usize;
    model.tensor("model.embed_tokens.weight").iter_mut().step_by(hidden).for_each(|value| *value = 3.0);
    model.tensor("model.layers.0.block_sparse_moe.router.layer.weight")[0] = -1000.0;
    for method in ["gptq", "awq"] {
        let home = Home::with(
            &model,
            &format!("quantization: {{weights: q4_0, method: {method}, {FEW}}}\n{SHORT_GATE}"),
        );
        assert_has(
            warnings(&home.build().json()),
            &["an expert got no calibration tokens", "expert 0 in `model.layers.0.block_sparse_moe"],
        );
    }
}

#[test]
fn one_repeated_token_and_zero_weights_give_a_finite_engine_and_warnings() {
    let mut model = Tiny::llama();
    model.tensor("model.layers.1.mlp.up_proj.weight")[..640].fill(0.0);
    model.tensor("model.layers.0.input_layernorm.weight")[3] = 0.0;
    let home = Home::with(
        &model,
        &format!("quantization: {{weights: int4, calibration: {{file: same.txt}}}}\n{SHORT_GATE}"),
    );
    home.write("jobs/same.txt", "a".repeat(2000));
    assert_has(
        warnings(&home.build().json()),
        &["singular Hessian", "all zero: `model.layers.1.mlp.up_proj.weight`"],
    );

    model.tensor("model.layers.1.mlp.up_proj.weight")[700] = f32::NAN;
    Home::with(&model, "quantization: int4")
        .build()
        .fails(1, &["`model.layers.1.mlp.up_proj.weight` holds NaN"]);
}

#[test]
fn the_user_s_text_or_samples_shape_the_engine_but_their_place_does_not() {
    let home = Home::with(&Tiny::llama(), "");
    let spec = |file: &str| {
        home.spec(
            "tiny.yaml",
            &format!("quantization: {{weights: int4, calibration: {{file: {file}}}}}\n{SHORT_GATE}"),
        )
    };
    let engine = |file: &str, contents: &str| {
        home.write(&format!("jobs/{file}"), contents);
        spec(file);
        home.build().json()["engine"].take()
    };
    let words = "Ships carry grain along the coast in autumn.";
    let plain = engine("a.txt", words);
    assert_eq!(engine("b.jsonl", &format!("\u{feff}{}\r\n", json!({ "text": words, "id": 1 }))), plain);
    assert_ne!(
        engine("c.jsonl", &json!({ "messages": [{ "role": "user", "content": words }] }).to_string()),
        plain
    );
    for (contents, words) in [
        ("{\"text\": \"a\"}\n{\"txt\": 1}", "line 2: it has neither"),
        ("[\n]", "line 1: this is not a JSON object"),
        ("", "the file has no text"),
        (&"{\"text\": \" \"}\n".repeat(20), "the file has no text"),
        (&json!({ "text": "a".repeat(5 << 20) }).to_string(), "line 1 is longer than the 4 MiB"),
    ] {
        home.write("jobs/c.jsonl", contents);
        home.run(&["plan", "jobs"]).fails(1, &["tiny.yaml:2", words]);
    }
    // The limit falls within a line, and within a character.
    home.write(
        "jobs/c.jsonl",
        format!("{}\n", json!({ "text": "é".repeat(1000), "rest": "é".repeat(400_000) })).repeat(7),
    );
    let tokens = || home.run(&["plan", "jobs", "--json"]).json()["jobs"][0]["calibration"]["tokens"].take();
    assert_eq!(tokens(), 8192);
    spec("long.txt");
    home.write("jobs/long.txt", format!("A title:\n{}", "é ".repeat(1_500_000)));
    assert_eq!(tokens(), 8192);
    for (file, hint) in [("a.jsonl.gz", "compressed files are not read"), ("imatrix.dat", "not the matrix")] {
        spec(file);
        home.write(&format!("jobs/{file}"), [0x1f, 0x8b, 0]);
        home.run(&["plan", "jobs"]).fails(1, &[hint]);
    }
}

#[test]
fn the_plan_warns_of_a_short_text_of_one_that_the_gate_shares_and_of_a_rule_for_one_expert() {
    let case = Case::new("families/mixtral", "");
    let home = Home::with(&Tiny::llama(), "");
    home.write("jobs/a.txt", "Ships carry grain along the coast in autumn.");
    for (spec, words) in [
        ("quantization: {calibration: {tokens: 500000}}", "tokens, not the 500000 of `calibration.tokens`"),
        ("quantization: {calibration: {file: a.txt}}", "thousands would give a closer engine"),
        ("quantization: {calibration: {file: a.txt}}\nvalidate: {file: ./a.txt}", "holds `validate.file`"),
    ] {
        home.spec("tiny.yaml", spec);
        assert_has(home.run(&["plan", "jobs"]).ok(), &[words]);
    }
    case.spec("quantization: {rules: [{match: '*.experts.0.*', weights: float16}]}");
    assert_has(case.plan()["warnings"].to_string(), &["matches a part of `blk.0.ffn_"]);
}

#[test]
fn the_name_and_the_limits_of_a_mixed_engine_follow_its_weights() {
    let home = Home::with(&Tiny::with(json!({ "num_hidden_layers": 4 })), "");
    for (quantization, weights, max_kl) in [
        ("weights: q4_0, rules: [{match: '*', weights: float16}]", "f16", 0.005),
        ("weights: int8, rules: [{match: blk.0.attn_k, weights: q4_0}]", "q8_0", 0.15),
        ("weights: int8, rules: [{match: '*.down_proj', weights: q4_0}]", "q8_0", 0.45),
        ("weights: float16, rules: [{match: '*.mlp.*', weights: q4_0}], method: gptq", "q4_0", 0.45),
    ] {
        home.spec("tiny.yaml", &format!("quantization: {{{quantization}}}\n{SHORT_GATE}"));
        let report = home.build().json();
        assert_eq!(
            json!([report["precision"]["weights"], report["limits"]["max_kl"]]),
            json!([weights, max_kl])
        );
    }
    let tied = Case::new("families/qwen2", "quantization: {rules: [{match: lm_head, weights: bfloat16}]}");
    assert_eq!(tied.plan()["precision"]["head"], "bf16");
}

#[test]
fn a_file_of_a_dataset_is_cached_and_pinned_until_a_rebuild() {
    let hub = hub::Hub::with(&Tiny::llama());
    let push = |words: &str| {
        hub.push(
            "datasets/acme/notes",
            "main",
            [("data/a.jsonl".into(), json!({ "text": words }).to_string().into())].into(),
        )
    };
    push("Ships carry grain along the coast in autumn.");
    let home = Home::using(&hub);
    let spec = |file: &str, more: &str| {
        let calibration = format!("{{hub: acme/notes, file: {file}}}");
        home.write("jobs/tiny.yaml", format!("model: acme/tiny\nquantization: {{weights: int4, calibration: {calibration}}}\n{SHORT_GATE}\n{more}"));
    };
    spec("b.jsonl", "");
    home.run(&["plan", "jobs"]).fails(1, &["the dataset has no file `b.jsonl`", "data/a.jsonl"]);
    spec("data/a.jsonl", "");
    let daemon = home.daemon();
    let first = daemon.ready("tiny")["release"].take();
    push("Snow closed the mountain pass for a week.");
    spec("data/a.jsonl", "target: {batch_size: 2}");
    assert_eq!(daemon.ready("tiny")["release"], first);
    daemon.cli(&["rebuild", "tiny"]).ok();
    let second = daemon.ready("tiny")["release"].take();
    drop(daemon);
    assert!(second != first && home.set("HF_HUB_OFFLINE", "1").build().json()["engine"] == second);
}

#[test]
fn a_killed_build_resumes_at_its_layer_and_gives_the_same_bytes() {
    let model = Tiny::with(json!({ "num_hidden_layers": 24, "hidden_size": 128, "intermediate_size": 256 }));
    let spec = "quantization: {weights: int4, calibration: {tokens: 2048}}\nvalidate: {tokens: 16, skip: [generation, top1, kl]}";
    let (home, whole) = (Home::with(&model, spec), Home::with(&model, spec).build().json());
    let daemon = home.daemon();
    let status = daemon.sees("tiny", |job| {
        job["build"]["step"] == "calibrate" && job["build"]["progress"].as_f64() > Some(0.1)
    });
    assert!(status["phase"] == "compiling" && status["build"]["seconds_left"].is_u64(), "{status}");
    let children = daemon.children();
    drop(daemon);
    until(|| children.iter().any(|child| is_alive(*child)), |alive| !alive);
    let offered = home.run(&["gc", "--dry-run", "--older-than", "0s", "--state", "state"]).ok();
    assert_has(offered, &["calibration-"]);

    let partial = case::files_in(&home.path("state/cache/calibration"));
    for is_whole in [true, false] {
        let kept = partial.iter().filter(|(name, _)| is_whole || !name.ends_with("layer-0-part-Down"));
        kept.for_each(|(name, bytes)| home.write(&format!("state/cache/calibration/{name}"), bytes));
        let built = home.build();
        assert_eq!(built.err.contains("the calibration resumes after"), is_whole);
        assert_eq!(built.json()["engine_sha256"], whole["engine_sha256"]);
        fs::remove_dir_all(home.path("state/engines")).unwrap();
    }
}

#[test]
fn the_built_in_text_shares_no_run_of_eight_words_with_the_gate_s() {
    let runs = |folder: &str| -> std::collections::HashSet<String> {
        let all: String = names(project(folder))
            .iter()
            .map(|name| fs::read_to_string(project(folder).join(name)).unwrap())
            .collect();
        all.split_whitespace().collect::<Vec<_>>().windows(8).map(|words| words.join(" ")).collect()
    };
    let (ours, gates) = (runs("engine/compiler/text"), runs("engine/gate/text"));
    assert!(ours.len() > 3000 && gates.len() > 1000);
    assert_eq!(ours.intersection(&gates).next(), None);
}
