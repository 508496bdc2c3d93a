//! The queue, retries, and what is left after the daemon ends.

use std::fs;

use rustix::process::Signal;

use crate::support::hub::{Fault, Hub};
use crate::support::*;

/// Keeps a build at its last step for minutes.
const ENDLESS_GATE: &str = "target: {batch_size: 1, sequence_length: 65536}\n\
    validate: {prompts: [&p {prompt: a, contains: b, max_new_tokens: 32768}, *p, *p, *p, *p, *p, *p, *p]}";

fn at_step(step: &'static str) -> impl Fn(&Value) -> bool {
    move |job| job["build"]["step"] == step && job["build"]["state"] == "running"
}

fn on_hub(hub: &Hub) -> Home {
    let home = Home::using(hub);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home
}

#[test]
fn builds_queue_up_and_a_newer_edit_ends_the_one_that_it_outdates() {
    let home = Home::with_parrot(ENDLESS_GATE);
    let daemon = home.daemon();
    assert_eq!(daemon.sees("tiny", at_step("generate"))["phase"], "validating");
    let worker = daemon.children();
    home.spec("next.yaml", "quantization: float16");
    assert_eq!(daemon.sees("next", at_step("queue"))["phase"], "pending");
    assert_eq!(daemon.children(), worker);

    home.spec("tiny.yaml", "");
    daemon.ready("tiny");
    daemon.ready("next");
    assert!(!is_alive(worker[0]));
    assert_has(daemon.cli(&["logs", "tiny"]).ok(), &["a newer edit outdates it"]);
}

#[test]
fn more_builds_run_at_once_if_allowed() {
    let home = Home::with_parrot(ENDLESS_GATE);
    let daemon = Daemon::start(&home, &["run", "--builds", "2"]);
    daemon.sees("tiny", at_step("generate"));
    home.spec("next.yaml", "quantization: float16");
    daemon.ready("next");
    assert_eq!(daemon.status("tiny")["phase"], "validating");
}

#[test]
fn a_cancelled_build_stays_cancelled_until_a_rebuild() {
    let hub = Hub::with(&parrot::new());
    hub.contents().faults.push_back(Fault::Stall);
    let home = on_hub(&hub);
    let daemon = home.daemon();
    daemon.sees("tiny", |job| job["phase"] == "fetching" && job["build"]["progress"].as_f64() > Some(0.0));
    daemon.cli(&["cancel", "tiny"]).ok();
    daemon.cli(&["cancel", "tiny"]).fails(1, &["no build to cancel"]);
    drop(daemon);

    let daemon = home.daemon();
    daemon.wait("tiny").fails(1, &["cancelled"]);
    assert_eq!(daemon.cli(&["rebuild", "tiny", "--wait", "--json"]).json()["phase"], "ready");
}

#[test]
fn a_passing_fault_is_retried_and_a_wrong_spec_is_not() {
    let hub = Hub::with(&parrot::new());
    hub.contents().faults.extend([Fault::FlipByte, Fault::FlipByte]);
    let home = on_hub(&hub);
    home.write("jobs/wrong.yaml", "model: acme/tiny\ntarget: {sequence_length: 100000}");
    let daemon = home.daemon();
    assert_eq!(daemon.ready("tiny")["build"]["attempt"], 3);
    assert_has(daemon.cli(&["logs", "tiny"]).ok(), &["trying again in 1 s", "trying again in 2 s"]);

    let wrong = daemon.status("wrong");
    assert_eq!((&wrong["phase"], &wrong["build"]["attempt"]), (&json!("failed"), &json!(1)));
    assert_eq!(wrong["build"]["retry_at"], Value::Null);
}

#[test]
fn a_revision_is_pinned_until_a_rebuild() {
    let hub = Hub::with(&parrot::new());
    let home = on_hub(&hub);
    let daemon = home.daemon();
    let first = daemon.ready("tiny");
    let commit = hub.push("acme/tiny", "main", parrot::saying("JO~").files());

    hub.push("acme/other", "main", parrot::new().files());
    home.write("jobs/tiny.yaml", "model: acme/other\nvalidate: {max_perplexity: 1}");
    daemon.wait("tiny").fails(1, &["perplexity"]);
    home.write("jobs/tiny.yaml", "model: acme/tiny\nquantization: float16");
    assert_eq!(daemon.ready("tiny")["revision"], first["revision"]);
    fs::rename(home.path("jobs/tiny.yaml"), home.path("jobs/renamed.yaml")).unwrap();
    assert_eq!(daemon.ready("renamed")["revision"], first["revision"]);
    assert_eq!(daemon.chat("renamed").said(), "HI!");

    assert_eq!(daemon.cli(&["rebuild", "renamed", "--wait", "--json"]).json()["revision"], commit);
    assert_eq!(daemon.chat("renamed").said(), "JO~");
}

#[test]
fn after_a_kill_the_release_is_served_without_the_hub_or_its_cache() {
    let hub = Hub::with(&parrot::new());
    let home = on_hub(&hub);
    let before = home.daemon().ready("tiny");
    until(|| is_alive(before["replica"].as_u64().unwrap()), |alive| !alive);
    hub.contents().outage = Some(Fault::Status(429, &[("retry-after", "2")]));
    hub.contents().requests.clear();
    fs::remove_dir_all(home.path("hf")).unwrap();

    let daemon = home.daemon();
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    assert_eq!(daemon.ready("tiny")["build"], before["build"]);
    assert_eq!(hub.contents().requests.len(), 0);
}

#[test]
fn a_kill_during_validation_is_redone_and_the_ungated_engine_is_not_served() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let before = daemon.ready("tiny");
    home.spec("tiny.yaml", &format!("quantization: float16\n{ENDLESS_GATE}"));
    let cut_off = daemon.sees("tiny", at_step("generate"));
    let children = daemon.children();
    drop(daemon);
    until(|| children.iter().any(|child| is_alive(*child)), |alive| !alive);

    let daemon = home.daemon();
    daemon.sees("tiny", |job| job["build"]["id"] != cut_off["build"]["id"] && at_step("generate")(job));
    assert_eq!(daemon.chat("tiny").ok()["system_fingerprint"], before["release"]);
    assert_has(daemon.cli(&["logs", "tiny"]).ok(), &["it was cut off"]);
}

#[test]
fn a_kill_during_the_compile_leaves_no_part_of_an_engine() {
    let large = Tiny::with(json!({ "hidden_size": 512, "intermediate_size": 8192 }));
    let home = Home::with(&large, "quantization: q4_k\nvalidate: {tokens: 16, min_top1: 0}");
    let daemon = home.daemon();
    let staging = home.path("state/staging");
    let is_written = || names(&staging).iter().any(|folder| staging.join(folder).join("model.gguf").exists());
    while !is_written() {
        assert_eq!(names(home.path("state/engines")), [""; 0], "the compile was missed");
    }
    drop(daemon);

    let daemon = home.daemon();
    let release = daemon.ready("tiny")["release"].take();
    assert_eq!(names(home.path("state/engines")), [text(&release)]);
    until(|| names(&staging), Vec::is_empty);
}

#[test]
fn kills_at_one_moment_after_another_converge() {
    let hub = Hub::with(&parrot::new());
    let home = on_hub(&hub);
    for pause in (0..).map(|round| std::time::Duration::from_millis(round * round * 5)) {
        let daemon = home.daemon();
        // The pause picks the moment of the kill. The test holds for any length of it.
        std::thread::sleep(pause);
        if daemon.status("tiny")["phase"] == "ready" {
            assert_eq!(daemon.chat("tiny").said(), "HI!");
            break;
        }
        assert_eq!(daemon.status("tiny")["error"], Value::Null);
    }
}

#[test]
fn a_killed_build_or_replica_is_replaced() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let before = daemon.ready("tiny")["replica"].as_u64().unwrap();
    signal(before, Signal::KILL);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    let replica = daemon.ready("tiny")["replica"].as_u64().unwrap();
    assert_ne!(replica, before);

    home.spec("tiny.yaml", ENDLESS_GATE);
    daemon.sees("tiny", at_step("generate"));
    signal(daemon.children().into_iter().find(|child| *child != replica).unwrap(), Signal::KILL);
    daemon.sees("tiny", |job| job["build"]["attempt"] == 2);
    assert_has(daemon.cli(&["logs", "tiny"]).ok(), &["the build ended unexpectedly", "memory"]);
}

#[test]
fn a_deleted_engine_that_cannot_be_built_again_stops_being_offered() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let replica = daemon.ready("tiny")["replica"].as_u64().unwrap();
    ["model", "state/engines"].into_iter().for_each(|folder| fs::remove_dir_all(home.path(folder)).unwrap());
    signal(replica, Signal::KILL);
    daemon.chat("tiny").refused(503, &["not served"]);
    assert_eq!(daemon.get("/v1/models").ok()["data"], json!([]));
}

#[test]
fn a_second_daemon_is_refused() {
    let home = Home::new();
    let daemon = home.daemon();
    home.run(&["run", "--listen", "127.0.0.1:0"])
        .fails(1, &[&format!("another daemon (process {})", daemon.id())]);
    daemon.get("/healthz").ok();
}

#[test]
fn sigterm_drains_requests() {
    let home = Home::with_parrot("target: {sequence_length: 8192}");
    let mut daemon = home.daemon();
    let replica = daemon.ready("tiny")["replica"].as_u64().unwrap();
    let mut stream = daemon.stream_completion("z", json!({ "max_tokens": 2601 }));
    stream.next().unwrap();
    signal(replica, Signal::STOP);
    // As a service manager does it: to every process.
    [replica, daemon.id()].into_iter().for_each(|process| signal(process, Signal::TERM));
    until(|| daemon.is_listening(), |listening| !listening);
    signal(replica, Signal::CONT);

    assert_eq!(stream.rest(), ("bcdefghijklmnopqrstuvwxyza".repeat(100), json!("length")));
    assert!(daemon.ended().success());
    until(|| is_alive(replica), |alive| !alive);
}

#[test]
fn twenty_specs_and_fifty_rebuilds_at_once_lose_nothing() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let spec = |alias: String| format!("validate: {{tokens: 16}}\nserve: {{aliases: [{alias}]}}");
    (0..20).for_each(|job| home.spec(&format!("{job}.yaml"), &spec(format!("old{job}"))));
    std::thread::scope(|scope| {
        for index in 0..50 {
            let daemon = &daemon;
            scope.spawn(move || daemon.post(&format!("/api/v1/jobs/{}/rebuild", index % 20), json!({})).ok());
        }
        scope.spawn(|| daemon.cli(&["status"]).ok());
    });
    (0..20).for_each(|job| home.spec(&format!("{job}.yaml"), &spec(format!("new{job}"))));
    for job in 0..20 {
        daemon.sees(&job.to_string(), |seen| {
            seen["phase"] == "ready" && seen["aliases"][0] == format!("new{job}")
        });
    }
    assert!(!daemon.log().contains("database"), "{}", daemon.log());
}
