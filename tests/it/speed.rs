//! What makes serving quick must not change a reply: guesses, the prefix cache, replicas, and many clients at once.

use std::thread;

use rustix::process::Signal;

use crate::support::*;

/// Without a tuning, every machine takes the same steps.
const UNTUNED: &str = "validate: {skip: [speed]}\n";

fn roomy() -> Tiny {
    let mut model = Tiny::granite();
    model.config["max_position_embeddings"] = 512.into();
    model
}

fn guessed(reply: &Value) -> (u64, u64) {
    let count = |key: &str| reply["usage"]["completion_tokens_details"][key].as_u64().unwrap_or(0);
    (count("accepted_prediction_tokens"), count("rejected_prediction_tokens"))
}

#[test]
fn guesses_keep_the_distribution_and_stop_when_they_fail() {
    let home = Home::with(&parrot::gambler(4096), &format!("{UNTUNED}serve: {{lookup: false}}"));
    parrot::gambler(32).save(home.path("small"));
    home.spec("lookup.yaml", UNTUNED);
    home.spec("draft.yaml", &format!("{UNTUNED}serve: {{lookup: false, draft: {{path: ../small}}}}"));
    let daemon = home.daemon();
    let ask = |model: &str, prompt: &str, temperature: f32| {
        daemon.ready(model);
        let body = json!({ "model": model, "prompt": prompt, "temperature": temperature, "seed": 1, "max_tokens": 2000, "ignore_eos": true });
        daemon.post("/v1/completions", body).ok()
    };
    let plain = ask("tiny", "7", 1.0);
    assert_eq!(guessed(&plain), (0, 0));
    for model in ["lookup", "draft"] {
        let reply = ask(model, "7", 1.0);
        assert!(guessed(&reply).0 > 200 && guessed(&reply).1 > 50, "{model}: {}", reply["usage"]);
        assert_eq!(reply["choices"], plain["choices"]);
        for (letter, odds) in parrot::ODDS {
            let count = text(&reply["choices"][0]["text"]).matches(letter).count() as f32;
            assert!(
                (count - 1000.0 * odds).abs() < 3.5 * (1000.0 * odds * (1.0 - odds)).sqrt(),
                "{letter} {count}"
            );
        }
        assert!(guessed(&ask(model, "z", 0.0)).0 > 1600);
        let noise = guessed(&ask(model, "z", 100.0));
        assert!(noise.0 + noise.1 < 60, "{model}: {noise:?}");
    }
}

#[test]
fn the_prefix_cache_spares_work_and_keeps_to_its_room() {
    let home = Home::with(&roomy(), "quantization: float32");
    home.spec("off.yaml", "quantization: float32\nserve: {prefix_cache: 0}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    daemon.ready("off");
    let ids = |seed: u32, count: u32| {
        (0..count).map(|index| (index * index * seed + seed) % 251).collect::<Vec<_>>()
    };
    let cached = |prompt: Vec<u32>| {
        let [ours, theirs] = ["tiny", "off"].map(|model| {
            let body = json!({ "model": model, "prompt": prompt, "max_tokens": 8, "ignore_eos": true, "logprobs": 0 });
            daemon.post("/v1/completions", body).ok()
        });
        let scores = |reply: &Value| list(&reply["choices"][0]["logprobs"]["token_logprobs"]).to_vec();
        let mut pairs = scores(&ours).into_iter().zip(scores(&theirs));
        assert!(
            pairs.all(|(a, b)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-4),
            "{ours} {theirs}"
        );
        assert!(theirs["usage"]["prompt_tokens_details"].is_null());
        ours["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0)
    };
    assert_eq!(cached(ids(3, 300)), 0);
    assert_eq!(cached(ids(3, 300)), 300);
    assert_eq!(cached(ids(3, 400)), 256);
    assert_eq!(cached(ids(3, 256)), 255);
    assert_eq!(cached([ids(3, 150), ids(5, 100)].concat()), 128);
    (10..40).for_each(|seed| _ = cached(ids(seed, 400)));
    assert_eq!([cached(ids(39, 400)), cached(ids(3, 300))], [400, 0]);
}

fn resident_kilobytes(process: u64) -> u64 {
    let output = std::process::Command::new("ps").args(["-o", "rss=", "-p", &process.to_string()]).output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim().parse().unwrap()
}

#[test]
fn two_hundred_clients_of_which_half_leave_get_their_own_replies() {
    let home = Home::with(&roomy(), "quantization: float32\ntarget: {batch_size: 8}");
    let daemon = home.daemon();
    let (replica, web) = (daemon.ready("tiny")["replica"].as_u64().unwrap(), &*daemon);
    let prompt = |client: usize| format!("{}{client}", "The quick brown fox. ".repeat(client % 12));
    let fields = |client: usize| json!({ "max_tokens": 20 + client % 40, "ignore_eos": true, "num_beams": 1 + usize::from(client.is_multiple_of(14)) });
    let alone: Vec<String> =
        (0..200).map(|client| web.complete(&prompt(client), fields(client)).said()).collect();
    let round = |seed: usize| {
        thread::scope(|scope| {
            for (client, expected) in alone.iter().enumerate() {
                scope.spawn(move || {
                    let stream = web.stream_completion(&prompt(client), fields(client));
                    if (client + seed).is_multiple_of(2) {
                        return assert_eq!(stream.rest().0, *expected);
                    }
                    let chunks = stream.take((client * 7919 + seed * 104_729) % 23);
                    assert!(
                        expected.starts_with(
                            &chunks
                                .map(|chunk| text(&chunk["choices"][0]["text"]).to_owned())
                                .collect::<String>()
                        )
                    );
                });
            }
        });
        resident_kilobytes(replica)
    };
    let memory: Vec<u64> = (0..6).map(round).collect();
    assert!(memory[5] < memory[2] + memory[2] / 10, "{memory:?}");
    // This takes every slot.
    web.complete("a", json!({ "num_beams": 16, "max_tokens": 4 })).ok();
}

#[test]
fn a_full_queue_answers_429() {
    let mut model = parrot::new();
    model.config["max_position_embeddings"] = (1 << 20).into();
    let home =
        Home::with(&model, "target: {batch_size: 1, sequence_length: 1048576}\nserve: {lookup: false}");
    let daemon = home.daemon();
    cap(&daemon.ready("tiny")["replica"]);
    let streams: Vec<_> = (0..257).map(|_| daemon.stream_completion("z", json!({}))).collect();
    assert_eq!(daemon.chat("tiny").refused(429, &["256 requests"]).headers["retry-after"], "1");
    drop(streams);
    until(|| daemon.chat("tiny").status, |status| *status == 200);
}

#[test]
fn replicas_share_the_load_and_a_killed_one_fails_only_its_own_requests() {
    let home =
        Home::with_parrot("parallelism: {data: 2}\ntarget: {sequence_length: 65536}\nserve: {lookup: false}");
    let daemon = home.daemon();
    let before = daemon.ready("tiny")["replicas"].take();
    assert_eq!(list(&before).len(), 2);
    for letter in ["a", "b", "c", "d", "e", "f"] {
        let ask = |end: &str| daemon.complete(&(letter.repeat(640) + end), json!({})).ok()["usage"].take();
        ask("1");
        assert!(ask("2")["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(640));
    }

    let streams = [(); 4].map(|()| daemon.stream_completion("z", json!({ "max_tokens": 3000 })));
    list(&before).iter().for_each(|process| signal(process.as_u64().unwrap(), Signal::STOP));
    signal(before[0].as_u64().unwrap(), Signal::KILL);
    signal(before[1].as_u64().unwrap(), Signal::CONT);
    (0..10).for_each(|_| assert_eq!(daemon.chat("tiny").said(), "HI!"));
    assert!([1, 3].contains(&streams.map(|stream| usize::from(stream.ends_whole())).iter().sum::<usize>()));
    let after =
        daemon.sees("tiny", |job| list(&job["replicas"]).len() == 2 && job["replicas"][0] != before[0]);
    assert_eq!((&after["replicas"][1], &after["phase"]), (&before[1], &json!("ready")));
}

#[test]
fn the_tuning_is_measured_once_and_shown() {
    let home = Home::with_parrot("");
    let tuning = home.build().json()["tuning"].take();
    assert_eq!(list(&tuning["step_costs"]).len(), 8);
    home.spec("tiny.yaml", "validate: {tokens: 64}");
    let again = home.build().json();
    assert!(again["tuning"] == tuning && !again["steps"].to_string().contains("tune"), "{again}");
    assert_has(home.run(&["build", "jobs/tiny.yaml", "--out", "out"]).ok(), &["threads, micro-batch"]);
}

#[test]
fn a_model_with_a_window_or_a_soft_prompt_is_tuned() {
    for name in ["generation/gemma3", "adapters/prompt-gemma2", "adapters/prompt-gpt2"] {
        // Ranks are tuned as GPUs are.
        for spec in ["", "parallelism: {pipeline: 2}"] {
            let report = Case::new(name, spec).home.build().json();
            assert_eq!(list(&report["tuning"]["step_costs"]).len(), 8, "{name} {spec}");
        }
    }
}

#[test]
fn a_model_with_too_few_positions_is_not_tuned() {
    let case = Case::new("families/gpt2", "");
    case.edit_json("model/config.json", json!({ "n_positions": 10 }));
    case.edit_tensors("model/model.safetensors", |tensors| {
        let (_, shape, bytes) = tensors.get_mut("transformer.wpe.weight").unwrap();
        shape[0] = 10;
        bytes.truncate(10 * 64 * 4);
    });
    assert_has(case.home.build().err, &["too few positions to be tuned"]);
}
