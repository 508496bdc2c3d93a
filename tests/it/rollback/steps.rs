//! A rollback, a fallback and a replacement can be cancelled and repeated, and a replica's start has a deadline.

use rustix::process::Signal;

use super::models::*;
use crate::support::*;

/// Waits for a replica that has stopped as it started.
fn frozen_replica(daemon: &Daemon) -> u64 {
    let is_stopped = |process: &u64| {
        std::fs::read_to_string(format!("/proc/{process}/status")).is_ok_and(|all| all.contains("(stopped)"))
    };
    until(|| daemon.children().into_iter().find(is_stopped), Option::is_some).unwrap()
}

fn wait_for_end(process: u64) {
    until(|| is_alive(process), |alive| !alive);
}

fn two_releases<'a>(home: &'a Home, more: &str) -> Daemon<'a> {
    let daemon = home.daemon();
    release(home, &daemon, "chat", spec("a", more));
    release(home, &daemon, "chat", spec("b", more));
    daemon
}

#[test]
fn a_rollback_whose_replica_hangs_gives_way_to_cancel_resume_and_the_deletion_of_the_spec() {
    let (home, shim) = Shim::around(home());
    let daemon = two_releases(&home, "");
    shim.freeze_new_replicas(true);
    let interrupt = |act: &dyn Fn(), cause: &str| {
        std::thread::scope(|scope| {
            let rollback = scope.spawn(|| daemon.cli(&["rollback", "chat"]));
            let replica = frozen_replica(&daemon);
            assert_eq!(daemon.chat("chat").said(), "JO!");
            act();
            rollback.join().unwrap().fails(1, &["the rollback was cancelled", cause]);
            wait_for_end(replica);
        });
    };
    interrupt(&|| assert_has(daemon.cli(&["cancel", "chat"]).ok(), &["rollback"]), "enginery cancel");
    interrupt(&|| _ = daemon.cli(&["resume", "chat"]).ok(), "enginery resume");
    assert_eq!((daemon.ready("chat")["barred"].take(), history(&daemon, "chat").len()), (json!([]), 2));
    interrupt(&|| commit(&home, &[]), "spec is gone");
    daemon.chat("chat").refused(404, &["no model"]);
    until(|| daemon.children(), Vec::is_empty);
}

#[test]
fn a_rollback_that_is_asked_for_twice_and_meets_a_rename_goes_back_once() {
    let (home, shim) = Shim::around(home());
    let daemon = two_releases(&home, "");
    release(&home, &daemon, "chat", spec("c", ""));
    shim.freeze_new_replicas(true);
    daemon.abandon("/api/v1/jobs/chat/rollback", json!({}));
    frozen_replica(&daemon);
    daemon.abandon("/api/v1/jobs/chat/rollback", json!({}));
    shim.freeze_new_replicas(false);
    commit(&home, &[("renamed", spec("c", ""))]);
    daemon.sees("renamed", |job| job["phase"] == "suspended");
    assert_eq!((daemon.chat("renamed").said(), history(&daemon, "renamed").len()), ("JO!".into(), 4));
}

#[test]
fn a_fallback_whose_replica_hangs_gives_way_to_a_new_spec() {
    let (home, shim) = Shim::around(home());
    let daemon = two_releases(&home, "");
    for crash in 1..=3 {
        let replica = daemon.sees("chat", |job| job["replica"].is_u64())["replica"].take();
        shim.freeze_new_replicas(crash == 3);
        signal(replica.as_u64().unwrap(), Signal::KILL);
        daemon.sees("chat", |job| job["replica"] != replica);
    }
    let replica = frozen_replica(&daemon);
    shim.freeze_new_replicas(false);
    release(&home, &daemon, "chat", spec("c", ""));
    assert_eq!(daemon.chat("chat").said(), "PQ!");
    wait_for_end(replica);
}

#[test]
fn a_replacement_that_hangs_gives_way_to_a_rollback_and_to_the_deletion_of_the_spec() {
    let (home, shim) = Shim::around(home());
    let daemon = two_releases(&home, "parallelism: {data: 2}");
    let hang_a_replacement = || {
        shim.freeze_new_replicas(true);
        signal(daemon.status("chat")["replica"].as_u64().unwrap(), Signal::KILL);
        let replica = frozen_replica(&daemon);
        shim.freeze_new_replicas(false);
        replica
    };
    let replica = hang_a_replacement();
    daemon.cli(&["rollback", "chat"]).ok();
    wait_for_end(replica);
    hang_a_replacement();
    assert_eq!(daemon.chat("chat").said(), "HI!");
    commit(&home, &[]);
    until(|| daemon.children(), Vec::is_empty);
}

#[test]
#[ignore = "slow"]
fn a_replica_that_does_not_start_in_time_is_killed() {
    let (home, shim) = Shim::around(home());
    let daemon = two_releases(&home, "");
    shim.freeze_new_replicas(true);
    daemon.cli(&["rollback", "chat"]).fails(1, &["has not started in 90 seconds"]);
    until(|| daemon.children().len(), |count| *count == 1);
    shim.freeze_new_replicas(false);
    daemon.cli(&["rollback", "chat"]).ok();
    assert_eq!(daemon.chat("chat").said(), "HI!");
}
