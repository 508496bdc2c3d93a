//! Which report `enginery report` shows.

use crate::support::*;

fn report(daemon: &Daemon, more: &[&str]) -> Value {
    daemon.cli(&[&["report", "tiny", "--json"], more].concat()).json()
}

#[test]
fn the_report_is_the_release_s_after_a_refusal_and_its_revert() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let release = daemon.ready("tiny")["release"].take();
    home.spec("tiny.yaml", "validate: {prompts: [{chat: Hi, contains: Bye}]}");
    daemon.wait("tiny").fails(1, &["prompt"]);
    let refused = report(&daemon, &["--latest"]);
    assert_eq!(
        [&refused["passed"], &refused["is_release"], &refused["release"]],
        [&json!(false), &json!(false), &release]
    );
    assert_has(daemon.cli(&["report", "tiny", "--latest"]).ok(), &["REFUSED", "NOT the release"]);
    assert_has(daemon.cli(&["report", "tiny"]).ok(), &["passed the gate", "This is the release", "--latest"]);

    home.spec("tiny.yaml", "");
    daemon.ready("tiny");
    let served = report(&daemon, &[]);
    assert_eq!(
        [&served["passed"], &served["is_release"], &served["engine"]],
        [&json!(true), &json!(true), &release]
    );
    assert_eq!(report(&daemon, &["--build", &refused["build"].to_string()])["passed"], false);
}

#[test]
fn the_report_follows_a_rollback_and_is_the_latest_while_there_is_no_release() {
    let home = Home::with_parrot("validate: {prompts: [{chat: Hi, contains: Bye}]}");
    let daemon = home.daemon();
    daemon.wait("tiny").fails(1, &["prompt"]);
    assert_has(daemon.cli(&["report", "tiny"]).ok(), &["REFUSED", "The job has no release"]);

    home.spec("tiny.yaml", "");
    let first = daemon.ready("tiny")["release"].take();
    parrot::saying("JO~").save(home.path("model"));
    let second = daemon.ready("tiny")["release"].take();
    daemon.cli(&["rollback", "tiny"]).ok();
    assert_eq!(report(&daemon, &[])["engine"], first);
    let blocked = report(&daemon, &["--latest"]);
    assert_eq!([&blocked["engine"], &blocked["is_release"]], [&second, &json!(false)]);

    std::fs::rename(home.path("jobs/tiny.yaml"), home.path("jobs/renamed.yaml")).unwrap();
    daemon.wait("renamed");
    assert_eq!(daemon.cli(&["report", "renamed", "--json"]).json()["job"], "renamed");
}
