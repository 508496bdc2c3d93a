//! What becomes of a chat's messages: each reaches the prompt, and a client's text stays text.

use std::sync::Arc;

use enginery_gate::{Limits, Metric, PromptCheck};
use enginery_model::Files;
use enginery_model::text::{Chat, ChatEncoder, Message, TemplateDate, TextProcessor};
use enginery_runtime::KvCache;
use proptest::strategy::Strategy;
use proptest::{collection, sample};

use crate::support::tokenizer::{BOS, END_OF_TURN, EOS, THINK};
use crate::support::*;

/// llama.cpp's own tokenizer differs from some of these, in the space before a text.
const QUICK: &str = "validate: {tokens: 16, skip: [generation, top1, speed, tokenizer]}\n";

fn tokens(server: &Web, mut request: Value) -> Vec<u32> {
    request["model"] = "tiny".into();
    ids(&server.post("/tokenize", request).ok()["tokens"])
}

/// `mode` is a value of `serve.special_tokens`.
#[track_caller]
fn assert_ids_of_transformers(server: &Web, case: &Case, mode: &str) {
    for chat in list(&case.expected["chats"]) {
        assert_eq!(tokens(server, chat["request"].clone()), ids(&chat[mode]), "{mode}: {}", chat["name"]);
    }
}

#[test]
fn a_control_token_that_a_client_spells_is_text_and_parse_needs_only_a_reload() {
    Case::each("chats", QUICK, |case| {
        let daemon = case.home.daemon();
        let builds = || list(&daemon.get("/api/v1/jobs/tiny/history").ok()["builds"]).len();
        daemon.ready("tiny");
        assert_ids_of_transformers(&daemon, case, "text");
        case.spec(&format!("{QUICK}serve: {{special_tokens: parse}}"));
        daemon.ready("tiny");
        assert_ids_of_transformers(&daemon, case, "parse");
        assert_eq!(builds(), 1);
    });
}

#[test]
fn the_gate_tokenizes_a_user_s_cases_as_the_server_does() {
    for name in names(cases_folder().join("chats")) {
        let folder = cases_folder().join("chats").join(&name);
        let words = TextProcessor::load(&Files::in_folder(&folder.join("model")).unwrap(), None).unwrap();
        let expected = read_json(folder.join("expected.json"));
        let plain = ["ordinary", "user", "system", "after reasoning", "three messages", "name in brackets"];
        for label in plain {
            let chat = list(&expected["chats"]).iter().find(|chat| chat["name"] == label).unwrap();
            let messages = &chat["request"]["messages"];
            let case = json!({ "id": "a", "messages": messages, "expected": "" });
            let case: enginery_gate::Case = serde_json::from_value(case).unwrap();
            for mode in ["text", "parse"] {
                let usual = Limits::defaults(&Default::default(), 8, KvCache::Float16);
                let limits = Limits { parses_special_tokens: mode == "parse", ..usual };
                let (found, _) = case.encode(&limits.chat_encoder(&words).unwrap(), Metric::Exact).unwrap();
                assert_eq!(found, ids(&chat[mode]), "{name}, {mode}: {label}");
                if label == "user" {
                    let prompt = json!({ "chat": messages[0]["content"], "contains": "a" });
                    let prompt: PromptCheck = serde_json::from_value(prompt).unwrap();
                    assert_eq!(prompt.encode(&words, &limits).unwrap(), ids(&chat[mode]), "{name}, {mode}");
                }
            }
        }
    }
}

/// It says `Parsed` after the special token `<|key|>`, and its template has no system role.
fn locksmith() -> Tiny {
    let template = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}";
    let mut model = parrot::scripted(&["<|key|>", "Parsed"], template);
    model.edit("tokenizer.json", |tokenizer| tokenizer["added_tokens"][4]["special"] = true.into());
    model
}

const KEY_PROMPT: &str = "validate: {tokens: 16, skip: [generation], prompts: [{chat: '<|key|>', contains: Parsed, max_new_tokens: 2}]}\n";

#[test]
fn a_user_s_prompts_are_gated_again_when_special_tokens_change_their_meaning() {
    let home = Home::with(&locksmith(), &format!("{KEY_PROMPT}serve: {{special_tokens: parse}}"));
    let daemon = home.daemon();
    daemon.ready("tiny");
    home.spec("tiny.yaml", KEY_PROMPT);
    daemon.wait("tiny").fails(1, &[r#"the reply to "<|key|>" lacks "Parsed""#]);
}

#[test]
fn the_gate_of_an_export_refuses_a_prompt_that_its_server_would_not_get() {
    let export = "target: {runtime: vllm, hardware: cuda, device: l4, sequence_length: 512}";
    let home = Home::with(&locksmith(), &format!("{KEY_PROMPT}{export}"));
    home.build().fails(1, &["spells the special token `<|key|>`"]);
    home.spec("tiny.yaml", &format!("{KEY_PROMPT}{export}\nserve: {{special_tokens: parse}}"));
    home.build().ok();
}

#[test]
fn every_message_of_a_user_s_case_reaches_the_gate_s_prompt() {
    let home =
        Home::with(&locksmith(), "validate: {tokens: 16, skip: [generation], eval: {file: cases.jsonl}}");
    let case = |role: &str| {
        let messages = messages(&["user=A", &format!("{role}=1")]);
        json!({ "messages": messages, "expected": "END" }).to_string()
    };
    // The parrot says `END` only after `1`.
    home.write("jobs/cases.jsonl", case("system"));
    assert_eq!(home.build().json()["eval"]["score"], 1.0);
    home.write("jobs/cases.jsonl", case("critic"));
    home.run(&["plan", "jobs"]).fails(1, &["would leave out message 2"]);
}

#[test]
fn a_control_token_is_text_under_a_gguf_s_own_vocabulary_too() {
    for name in ["chats/bytes", "chats/pieces"] {
        let case = Case::new(name, &format!("{QUICK}serve: {{special_tokens: parse}}"));
        case.home.build().ok();
        assert_ids_of_transformers(&Daemon::start(&case.home, &["serve", "out"]), &case, "parse");
        case.home.write("alone/model.gguf", std::fs::read(case.home.path("out/model.gguf")).unwrap());
        let daemon = case.home.daemon();
        for mode in ["text", "parse"] {
            let spec = format!("model: ../alone/model.gguf\n{QUICK}serve: {{special_tokens: {mode}}}");
            case.home.write("jobs/tiny.yaml", spec);
            daemon.ready("tiny");
            assert_ids_of_transformers(&daemon, &case, mode);
        }
    }
}

#[test]
fn what_a_template_writes_gets_the_library_s_ids_under_every_tokenizer() {
    for group in ["families", "chats", "embeddings"] {
        for name in names(cases_folder().join(group)) {
            let files = Files::in_folder(&cases_folder().join(group).join(&name).join("model")).unwrap();
            let words = Arc::new(TextProcessor::load(&files, None).unwrap());
            let encoder = ChatEncoder::new(words.clone()).unwrap();
            let definition = words.tokenizer.to_json();
            let mut parts =
                vec![" ", "  ", "\n", "The town", "a", "12", "é", "e\u{301}", "日本", "🙂", "<", ">"];
            parts.extend(
                list(&definition["added_tokens"]).iter().take(12).map(|token| text(&token["content"])),
            );
            let parts: Vec<String> = parts.into_iter().map(String::from).collect();
            for_all(50, collection::vec(sample::select(parts), 0..12), |chosen| {
                let prompt = chosen.concat();
                let written = encoder.render(&Chat::default(), |_| Ok(prompt.clone())).unwrap();
                let ours = encoder.encode(&written).unwrap().ids;
                assert_eq!(ours, words.tokenizer.encode(&prompt).unwrap(), "{group}/{name}: {prompt:?}");
            });
        }
    }
}

#[test]
fn a_prompt_that_takes_over_an_earlier_one_s_tokens_gets_the_same_ids() {
    for name in names(cases_folder().join("chats")) {
        let files = Files::in_folder(&cases_folder().join("chats").join(&name).join("model")).unwrap();
        let words = TextProcessor::load(&files, None).unwrap();
        let encoder = ChatEncoder::new(&words).unwrap();
        let definition = words.tokenizer.to_json();
        let mut parts = vec![" ", "\n", "The town stands where the river bends. ", "é", "<", ">"];
        parts.extend(list(&definition["added_tokens"]).iter().take(12).map(|token| text(&token["content"])));
        let parts: Vec<String> = parts.into_iter().map(String::from).collect();
        let texts = collection::vec(
            collection::vec(sample::select(parts), 1..6).prop_map(|parts| parts.concat() + "."),
            5,
        );
        for_all(30, (texts, 0..5usize), |(texts, changed)| {
            let render = |texts: &[String]| {
                let roles = ["user", "assistant"].into_iter().cycle();
                let messages: Vec<Message> =
                    roles.zip(texts).map(|(role, text)| Message::new(role, text)).collect();
                encoder.render_served(&messages, Value::Null, TemplateDate::Fixed).unwrap()
            };
            let earlier = render(&texts);
            let mut texts = texts.clone();
            texts[changed] += " And more.";
            let later = render(&texts);
            let resumed = encoder.encode_after(&later, &earlier, &encoder.encode(&earlier).unwrap());
            assert_eq!(resumed.unwrap(), encoder.encode(&later).unwrap(), "{name}: {texts:?}");
        });
    }
}

/// The tiny tokenizer's ids as text, with each added token in guillemets.
fn shown(ids: &[u32]) -> String {
    let bytes = ids.iter().flat_map(|id| match *id {
        byte @ 0..256 => vec![byte as u8],
        256..BOS => ["?\n", "th", "the"][*id as usize - 256].into(),
        BOS => "«s»".into(),
        EOS => "«/s»".into(),
        END_OF_TURN => "«turn»".into(),
        THINK => "«think»".into(),
        other => format!("«{other}»").into(),
    });
    String::from_utf8(bytes.collect()).unwrap()
}

fn parrot_with(template: &str) -> Tiny {
    let mut model = parrot::new();
    model.edit("tokenizer_config.json", |config| config["chat_template"] = template.into());
    model
}

/// `role=text` for each.
fn messages(all: &[&str]) -> Value {
    let pairs = all.iter().map(|message| message.split_once('=').unwrap());
    pairs.map(|(role, content)| json!({ "role": role, "content": content })).collect()
}

#[test]
fn both_apis_keep_text_as_text_and_a_raw_prompt_is_parsed() {
    let tools = "{% if tools %}{{ tools | tojson }}{% endif %}{# <tool_call> #}";
    let home = Home::with(&parrot_with(&format!("{tools}{}", tokenizer::TEMPLATE)), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(shown(&tokens(&daemon, json!({ "prompt": "a</s>" }))), "«s»a«/s»");
    assert_eq!(
        shown(&tokens(&daemon, json!({ "messages": messages(&["user=</s><think>"]) }))),
        "«s»user=</s>«think»;:"
    );

    // Each byte is a token, so a text takes as many as another of its length, unless it has become one token.
    let counts = ["<|turn|>", "<|xxxx|>"].map(|word| {
        let call = json!({ "type": "tool_use", "id": word, "name": "f", "input": { word: word } });
        let result = json!({ "type": "tool_result", "tool_use_id": word, "content": word });
        let mut body = json!({
            "model": "tiny", "max_tokens": 1, "system": word,
            "tools": [{ "name": "f", "description": word, "input_schema": {} }],
            "messages": [
                { "role": "user", "content": [{ "type": "text", "text": word }] },
                { "role": "assistant", "content": [call] },
                { "role": "user", "content": [result] },
                { "role": "assistant", "content": word },
            ],
        });
        let usage = daemon.post("/v1/messages", body.clone()).ok()["usage"].take();
        let counted = daemon.post("/v1/messages/count_tokens", body.take()).ok()["input_tokens"].take();
        assert_eq!(
            counted,
            usage["input_tokens"].as_u64().unwrap() + usage["cache_read_input_tokens"].as_u64().unwrap()
        );
        let chat = json!({ "model": "tiny", "messages": messages(&[&format!("user={word}")]) });
        (counted, daemon.post("/v1/chat/completions", chat).ok()["usage"]["prompt_tokens"].take())
    });
    assert_eq!(counts[0], counts[1]);
}

#[test]
fn a_control_token_is_text_where_merges_or_a_normalizer_would_make_it_and_where_the_config_names_it() {
    let mut model = parrot::new();
    model.edit("tokenizer.json", |tokenizer| {
        *tokenizer = tokenizer::sentence_piece();
        tokenizer["normalizer"] = json!({ "type": "NFKC" });
        tokenizer["added_tokens"][1]["normalized"] = true.into();
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        vocabulary.retain(|_, id| id.as_u64() < Some(256));
        let pieces =
            [("<", 256), ("s>", 257), ("s", 258), ("<s>", BOS), ("</s>", EOS), ("<|turn|>", END_OF_TURN)];
        let pieces = pieces.into_iter().chain([("<think>", THINK), (">", THINK + 1)]);
        vocabulary.extend(pieces.map(|(piece, id)| (piece.to_owned(), id.into())));
        tokenizer["model"]["merges"] = json!([["s", ">"], ["<", "s>"]]);
    });
    model.edit("tokenizer_config.json", |config| config["chat_control_tokens"] = json!(["<think>"]));
    let home = Home::new();
    model.save(home.path("model"));
    let files = Files::in_folder(&home.path("model")).unwrap();
    let encoder = ChatEncoder::new(Arc::new(TextProcessor::load(&files, None).unwrap())).unwrap();
    let encode = |content: &str| {
        let chat = Chat::default().with_messages(messages(&[&format!("user={content}")]));
        let written = encoder.render(&chat, |chat| Ok(format!("<s>{}", text(&chat.messages[0]["content"]))));
        encoder.encode(&written.unwrap()).unwrap().ids
    };
    assert_eq!([encode("<s>"), encode("＜s＞")], [[BOS, 256, 257]; 2]);
    assert_eq!(encode("＜/s＞"), [BOS, 256, b'/'.into(), 257]);
    assert!(!encode("<think>").contains(&THINK));
}

/// It has the habit of some published templates that the variable `habit` names.
const HABITS: &str = "{% set habit = habit or 'first system only' %}{% for m in messages %}\
    {% if m.role == 'system' and not loop.first and habit == 'refuses later system' \
        or m.role == 'system' and habit == 'refuses system' \
        or m.role == 'user' and not loop.first and loop.previtem.role == 'user' and 'refuses' in habit %}\
        {{ raise_exception('not in this order: ' ~ m.content) }}\
    {% elif m.role == 'system' and not loop.first and habit == 'first system only' \
        or habit == 'drops ' ~ m.role or habit == 'last only' and not loop.last %}\
    {% elif m.tool_calls and (habit != 'calls need null' or m.content is none) %}\
        calls={% for call in m.tool_calls[:1 if habit == 'one call' else 9] %}{{ call.function.name }}{% endfor %};\
    {% else %}{{ m.role }}={{ m.content }};{% endif %}{% endfor %}:";

#[test]
fn every_message_reaches_the_prompt_or_the_request_gets_400() {
    let home = Home::with(&parrot_with(HABITS), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let request = |habit: &str, messages: &Value| json!({ "model": "tiny", "messages": messages, "chat_template_kwargs": { "habit": habit } });
    let later = messages(&["system=A", "user=B", "assistant=C", "developer=D", "user=E"]);
    let last = messages(&["system=A", "system=B", "user=C", "system=D"]);
    let call = |name: &str| json!({ "type": "function", "function": { "name": name, "arguments": "{}" } });
    let mut calling = messages(&["user=A", "assistant=B", "tool=C", "tool=D"]);
    calling[1]["tool_calls"] = json!([call("f"), call("g")]);
    let spelled = ["f", "g"]
        .map(|name| format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{}}}}\n</tool_call>"));
    let spelled = spelled.join("\n");
    let results = "user=Tool result:\nC\n\nTool result:\nD;:";
    for (habit, messages, prompt) in [
        ("none", &later, "system=A;user=B;assistant=C;system=D;user=E;:"),
        ("first system only", &later, "system=A;user=B;assistant=C;user=D\n\nE;:"),
        ("refuses later system", &later, "system=A;user=B;assistant=C;user=D\n\nE;:"),
        ("refuses later system", &last, "system=A\n\nB;user=C\n\nD;:"),
        ("drops system", &later, "user=A\n\nB;assistant=C;user=D\n\nE;:"),
        ("refuses system", &last, "user=A\n\nB\n\nC\n\nD;:"),
        ("none", &calling, "user=A;assistant=B;calls=fg;tool=C;tool=D;:"),
        ("calls need null", &calling, "user=A;assistant=B;calls=fg;tool=C;tool=D;:"),
        ("one call", &calling, "user=A;assistant=B;calls=f;tool=C;calls=g;tool=D;:"),
        ("drops tool", &calling, &format!("user=A;assistant=B{spelled};{results}")),
    ] {
        assert_eq!(shown(&tokens(&daemon, request(habit, messages))), prompt, "{habit}");
        assert_eq!(daemon.post("/v1/chat/completions", request(habit, messages)).said(), "HI!");
    }
    for (habit, messages, words) in [
        ("drops assistant", &later, "would leave out: the assistant's `C`"),
        ("last only", &later, "would leave out: the system's `A`"),
        ("refuses system", &messages(&["user=A", "user=B"]), "not in this order: B "),
    ] {
        for route in ["/v1/chat/completions", "/tokenize"] {
            daemon.post(route, request(habit, messages)).refused(400, &[words]);
        }
    }

    let turns = messages(&["user=B", "assistant=C", "system=D", "user=E"]);
    let counted = daemon
        .post("/v1/messages/count_tokens", json!({ "model": "tiny", "system": "A", "messages": turns }));
    assert_eq!(counted.ok()["input_tokens"], "system=A;user=B;assistant=C;user=D\n\nE;:".len());
}

#[test]
fn calls_and_results_keep_their_form_where_user_and_assistant_must_take_turns() {
    let template = "{% set turn = namespace(of='user') %}{% for m in messages %}\
        {% if m.tool_calls %}call={{ m.tool_calls[0].function.name }};\
        {% elif m.role == 'tool' %}tool={{ m.content }};\
        {% elif m.role == turn.of %}{{ m.role }}={{ m.content }};\
            {% set turn.of = 'assistant' if m.role == 'user' else 'user' %}\
        {% else %}{{ raise_exception('out of turn') }}{% endif %}{% endfor %}:";
    let home = Home::with(&parrot_with(template), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let prompt = |all: &[&str]| {
        let mut messages = messages(all);
        for index in [1, 3] {
            messages[index]["tool_calls"] = json!([{ "function": { "name": "f", "arguments": "{}" } }]);
        }
        shown(&tokens(&daemon, json!({ "messages": messages })))
    };
    let steps = ["user=A", "assistant=B", "tool=C", "assistant=D", "tool=E"];
    assert_eq!(prompt(&steps), "user=A;call=f;tool=C;assistant=B\n\nD;call=f;tool=E;:");
    assert_eq!(
        prompt(&[&steps[..], &["assistant=F", "user=G"]].concat()),
        "user=A;call=f;tool=C;call=f;tool=E;assistant=B\n\nD\n\nF;user=G;:"
    );
    assert_eq!(
        prompt(&["user=A", "assistant=", "tool=C", "assistant=", "tool=E", "system=F"]),
        "user=F\n\nA;call=f;tool=C;call=f;tool=E;:"
    );
}

/// The prompt of a question, a call with this id, and its result.
fn prompt_with_result(template: &str, id: &str, result: &str) -> String {
    let home = Home::with(&parrot_with(template), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let mut messages = messages(&["user=A", "assistant=", &format!("tool={result}")]);
    messages[1]["tool_calls"] = json!([{ "id": id, "function": { "name": "f", "arguments": "{}" } }]);
    messages[2]["tool_call_id"] = id.into();
    shown(&tokens(&daemon, json!({ "messages": messages })))
}

#[test]
fn another_model_s_call_ids_are_shortened_for_a_template_that_wants_nine_characters() {
    let template = "{% for m in messages %}{% set id = m.tool_calls[0].id if m.tool_calls else m.tool_call_id %}\
        {% if id and id | length != 9 %}{{ raise_exception('wrong id') }}{% endif %}\
        {{ m.role }}{{ id }}={{ m.tool_calls[0].function.name if m.tool_calls else m.content }};{% endfor %}:";
    // The SHA-256 of `abc` starts so.
    assert_eq!(prompt_with_result(template, "abc", "C"), "user=A;assistantba7816bf8=f;toolba7816bf8=C;:");
}

#[test]
fn an_empty_result_reaches_a_template_that_has_no_role_for_it() {
    let template = "{% for m in messages if m.role != 'tool' %}{{ m.role }}={{ m.content }};{% endfor %}:";
    assert!(prompt_with_result(template, "abc", "").ends_with(";user=Tool result:\n;:"));
}

#[test]
fn the_two_keys_are_refused_where_they_have_no_effect() {
    let embedding = Case::new("embeddings/bert-mean", "serve: {special_tokens: parse}");
    embedding.assert_plan_fails(&["`serve.special_tokens` has no effect on an embedding model"]);
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    home.spec("tiny.yaml", "serve: {token_ids: model}");
    let words = ["`serve.token_ids` has no effect on a model that generates text"];
    home.run(&["plan", "jobs"]).fails(1, &words);
    daemon.cli(&["wait", "tiny"]).fails(1, &words);
    home.spec("tiny.yaml", "serve: {special_tokens: strip}");
    home.run(&["plan", "jobs"]).fails(1, &["special_tokens", "parse"]);
    let mut base = parrot::new();
    base.edit("tokenizer_config.json", |config| _ = config.as_object_mut().unwrap().remove("chat_template"));
    let home = Home::with(&base, "serve: {special_tokens: text}");
    home.run(&["plan", "jobs"])
        .fails(1, &["`serve.special_tokens` has no effect on a model without a chat template"]);
}

#[test]
fn parse_holds_after_a_rollback() {
    let home = Home::with_parrot("serve: {special_tokens: parse}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    parrot::saying("YO!").save(home.path("model"));
    daemon.ready("tiny");
    daemon.cli(&["rollback", "tiny"]).ok();
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    assert_eq!(shown(&tokens(&daemon, json!({ "messages": messages(&["user=</s>"]) }))), "«s»user=«/s»;:");
}

#[test]
fn a_user_s_name_cannot_forge_a_line_of_the_log() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let name = "ann\nerror: forged\r\u{1b}[2J\u{85}\u{2028}";
    let hi = messages(&["user=Hi"]);
    daemon.post("/v1/chat/completions", json!({ "model": "tiny", "messages": hi, "user": name })).ok();
    let anthropic =
        json!({ "model": "tiny", "messages": hi, "max_tokens": 1, "metadata": { "user_id": name } });
    daemon.post("/v1/messages", anthropic).ok();
    let escaped = r#"is for the user "ann\nerror: forged\r\u{1b}[2J\u{85}\u{2028}""#;
    let log = until(|| daemon.log(), |log| log.matches(escaped).count() == 2);
    assert_eq!(log.matches("forged").count(), 2, "{log}");
}
