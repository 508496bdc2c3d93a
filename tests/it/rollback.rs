//! History, rollback, suspension, and the fallback from a release that keeps crashing.

mod aliases;
mod damage;
mod earlier;
mod holds;
mod models;
mod random;
mod renames;
mod steps;
mod wrong;

use rustix::process::Signal;

use crate::support::hub::Hub;
use crate::support::*;

/// Edits the spec, and returns the engine that is released for it.
fn release(home: &Home, daemon: &Daemon, more: &str) -> Value {
    home.spec("tiny.yaml", more);
    daemon.ready("tiny")["release"].take()
}

fn serving(daemon: &Daemon) -> Value {
    daemon.chat("tiny").ok()["system_fingerprint"].take()
}

#[test]
fn a_rollback_holds_against_edits_upstream_and_a_restart_until_resume() {
    let hub = Hub::with(&parrot::new());
    let home = Home::using(&hub).hooked();
    home.write("jobs/tiny.yaml", "model: acme/tiny\nserve: {aliases: [main]}");
    let mut daemon = home.daemon();
    let first = daemon.ready("tiny");
    daemon.cli(&["rollback", "tiny"]).fails(1, &["no earlier engine"]);
    let update = |daemon: &Daemon, greeting| {
        let commit = hub.push("acme/tiny", "main", parrot::saying(greeting).files());
        daemon.hub_push("acme/tiny", "refs/heads/main", &commit).ok();
        daemon.cli(&["wait", "tiny", "--revision", &commit, "--json"])
    };
    let second = update(&daemon, "JO~").json();
    let held = daemon.cli(&["rollback", "tiny", "--json"]).json();
    assert_eq!((&held["phase"], &held["barred"]), (&json!("suspended"), &json!([second["release"]])));

    let holds = |daemon: &Daemon| {
        daemon.wait("tiny").fails(1, &["a rollback", "holds"]);
        assert_eq!(
            (&daemon.status("tiny")["release"], daemon.chat("main").said()),
            (&first["release"], "HI!".into())
        );
    };
    for edit in [
        "# a comment",
        "validate: {max_kl: 0.5}",
        "labels: {team: a}",
        "quantization: q8_0",
        "target: {batch_size: 2}",
    ] {
        home.write("jobs/tiny.yaml", format!("model: acme/tiny\nserve: {{aliases: [main]}}\n{edit}"));
        holds(&daemon);
    }
    update(&daemon, "ZY#").fails(1, &["a rollback"]);
    holds(&daemon);
    daemon.cli(&["rebuild", "tiny"]).ok();
    holds(&daemon);
    drop(daemon);
    daemon = home.daemon();
    holds(&daemon);
    let move_spec = |from, to| std::fs::rename(home.path(from), home.path(to)).unwrap();
    move_spec("jobs/tiny.yaml", "away.yaml");
    assert_eq!(daemon.look()["jobs"], json!([]));
    move_spec("away.yaml", "jobs/tiny.yaml");
    holds(&daemon);

    daemon.cli(&["resume", "tiny"]).ok();
    assert_eq!(daemon.ready("tiny")["barred"], json!([]));
    assert_eq!(daemon.chat("main").said(), "ZY#");
}

#[test]
fn a_new_recipe_builds_as_usual_while_the_engine_that_was_left_stays_blocked() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let [first, second] = ["", "quantization: float16"].map(|more| release(&home, &daemon, more));
    daemon.cli(&["rollback", "tiny"]).ok();
    let third = release(&home, &daemon, "quantization: bfloat16");
    home.spec("tiny.yaml", "quantization: float16");
    daemon.wait("tiny").fails(1, &[text(&second)]);
    assert_eq!(serving(&daemon), third);

    // The previous engine is the last that is not blocked; a blocked one must be named.
    daemon.cli(&["rollback", "tiny"]).ok();
    assert_eq!(serving(&daemon), first);
    daemon.cli(&["rollback", "tiny", text(&first)]).fails(1, &["is the release already"]);
    daemon.cli(&["rollback", "tiny", "0000000000"]).fails(1, &["has released no engine", "enginery history"]);
    daemon.cli(&["rollback", "tiny", &text(&second)[..8]]).ok();
    assert_eq!((daemon.ready("tiny")["release"].take(), serving(&daemon)), (second.clone(), second));
    assert_has(
        daemon.cli(&["history", "tiny"]).ok(),
        &["current", "rollback, blocked", text(&third), "passed"],
    );
}

#[test]
fn a_rollback_to_a_damaged_engine_changes_nothing() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let [first, second] = ["", "quantization: float16"].map(|more| release(&home, &daemon, more));
    home.write(&format!("state/engines/{}/model.gguf", text(&first)), "rubbish");
    daemon.cli(&["rollback", "tiny"]).fails(1, &["damaged"]);
    assert_eq!((daemon.ready("tiny")["barred"].take(), serving(&daemon)), (json!([]), second));
}

#[test]
fn a_suspended_job_serves_on_and_changes_only_when_it_is_resumed() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let first = daemon.ready("tiny");
    daemon.cli(&["suspend", "tiny"]).ok();
    home.spec("tiny.yaml", "quantization: float16");
    drop(daemon);
    let daemon = home.daemon();
    daemon.wait("tiny").fails(1, &["is suspended", "enginery resume tiny"]);
    daemon.cli(&["rebuild", "tiny"]).fails(1, &["is suspended"]);

    home.spec("tiny.yaml", "quantization: float16\nsuspend: true");
    daemon.cli(&["resume", "tiny"]).fails(1, &["`suspend: true`"]);
    assert_eq!(
        (serving(&daemon), &daemon.status("tiny")["build"]),
        (first["release"].clone(), &first["build"])
    );
    assert_ne!(release(&home, &daemon, "quantization: float16"), first["release"]);
}

#[test]
fn a_release_that_keeps_crashing_falls_back_once_and_says_so() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let [_, second, third] =
        ["", "quantization: float16", "quantization: bfloat16"].map(|more| release(&home, &daemon, more));
    let crash = |times| {
        for _ in 0..times {
            let replica = daemon.sees("tiny", |job| job["replica"].is_u64())["replica"].take();
            signal(replica.as_u64().unwrap(), Signal::KILL);
            daemon.sees("tiny", |job| job["replica"] != replica);
        }
    };
    crash(2);
    assert_eq!(serving(&daemon), third);
    crash(1);
    assert_eq!(serving(&daemon), second);
    daemon.wait("tiny").fails(1, &["kept crashing", &format!("fell back to {}", text(&second)), "SIGKILL"]);
    assert_eq!(daemon.get("/api/v1/jobs/tiny/history").ok()["releases"][0]["cause"], "fallback");
    crash(3);
    assert_eq!(serving(&daemon), second);

    daemon.cli(&["rebuild", "tiny", "--wait"]).ok();
    assert_eq!(serving(&daemon), third);
}
