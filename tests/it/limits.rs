//! Input past the limits of docs/limits.md is refused, under a cap on memory and time, and leaves no folder.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::hub::Hub;
use crate::support::repo::Repo;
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
fn too_many_cases_or_folders_are_refused() {
    let home = Home::with_parrot("validate: {eval: {file: cases.jsonl}}");
    home.write("jobs/cases.jsonl", "{\"chat\": \"Hi\", \"expected\": \"HI!\"}\n".repeat(10_001));
    home.run_capped(&["plan", "jobs"]).fails(1, &["limit of 10000 cases"]);
    home.write(&format!("deep/{}tiny.yaml", "a/".repeat(17)), "model: a/b");
    home.run_capped(&["plan", "deep"]).fails(1, &["deeper than the limit of 16"]);
}

#[test]
#[ignore = "slow"]
fn a_folder_or_a_commit_of_too_many_files_is_refused() {
    let home = Home::new();
    let repo = Repo::new(&home);
    (0..100_001).for_each(|n| _ = repo.write(&format!("{}/{n}", n % 100), ""));
    home.run_capped(&["plan", "work"]).fails(1, &["limit of 100000 files"]);
    repo.push();
    let daemon = repo.daemon(&[]);
    cap(daemon.id());
    until(|| daemon.log(), |log| log.contains("the commit has more than the limit of 100000 files"));
}

/// The reply's first line. The server may close before it has read all.
fn answer_to(daemon: &Daemon, request: &str) -> String {
    let mut stream = TcpStream::connect(daemon.url.trim_start_matches("http://")).unwrap();
    let (_, mut start) = (stream.write_all(request.as_bytes()), [0; 12]);
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start).into()
}

#[test]
fn headers_or_a_webhook_past_a_limit_are_refused() {
    let home = Home::new().hooked();
    let daemon = home.daemon();
    cap(daemon.id());
    for (headers, status) in [
        (format!("a: {}\r\n", "a".repeat(60 << 10)), "200"),
        (format!("a: {}\r\n", "a".repeat(1 << 20)), "431"),
        ("a: a\r\n".repeat(99), "200"),
        ("a: a\r\n".repeat(100), "431"),
    ] {
        let request = format!("GET /v1/models HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n");
        assert_eq!(answer_to(&daemon, &request), format!("HTTP/1.1 {status}"));
    }
    let signed = daemon.with("x-hub-signature-256", &format!("sha256={}", "0".repeat(64)));
    signed.send(reqwest::Method::POST, "/hooks/github", vec![b' '; (25 << 20) + 1]).refused(413, &["25 MiB"]);
    daemon.github_push("1").ok();
}

#[test]
#[ignore = "slow"]
fn a_body_that_never_ends_is_given_up() {
    let home = Home::new();
    let head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json";
    assert_eq!(answer_to(&home.daemon(), &format!("{head}\r\ncontent-length: 9\r\n\r\n{{")), "HTTP/1.1 408");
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
        "{% set n = namespace() %}{% set m = namespace() %}{% set n.a = n %}{% set m.a = m %}{{ n == m }}",
        "{% set n = namespace(a=[]) %}{% for _ in range(99999) %}{% set n.a = [[[[[[[[n.a]]]]]]]] %}{% endfor %}",
        "{% set n = namespace(a=[], b=[]) %}{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}\
         {% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}",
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
    cap(&replica);
    cap(daemon.id());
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
    let chat_with = |field: &str, value: Value| {
        daemon.post(
            "/v1/chat/completions",
            json!({ "model": "tiny", "messages": [message("a")], field: value }),
        )
    };
    let tools = (0..513).map(|n| json!({ "type": "function", "function": { "name": format!("f{n}") } }));
    chat_with("tools", tools.collect()).refused(400, &["at most 512 tools"]);
    let schema = json!({ "name": "a", "schema": { "const": "a".repeat(1_100_000) } });
    chat_with("response_format", json!({ "type": "json_schema", "json_schema": schema }))
        .refused(400, &["limit of 1 MiB"]);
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
    let home =
        Home::with_parrot("target: {batch_size: 1, sequence_length: 256}\nserve: {attention_sinks: 4}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let endless = Web::patient(&daemon.url).complete("a", json!({ "ignore_eos": true }));
    endless.refused(400, &["262144 tokens", "ask for a stream"]);
    // The only slot comes free once the stream that nobody reads has been ended.
    let _unread = Web::patient(&daemon.url).stream_completion("a", json!({ "ignore_eos": true }));
    assert_eq!(Web::patient(&daemon.url).chat("tiny").said(), "HI!");
}
