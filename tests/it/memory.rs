//! Many models within one memory budget.

use crate::support::*;

/// Enough for this many of the parrot's replicas.
fn budget(home: &Home, replicas: f64) -> String {
    let one = home.run(&["plan", "jobs/tiny.yaml", "--json"]).json()["jobs"][0]["serve_memory_bytes"]
        .as_f64()
        .unwrap();
    (((replicas + 0.5) * one) as u64).to_string()
}

fn loaded(daemon: &Daemon) -> Vec<String> {
    let jobs = daemon.get("/api/v1/jobs").ok();
    assert!(jobs["memory"]["used_bytes"].as_u64() <= jobs["memory"]["budget_bytes"].as_u64());
    list(&jobs["jobs"])
        .iter()
        .filter(|job| job["replica"].is_u64())
        .map(|job| text(&job["name"]).into())
        .collect()
}

#[test]
fn an_idle_job_is_unloaded_and_a_request_loads_it() {
    let home = Home::with_parrot("serve: {idle_unload: 1s}\ntarget: {sequence_length: 65536}");
    home.spec("slower.yaml", "serve: {idle_unload: 2s}");
    let daemon = home.daemon();
    daemon.ready("slower");
    daemon.ready("tiny");
    let resting = daemon.sees("tiny", |job| job["replica"].is_null());
    assert_eq!(
        (&resting["phase"], &resting["serving"], daemon.get("/readyz").status),
        (&json!("ready"), &json!(true), 200)
    );
    until(|| daemon.children(), Vec::is_empty);
    assert_eq!(daemon.get("/v1/models/tiny").status, 200);

    // A reply under way is no idleness, however long it takes.
    let mut stream = daemon.stream_completion("a", json!({}));
    stream.next().unwrap();
    let replica = daemon.status("tiny")["replica"].take();
    // Once a job with a later request and a longer limit is unloaded, this one's limit has passed too.
    daemon.chat("slower").ok();
    daemon.sees("slower", |job| job["replica"].is_null());
    assert!(replica.is_u64() && daemon.status("tiny")["replica"] == replica);
    drop(stream);
    until(|| daemon.children(), Vec::is_empty);

    drop(daemon);
    let daemon = home.daemon();
    assert_eq!(
        (daemon.ready("tiny")["replica"].take(), daemon.chat("tiny").said()),
        (Value::Null, "HI!".into())
    );
}

#[test]
fn the_least_recently_used_job_makes_room_and_a_pinned_one_never_does() {
    let home = Home::with_parrot("serve: {pinned: true}");
    let arguments = ["run", "--memory", &budget(&home, 3.0)];
    let daemon = Daemon::start(&home, &arguments);
    daemon.ready("tiny");
    for job in ["a", "b"] {
        home.spec(&format!("{job}.yaml"), "");
        daemon.ready(job);
    }
    daemon.chat("a").ok();
    home.spec("c.yaml", "");
    daemon.ready("c");
    assert_eq!(loaded(&daemon), ["a", "c", "tiny"]);
    daemon.chat("b").ok();
    assert_eq!(loaded(&daemon), ["b", "c", "tiny"]);
    assert_has(daemon.cli(&["logs", "a"]).ok(), &["unloaded to make room for `b`"]);

    drop(daemon);
    let daemon = Daemon::start(&home, &arguments);
    ["a", "b", "c", "tiny"].iter().for_each(|job| _ = daemon.ready(job));
    assert!(loaded(&daemon).contains(&"tiny".into()));
    assert_eq!(Load::on(&daemon, &["a", "b", "c", "tiny"]).end(), [["HI!"]; 4]);
}

#[test]
fn a_swap_that_cannot_hold_both_releases_says_so_and_queues_requests() {
    let home = Home::with_parrot("serve: {pinned: true}");
    let daemon = Daemon::start(&home, &["run", "--memory", &budget(&home, 1.0)]);
    daemon.ready("tiny");
    let load = Load::on(&daemon, &["tiny", "tiny"]);
    parrot::saying("JO~").save(home.path("model"));
    daemon.ready("tiny");
    assert_eq!(load.end(), [["HI!", "JO~"]; 2]);
    assert_has(daemon.cli(&["logs", "tiny"]).ok(), &["cannot hold both releases"]);

    home.spec("other.yaml", "");
    daemon.wait("other").fails(1, &["memory budget", "pinned jobs hold", "--memory"]);
    home.spec("tiny.yaml", "target: {batch_size: 256, sequence_length: 8192}\nserve: {pinned: true}");
    daemon.wait("tiny").fails(1, &["memory budget"]);
    assert_eq!(daemon.chat("tiny").said(), "JO~");
}

#[test]
fn a_job_that_a_pinned_one_has_pushed_out_for_good_is_failed_and_does_not_spin() {
    let home = Home::with_parrot("");
    let daemon = Daemon::start(&home, &["run", "--memory", &budget(&home, 1.0)]);
    daemon.ready("tiny");
    home.spec("big.yaml", "serve: {pinned: true}");
    daemon.ready("big");
    daemon.sees("tiny", |job| job["phase"] == "failed");
    home.spec("tiny.yaml", "serve: {aliases: [small]}");
    daemon.wait("tiny").fails(1, &["pinned jobs hold"]);
    daemon.chat("tiny").refused(503, &["memory budget"]);
    assert!(daemon.cli(&["logs", "tiny"]).ok().matches("pinned jobs hold").count() < 10);

    home.spec("big.yaml", "");
    daemon.sees("tiny", |job| job["phase"] == "ready");
    assert_eq!(daemon.chat("small").said(), "HI!");
}

/// Starts a daemon that has the jobs `tiny` and `other`, and room for one of them.
fn daemon_with_room_for_one(home: &Home) -> Daemon<'_> {
    for file in ["tiny.yaml", "other.yaml"] {
        home.spec(file, "target: {sequence_length: 65536}");
    }
    let daemon = Daemon::start(home, &["run", "--memory", &budget(home, 1.0)]);
    daemon.ready("other");
    daemon.ready("tiny");
    daemon
}

#[test]
fn a_client_that_stops_reading_loses_its_reply_only_once_another_job_needs_the_memory() {
    // Each token comes with so many others that the sockets' buffers soon fill.
    let endless = json!({ "logprobs": 20 });
    let quiet_home = Home::with_parrot("");
    let quiet = daemon_with_room_for_one(&quiet_home);
    let mut earlier_stream = quiet.stream_completion("a", endless.clone());
    earlier_stream.next().unwrap();

    let busy_home = Home::with_parrot("");
    let busy = daemon_with_room_for_one(&busy_home);
    let mut stream = busy.stream_completion("a", endless);
    stream.next().unwrap();
    assert_eq!(busy.chat("other").said(), "HI!");
    assert_eq!(loaded(&busy), ["other"]);
    let error = stream.find(|event| event["error"].is_object()).unwrap();
    assert_has(error, &["cut off", "read none of it"]);
    assert_has(busy.log(), &["cut off"]);

    // The first client has not read for even longer, but no job has asked for its memory.
    assert!(!quiet.log().contains("cut off"));
    assert_eq!(loaded(&quiet), ["tiny"]);
}
