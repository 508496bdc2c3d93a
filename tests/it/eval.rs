//! `validate.eval`: the user's cases, on the candidate and on the current release.

use crate::support::*;

const CASES: &str = r#"{"id": "greeting", "chat": "Hi", "expected": "HI!"}
{"prompt": "1", "expected": "END"}

{"id": 7, "messages": [{"role": "user", "content": "Hi"}], "expected": "JO~"}
{"id": "again", "chat": "Hello", "expected": "HI"}
"#;

fn home(cases: &str, keys: &str) -> Home {
    let home = Home::with_parrot(&format!("validate: {{eval: {{file: cases.jsonl, {keys}}}}}"));
    home.write("jobs/cases.jsonl", cases);
    home
}

fn eval(daemon: &Daemon) -> Value {
    daemon.get("/api/v1/jobs/tiny/report?latest=true").ok()["eval"].take()
}

#[test]
fn a_fine_tune_that_is_worse_than_the_release_is_refused_with_the_cases_that_flipped() {
    let home = home(CASES, "");
    let daemon = home.daemon();
    let first = daemon.ready("tiny");
    assert_eq!((&eval(&daemon)["score"], &eval(&daemon)["baseline"]), (&json!(0.75), &Value::Null));

    parrot::saying("JO~").save(home.path("model"));
    daemon.wait("tiny").fails(
        1,
        &["eval: the share of right replies on 4 cases is 0.5", "worse: greeting, again", "max_regression"],
    );
    let found = eval(&daemon);
    assert_eq!(
        [&found["baseline"], &found["baseline_score"], &found["regression"]],
        [&first["release"], &json!(0.75), &json!(0.25)]
    );
    let flip = |case, worse| json!({ "case": case, "worse": worse, "before": "HI!", "after": "JO~" });
    assert_eq!(found["flipped"], json!([flip("greeting", true), flip("again", true), flip("7", false)]));
    assert_has(
        daemon.cli(&["report", "tiny", "--latest"]).ok(),
        &["greeting  worse", r#""HI!" became "JO~""#],
    );
    assert_eq!(daemon.chat("tiny").said(), "HI!");

    home.spec("tiny.yaml", "validate: {eval: {file: cases.jsonl, max_regression: 0.25}}");
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "JO~");
}

#[test]
fn a_pass_against_one_release_does_not_count_against_another() {
    let home = home(r#"{"chat": "Hi", "expected": "JO~"}"#, "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    parrot::saying("JO~").save(home.path("model"));
    daemon.ready("tiny");
    parrot::new().save(home.path("model"));
    daemon.wait("tiny").fails(1, &["worse: line 1"]);
}

#[test]
fn each_metric_follows_its_definition() {
    let score = |cases: &str, keys: &str| home(cases, keys).build().json()["eval"]["score"].as_f64().unwrap();
    assert_eq!(score(CASES, "metric: exact"), 0.25);
    assert_eq!(score(CASES, "metric: Contains, max_new_tokens: 2"), 0.25);
    // The parrot's odds are known: B after 7 has 0.3, and each of END after 1 is certain.
    let cases = "{\"prompt\": \"7\", \"expected\": \"B\"}\n{\"prompt\": \"1\", \"expected\": \"END\"}";
    let home = home(cases, "");
    home.spec("tiny.yaml", "quantization: float32\nvalidate: {eval: {file: cases.jsonl, metric: loss}}");
    let loss = home.build().json()["eval"]["score"].as_f64().unwrap();
    assert!((loss + 0.3f64.ln() / 4.0).abs() < 1e-3, "{loss}");
}

#[test]
fn a_higher_loss_is_a_regression() {
    let home = home(CASES.lines().next().unwrap(), "metric: loss, max_regression: 0.5");
    let daemon = home.daemon();
    daemon.ready("tiny");
    parrot::saying("JO~").save(home.path("model"));
    daemon.wait("tiny").fails(1, &["eval: the loss on 1 case is", "worse: greeting"]);
}

#[test]
fn a_wrong_case_is_refused_at_its_line_before_any_build() {
    for (case, cause) in [
        ("not JSON", "line 2: this is not a JSON object"),
        (r#"{"chat": "Hi"}"#, "line 2: missing field `expected`"),
        (r#"{"chat": "Hi", "prompt": "Hi", "expected": "a"}"#, "exactly one of"),
        (r#"{"chat": "Hi", "expected": " "}"#, "`expected` is empty"),
        (r#"{"chat": "Hi", "expected": "a", "weight": 2}"#, "unknown field `weight`"),
        (
            &json!({ "prompt": "a".repeat(5000), "expected": "b" }).to_string(),
            "line 2: the case has 5001 tokens",
        ),
    ] {
        home(&format!("\n{case}"), "")
            .run(&["plan", "jobs"])
            .fails(1, &["tiny.yaml:2", "validate.eval.file", cause]);
    }
    home(CASES, "max_regression: 5").run(&["plan", "jobs"]).fails(1, &["from 0 to 1", "0.05"]);
    home(CASES, "metric: loss, max_new_tokens: 5").run(&["plan", "jobs"]).fails(1, &["no effect on `loss`"]);
}

#[test]
fn a_candidate_is_compared_again_when_its_baseline_has_been_rolled_back() {
    let home = home(r#"{"chat": "Hi", "expected": "HI!"}"#, "max_regression: 1");
    let daemon = home.daemon();
    let first = daemon.ready("tiny");
    parrot::saying("JO~").save(home.path("model"));
    daemon.ready("tiny");
    home.spec("tiny.yaml", "validate: {eval: {file: cases.jsonl}}");
    daemon.ready("tiny");
    daemon.cli(&["rollback", "tiny"]).ok();
    daemon.cli(&["resume", "tiny"]).ok();
    daemon.wait("tiny").fails(1, &["worse: line 1"]);
    assert_eq!(eval(&daemon)["baseline"], first["release"]);
}
