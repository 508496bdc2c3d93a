//! Each key of a model's config files takes effect as in its library, or is refused by name.

use enginery_model::{Checkpoint, Embedding, Files};

use crate::reference::{distance, logits};
use crate::support::*;

#[test]
fn each_key_of_a_config_gives_the_logits_of_transformers_or_is_refused_by_name() {
    Case::each("keys", "", |case| {
        let variants = list(&case.expected["variants"]);
        let (mut matched, mut wrong) = (0, Vec::new());
        for variant in variants {
            case.home.write("model/config.json", variant["config"].to_string());
            let keys = list(&variant["keys"]);
            match Checkpoint::open(&Files::in_folder(&case.home.path("model")).unwrap()) {
                Ok(checkpoint) if distance(&logits(&checkpoint, &ids(&variant["ids"])), variant) < 1e-4 => {
                    matched += 1;
                }
                Ok(_) => wrong.push(format!("{} gives other logits", variant["keys"])),
                Err(error) if keys.iter().any(|key| error.to_string().contains(text(key))) => {}
                Err(error) => wrong.push(format!("{}: {error}", variant["keys"])),
            }
        }
        assert_eq!(wrong, [""; 0]);
        assert!(2 * matched > variants.len(), "only {matched} of {} were read", variants.len());
    });
}

#[test]
fn a_config_for_another_task_or_for_other_code_is_refused_until_an_override_corrects_it() {
    for (key, value, words) in [
        ("architectures", json!(["LlamaForSequenceClassification"]), "`architectures` names"),
        ("auto_map", json!({ "AutoModel": "bidirectional.LlamaBidirectionalModel" }), "`auto_map` names"),
        ("attention_chunk_size", json!(8), "`attention_chunk_size` asks for"),
        ("is_causal", json!(false), "`is_causal` is false"),
    ] {
        let case = Case::new("families/llama3", "");
        case.edit_json("model/config.json", json!({ key: value }));
        case.assert_plan_fails(&[words]);
        case.spec(&format!("model: {{overrides: {{{key}: null}}}}"));
        assert_eq!(case.plan()["architecture"]["family"], "llama");
    }
}

#[test]
fn the_classes_that_published_models_name_are_accepted() {
    for (family, class, code) in [
        ("phi3", "Phi3ForCausalLM", "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"),
        ("chatglm3", "ChatGLMModel", "modeling_chatglm.ChatGLMForConditionalGeneration"),
        ("qwen3-moe", "FSDPQwen3MoeForCausalLM", "modeling_qwen3_moe.Qwen3MoeForCausalLM"),
        ("gemma3", "Gemma3ForCausalLM", "modeling_gemma3.Gemma3TextModel"),
    ] {
        let case = Case::new(&format!("families/{family}"), "");
        let keys = json!({ "architectures": [class], "auto_map": { "AutoModelForCausalLM": code } });
        case.edit_json("model/config.json", keys);
        case.home.run(&["plan", "jobs"]).ok();
    }
}

#[test]
fn a_quantization_config_is_found_in_the_text_config_and_must_fit_its_tensors() {
    let case = Case::new("quantized/awq", "");
    let settings = read_json(case.home.path("model/config.json"))["quantization_config"].take();
    let moved = json!({ "quantization_config": null, "text_config": { "quantization_config": settings } });
    case.edit_json("model/config.json", moved);
    assert_eq!(case.plan()["precision"]["weights"], "q4_1");

    let case = Case::new("quantized/ct-w4", "");
    let original = read_json(case.home.path("model/config.json"))["quantization_config"].take();
    for (parent, key, value, words) in [
        ("/config_groups/group_0/weights", "symmetric", json!(false), "which `symmetric` calls for"),
        ("/config_groups/group_0/weights", "actorder", json!("group"), "which `actorder` calls for"),
        ("/config_groups/group_0/weights", "dynamic", json!(true), "`dynamic` cannot be applied"),
        ("/config_groups/group_0", "format", json!("marlin-24"), "the format `marlin-24`"),
        ("", "sparsity_config", json!({ "format": "sparse-24-bitmask" }), "`sparsity_config`"),
        ("", "adapter", json!({ "name": "lora", "path": "eora" }), "`adapter` cannot be applied"),
        ("", "load_in_4bit", json!(true), "`bitsandbytes`"),
    ] {
        let mut settings = original.clone();
        settings.pointer_mut(parent).unwrap()[key] = value;
        case.edit_json("model/config.json", json!({ "quantization_config": settings }));
        case.assert_plan_fails(&[words]);
    }
}

#[test]
fn an_adapters_unknown_keys_and_its_tensors_outside_the_targets_are_refused() {
    let linear = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
    let with = |name: &str, keys: Value| {
        let case = Case::new(name, "");
        case.edit_json("adapter/adapter_config.json", keys);
        case
    };
    for (keys, words) in [
        (json!({ "use_mora": true }), "`use_mora` true cannot be merged"),
        (json!({ "target_modules": ["q_proj"] }), "`target_modules` leaves out"),
        (json!({ "target_modules": ".*self_attn.*" }), "`target_modules` leaves out `model.layers.0.mlp"),
        // These three leave out what `check_target_module_exists` of peft does.
        (json!({ "target_modules": "(?!.*mlp).*_proj" }), "`target_modules` leaves out `model.layers.0.mlp"),
        (json!({ "target_modules": ".*(?<!up)_proj" }), "leaves out `model.layers.0.mlp.up_proj`"),
        (
            json!({ "exclude_modules": r".*\.1\.(?=mlp).*" }),
            "`exclude_modules` leaves out `model.layers.1.mlp",
        ),
        (json!({ "target_modules": "(q_proj" }), "the pattern in `target_modules` cannot be matched"),
        (
            json!({ "exclude_modules": ["1.mlp.up_proj"] }),
            "`exclude_modules` leaves out `model.layers.1.mlp.up_proj`",
        ),
        (
            json!({ "target_modules": linear, "layers_to_transform": 0 }),
            "`layers_to_transform` leaves out `model.layers.1",
        ),
    ] {
        with("adapters/lora", keys).assert_plan_fails(&[words]);
    }
    for keys in [
        json!({ "use_mora": false, "future_config": {}, "enable_lora": null, "layers_to_transform": [0, 1] }),
        json!({ "target_modules": "all-linear", "auto_mapping": { "unsloth_fixed": true } }),
        json!({ "target_modules": r"^(model(?=\.).*\.(\w+_proj))$" }),
        json!({ "target_modules": ".*(?<!lm)_proj" }),
    ] {
        with("adapters/lora", keys).home.run(&["plan", "jobs"]).ok();
    }
    with("adapters/prompt-llama3", json!({ "num_virtual_tokens": 6 }))
        .assert_plan_fails(&["`num_virtual_tokens`"]);
    with("adapters/prompt-llama3", json!({ "num_ranks": 2 })).assert_plan_fails(&["`num_ranks`"]);
}

#[test]
fn files_of_sentence_transformers_that_would_change_a_vector_are_refused() {
    for (file, keys, words) in [
        ("sentence_bert_config.json", json!({ "config_args": { "layer_norm_eps": 0.1 } }), "`config_args`"),
        ("sentence_bert_config.json", json!({ "transformer_task": "fill-mask" }), "`transformer_task`"),
        ("sentence_bert_config.json", json!({ "processing_kwargs": { "text": {} } }), "`processing_kwargs`"),
        ("config_sentence_transformers.json", json!({ "model_type": "SparseEncoder" }), "`model_type`"),
        ("config.json", json!({ "architectures": ["BertForSequenceClassification"] }), "rerankers"),
    ] {
        let case = Case::new("embeddings/bert-mean", "");
        case.edit_json(&format!("model/{file}"), keys);
        case.assert_plan_fails(&[words]);
    }
    let case = Case::new("embeddings/bert-mean", "");
    let original = read_json(case.home.path("model/modules.json"));
    for (module, key, value) in [
        (0, "type", "custom_st.Transformer"),
        (0, "path", "0_Bert"),
        (1, "path", "pool"),
        (2, "path", "unit"),
    ] {
        let mut modules = original.clone();
        modules[module][key] = value.into();
        case.home.write("model/modules.json", modules.to_string());
        case.assert_plan_fails(&["modules.json", value]);
    }
    let decoder = Case::new("families/phi3", "");
    decoder.home.write("model/modules.json", original.to_string());
    decoder.assert_plan_fails(&["modules.json: this is an embedding model"]);
}

/// The lengths are those of the vectors that `sentence-transformers` gives.
#[test]
fn the_keys_of_a_normalize_module_take_effect_or_are_refused() {
    const FILE: &str = "model/2_Normalize/config.json";
    let case = Case::new("embeddings/bert-mean", "quantization: float32");
    let engine = || case.home.build().json()["engine"].take();
    let usual = engine();
    for (keys, length) in [
        (json!({ "module_output_name": null, "p": 1 }), 1.0),
        (json!({ "module_input_name": "token_embeddings" }), 7.2257),
        (json!({ "module_output_name": "other" }), 7.2257),
    ] {
        case.home.write(FILE, keys.to_string());
        assert_eq!(engine() == usual, length == 1.0);
        let server = Daemon::start(&case.home, &["serve", "out"]);
        let reply = server.post("/v1/embeddings", json!({ "model": "tiny", "input": "12345+678" })).ok();
        let squares =
            list(&reply["data"][0]["embedding"]).iter().map(|value| value.as_f64().unwrap().powi(2));
        let found = squares.sum::<f64>().sqrt();
        assert!((found - length).abs() < 0.01, "{keys}: {found}");
    }
    let keys = json!({ "module_input_name": "token_embeddings", "module_output_name": "sentence_embedding" });
    case.home.write(FILE, keys.to_string());
    case.assert_plan_fails(&["2_Normalize/config.json", "`module_input_name`"]);
    std::fs::remove_file(case.home.path(FILE)).unwrap();
    assert_eq!(engine(), usual);
}

/// The right side is what the `Lowercase` normalizer of `tokenizers` gives.
#[test]
fn do_lower_case_takes_each_character_alone() {
    assert_eq!(Embedding { lower_case: true, ..Embedding::default() }.prepare("ΟΔΟΣ"), "οδοσ");
}
