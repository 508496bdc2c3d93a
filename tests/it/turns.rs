//! A reply ends where the assistant's turn does, and the gate checks that.

use std::fs;
use std::sync::Arc;

use enginery_gate::turns;
use enginery_model::Files;
use enginery_model::text::TextProcessor;
use enginery_runtime::llama::{LlamaContext, LlamaModel};
use enginery_runtime::{InferenceServer, KvCache, Load, ServerSetup};

use crate::support::tokenizer::{EOS, THINK};
use crate::support::*;

/// llama.cpp does not know this one by its spelling.
const END: &str = "<|done|>";
const END_ID: u32 = THINK + 2;
const EXPORT: &str = "target: {runtime: vllm, hardware: cuda, device: l4, sequence_length: 512}";

/// A template that writes each message as `each` says, where `m` is the message.
fn template(each: &str) -> String {
    format!("{{% for m in messages %}}{each}{{% endfor %}}{{% if add_generation_prompt %}}:{{% endif %}}")
}

fn ending_with(end: &str) -> String {
    template(&format!("{{{{ m.role }}}} {{{{ m.content }}}}{end}\n"))
}

/// It says `Hello`, then `end`, and then goes on with a turn of the user's. No config names `end`.
fn rambler(end: &str, template: &str, is_special: bool) -> Tiny {
    let mut model = parrot::scripted(&["Hello", end, "Invented"], template);
    model.edit("tokenizer.json", |tokenizer| tokenizer["added_tokens"][5]["special"] = is_special.into());
    // The gate takes a matrix of zeros in a ready GGUF for damage.
    for name in ["model.layers.0.self_attn.o_proj.weight", "model.layers.0.mlp.down_proj.weight"] {
        let weights = model.tensor(name).iter_mut().enumerate();
        weights.for_each(|(index, weight)| *weight = 1e-7 * (1 + index % 13) as f32);
    }
    model
}

/// Builds the job, and gives its server's reply to a chat.
#[track_caller]
fn reply(home: &Home) -> String {
    let report = home.build().json();
    assert_eq!(check(&report, "turns")["passed"], true, "{report}");
    let reply = Daemon::start(home, &["serve", "out"]).chat("tiny");
    assert_eq!(reply.body["choices"][0]["finish_reason"], "stop");
    reply.said()
}

#[test]
fn a_reply_ends_at_a_token_that_only_the_template_names() {
    for (end, is_special) in [("<|im_end|>", true), (END, false)] {
        let home = Home::with(&rambler(end, &ending_with(end), is_special), "");
        assert_eq!(reply(&home), "Hello");
        // Stock llama.cpp stops at the token of this key.
        let header = enginery_model::Header::read("model.gguf", &home.path("out/model.gguf")).unwrap();
        assert_eq!(*header.gguf.unwrap().get("tokenizer.ggml.eot_token_id"), END_ID);
    }
}

#[test]
fn a_reply_ends_at_the_next_role_s_marker() {
    let roles = template("<|{{ m.role }}|>{{ m.content }}");
    assert_eq!(reply(&Home::with(&rambler("<|user|>", &roles, true), "")), "Hello");
}

/// Its template has no token between turns, and it goes on with the user's label.
fn labeller() -> Tiny {
    let mut model = parrot::saying("HI\nQ>X");
    let roles = template("{{ 'Q>' if m.role == 'user' else 'A>' }} {{ m.content }}\n");
    model.edit("tokenizer_config.json", |config| config["chat_template"] = roles.into());
    model
}

#[test]
fn an_export_s_server_is_told_of_plain_text_that_ends_a_turn() {
    let home = Home::with(
        &labeller(),
        "target: {runtime: vllm, sequence_length: 512}\nvalidate: {tokens: 64, skip: [speed]}",
    );
    crate::tools::with_vllm(&home, "0.11.0", "CUDA_VISIBLE_DEVICES: '5'");
    let daemon = Daemon::start(&home, &["run", "--config", "config.yaml"]);
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "HI");
}

#[test]
fn a_reply_to_a_chat_ends_at_plain_text_that_ends_a_turn() {
    let home = Home::with(&labeller(), "");
    assert_eq!(reply(&home), "HI");
    let server = Daemon::start(&home, &["serve", "out"]);
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    let message =
        server.post("/v1/messages", json!({ "model": "tiny", "max_tokens": 9, "messages": messages }));
    assert_eq!(message.ok()["stop_reason"], "end_turn");
    assert_eq!(server.complete(":", json!({})).said(), "HI\nQ>X");
}

#[test]
fn a_reply_ends_as_the_spec_s_own_template_says() {
    let home = Home::with(&rambler(END, tokenizer::TEMPLATE, true), "");
    assert_eq!(reply(&home), "HelloInvented");
    home.write("jobs/own.jinja", ending_with(END));
    home.write("jobs/tiny.yaml", "model: {path: ../model, chat_template: ./own.jinja}");
    assert_eq!(reply(&home), "Hello");
}

#[test]
fn a_ready_gguf_s_replies_end_whichever_source_names_the_token() {
    let home = Home::with(&rambler(END, tokenizer::TEMPLATE, true), "quantization: float32");
    let make_gguf = || {
        home.spec("tiny.yaml", "quantization: float32");
        home.build().ok();
        fs::read(home.path("out/model.gguf")).unwrap()
    };
    let silent = make_gguf();
    home.write("model/generation_config.json", json!({ "eos_token_id": [EOS, END_ID] }).to_string());
    let naming = make_gguf();
    let tokenizer = ("tokenizer.json", fs::read_to_string(home.path("model/tokenizer.json")).unwrap());
    let bos = ("tokenizer_config.json", json!({ "bos_token": "<s>", "add_bos_token": true }).to_string());

    let template = ("chat_template.jinja", ending_with(END));
    let reference = "validate: {reference: {path: ../model}}";
    let cases = [
        (&silent, vec![template.clone()], ""),
        (&silent, vec![template.clone()], reference),
        (&silent, vec![template, tokenizer.clone(), bos.clone()], ""),
        (
            &silent,
            vec![("config.json", json!({ "text_config": { "eos_token_id": END_ID } }).to_string())],
            "",
        ),
        (&silent, vec![("special_tokens_map.json", json!({ "eos_token": END }).to_string())], ""),
        (&naming, vec![tokenizer, bos], ""),
    ];
    for (index, (gguf, files, more)) in cases.into_iter().enumerate() {
        home.write(&format!("ready{index}/own.gguf"), gguf);
        files.iter().for_each(|(name, contents)| home.write(&format!("ready{index}/{name}"), contents));
        home.write("jobs/tiny.yaml", format!("model: ../ready{index}/own.gguf\n{more}"));
        assert_eq!(reply(&home), "Hello", "{index}");
    }
}

#[test]
fn an_export_s_files_name_the_end_of_a_turn_and_the_gate_reads_them() {
    let home = Home::with(&rambler(END, &ending_with(END), true), EXPORT);
    assert_eq!(check(&home.build().json(), "turns")["passed"], true);
    assert!(ids(&read_json(home.path("out/generation_config.json"))["eos_token_id"]).contains(&END_ID));
    assert_eq!(read_json(home.path("out/manifest.json"))["recipe"]["derives_text"], true);

    home.write("out/generation_config.json", json!({ "eos_token_id": EOS }).to_string());
    let text = TextProcessor::load(&Files::in_folder(&home.path("out")).unwrap(), None).unwrap();
    assert_eq!(turns::check_export(&text, &home.path("out")).unwrap().passed, Some(false));
}

#[test]
fn the_gate_refuses_an_engine_whose_replies_run_on() {
    for end in [END, "\nNext:"] {
        let home = Home::with(&rambler(END, &ending_with(end), true), "");
        home.build().ok();
        let mut text = TextProcessor::load(&Files::in_folder(&home.path("out")).unwrap(), None).unwrap();
        text.generation.end_tokens = vec![EOS];
        text.ends.texts.clear();
        let load = Load::new(1, 64, KvCache::Float16);
        let context =
            LlamaContext::new(&LlamaModel::load(&home.path("out/model.gguf")).unwrap(), load, 1).unwrap();
        let server =
            InferenceServer::start(Box::new(context), None, Arc::new(text), ServerSetup::plain(load))
                .unwrap();
        let check = turns::check_server(&server).unwrap();
        assert_eq!(check.passed, Some(false));
        assert_has(check.detail, &["after an answer, a reply would run on"]);
    }
}

/// Reasoning is a message of its own, and only the chat's last answer ends with the end token.
const CHANNELS: &str = "{% for m in messages %}{% if m.thinking %}<|open|>mind<|say|>{{ m.thinking }}<|done|>{% endif %}\
    <|open|>{{ m.role }}<|say|>{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments | tojson }}<|ask|>\
    {% else %}{{ m.content }}{{ '<|over|>' if loop.last and m.role == 'assistant' else '<|done|>' }}{% endif %}\
    {% endfor %}{% if add_generation_prompt %}:{% endif %}";

#[test]
fn the_gate_refuses_an_engine_whose_replies_end_before_the_answer() {
    let mut model = rambler(END, CHANNELS, true);
    model.edit("generation_config.json", |config| config["eos_token_id"] = json!([EOS, END_ID]));
    let home = Home::with(&model, "");
    home.build().fails(1, &["turns: a reply would end between its reasoning and its answer"]);
    home.spec("tiny.yaml", "validate: {skip: [turns]}");
    assert_eq!(check(&home.build().json(), "turns")["ran"], "skipped");
}

/// A folder whose tokenizer has these as further tokens. Those that look like XML are not marked special.
fn folder_with(template: &str, tokens: &[&str], change: impl FnOnce(&mut Tiny)) -> (Home, TextProcessor) {
    let mut model = Tiny::llama();
    model.edit("tokenizer_config.json", |config| {
        let added = tokens.iter().zip(THINK + 1..).map(|(token, id)| {
            let is_xml = token.starts_with("</") || tokens.contains(&token.replacen('<', "</", 1).as_str());
            (id.to_string(), json!({ "content": token, "special": !is_xml }))
        });
        config["added_tokens_decoder"] = added.collect();
        config["chat_template"] = template.into();
    });
    model.edit("generation_config.json", |config| config["eos_token_id"] = EOS.into());
    change(&mut model);
    let home = Home::with(&model, "");
    let text = TextProcessor::load(&Files::in_folder(&home.path("model")).unwrap(), None).unwrap();
    (home, text)
}

/// The tokens and texts that end a reply, but for `</s>`.
fn further_ends(text: &TextProcessor) -> Vec<String> {
    let tokens = text.generation.end_tokens.iter().filter(|id| **id != EOS);
    tokens
        .map(|id| text.tokenizer.piece(*id).unwrap().spelling.clone())
        .chain(text.ends.texts.clone())
        .collect()
}

#[test]
fn each_way_to_end_a_turn_is_found_and_nothing_else() {
    let tokens = [
        "<|open|>",
        "<|say|>",
        "<|done|>",
        "<|over|>",
        "<|ask|>",
        "<|part|>",
        "<call>",
        "</call>",
        "<|eot_id|>",
    ];
    let calls =
        "{% for call in m.tool_calls or [] %}<call>{{ call.function.arguments | tojson }}</call>{% endfor %}";
    let cases: [(String, &[&str]); 13] = [
        (CHANNELS.into(), &["<|over|>", "<|ask|>"]),
        (ending_with("{{ eos_token }}"), &[]),
        (ending_with("<|done|>") + "{{ eos_token if not add_generation_prompt }}", &["<|done|>"]),
        (ending_with("{{ '<|part|>' if m.role == 'assistant' }}<|done|>"), &["<|done|>"]),
        (ending_with("<|part|>{{ eos_token }}"), &[]),
        (
            ending_with(&format!("{calls}{{{{ '<|ask|>' if m.tool_calls else '<|done|>' }}}}")),
            &["<|done|>", "<|ask|>"],
        ),
        (
            template(&format!(
                "{{{{ {{'user': '<|open|>', 'tool': '<|ask|>'}}.get(m.role, '<|say|>') }}}}{{{{ m.content }}}}{calls}"
            )),
            &["<|open|>", "<|ask|>"],
        ),
        (
            ending_with("{{ raise_exception('') if m.role == 'assistant' and not m.reasoning }}<|done|>"),
            &["<|done|>"],
        ),
        (ending_with("{{ raise_exception('') if messages[0].role != 'system' }}<|done|>"), &["<|done|>"]),
        (ending_with("{{ 'Today is ' + own_variable }}<|eot_id|>"), &["<|eot_id|>"]),
        (ending_with("<|no_token|>"), &["<|no_token|>"]),
        (template("### {{ m.role | title }}: {{ m.content }}\n\n"), &["\n\n### User:"]),
        (template("{{ m.role }} {{ m.content }} "), &[]),
    ];
    for (template, expected) in cases {
        assert_eq!(further_ends(&folder_with(&template, &tokens, |_| ()).1), expected, "{template}");
    }
}

#[test]
fn a_marker_that_closes_every_message_s_text_is_not_the_end_of_a_turn() {
    for (open, close) in [("<|START_WORDS|>", "<|END_WORDS|>"), ("<words>", "</words>")] {
        let each = format!(
            "<|open|>{{% if m.thinking %}}{{{{ m.thinking }}}}{{% endif %}}{open}{{{{ m.content }}}}{close}<|done|>"
        );
        let (_home, text) = folder_with(&template(&each), &["<|open|>", open, close, "<|done|>"], |_| ());
        assert_eq!(further_ends(&text), ["<|done|>"], "{close}");
    }
}

#[test]
fn an_end_token_of_an_overruled_config_counts_unless_it_is_a_word() {
    let ends = |config: Value| {
        let change = |model: &mut Tiny| {
            model.config.as_object_mut().unwrap().extend(config.as_object().unwrap().clone())
        };
        further_ends(&folder_with(&ending_with("{{ eos_token }}"), &[END], change).1)
    };
    assert_eq!(ends(json!({ "eos_token_id": THINK + 1 })), [END]);
    assert_eq!(ends(json!({ "text_config": { "eos_token_id": [EOS, THINK + 1] } })), [END]);
    assert_eq!(ends(json!({ "eos_token_id": 2 })), [""; 0]);
}

/// What a template spells like `<|im_end|>` or `[INST]`.
fn tags_in(source: &str) -> Vec<&str> {
    let tags = source.match_indices(['<', '[']).filter_map(|(start, opening)| {
        let rest = &source[start + 1..];
        let inner = &rest[..rest.find(if opening == "<" { '>' } else { ']' })?];
        let is_tag = match opening {
            "<" => !inner.contains(|letter: char| letter.is_whitespace() || "<'\"{}+".contains(letter)),
            _ => inner.chars().all(|letter| letter.is_ascii_uppercase() || "_/".contains(letter)),
        };
        (is_tag && (3..40).contains(&inner.len())).then(|| &source[start..start + inner.len() + 2])
    });
    tags.collect()
}

#[test]
#[ignore = "slow"]
fn turns_end_under_the_templates_that_come_with_llama_cpp() {
    let folder = std::path::Path::new(&std::env::var("PEER").unwrap()).join("models/templates");
    let mut found = std::collections::BTreeMap::new();
    for name in names(&folder).iter().filter_map(|name| name.strip_suffix(".jinja")) {
        let source = fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap();
        let mut tokens: Vec<&str> = tags_in(&source);
        tokens.sort_unstable();
        tokens.dedup();
        tokens.retain(|token| !["<s>", "</s>", "<think>"].contains(token));
        let (home, text) = folder_with(&source, &tokens, |_| ());
        home.write(
            "model/generation_config.json",
            json!({ "eos_token_id": text.ends.tokens_to_store() }).to_string(),
        );
        let check = turns::check_export(&text, &home.path("model")).unwrap();
        println!("{name}: {:?}; {}", further_ends(&text), check.detail);
        assert_ne!(check.passed, Some(false), "{name}");
        found.insert(name.to_owned(), further_ends(&text));
    }
    // The tokens at which these models' published configs stop.
    for (name, ends) in [
        ("openai-gpt-oss-120b", &["<|return|>", "<|call|>"][..]),
        ("Qwen-Qwen3-0.6B", &["<|im_end|>"]),
        ("GLM-4.6", &["<|user|>", "<|observation|>"]),
        ("meetkai-functionary-medium-v3.1", &["<|eot_id|>", "<|eom_id|>"]),
        ("microsoft-Phi-3.5-mini-instruct", &["<|end|>"]),
        ("Cohere2MoE", &["<|END_OF_TURN_TOKEN|>"]),
        ("google-gemma-2-2b-it", &["<end_of_turn>"]),
        ("google-translategemma-4b-it", &["<end_of_turn>"]),
        ("fireworks-ai-llama-3-firefunction-v2", &["<|eot_id|>"]),
    ] {
        assert_eq!(found[name], ends, "{name}");
    }
}
