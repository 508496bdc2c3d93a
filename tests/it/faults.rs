//! Kills, damage and hangs. After each, the job converges, no ungated engine was served, no accepted webhook is lost,
//! and no process or partial file is left.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustix::process::Signal;

use crate::support::hub::Hub;
use crate::support::*;

/// The gate passes only a greeting with a `!`.
const GATE: &str = "validate: {tokens: 64, skip: [speed], prompts: [{chat: Hi, contains: '!'}]}";
const REFUSED: &str = "ZY#";

/// A job that serves `HI!`, with no daemon running.
fn released() -> (Hub, Home) {
    let hub = Hub::with(&parrot::new());
    let home = Home::using(&hub).hooked();
    home.write("jobs/tiny.yaml", format!("model: acme/tiny\n{GATE}"));
    home.daemon().ready("tiny");
    (hub, home)
}

/// Returns the commit, once the daemon has accepted its webhook.
fn push(hub: &Hub, daemon: &Daemon, greeting: &str, round: usize) -> String {
    let mut files = parrot::saying(greeting).files();
    files.insert("README.md".into(), round.to_string().into());
    let commit = hub.push("acme/tiny", "main", files);
    daemon.hub_push("acme/tiny", "refs/heads/main", &commit).ok();
    commit
}

#[track_caller]
fn assert_converges(home: &Home, commit: &str, greeting: &str) {
    until(|| home.processes(), Vec::is_empty);
    let daemon = home.daemon();
    assert_ne!(daemon.chat("tiny").said(), REFUSED);
    let ran = daemon.cli(&["wait", "tiny", "--revision", commit, "--timeout", "2m"]);
    if greeting == REFUSED {
        ran.fails(1, &["the gate refused"]);
        assert_ne!(daemon.chat("tiny").said(), REFUSED);
    } else {
        ran.ok();
        assert_eq!(daemon.chat("tiny").said(), greeting);
    }
    until(|| [names(home.path("state/staging")).len(), home.processes().len()], |left| *left == [0, 2]);
    for engine in
        names(home.path("state/engines")).iter().map(|name| home.path(&format!("state/engines/{name}")))
    {
        let files = read_json(engine.join("manifest.json"))["files"].take();
        assert!(files.as_object().unwrap().keys().all(|name| engine.join(name).exists()));
    }
}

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
fn a_damaged_engine_is_found_and_built_again_and_never_served() {
    let home = Home::with_parrot("");
    let release = home.daemon().ready("tiny")["release"].take();
    let path = |name: &str| home.path(&format!("state/engines/{}/{name}", text(&release)));
    let damage = |name: &str, how: &str| {
        let file = fs::File::options().read(true).write(true).open(path(name)).unwrap();
        let (middle, mut byte) = (file.metadata().unwrap().len() / 2, [0]);
        match how {
            "flip" => {
                file.read_exact_at(&mut byte, middle).and_then(|()| file.write_all_at(&[byte[0] ^ 1], middle))
            }
            "zero" => file.write_all_at(&vec![0; middle as usize], middle),
            _ => file.set_len(middle),
        }
        .unwrap();
    };
    let is_mended = |daemon: &Daemon| {
        let reply = until(|| daemon.try_chat("tiny").unwrap(), |(status, _)| *status != 503);
        assert_eq!((reply.0, &reply.1["choices"][0]["message"]["content"]), (200, &json!("HI!")));
        assert_eq!(daemon.ready("tiny")["release"], release);
    };
    for (name, how) in
        [("model.gguf", "flip"), ("model.gguf", "cut"), ("tokenizer.json", "flip"), ("manifest.json", "cut")]
    {
        let whole = fs::read(path(name)).unwrap();
        damage(name, how);
        is_mended(&home.daemon());
        assert!(fs::read(path(name)).unwrap() == whole, "{name}: {how}");
    }
    // Under a replica that has the file mapped.
    for how in ["zero", "cut"] {
        let daemon = home.daemon();
        daemon.ready("tiny");
        damage("model.gguf", how);
        is_mended(&daemon);
    }
}

#[test]
#[ignore = "slow"]
fn a_hung_replica_is_killed_and_its_request_goes_to_the_next() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let replica = daemon.ready("tiny")["replica"].as_u64().unwrap();
    signal(replica, Signal::STOP);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    assert!(!is_alive(replica) && daemon.log().contains("has not answered for 90 seconds"));
}
