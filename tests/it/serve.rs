//! The OpenAI routes, batching, and the change from one release to the next.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use reqwest::Method;

use crate::support::*;

#[test]
fn the_openai_client_works_unchanged() {
    let home = Home::with_parrot("serve: {aliases: [acme/tiny]}").set("ENGINERY_API_KEY", "sesame");
    let daemon = home.daemon();
    daemon.ready("tiny");
    python("openai_client.py", &[&daemon.url, "sesame"]);
}

#[test]
fn sampling_follows_the_requests_settings() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let draws = |mut fields: Value| -> String {
        fields["max_tokens"] = 1.into();
        let draw = |seed: u32| {
            fields["seed"] = seed.into();
            daemon.complete("7", fields.clone()).said()
        };
        (0..200).map(draw).collect()
    };
    let kinds = |fields| String::from_iter(draws(fields).chars().collect::<BTreeSet<_>>());
    assert_eq!(kinds(json!({ "temperature": 0 })), "A");
    assert_eq!(kinds(json!({ "top_k": 3 })), "ABC");
    assert_eq!(kinds(json!({ "top_p": 0.7 })), "AB");

    let all = draws(json!({ "temperature": 1 }));
    assert_eq!(all, draws(json!({ "temperature": 1 })));
    for (letter, odds) in parrot::ODDS {
        let deviation = (200.0 * odds * (1.0 - odds)).sqrt();
        assert!((all.matches(letter).count() as f32 - 200.0 * odds).abs() < 3.0 * deviation, "{all}");
    }
}

#[test]
fn a_request_wins_over_the_spec_and_the_spec_over_the_checkpoint() {
    let mut model = parrot::new();
    model.edit("generation_config.json", |config| config["max_new_tokens"] = 2.into());
    let home = Home::with(&model, "");
    home.spec("own.yaml", "serve: {defaults: {max_new_tokens: 5, stop: [N], stop_token_ids: [33]}}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    daemon.ready("own");
    assert_eq!(daemon.complete("z", json!({})).said(), "ab");
    let own = |prompt: &str, max_tokens: Value| {
        daemon
            .post("/v1/completions", json!({ "model": "own", "prompt": prompt, "max_tokens": max_tokens }))
            .said()
    };
    assert_eq!([own("z", Value::Null), own("z", json!(7)), own("1", Value::Null)], ["abcde", "abcdefg", "E"]);
    assert_eq!(daemon.chat("own").said(), "HI");
}

#[test]
fn requests_join_and_leave_a_running_batch() {
    let mut model = parrot::new();
    model.config["max_position_embeddings"] = (1 << 19).into();
    let home = Home::with(&model, "target: {batch_size: 3, sequence_length: 524288}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    // Neither of these ends while the test runs.
    let mut streams = ["z", "m"].map(|prompt| daemon.stream_completion(prompt, json!({})));
    let mut read = || {
        streams.each_mut().map(|stream| {
            String::from_iter(stream.take(3).map(|chunk| text(&chunk["choices"][0]["text"]).to_owned()))
        })
    };
    assert_eq!(read(), ["abc", "nop"]);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    assert_eq!(daemon.complete(&"1".repeat(1500), json!({})).said(), "END.");
    assert_eq!(read(), ["def", "qrs"]);
}

#[test]
fn a_reply_does_not_depend_on_its_neighbours_in_the_batch() {
    let home = Home::with(&Tiny::granite(), "quantization: float32\ntarget: {batch_size: 3}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let ask = |index: usize| {
        let fields =
            json!({ "max_tokens": 70 - 5 * index, "ignore_eos": true, "temperature": 0.1, "seed": index });
        daemon.complete(&"The quick brown fox jumps over the lazy dog"[..3 + 3 * index], fields).said()
    };
    let alone: Vec<String> = (0..12).map(ask).collect();
    let together: Vec<String> = thread::scope(|scope| {
        let threads: Vec<_> = (0..12).map(|index| scope.spawn(move || ask(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(together, alone);
}

#[test]
fn a_new_release_takes_over_without_a_failed_request() {
    let home = Home::with_parrot("target: {sequence_length: 65536}");
    let daemon = home.daemon();
    let old = daemon.ready("tiny");
    let mut long = daemon.stream_completion("z", json!({}));
    let switched = AtomicBool::new(false);
    let client = || {
        let mut engines = vec![old["release"].clone()];
        while !switched.load(Ordering::Relaxed) || engines.len() == 1 {
            let reply = daemon.chat("tiny").ok();
            assert_eq!(reply["choices"][0]["message"]["content"], "HI!");
            engines.push(reply["system_fingerprint"].clone());
            engines.dedup();
        }
        engines
    };
    thread::scope(|scope| {
        let clients = [(); 3].map(|()| scope.spawn(client));
        home.spec("tiny.yaml", "quantization: float16\nvalidate: {tokens: 16}");
        let new = daemon.ready("tiny")["release"].take();
        switched.store(true, Ordering::Relaxed);
        clients
            .into_iter()
            .for_each(|client| assert_eq!(client.join().unwrap(), [old["release"].clone(), new.clone()]));
    });

    // The old replica lives for as long as its last reply.
    let replica = old["replica"].as_u64().unwrap();
    assert!(is_alive(replica));
    assert_eq!(long.next().unwrap()["system_fingerprint"], old["release"]);
    drop(long);
    until(|| is_alive(replica), |alive| !alive);
}

#[test]
fn health_readiness_and_the_list_of_models_follow_the_jobs() {
    let home = Home::new();
    home.spec("tiny.yaml", "serve: {aliases: [default]}");
    let daemon = home.daemon();
    daemon.wait("tiny").fails(1, &["`model.path`"]);
    daemon.get("/healthz").ok();
    daemon.get("/readyz").refused(503, &[]);

    parrot::new().save(home.path("model"));
    daemon.ready("tiny");
    daemon.get("/readyz").ok();
    let models = || {
        list(&daemon.get("/v1/models").ok()["data"])
            .iter()
            .map(|model| model["id"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(models(), ["default", "tiny"]);
    daemon.chat("tyni").refused(404, &["did you mean `tiny`?"]);

    home.spec("tiny.yaml", "serve: false");
    assert_eq!(daemon.ready("tiny")["phase"], "built");
    assert_eq!(models(), [""; 0]);
    daemon.chat("tiny").refused(404, &["serve: false"]);
    until(|| daemon.children(), Vec::is_empty);
}

#[test]
fn a_field_takes_effect_or_is_refused() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    for (field, value) in [
        ("n", json!(129)),
        ("best_of", json!(2)),
        ("logprobs", json!(21)),
        ("top_logprobs", json!(2)),
        ("frequency_penalty", json!(2.5)),
        ("logit_bias", json!({ "9999": 1 })),
        ("max_length", json!(2)),
        ("num_beams", json!(0)),
        ("early_stopping", json!("soon")),
        ("tools", json!([{ "type": "function" }])),
        ("temperature", json!(-1)),
        ("temperature", json!("hot")),
        ("top_p", json!(1.5)),
        ("top_k", json!(-2)),
        ("max_tokens", json!(0)),
        ("stop", json!([""])),
        ("stop_token_ids", json!([9999])),
    ] {
        assert_eq!(
            daemon.complete("1", json!({ field: value })).refused(400, &[]).body["error"]["param"],
            field
        );
    }
    assert_eq!(
        daemon
            .complete("1", json!({ "n": 1, "frequency_penalty": 0.0, "tool_choice": "auto", "stop": null }))
            .said(),
        "END."
    );

    let picture =
        json!([{ "role": "user", "content": [{ "type": "image_url", "image_url": { "url": "a.png" } }] }]);
    for messages in [json!([]), json!("Hi"), json!([{ "role": "wizard", "content": "Hi" }]), picture] {
        daemon
            .post("/v1/chat/completions", json!({ "model": "tiny", "messages": messages }))
            .refused(400, &["messages"]);
    }
    for body in ["".into(), "{".into(), "[]".into(), "[".repeat(100_000)] {
        daemon.send(Method::POST, "/v1/completions", body).refused(400, &["JSON"]);
    }
    daemon.send(Method::POST, "/v1/completions", vec![b' '; (4 << 20) + 1]).refused(413, &["4 MiB"]);
    daemon.get("/v1/images").refused(404, &["no route"]);
    daemon.get("/v1/completions").refused(405, &["does not take GET"]);
}

#[test]
fn tools_and_their_calls_reach_the_template_of_a_chat_that_is_tokenized() {
    let mut model = parrot::new();
    let for_tools = "{# <tool_call> #}{{ tools[0].function.name }}\
        {% for m in messages %}|{{ m.role }}{{ m.tool_call_id }}{{ m.content }}\
        {% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments.city }}{% endfor %}{% endfor %}";
    let listed = json!([{ "name": "default", "template": tokenizer::TEMPLATE }, { "name": "tool_use", "template": for_tools }]);
    model.edit("tokenizer_config.json", |config| config["chat_template"] = listed);
    let home = Home::with(&model, "validate: {skip: [generation]}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let call = json!({ "id": "7", "type": "function", "function": { "name": "rain", "arguments": "{\"city\": \"Oslo\"}" } });
    let messages = json!([
        { "role": "assistant", "content": null, "tool_calls": [call] }, { "role": "tool", "content": "no", "tool_call_id": "7" },
    ]);
    let mut request =
        json!({ "model": "tiny", "messages": messages, "tools": [{ "function": { "name": "rain" } }] });
    assert_eq!(
        daemon.post("/tokenize", request.clone()).ok()["tokens"],
        json!(b"rain|assistantrainOslo|tool7no")
    );
    // A model may have left them so.
    request["messages"][0]["tool_calls"][0]["function"]["arguments"] = "{".into();
    assert_eq!(daemon.post("/tokenize", request).ok()["tokens"], json!(b"rain|assistantrain|tool7no"));
}
