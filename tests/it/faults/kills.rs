//! Processes that end without warning.

use std::fs;
use std::sync::Mutex;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustix::process::Signal;

use super::*;
use crate::support::hub::Fault;

#[test]
fn a_crash_before_during_or_after_any_step_is_recovered_from() {
    let crashing = |point: &str, greeting: &str| {
        let (hub, home) = released();
        let mut daemon = Daemon::start_with(&home, &["run"], &[("ENGINERY_CRASH_AT", point)]);
        let commit = hub.push("acme/tiny", "main", parrot::saying(greeting).files());
        // It may be gone before it can answer, but only for what the webhook has started.
        daemon
            .with("x-webhook-secret", repo::SECRET)
            .try_post("/hooks/huggingface", json!({ "repo": { "name": "acme/tiny" } }));
        if point == "none" {
            daemon.cli(&["wait", "tiny", "--revision", &commit]);
        } else {
            assert!(!daemon.ended().success(), "{point}");
        }
        let log = daemon.log();
        drop(daemon);
        assert_converges(&home, &commit, greeting);
        log.lines()
            .filter_map(|line| Some(line.split_once("crash point: ")?.1.to_owned()))
            .collect::<Vec<_>>()
    };
    let (passing, refused) = (crashing("none", "JO!"), crashing("none", REFUSED));
    assert!(passing.len() > 25 && passing.contains(&"during release".into()), "{passing:?}");
    // From here on, the refused engine lies whole in the state folder.
    let late = refused.iter().skip_while(|point| *point != "after generate");
    let all: Vec<_> =
        passing.iter().map(|point| (point, "JO!")).chain(late.map(|point| (point, REFUSED))).collect();
    all.iter().for_each(|(point, greeting)| _ = crashing(point, greeting));
    println!("{} crash points", all.len());
}

fn kill_under_edits_and_load(kills: usize) {
    let ((hub, home), mut random) = (released(), StdRng::seed_from_u64(9));
    let address: Mutex<Option<Web>> = Some(Web::new(&home.nowhere)).into();
    let client = || {
        let mut answered = 0;
        while let Some(web) = { address.lock().unwrap().clone() } {
            if let Some((status, reply)) = web.try_chat("tiny") {
                assert!(
                    status == 200 && text(&reply["choices"][0]["message"]["content"]).ends_with('!'),
                    "{status}: {reply}"
                );
                answered += 1;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        answered
    };
    let mut rounds = || {
        for round in 1..=kills {
            let daemon = home.daemon();
            *address.lock().unwrap() = Some((*daemon).clone());
            let weights = ["int8", "float16", "float32"][random.random_range(0..3)];
            home.write("jobs/tiny.yaml", format!("model: acme/tiny\nquantization: {weights}\n{GATE}"));
            let greeting = ["HI!", "JO!", "PQ!", REFUSED][random.random_range(0..4)];
            let commit = push(&hub, &daemon, greeting, round);
            // The pause picks the moment of the kill. The test holds for any length of it.
            std::thread::sleep(Duration::from_millis(random.random_range(0..30u64).pow(2)));
            drop(daemon);
            if round % 4 == 0 {
                assert_converges(&home, &commit, greeting);
            }
        }
    };
    let answered: usize = std::thread::scope(|scope| {
        let clients = [scope.spawn(client), scope.spawn(client)];
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut rounds));
        *address.lock().unwrap() = None;
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        clients.map(|client| client.join().unwrap()).iter().sum()
    });
    println!("{kills} kills, {answered} requests answered");
    assert!(answered > 0);
}

#[test]
fn seeded_kills_under_edits_and_load_lose_nothing() {
    kill_under_edits_and_load(16);
}

#[test]
#[ignore = "slow"]
fn two_hundred_seeded_kills_lose_nothing() {
    kill_under_edits_and_load(200);
}

#[test]
fn a_build_that_is_killed_for_memory_is_done_again_while_the_release_serves() {
    let (hub, home) = released();
    let daemon = home.daemon();
    let load = Load::on(&daemon, &["tiny"]);
    let commit = push(&hub, &daemon, "JO!", 0);
    // The kernel's choice.
    let is_first =
        |id: &&String| fs::read(format!("/proc/{id}/oom_score_adj")).is_ok_and(|own| own == b"1000\n");
    let worker = until(|| home.processes().iter().find(is_first).cloned(), Option::is_some).unwrap();
    signal(worker.parse().unwrap(), Signal::KILL);
    assert_settles(&home, &daemon, &commit, "JO!");
    assert_has(daemon.log(), &["memory ran out"]);
    assert_eq!(load.end(), [["HI!", "JO!"]]);
}

#[test]
fn the_part_of_a_download_that_a_newer_commit_outdates_is_collected() {
    let (hub, home) = released();
    hub.contents().faults.push_back(Fault::Stall);
    let daemon = home.daemon();
    push(&hub, &daemon, "JO!", 0);
    let blobs = || names(home.path("hf/hub/models--acme--tiny/blobs")).join(" ");
    until(|| hub.downloads().len(), |count| *count == 2);
    daemon.cli(&["gc"]).ok();
    assert_has(blobs(), &[".incomplete"]);
    let commit = push(&hub, &daemon, "PQ!", 1);
    drop(daemon);
    home.write("state/fetched/.aside-killed", "{");
    home.write("hf/hub/models--acme--tiny/refs/.aside-killed", "a");
    assert_converges(&home, &commit, "PQ!");
}
