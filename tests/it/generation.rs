//! Every way to generate, against `transformers`.

use std::thread;

use crate::support::*;

const FLOAT: &str = "quantization: float32\n";

fn numbers(values: &Value) -> Vec<f64> {
    list(values).iter().filter_map(Value::as_f64).collect()
}

fn is_near(ours: &[f64], theirs: &Value, tolerance: f64) -> bool {
    ours.len() == list(theirs).len()
        && ours.iter().zip(numbers(theirs)).all(|(a, b)| (a - b).abs() < tolerance)
}

/// Each choice's log-probabilities.
fn ask(web: &Web, case: &Case, model: &str, fields: &Value) -> Vec<Vec<f64>> {
    let mut body =
        json!({ "model": model, "prompt": case.expected["prompt"], "logprobs": 0, "ignore_eos": true });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let reply = web.post("/v1/completions", body).ok();
    list(&reply["choices"]).iter().map(|choice| numbers(&choice["logprobs"]["token_logprobs"])).collect()
}

/// ggml takes GELU from a table of float16.
fn assert_replies(web: &Web, case: &Case, model: &str, expected: &Value) {
    let found = ask(web, case, model, &expected["fields"]);
    let is_right = found.len() == list(&expected["choices"]).len()
        && found.iter().zip(list(&expected["choices"])).all(|(ours, theirs)| is_near(ours, theirs, 0.01));
    assert!(is_right, "{found:?} is not {expected}");
}

#[test]
fn greedy_and_beam_replies_equal_those_of_transformers_alone_and_together() {
    Case::each("generation", FLOAT, |case| {
        let daemon = case.home.daemon();
        daemon.ready("tiny");
        let (web, all) = (&*daemon, list(&case.expected["replies"]));
        all.iter().for_each(|expected| assert_replies(web, case, "tiny", expected));
        thread::scope(|scope| {
            all.iter().for_each(|expected| _ = scope.spawn(|| assert_replies(web, case, "tiny", expected)))
        });
        let echo = ask(web, case, "tiny", &json!({ "echo": true, "max_tokens": 0, "n": 2 }));
        assert!(
            echo.len() == 2 && echo.iter().all(|ours| is_near(ours, &case.expected["echo"], 0.01)),
            "{echo:?}"
        );
    });
}

#[test]
fn replies_are_the_same_without_the_kv_cache_and_with_a_draft() {
    for serve in ["{use_cache: false}", "{draft: {path: ../model}, lookup: false}"] {
        let case = Case::new("generation/llama3", &format!("{FLOAT}serve: {serve}"));
        let daemon = case.home.daemon();
        daemon.ready("tiny");
        list(&case.expected["replies"])
            .iter()
            .for_each(|expected| assert_replies(&daemon, &case, "tiny", expected));
    }
}

#[test]
fn flash_attention_can_be_switched_for_each_kind_of_attention() {
    for (family, switch) in
        ["gpt2", "llama3", "bloom"].into_iter().flat_map(|family| [(family, true), (family, false)])
    {
        let more = format!(
            "quantization: {{weights: float32, kv_cache: float16}}\nserve: {{flash_attention: {switch}}}"
        );
        let case = Case::new(&format!("generation/{family}"), &more);
        let daemon = case.home.daemon();
        daemon.ready("tiny");
        assert_eq!(daemon.get("/api/v1/jobs/tiny/report").ok()["load"]["flash_attention"], switch);
        let echo = ask(&daemon, &case, "tiny", &json!({ "echo": true, "max_tokens": 0 }));
        assert!(is_near(&echo[0], &case.expected["echo"], 0.02), "{family} {switch}: {echo:?}");
    }
}

#[test]
fn sampling_has_the_distribution_of_transformers() {
    const DRAWS: usize = 500;
    let case = Case::new("generation/llama3", FLOAT);
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    for expected in list(&case.expected["draws"]) {
        let mut fields = expected["fields"].clone();
        let draws = (0..DRAWS).map(|seed| {
            fields["seed"] = seed.into();
            ask(&daemon, &case, "tiny", &fields).remove(0)
        });
        let (draws, mut known): (Vec<_>, _) = (draws.collect(), 0);
        for outcome in list(&expected["shares"]) {
            let (count, share) = (
                draws.iter().filter(|draw| is_near(draw, &outcome[0], 1e-4)).count(),
                outcome[1].as_f64().unwrap(),
            );
            let deviation = (DRAWS as f64 * share * (1.0 - share)).sqrt();
            assert!(
                (count as f64 - DRAWS as f64 * share).abs() < 1.0 + 4.0 * deviation,
                "{count} of {outcome} with {fields}"
            );
            known += count;
        }
        assert!(known + 1 >= DRAWS, "{known} with {fields}");
    }
}

#[test]
fn attention_sinks_let_a_reply_outgrow_the_context() {
    let case = Case::new(
        "endless/llama3",
        &format!("{FLOAT}target: {{sequence_length: 32}}\nserve: {{attention_sinks: 4}}"),
    );
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    let found = ask(&daemon, &case, "tiny", &json!({ "max_tokens": 80 }));
    assert!(is_near(&found[0], &case.expected["reply"], 1e-3), "{found:?}");
    assert_eq!(ask(&daemon, &case, "tiny", &json!({ "max_tokens": 1500 }))[0].len(), 1500);
    daemon
        .post("/v1/completions", json!({ "model": "tiny", "prompt": vec![7; 600] }))
        .refused(400, &["600", "512"]);
}

#[test]
fn the_widest_batch_and_the_fullest_prompt_are_served() {
    for (target, length) in
        [("{batch_size: 100, sequence_length: 512}", 512), ("{batch_size: 1, sequence_length: 256}", 256)]
    {
        let case = Case::new("generation/llama3", &format!("{FLOAT}target: {target}"));
        let daemon = case.home.daemon();
        daemon.ready("tiny");
        let body = json!({ "model": "tiny", "prompt": vec![7; length], "echo": true, "max_tokens": 0, "logprobs": 1 });
        let reply = daemon.post("/v1/completions", body).ok();
        assert_eq!(list(&reply["choices"][0]["logprobs"]["token_logprobs"]).len(), length);
    }
}

const ADAPTED: &str = "serve: {adapters: {sql: {path: ../adapter}}}";

#[test]
fn an_unmerged_adapter_replies_as_in_peft_and_shares_nothing_with_its_base() {
    for family in ["llama3", "gemma3", "phi3", "gpt2", "bloom"] {
        let case = &Case::new(&format!("generation/{family}"), &format!("{FLOAT}{ADAPTED}"));
        let daemon = case.home.daemon();
        daemon.ready("tiny");
        let (web, plain, adapted) = (&*daemon, &case.expected["replies"][0], &case.expected["adapted"][0]);
        let all = [("tiny", plain), ("tiny:sql", adapted), ("sql", adapted), ("tiny", plain)];
        all.iter().for_each(|(model, expected)| assert_replies(web, case, model, expected));
        thread::scope(|scope| {
            all.iter()
                .for_each(|(model, expected)| _ = scope.spawn(|| assert_replies(web, case, model, expected)))
        });
        assert_eq!(check(&daemon.get("/api/v1/jobs/tiny/report").ok(), "adapter")["passed"], true);
    }
}

#[test]
fn adapters_come_and_go_without_a_compile_and_travel_with_a_folder() {
    let case = Case::new("generation/llama3", FLOAT);
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    case.spec(&format!(
        "{FLOAT}serve: {{adapters: {{sql: {{path: ../adapter}}}}, draft: {{path: ../model}}}}"
    ));
    daemon.ready("tiny");
    let steps = daemon.steps("tiny");
    assert!(
        steps.ends_with(&["adapters".into(), "draft".into()]) && !steps.contains(&"compile".into()),
        "{steps:?}"
    );
    assert_has(daemon.get("/v1/models").ok(), &["\"tiny:sql\""]);
    assert_eq!(
        daemon.cli(&["gc", "--older-than", "0s", "--json"]).json()["removed"]
            .to_string()
            .matches("engine")
            .count(),
        0
    );

    // A job's name is its own, even while it is not served.
    case.home.write("jobs/sql.yaml", format!("model: {{path: ../model}}\n{FLOAT}serve: false"));
    daemon.ready("sql");
    daemon.chat("sql").refused(404, &["is not served"]);

    case.home.build().ok();
    let alone = Daemon::start(&case.home, &["serve", "out"]);
    assert_replies(&alone, &case, "tiny:sql", &case.expected["adapted"][0]);
    assert_replies(&alone, &case, "tiny", &case.expected["replies"][0]);

    case.spec(FLOAT);
    daemon.ready("tiny");
    daemon.chat("tiny:sql").refused(404, &["no model"]);
    case.home.build().ok();
    assert!(!case.home.path("out/attached").exists());
}

#[test]
fn an_adapter_fits_an_engine_whose_scales_were_folded_and_is_gated() {
    let smoothed = "quantization: {weights: int8, method: smoothquant, calibration: {tokens: 512}}\n";
    let case = Case::new("generation/llama3", &format!("{smoothed}{ADAPTED}"));
    let report = case.home.build().json();
    assert!(
        check(&report, "adapter")["value"].as_f64() < report["kl_mean"].as_f64().map(|kl| 3.0 * kl),
        "{report}"
    );

    case.edit_tensors("adapter/adapter_model.safetensors", |all| {
        all.values_mut().next().unwrap().2[..4].fill(0xff)
    });
    case.home.build().fails(1, &["adapter: with `sql`", "NaN"]);
}

#[test]
fn what_cannot_be_served_is_refused_by_the_plan() {
    for (name, more, words) in [
        (
            "adapters/lora-dora",
            "model: {lora: []}\nserve: {adapters: {a: {path: ../adapter}}}",
            "cannot stay unmerged",
        ),
        (
            "adapters/lora-saved-head",
            "model: {lora: []}\nserve: {adapters: {a: {path: ../adapter}}}",
            "`model.lora`",
        ),
        (
            "generation/llama3",
            "serve: {adapters: {a: {path: ../model}}}",
            "`serve.adapters.a`: this is no adapter",
        ),
        (
            "generation/llama3",
            "serve: {adapters: {'a:b': {path: ../adapter}}}",
            "cannot be an adapter's name",
        ),
        (
            "generation/llama3",
            "quantization: float32\nserve: {flash_attention: On}",
            "cannot be true with the float32",
        ),
        ("generation/llama3", "serve: {flash_attention: maybe}", "true, false, auto"),
        ("generation/llama3", "serve: {use_cache: false, attention_sinks: 4}", "needs the KV cache"),
        ("generation/llama3", "serve: {prefix_cache: lots}", "must be a size"),
        ("generation/llama3", "serve: {attention_sinks: 300}", "more than half"),
        (
            "generation/llama3",
            "serve: {attention_sinks: 4}\nquantization: {kv_cache: int8}",
            "a quantized KV cache",
        ),
        (
            "adapters/prompt-llama3",
            "serve: {adapters: {a: {path: ../adapter}}}",
            "would not apply to the soft prompt",
        ),
        ("adapters/prompt-gemma3", "serve: {lookup: true}", "`serve.lookup` has no effect with"),
        ("adapters/prompt-gemma2", "serve: {prefix_cache: 1MiB}", "`serve.prefix_cache` has no effect with"),
        ("adapters/prompt-gemma2", "serve: {defaults: {num_beams: 5}}", "a slot for each, and has 4"),
        (
            "generation/llama3",
            "target: {batch_size: 1}\nserve: {defaults: {num_beams: 4, max_new_tokens: 128}}",
            "cannot hold 4 replies of 128 tokens",
        ),
        ("generation/gpt2", "serve: {attention_sinks: 4}", "needs rotary positions"),
        ("generation/gemma3", "serve: {attention_sinks: 4}", "no sliding window"),
        (
            "generation/llama3",
            "serve: {defaults: {logit_bias: {9999: 1}}}",
            "`serve.defaults.logit_bias` must be",
        ),
    ] {
        Case::new(name, more).assert_plan_fails(&[words]);
    }
    let case = Case::new("generation/llama3", "serve: {attention_sinks: 4}");
    let yarn = json!({ "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128 });
    case.edit_json("model/config.json", json!({ "rope_parameters": yarn }));
    case.assert_plan_fails(&["YaRN"]);
    let other = cases_folder().join("generation/phi3/model");
    Case::new("generation/llama3", &format!("serve: {{draft: {{path: {}}}}}", other.display()))
        .assert_plan_fails(&["vocabulary"]);
}
