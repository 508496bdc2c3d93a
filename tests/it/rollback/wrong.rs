//! After an upgrade, each release is gated again. One that is shown to be a wrong model ends, and no other does.

use super::models::*;
use crate::support::*;

/// Makes the last build, which the gate has refused, a release of an earlier version whose gate passed it.
const RELEASED_BY_A_LAXER_GATE: &str = "
    UPDATE builds SET state = 'passed', error = NULL, goal = 'earlier',
        report = json_set(report, '$.passed', json('true'), '$.runtime', 'earlier')
    WHERE id = (SELECT max(id) FROM builds);
    INSERT INTO releases (job, build, serve, created_at)
    SELECT jobs.id, max(builds.id), serve, 0 FROM jobs JOIN builds ON job = jobs.id;
";

/// The daemon has gated the spec's engine again, and refused it for this `check`.
fn upgraded<'a>(home: &'a Home, spec: String, check: &str) -> Daemon<'a> {
    let daemon = home.daemon();
    commit(home, &[("chat", spec)]);
    daemon.wait("chat").fails(1, &[check]);
    drop(daemon);
    home.sql(RELEASED_BY_A_LAXER_GATE);
    let daemon = home.daemon();
    daemon.wait("chat").fails(1, &[check]);
    daemon
}

/// It is held to a reference that is another model, and is many nats from it.
fn far_from_its_reference(home: &Home) -> String {
    let mut unsure = adaptable("JO!");
    unsure.tensor("lm_head.weight").iter_mut().for_each(|weight| *weight /= 10.0);
    unsure.save(home.path("unsure"));
    "model: ../b\nvalidate: {tokens: 32, skip: [speed], reference: {path: ../unsure}}".into()
}

#[test]
fn a_release_that_the_new_gate_shows_wrong_falls_back_and_is_no_rollback_target() {
    let home = home();
    let sound = release(&home, &home.daemon(), "chat", spec("a", ""));
    let daemon = upgraded(&home, far_from_its_reference(&home), "kl");
    let assert_fell_back = |daemon: &Daemon| {
        daemon.wait("chat").fails(1, &[&format!("fell back to {sound}"), "is a wrong model", "kl"]);
        assert_eq!(daemon.chat("chat").said(), "HI!");
    };
    assert_fell_back(&daemon);
    drop(daemon);
    let daemon = home.daemon();
    assert_fell_back(&daemon);
    daemon.cli(&["resume", "chat"]).ok();
    assert_fell_back(&daemon);

    let wrong = history(&daemon, "chat").remove(1);
    assert_eq!(wrong["wrong"], true);
    daemon.cli(&["rollback", "chat", text(&wrong["engine"])]).fails(1, &["is a wrong model"]);
    release(&home, &daemon, "chat", spec("c", ""));
    daemon.cli(&["rollback", "chat"]).ok();
    daemon.cli(&["rollback", "chat"]).fails(1, &["no earlier engine"]);
    assert_eq!(daemon.chat("chat").said(), "HI!");
}

#[test]
fn a_wrong_release_with_none_before_it_is_not_served() {
    let home = home();
    parrot::saying(" ").save(home.path("mute"));
    let daemon = upgraded(&home, "model: ../mute\nvalidate: {tokens: 32}".into(), "generation");
    daemon.wait("chat").fails(1, &["is a wrong model"]);
    daemon.chat("chat").refused(424, &["failed"]);
    daemon.cli(&["pin", "chat"]).fails(1, &["the gate refused"]);
    until(|| daemon.children(), Vec::is_empty);
}

#[test]
fn a_release_serves_on_if_it_is_only_slow_near_its_limit_or_gives_another_reply() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "chat", "model: ../a\nvalidate: {tokens: 32}".into());
    let perplexity = daemon.get("/api/v1/jobs/chat/report").ok()["perplexity"].as_f64().unwrap();
    drop(daemon);
    for (check, validate) in [
        ("speed", "min_tokens_per_second: 1000000".to_owned()),
        ("prompt", "prompts: [{chat: Hi, contains: Bonjour}]".to_owned()),
        ("perplexity", format!("max_perplexity: {:e}", 0.9 * perplexity)),
    ] {
        let daemon = upgraded(&home, format!("model: ../a\nvalidate: {{tokens: 32, {validate}}}"), check);
        assert_eq!(
            (daemon.chat("chat").said(), &history(&daemon, "chat")[0]["wrong"]),
            ("HI!".into(), &json!(false))
        );
    }
}

#[test]
fn a_release_serves_on_if_it_is_refused_under_an_edited_spec() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "chat", spec("b", ""));
    commit(&home, &[("chat", far_from_its_reference(&home))]);
    daemon.wait("chat").fails(1, &["kl"]);
    assert_eq!(daemon.chat("chat").said(), "JO!");
}

/// Makes the second release one of the first compiler, with only LongRoPE's long factors, that awaits the migration.
const WITH_ONLY_LONG_FACTORS: &str = r#"
    UPDATE engines SET recipe = json_set(recipe, '$.changes',
        json('{"overrides": {}, "lora": [], "prompt_tuning": null, "long_context": true}'))
    WHERE id = (SELECT engine FROM builds WHERE id = 2);
    UPDATE builds SET content = NULL, report = json_set(report, '$.checks', json('[]')) WHERE id = 2;
"#;

#[test]
fn an_engine_with_only_long_factors_is_no_rollback_target_and_is_not_served_under_a_hold() {
    for is_held in [false, true] {
        let home = home();
        let daemon = home.daemon();
        let [_, faulty, _] = ["a", "b", "c"].map(|model| release(&home, &daemon, "chat", spec(model, "")));
        if is_held {
            daemon.cli(&["rollback", "chat"]).ok();
        }
        drop(daemon);
        home.sql(WITH_ONLY_LONG_FACTORS);
        let daemon = home.daemon();
        daemon.cli(&["gc"]).ok();
        if is_held {
            daemon
                .sees("chat", |job| job["error"].to_string().contains("fell back") && job["serving"] == true);
        } else {
            daemon.cli(&["rollback", "chat"]).ok();
        }
        assert_eq!(daemon.chat("chat").said(), "HI!");
        daemon.cli(&["rollback", "chat", &faulty]).fails(1, &["only LongRoPE's long factors"]);
    }
}
