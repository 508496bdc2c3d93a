//! What is known, and what is refused, before any weight is read.

use crate::support::hub::Hub;
use crate::support::*;

#[track_caller]
fn assert_refused(model: &Tiny, spec: &str, words: &[&str]) {
    Home::with(model, spec).run(&["plan", "jobs"]).fails(1, words);
}

#[test]
fn a_plan_needs_no_weights_and_foretells_the_build() {
    let model = Tiny { shards: 2, ..Tiny::granite() };
    let hub = Hub::with(&model);
    let home = Home::using(&hub);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let words = ["granitemoe", "experts", "download", "engine", "memory to build", "memory to serve"];
    let defaults = ["quantization.weights: int8", "target.batch_size: 4", "target.sequence_length: 128"];
    assert_has(home.run(&["plan", "jobs/tiny.yaml"]).ok(), &[&words[..], &defaults].concat());
    let plan = home.run(&["plan", "jobs/tiny.yaml", "--json"]).json()["jobs"][0].take();
    assert_eq!(hub.downloads().len(), 0);

    assert_eq!(plan["parameters"], model.tensors.values().map(|(_, values)| values.len()).sum::<usize>());
    assert_eq!(plan["download_bytes"], model.files().values().map(Vec::len).sum::<usize>());
    home.build().ok();
    assert_eq!(plan["engine_bytes"], home.path("out/model.gguf").metadata().unwrap().len());
}

#[test]
fn the_daemon_plans_before_it_fetches_and_tells_every_problem() {
    let hub = Hub::with(&Tiny::llama());
    let home = Home::using(&hub);
    let spec = "model: acme/tiny\ntarget: {sequence_length: 4096}\nquantization: {kv_cache: int8}\n\
        validate: {tokens: 60000}\nserve: {defaults: {stop_token_ids: [9999]}}";
    home.write("jobs/tiny.yaml", spec);
    let words = ["set it to 128 or less", "`kv_cache: float16`", "needs 60000 tokens", "ids below 263"];
    let lines = ["tiny.yaml:2: `target.", "tiny.yaml:3: `quantization.", "tiny.yaml:5: `serve."];
    home.daemon().wait("tiny").fails(1, &[&words[..], &lines].concat());
    assert_eq!(hub.downloads().len(), 0);
}

#[test]
fn a_host_that_is_too_small_gets_a_warning_and_no_download() {
    let hub = Hub::with(&Tiny::with(json!({ "max_position_embeddings": 1 << 22, "head_dim": 1024 })));
    let home = Home::using(&hub);
    home.write("jobs/tiny.yaml", "model: acme/tiny\ntarget: {batch_size: 256, sequence_length: 4194304}");
    assert_has(home.run(&["plan", "jobs"]).ok(), &["warnings", "of memory, but this host has"]);
    home.build().fails(1, &["of memory", "`target.batch_size`"]);
    assert_eq!(hub.downloads().len(), 0);
}

#[test]
fn a_70b_model_can_be_built_in_32_gb() {
    let sizes = json!({ "hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64,
        "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 8192 });
    let home = Home::with(&Tiny::llama(), "");
    Tiny::llama().save_hollow(sizes, home.path("model"));
    let plan = &home.run(&["plan", "jobs", "--json"]).json()["jobs"][0];
    let gigabytes = |key: &str| plan[key].as_f64().unwrap() / 1e9;
    assert!(
        gigabytes("parameters") > 70.0
            && gigabytes("engine_bytes") > 70.0
            && gigabytes("least_memory_bytes") < 8.0,
        "{plan}"
    );
}

#[test]
fn a_config_that_the_runtime_would_not_follow_is_refused() {
    let cases = [
        (json!({ "model_type": "t5", "is_encoder_decoder": true }), "`t5` is an encoder with a decoder"),
        (
            json!({ "model_type": "vit", "architectures": ["ViTForImageClassification"] }),
            "gives neither text nor embeddings",
        ),
        (json!({ "model_type": "mamba" }), "the architecture `mamba` is not supported"),
        (json!({ "rope_parameters": { "rope_type": "novel", "factor": 2 } }), "rotary scaling \"novel\""),
        (json!({ "rope_scaling": { "type": "yarn", "factor": 2, "beta_slow": 2 } }), "`beta_slow` is 2"),
        (json!({ "hidden_act": "gelu" }), "`hidden_act` is \"gelu\""),
        (json!({ "partial_rotary_factor": 0.5 }), "`partial_rotary_factor` is 0.5"),
        (json!({ "quantization_config": { "quant_method": "hqq" } }), "the method `hqq` is not read"),
        (json!({ "num_key_value_heads": 3 }), "4 heads do not divide into 3 KV heads"),
    ];
    for (changes, words) in cases {
        assert_refused(&Tiny::with(changes), "", &["tiny.yaml:1", "config.json", words]);
    }
}

#[test]
fn tensors_that_do_not_match_the_config_are_named() {
    let mut headless = Tiny::llama();
    headless.tensors.remove("lm_head.weight");
    assert_refused(&headless, "", &["lacks tensors: `lm_head.weight`", "tie_word_embeddings"]);

    for (key, value, words) in [
        ("intermediate_size", json!(128), "`model.layers.0.mlp.gate_proj.weight` is [96, 64], not [128, 64]"),
        ("num_hidden_layers", json!(1), "would not use: `model.layers.1."),
        ("hidden_size", json!(-1), "`hidden_size` must be a whole number"),
    ] {
        let mut model = Tiny::llama();
        model.config[key] = value;
        assert_refused(&model, "", &[words]);
    }
}

#[test]
fn a_template_that_drops_the_message_is_refused() {
    let home = Home::with(&Tiny::llama(), "");
    home.write("jobs/tiny.yaml", "model:\n  path: ../model\n  chat_template: chat.jinja");
    home.write("jobs/chat.jinja", tokenizer::TEMPLATE.replace("content", "contnet"));
    home.run(&["plan", "jobs"]).fails(1, &["tiny.yaml:3", "leaves the user's message out"]);
}

#[test]
fn a_pre_tokenizer_is_never_guessed() {
    let mut model = Tiny::llama();
    model.edit("tokenizer.json", |tokenizer| tokenizer["pre_tokenizer"] = json!({ "type": "Whitespace" }));
    assert_refused(&model, "", &["no equal of this tokenizer", "Whitespace"]);
}

#[test]
fn a_damaged_file_of_the_checkpoint_is_named() {
    let home = Home::with(&Tiny::llama(), "");
    for (name, whole) in Tiny::llama().files() {
        for damaged in [&whole[..0], &whole[..7], &whole[..whole.len() - 1], b"[]"] {
            home.write(&format!("model/{name}"), damaged);
            home.run(&["plan", "jobs"]).fails(1, &[&name]);
        }
        home.write(&format!("model/{name}"), whole);
    }
    home.write("model/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    home.run(&["plan", "jobs"]).fails(1, &["git lfs pull"]);
}

#[test]
fn an_index_cannot_lead_out_of_its_folder() {
    let home = Home::with(&Tiny { shards: 2, ..Tiny::llama() }, "");
    Tiny::llama().save(home.path("other"));
    let index = json!({ "weight_map": { "lm_head.weight": "../other/model.safetensors" } });
    home.write("model/model.safetensors.index.json", index.to_string());
    home.run(&["plan", "jobs"]).fails(1, &["has no file `../other/model.safetensors`"]);
}
