//! Each file and key of a model's folder that counts in `transformers` takes effect, or is refused by name.

use std::fs;

use enginery_model::Files;
use enginery_model::text::{Chat, TemplateDate, TextProcessor};

use crate::compile::runtime_logits;
use crate::reference::distance;
use crate::support::*;

const CONFIG: &str = "model/tokenizer_config.json";
const TOOLS_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const OTHER_TEMPLATE: &str = "{% for m in messages %}[{{ m.content }}]{% endfor %}:";
/// The comment names a form of calls, so that no description of one is added to the prompt.
const FOR_TOOLS: &str = "{# <tool_call> #}{{ tools[0].function.name }}? {{ messages[0].content }}";
const EXPORT: &str = "target: {runtime: vllm, hardware: cuda, device: l4}";

fn text_in(home: &Home, folder: &str) -> TextProcessor {
    TextProcessor::load(&Files::in_folder(&home.path(folder)).unwrap(), None).unwrap()
}

fn assert_reads_as_transformers(case: &Case, folder: &str) {
    let own = text_in(&case.home, folder);
    for sample in list(&case.expected["texts"]) {
        let words = text(&sample["text"]);
        assert_eq!(
            own.tokenizer.encode_for_embedding(words, usize::MAX).unwrap(),
            ids(&sample["ids"]),
            "{words:?}"
        );
    }
    for sample in list(&case.expected["chats"]) {
        let (messages, tools) = (sample["messages"].clone(), sample["tools"].clone());
        let chat = Chat { messages, tools, generation_prompt: true, ..Chat::default() };
        assert_eq!(own.chat_ids(&chat, TemplateDate::Fixed).unwrap(), ids(&sample["ids"]), "{sample}");
    }
}

/// Builds the job, and gives the engine's id.
#[track_caller]
fn engine(home: &Home) -> Value {
    home.build().json()["engine"].take()
}

/// The ids of a chat with one message, from a server.
fn prompt_of(server: &Daemon, more: Value) -> Vec<u32> {
    let mut request = json!({ "model": "tiny", "messages": [{ "role": "user", "content": "Hi" }] });
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    ids(&server.post("/tokenize", request).ok()["tokens"])
}

fn ids_of(server: &Daemon, prompt: &str) -> Vec<u32> {
    ids(&server.post("/tokenize", json!({ "model": "tiny", "prompt": prompt })).ok()["tokens"])
}

fn tools() -> Value {
    json!({ "tools": [{ "type": "function", "function": { "name": "weather" } }] })
}

#[test]
fn a_tokenizer_s_settings_take_effect_as_in_transformers() {
    Case::each("folders/read", "", |case| assert_reads_as_transformers(case, "model"));
}

#[test]
fn an_engine_keeps_all_that_its_folder_says_about_text() {
    Case::each("folders/built", "", |case| {
        case.home.build().ok();
        assert_reads_as_transformers(case, "out");
    });
}

#[test]
fn an_export_keeps_all_that_its_folder_says_about_text() {
    for name in ["tool-use-file", "special-in-vocabulary", "added-tokens-file"] {
        let case = Case::new(&format!("folders/built/{name}"), EXPORT);
        case.home.build().ok();
        assert_reads_as_transformers(&case, "out");
        // The export then gets settings of its own, without the checkpoint's code.
        case.edit_json(CONFIG, json!({ "auto_map": { "AutoTokenizer": ["own.Tokenizer", null] } }));
        case.home.build().ok();
        assert_reads_as_transformers(&case, "out");
    }
}

#[test]
fn a_template_for_tools_comes_from_the_hub_too() {
    let (case, _hub) = Case::new("folders/built/tool-use-file", "").on_hub(&["model"]);
    case.home.write("_spec.yaml", "model: acme/model");
    case.home.build().ok();
    assert_reads_as_transformers(&case, "out");

    case.home.write(&format!("out/{TOOLS_TEMPLATE}"), OTHER_TEMPLATE);
    case.home.run(&["serve", "out", "--listen", "127.0.0.1:0"]).fails(1, &["damaged", TOOLS_TEMPLATE]);
}

#[test]
fn a_pin_from_before_a_file_counted_gains_it_at_the_same_commit() {
    let mut model = parrot::new();
    model.companions.insert(TOOLS_TEMPLATE.into(), OTHER_TEMPLATE.into());
    let hub = hub::Hub::with(&model);
    let home = Home::using(&hub);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let whole = home.daemon().ready("tiny")["release"].take();
    home.sql(
        r#"UPDATE jobs SET pins = json_remove(pins, '$."acme/tiny".selection',
           '$."acme/tiny".files."additional_chat_templates/tool_use.jinja"')"#,
    );
    home.write("jobs/tiny.yaml", "model: acme/tiny\nvalidate: {tokens: 64}");
    assert_eq!(home.daemon().ready("tiny")["release"], whole);
}

#[test]
fn a_processor_s_template_counts_only_where_the_tokenizer_has_none() {
    let home = Home::with_parrot("");
    let plain = engine(&home);
    let template = json!({ "chat_template": OTHER_TEMPLATE }).to_string();
    home.write("model/chat_template.json", &template);
    home.write("model/processor_config.json", "{}");
    home.write("model/added_tokens.json", json!({ "<think>": tokenizer::THINK }).to_string());
    home.write("model/additional_chat_templates/rag.jinja", OTHER_TEMPLATE);
    home.write("model/vocab.json", "{}");
    assert_eq!(engine(&home), plain);

    home.write(CONFIG, json!({ "eos_token": "</s>" }).to_string());
    home.build().ok();
    assert_eq!(text_in(&home, "out").template.unwrap().source, OTHER_TEMPLATE);
    home.write("model/processor_config.json", json!({ "chat_template": tokenizer::TEMPLATE }).to_string());
    home.build().ok();
    assert_eq!(text_in(&home, "out").template.unwrap().source, tokenizer::TEMPLATE);
}

#[test]
fn the_weights_are_those_that_the_config_names() {
    Case::each("folders/weights", "quantization: float32", |case| {
        case.home.build().ok();
        let logits = runtime_logits(&case.home.path("out/model.gguf"), &ids(&case.expected["ids"]));
        assert!(distance(&logits, &case.expected) < 1e-4);
    });
    let (case, _hub) = Case::new("folders/weights/index", EXPORT).on_hub(&["model"]);
    case.edit_json("model/config.json", json!({ "transformers_weights": "../tuned.safetensors" }));
    case.assert_plan_fails(&["`transformers_weights` is \"../tuned.safetensors\""]);
    case.home.write("_spec.yaml", "model: acme/model");
    case.home.build().ok();
    assert!(read_json(case.home.path("out/manifest.json"))["recipe"]["files"]["model.safetensors"].is_null());
    assert!(read_json(case.home.path("out/config.json"))["transformers_weights"].is_null());
}

#[test]
fn an_adapter_beside_the_weights_is_refused_until_the_spec_says_what_to_do_with_it() {
    let case = Case::new("adapters/lora", "quantization: float32");
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(case.home.path("adapter").join(name), case.home.path("model").join(name)).unwrap();
    }
    let (case, _hub) = case.on_hub(&["model"]);
    let distance_with = |spec: &str| {
        case.home.write("_spec.yaml", spec);
        case.home.build().ok();
        distance(
            &runtime_logits(&case.home.path("out/model.gguf"), &ids(&case.expected["ids"])),
            &case.expected,
        )
    };
    for source in ["path: ./model", "hub: acme/model"] {
        case.home.write("_spec.yaml", format!("model: {{{source}}}"));
        case.assert_plan_fails(&["adapter_config.json lies beside the model's weights", "`model.lora`"]);
        assert!(distance_with(&format!("model: {{{source}, lora: [{{{source}}}]}}")) < 1e-4);
    }
    assert!(distance_with("model: {path: ./model, lora: [{path: ./model, scale: 0}]}") > 1e-2);
}

#[test]
fn an_adapter_s_settings_count_without_a_tokenizer_of_its_own() {
    let case = Case::new("adapters/lora", "");
    case.home.write("adapter/tokenizer_config.json", json!({ "chat_template": OTHER_TEMPLATE }).to_string());
    case.home.build().ok();
    assert_eq!(text_in(&case.home, "out").template.unwrap().source, OTHER_TEMPLATE);
    case.home.write("adapter/vocab.json", "{}");
    case.assert_plan_fails(&["vocab.json: a tokenizer in this form is not read"]);
}

#[test]
fn an_adapter_that_is_served_beside_the_engine_must_expect_the_engine_s_prompts() {
    let case = Case::new("adapters/lora", "serve: {adapters: {own: {path: ../adapter}}}");
    case.home.write("_spec.yaml", "model: {path: ./model}");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(case.home.path("model").join(name), case.home.path("adapter").join(name)).unwrap();
    }
    let same = fs::read_to_string(case.home.path("model/chat_template.jinja")).unwrap();
    case.home.write("adapter/chat_template.jinja", format!("{{# Rewritten by a tool. #}}{same}"));
    case.plan();
    case.home.write("adapter/chat_template.jinja", OTHER_TEMPLATE);
    case.assert_plan_fails(&["`serve.adapters.own`: its chat template writes other prompts"]);
    case.home.write("_spec.yaml", "model: {path: ./model, chat_template: ./adapter/chat_template.jinja}");
    case.plan();
    case.edit_json("adapter/tokenizer_config.json", json!({ "eos_token": "<|new|>" }));
    case.assert_plan_fails(&["its `eos_token` does not end the model's replies"]);
}

#[test]
fn what_is_not_followed_is_refused_by_name() {
    let corrupting = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    for (key, value) in [
        ("split_special_tokens", json!(true)),
        (corrupting, json!(true)),
        ("fast_tokenizer_files", json!(["tokenizer.4.0.json"])),
    ] {
        let mut model = parrot::new();
        model.edit("tokenizer_config.json", |config| config[key] = value);
        Home::with(&model, "").run(&["plan", "jobs"]).fails(1, &[&format!("tokenizer_config.json: `{key}`")]);
    }
    let home = Home::with_parrot("");
    home.write(CONFIG, "{}");
    home.write(&format!("model/{TOOLS_TEMPLATE}"), OTHER_TEMPLATE);
    home.run(&["plan", "jobs"]).fails(1, &[TOOLS_TEMPLATE, "no template for chats without tools"]);
    fs::rename(home.path("model/tokenizer.json"), home.path("model/vocab.json")).unwrap();
    home.run(&["plan", "jobs"]).fails(1, &["vocab.json: a tokenizer in this form is not read"]);
}

#[test]
fn a_setting_that_changes_the_splitting_reaches_the_gguf_and_the_recipe() {
    let case = Case::new("embeddings/bert-mean", "");
    let lowers = read_json(case.home.path(CONFIG))["do_lower_case"] == true;
    case.edit_json(CONFIG, json!({ "do_lower_case": !lowers }));
    assert_eq!(check(&case.home.build().json(), "tokenizer")["passed"], true);
    assert_eq!(read_json(case.home.path("out/manifest.json"))["recipe"]["derives_text"], true);
}

#[test]
fn an_older_name_of_an_embedding_model_s_settings_counts() {
    let case = Case::new("embeddings/bert-mean", "");
    let _ = fs::remove_file(case.home.path("model/sentence_bert_config.json"));
    case.home.write("model/sentence_xlm-roberta_config.json", r#"{"max_seq_length": 48}"#);
    assert_eq!(case.plan()["load"]["sequence_length"], 48);
}

/// A ready GGUF, and the tokenizer's settings that agree with it.
fn ready(file: &str) -> (Case, Value) {
    let case = Case::new("ready/llama", "");
    case.home.write(
        "jobs/tiny.yaml",
        format!("model: {{path: ../model, file: {file}}}\nvalidate: {{skip: [speed]}}"),
    );
    let mut config = read_json(case.home.path("original/tokenizer_config.json"));
    config["chat_template"] =
        fs::read_to_string(case.home.path("original/chat_template.jinja")).unwrap().into();
    (case, config)
}

#[test]
fn settings_beside_a_gguf_count_where_they_differ_from_it() {
    let (case, config) = ready("whole.gguf");
    let alone = engine(&case.home);
    case.home.write(CONFIG, config.to_string());
    case.home.write("model/config.json", json!({ "eos_token_id": 500 }).to_string());
    assert_eq!(engine(&case.home), alone);
    for config in ["\n", r#"{"name": "NaN", "time_step_limit": [-Infinity, Infinity], "loss": NaN}"#] {
        case.home.write("model/config.json", config);
        assert_eq!(engine(&case.home), alone, "{config}");
    }

    let templates = json!({ "default": OTHER_TEMPLATE, "tool_use": FOR_TOOLS });
    case.edit_json(CONFIG, json!({ "chat_template": templates, "add_bos_token": true }));
    case.home.build().ok();
    let server = Daemon::start(&case.home, &["serve", "out"]);
    assert_eq!([vec![500], prompt_of(&server, json!({}))].concat(), ids_of(&server, "[Hi]:"));
    assert_eq!([vec![500], prompt_of(&server, tools())].concat(), ids_of(&server, "weather? Hi"));

    case.edit_json(CONFIG, json!({ "eos_token": "<|other|>" }));
    case.assert_plan_fails(&["tokenizer_config.json: the GGUF has no token `<|other|>`"]);
}

#[test]
fn files_beside_a_gguf_in_a_folder_within_win_over_those_at_the_top() {
    let (case, _) = ready("parts/split-00001-of-00003.gguf");
    case.home.write("model/chat_template.jinja", "top: {{ messages[0].content }}");
    case.home.write("model/parts/chat_template.jinja", OTHER_TEMPLATE);
    let (case, _hub) = case.on_hub(&["model"]);
    for source in ["path: ../model", "hub: acme/model"] {
        case.home
            .write("jobs/tiny.yaml", format!("model: {{{source}, file: parts/split-00001-of-00003.gguf}}"));
        case.home.build().ok();
        assert_eq!(fs::read_to_string(case.home.path("out/chat_template.jinja")).unwrap(), OTHER_TEMPLATE);
    }
}

#[test]
fn a_template_for_tools_inside_a_gguf_is_used() {
    let (case, _) = ready("whole.gguf");
    let (name, source) = ("tokenizer.chat_template.tool_use", FOR_TOOLS);
    // A comment fills the key up, so that the tensors' data stays aligned.
    let filler = " ".repeat(32 - (8 + name.len() + 4 + 8 + source.len() + 4) % 32);
    let source = format!("{source}{{#{filler}#}}");
    let key = [
        &name.len().to_le_bytes(),
        name.as_bytes(),
        &8u32.to_le_bytes(),
        &source.len().to_le_bytes(),
        source.as_bytes(),
    ];
    let mut file = fs::read(case.home.path("model/whole.gguf")).unwrap();
    file[16] += 1;
    file.splice(24..24, key.concat());
    case.home.write("model/whole.gguf", file);
    for has_tokenizer in [false, true] {
        if has_tokenizer {
            fs::copy(case.home.path("original/tokenizer.json"), case.home.path("model/tokenizer.json"))
                .unwrap();
        }
        case.home.build().ok();
        let server = Daemon::start(&case.home, &["serve", "out"]);
        assert_eq!(prompt_of(&server, tools()), ids_of(&server, "weather? Hi"));
        assert_eq!(prompt_of(&server, json!({})), ids_of(&server, "user: Hi\nassistant:"));
    }
}
