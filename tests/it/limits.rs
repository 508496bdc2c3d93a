//! Input past the limits of docs/limits.md is refused, under a cap on memory and time, and leaves no folder.

use std::process::Command;

use crate::support::hub::Hub;
use crate::support::*;

#[test]
fn a_spec_past_a_limit_is_refused() {
    let laughs = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    let tower = (1..200).map(|n| format!("a{n}: &a{n} [[[[[[[[*a{}]]]]]]]]\n", n - 1));
    let labels = (0..65).map(|n| format!("l{n}: a, "));
    let cases = [
        ("# filler\n".repeat(200_000), "limit of 1024 KiB"),
        (format!("name: {}{}", "[".repeat(100), "]".repeat(100)), "deeper than the limit of 16"),
        ("- ".repeat(400_000), "deeper than the limit of 16"),
        (format!("a0: &a0 x\n{}", tower.collect::<String>()), "deeper than the limit of 16"),
        (format!("a0: &a0 x\n{}", laughs.collect::<String>()), "limit of 16 MiB"),
        ("---\nmodel: a/b\n".repeat(1001), "limit of 1000"),
        (format!("model: a/b\nlabels: {{{}}}", labels.collect::<String>()), "limit of 64"),
        ("model: a/b\0".into(), "not UTF-8 text"),
    ];
    let home = Home::new();
    for (spec, words) in cases {
        home.write("jobs/tiny.yaml", spec);
        home.run_capped(&["plan", "jobs"]).fails(1, &["tiny.yaml", words]);
    }
}

#[test]
fn a_tokenizer_whose_steps_multiply_a_text_is_refused() {
    let double = json!({ "type": "Replace", "pattern": { "String": "a" }, "content": "aa" });
    let mut model = Tiny::llama();
    model.edit("tokenizer.json", |file| {
        file["normalizer"] = json!({ "type": "Sequence", "normalizers": vec![double; 40] })
    });
    Home::with(&model, "").run_capped(&["plan", "jobs"]).fails(1, &["tokenizer.json", "limit of 1024 times"]);
}

#[test]
fn a_template_that_its_fuel_does_not_stop_fails_its_job_and_no_other() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    for source in [
        "{% set n = namespace() %}{% set n.a = n %}{{ n }}",
        "{% set n = namespace(a=[]) %}{% for _ in range(99999) %}{% set n.a = [[[[[[[[n.a]]]]]]]] %}{% endfor %}",
        "{% set n = namespace(a=[]) %}{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}{{ n.a }}",
        "{{ ('a' * 99999999).split('a') | length }}",
    ] {
        home.write("jobs/own.jinja", source);
        home.write("jobs/wild.yaml", "model: {path: ../model, chat_template: ./own.jinja}");
        daemon.wait("wild").fails(1, &["the chat template went past the limit"]);
    }
    daemon.ready("tiny");
    assert_eq!((daemon.chat("tiny").said(), daemon.children().len()), ("HI!".into(), 1));
}

/// Each runs if the message is its index.
const TEMPLATES: [&str; 14] = [
    "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
    "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    "{{ 'a' * 9999999999 }}",
    "{{ ([1] * 9999999999) | list | length }}",
    "{% set n = namespace(a='a') %}{% for _ in range(60) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
    "{% set n = namespace(a=[]) %}{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}{{ n.a | tojson }}",
    "{{ 'a' * 9999999 }}",
    "{% set n = namespace(a=[]) %}{% for _ in range(999) %}{% set n.a = [n.a] %}{% endfor %}{{ n.a | tojson }}",
    "{{ range(99999) | list | tojson(separators=('a' * 999999, ':')) }}",
    "{{ ('\\n' * 9999999) | indent(256, blank=true) }}",
    "{{ ('a' * 999999).replace('a', 'b' * 999999) }}",
    "{{ ('a' * 999999).join(['b'] * 99999) }}",
    "{% include '../../jobs/tiny.yaml' %}",
    "{% import '/etc/hostname' as file %}",
];

#[test]
fn a_template_or_a_request_past_a_limit_gets_an_error_and_the_replica_lives() {
    let branches = TEMPLATES
        .iter()
        .enumerate()
        .map(|(index, source)| format!("{{% if messages[0].content == '{index}' %}}{source}{{% endif %}}"));
    let home = Home::with_parrot("");
    home.write("jobs/own.jinja", branches.collect::<String>() + tokenizer::TEMPLATE);
    home.write("jobs/tiny.yaml", "model: {path: ../model, chat_template: ./own.jinja}");
    let daemon = home.daemon();
    let replica = daemon.ready("tiny")["replica"].take();
    Ran::of(
        Command::new("prlimit").args(["--pid", &replica.to_string(), "--data=1500000000", "--cpu=60"]),
        "",
    )
    .ok();
    let message = |content: &str| json!({ "role": "user", "content": content });
    let chat = |messages: Value| {
        daemon.post("/v1/chat/completions", json!({ "model": "tiny", "messages": messages }))
    };
    let unrefused = TEMPLATES.iter().enumerate().filter(|(index, _)| {
        let reply = chat(json!([message(&index.to_string())]));
        reply.status != 400 || !reply.body.to_string().contains("the chat template refused")
    });
    assert_eq!(unrefused.collect::<Vec<_>>(), []);

    let too_large = chat(json!([message(&"a".repeat(5 << 20))]));
    assert_eq!(too_large.headers["connection"], "close");
    too_large.refused(413, &["limit of 4 MiB"]);
    chat(json!([message(&"a ".repeat(2_000_000))])).refused(400, &["too long"]);
    chat(vec![message("a"); 4097].into()).refused(400, &["4096"]);
    let deep = format!(r#"{{"model": "tiny", "messages": {}"#, "[".repeat(1 << 20));
    daemon.send(reqwest::Method::POST, "/v1/chat/completions", deep).refused(400, &[]);
    assert_eq!((daemon.chat("tiny").said(), &daemon.status("tiny")["replica"]), ("HI!".into(), &replica));
}

#[test]
fn a_checkpoint_s_file_names_and_a_job_s_name_cannot_leave_their_folders() {
    let mut files = Tiny { shards: 2, ..Tiny::llama() }.files();
    let (shard, weights) = files.iter().find(|(name, _)| name.ends_with(".safetensors")).unwrap();
    let (shard, weights, index) = (shard.clone(), weights.clone(), "model.safetensors.index.json");
    let (hub, listed) = (Hub::with(&Tiny::llama()), String::from_utf8(files[index].clone()).unwrap());
    let home = Home::using(&hub);
    home.write("outside.safetensors", &weights);
    let absolute = home.path("outside.safetensors").display().to_string();
    for name in ["../outside.safetensors", "a/../../../../../../escaped.safetensors", &absolute] {
        files.extend([(index.into(), listed.replace(&shard, name).into()), (name.into(), weights.clone())]);
        hub.push("acme/tiny", "main", files.clone());
        files.remove(name);
        files.iter().for_each(|(name, bytes)| home.write(&format!("model/{name}"), bytes));
        for model in ["acme/tiny", "../model"] {
            home.write("jobs/tiny.yaml", format!("model: {model}"));
            home.build().fails(1, &[name]);
        }
    }
    for spec in [
        "name: ../up\nmodel: a/b",
        "name: ..\nmodel: a/b",
        "model: {hub: a/b, revision: ../../up}",
        "model: {hub: a/b, file: ../up.gguf}",
    ] {
        home.write("jobs/tiny.yaml", spec);
        home.build().fails(1, &["tiny.yaml:1"]);
    }
    let mut all = walkdir::WalkDir::new(home.path("")).into_iter().flatten();
    assert!(all.all(|file| !["up", "escaped.safetensors"].contains(&file.file_name().to_str().unwrap())));
}

#[test]
#[ignore = "slow"]
fn an_endless_reply_is_held_only_up_to_a_limit() {
    let home = Home::with_parrot("target: {sequence_length: 256}\nserve: {attention_sinks: 4}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let endless = Web::patient(&daemon.url).complete("a", json!({ "ignore_eos": true }));
    endless.refused(400, &["262144 tokens", "ask for a stream"]);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
}
