//! Adapters and overrides, beyond their arithmetic.

use safetensors::Dtype;

use crate::golden;
use crate::reference::{distance, logits};
use crate::support::*;

const ADAPTER: &str = "adapter/adapter_model.safetensors";

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    const MODULE: &str = "base_model.model.model.layers.0.self_attn.q_proj";
    type Change = fn(&mut case::Tensors);
    let changes: [(Change, &str); 3] = [
        (
            |all| _ = all.insert(format!("{MODULE}.lora_C.weight"), (Dtype::F32, vec![1, 1], vec![0; 4])),
            "the adapter has tensors that the architecture would not use: `model.layers.0.self_attn.q_proj.lora_C",
        ),
        (|all| _ = all.remove(&format!("{MODULE}.lora_B.weight")), "the adapter lacks tensors"),
        (
            |all| all.get_mut(&format!("{MODULE}.lora_A.weight")).unwrap().1 = vec![8, 32],
            "is [8, 32], not [4, 64]",
        ),
    ];
    for (change, words) in changes {
        let case = Case::new("adapters/lora", "");
        case.edit_tensors(ADAPTER, change);
        case.assert_plan_fails(&[words]);
    }
    for (settings, words) in [
        (json!({ "r": 8 }), "is [64, 4], not [64, 8]"),
        (json!({ "use_dora": true }), "lora_magnitude_vector"),
        (json!({ "init_lora_weights": "pissa" }), "`init_lora_weights` \"pissa\" cannot be merged"),
        (json!({ "alora_invocation_tokens": [5] }), "`alora_invocation_tokens`"),
        (json!({ "peft_type": "IA3" }), "`peft_type` is \"IA3\""),
        (json!({ "rank_pattern": { "(": 2 } }), "`(` in `rank_pattern`"),
    ] {
        let case = Case::new("adapters/lora", "");
        case.edit_json("adapter/adapter_config.json", settings);
        case.assert_plan_fails(&[words]);
    }
}

#[test]
fn a_lora_on_experts_and_routers_gives_the_logits_of_peft() {
    Case::each("expert_adapters", "", |case| {
        let distance = distance(&logits(&golden::open(case), &ids(&case.expected["ids"])), &case.expected);
        assert!(distance < 1e-4, "off by {distance}");
    });
    for name in ["granite-moe", "gpt-oss"] {
        let float32 = "quantization: {weights: float32, kv_cache: float32}";
        golden::assert_agrees(&Case::new(&format!("expert_adapters/{name}"), float32));
    }
}

#[test]
fn a_lora_on_experts_is_refused_unmerged_or_if_its_config_does_not_fit() {
    for (settings, words) in [
        (json!({ "target_parameters": ["experts.down_proj"] }), "would not use"),
        (json!({ "peft_version": "0.19.1" }), "lora_A.weight` is ["),
    ] {
        let case = Case::new("expert_adapters/older-peft", "");
        case.edit_json("adapter/adapter_config.json", settings);
        case.assert_plan_fails(&[words]);
    }
    let case = Case::new("expert_adapters/qwen3-moe", "");
    let unmerged = "model: {path: ../model}\nserve: {adapters: {tuned: {path: ../adapter}}}";
    case.home.write("jobs/tiny.yaml", unmerged);
    case.assert_plan_fails(&["experts.lora_A.weight` cannot stay unmerged"]);
}

#[test]
fn adapters_in_the_wrong_place_are_refused() {
    let case = Case::new("adapters/lora-saved-head", "");
    for (model, words) in [
        ("{lora: [{path: ../adapter}, {path: ../adapter}]}", "which two adapters would replace"),
        ("{lora: [{path: ../model}]}", "`model.lora.0`: this is no adapter"),
        (
            "{lora: [{path: ../adapter, hub: a/b}]}",
            "tiny.yaml:2: `model.lora.0` needs either `hub` or `path`",
        ),
        ("{lora: [], prompt_tuning: {path: ../adapter}}", "LoRA goes in `model.lora`"),
        ("{lora: [], path: ../adapter}", "this is an adapter, not a model"),
    ] {
        case.spec(&format!("model: {model}"));
        case.assert_plan_fails(&[words]);
    }
    let case = Case::new("adapters/lora-embedding-kept-tied", "");
    let untied = json!({ "ensure_weight_tying": false, "target_modules": ["embed_tokens", "lm_head"] });
    case.edit_json("adapter/adapter_config.json", untied);
    case.assert_plan_fails(&["the runtime uses the embedding as the head of a gemma2 model"]);
}

#[test]
fn an_edit_to_an_adapter_or_its_scale_gives_a_new_release() {
    let case = Case::new("adapters/lora", "");
    let daemon = case.home.daemon();
    let mut engines = vec![daemon.ready("tiny")["release"].clone()];
    case.edit_tensors(ADAPTER, |all| all.values_mut().next().unwrap().2[..4].fill(0));
    engines.push(daemon.sees("tiny", |job| job["release"] != engines[0])["release"].clone());
    case.spec("model: {lora: [{path: ../adapter, scale: 0.5}]}");
    assert!(!engines.contains(&daemon.ready("tiny")["release"]));
}

#[test]
fn an_adapter_s_template_replaces_the_model_s_and_the_report_names_the_adapter() {
    let case = Case::new("adapters/lora", "");
    case.home.write("adapter/chat_template.jinja", "Q: {{ messages[0].content }}");
    assert_has(&case.home.build().json()["changes"], &["LoRA", "/adapter at scale 1"]);
    let template = std::fs::read_to_string(case.home.path("out/chat_template.jinja")).unwrap();
    assert!(template.starts_with("Q: "));
}

#[test]
fn null_removes_what_a_base_adds_and_an_override_replaces_the_base_s_whole() {
    let changes = |name: &str, spec: &str| Case::new(name, spec).plan()["changes"].take();
    assert_eq!(changes("adapters/prompt-llama3", "model: {prompt_tuning: null}"), json!([]));
    assert_eq!(changes("families/overrides", "model: {overrides: null}"), json!([]));
    for (own, kind) in [("null", "none"), ("{type: linear, factor: 3}", "linear")] {
        let case = Case::new("families/overrides", &format!("model: {{overrides: {{rope_scaling: {own}}}}}"));
        let rope = &case.plan()["architecture"]["rope"];
        assert_eq!([&rope["scaling"]["type"], &rope["base"]], [&json!(kind), &json!(1e6)]);
    }
}

#[test]
fn an_adapter_on_the_hub_stays_at_its_commit_until_a_rebuild() {
    let (case, hub) = Case::new("adapters/lora", "model: {lora: [{hub: acme/adapter}]}").on_hub(&["adapter"]);
    let daemon = case.home.daemon();
    let first = daemon.ready("tiny")["release"].clone();
    case.edit_tensors(ADAPTER, |all| all.values_mut().next().unwrap().2[..4].fill(0));
    hub.push("acme/adapter", "main", case::files_in(&case.home.path("adapter")));
    case.spec("model: {lora: [{hub: acme/adapter}]}\nvalidate: {max_kl: 0.1}");
    assert_eq!(daemon.ready("tiny")["release"], first);
    daemon.cli(&["rebuild", "tiny"]).ok();
    assert_ne!(daemon.ready("tiny")["release"], first);
}

#[test]
fn every_slot_is_served_with_the_soft_prompt_again_and_again() {
    let case = Case::new("adapters/prompt-llama3", "quantization: float32\ntarget: {batch_size: 2}");
    assert_eq!(case.plan()["load"]["sequence_length"], 512 - 12);
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    let ask = || daemon.complete("The town", json!({ "max_tokens": 12, "temperature": 0 })).said();
    std::thread::scope(|scope| {
        let replies: Vec<_> = (0..6).map(|_| scope.spawn(ask)).collect();
        replies.into_iter().for_each(|reply| assert_eq!(reply.join().unwrap(), case.expected["reply"]));
    });
}

#[test]
fn an_override_that_contradicts_the_tensors_or_would_be_ignored_is_refused() {
    let case = Case::new("families/mixtral", "");
    for (overrides, words) in [
        ("vocab_size: 600", "`model.embed_tokens.weight` is [544, 64], not [600, 64]"),
        ("num_hidden_layers: 1", "would not use: `model.layers.1."),
        ("num_hidden_layers: 3", "lacks tensors: `model.layers.2."),
        ("num_attention_heads: 8", "config.json with `model.overrides`"),
        ("num_key_value_heads: 4", "k_proj.weight` is [32, 64], not [64, 64]"),
        ("hidden_size: 128", "is [544, 64], not [544, 128]"),
        ("intermediate_size: 64", "w1.weight` is [96, 64], not [64, 64]"),
        ("num_local_experts: 4", "gate.weight` is [6, 64], not [4, 64]"),
        ("num_experts_per_tok: 7", "7 of 6 experts"),
        (
            "hidden_act: gelu",
            "`model.overrides`: `hidden_act` is \"gelu\", but the runtime would compute with \"silu\"",
        ),
        ("norm_topk_prob: false", "`norm_topk_prob` is false, but the runtime"),
        ("rope_scaling: {type: yarn, factor: 2, beta_fast: 16}", "`beta_fast` is 16"),
        ("rope_scaling: {type: yarn, factor: 2, atention_factor: 1}", "did you mean `attention_factor`"),
        (
            "rope_scaling: {type: dynamic, factor: 2}",
            "`rope_scaling.factor` has no effect on dynamic scaling",
        ),
        ("rope_scaling: {type: linear}", "config.json with `model.overrides`: `factor` must be"),
        ("rope_scaling: {rope_theta: 5}, rope_theta: 6", "the `rope_theta` beside `rope_scaling` wins"),
        ("rope_scaling: null, rope_parameters: {}", "are one setting"),
        ("rope_theta: high", "`model.overrides`: `rope_theta` must be a positive number"),
        ("attention_bias: true", "`attention_bias` has no effect on a mixtral model"),
        ("rope_thetta: 5", "did you mean `rope_theta`"),
        ("xyz: 5", "the keys that it reads are"),
    ] {
        case.spec(&format!("model: {{overrides: {{{overrides}}}}}"));
        case.assert_plan_fails(&[words]);
    }
    for (family, overrides, words) in [
        ("gpt2", "rope_theta: 5", "has no effect on a gpt2 model"),
        ("gpt2", "n_positions: 1024", "`wpe.weight` is [512, 64], not [1024, 64]"),
        (
            "qwen2",
            "rope_scaling: {rope_type: llama3, factor: 8, low_freq_factor: 1, high_freq_factor: 4}",
            "the runtime would",
        ),
        ("qwen3-moe", "norm_topk_prob: false", "the runtime would"),
        ("gemma2", "query_pre_attn_scalar: 64", "the runtime would compute with 32"),
    ] {
        Case::new(&format!("families/{family}"), &format!("model: {{overrides: {{{overrides}}}}}"))
            .assert_plan_fails(&[words]);
    }
}

#[test]
fn overrides_take_effect_in_any_spelling() {
    let architecture = |family: &str, overrides: &str| {
        Case::new(&format!("families/{family}"), &format!("model:\n  overrides: {{{overrides}}}")).plan()["architecture"].take()
    };
    let model = architecture(
        "llama3.2",
        "rope_theta: 1e6, rope_scaling: null, max_position_embeddings: 2048, hidden_act: silu",
    );
    assert_eq!(
        [&model["rope"]["base"], &model["rope"]["scaling"]["type"], &model["positions"]],
        [&json!(1e6), &json!("none"), &json!(2048)]
    );
    assert_eq!(architecture("llama3.2", "rope_scaling: {type: Linear, factor: '2'}")["rope"]["base"], 5e5);
    for key in ["layer_norm_epsilon", "rms_norm_eps"] {
        assert_eq!(architecture("gpt2", &format!("{key}: 0.25"))["norm_epsilon"], 0.25);
    }
}

#[test]
fn a_window_that_the_runtime_ignores_caps_the_length_and_the_plan_says_so() {
    for (family, spec) in [("mistral", ""), ("phi3", "target: {sequence_length: 500}")] {
        let plan = Case::new(&format!("families/{family}"), spec).plan();
        assert_eq!(plan["load"]["sequence_length"], 320);
        assert_has(&plan["warnings"], &["capped at 320", "sliding window"]);
    }
    let plan = Case::new("families/gemma3", "").plan();
    assert_eq!([&plan["load"]["sequence_length"], &plan["warnings"]], [&json!(512), &json!([])]);
    let beyond = Case::new("families/rope-dynamic", "target: {sequence_length: 513}");
    beyond.assert_plan_fails(&["the model has 512 positions"]);
}
