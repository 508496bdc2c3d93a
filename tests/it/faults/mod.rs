//! Kills, damage, hangs and a host that fails. After each, the job converges, no ungated engine was served, no accepted webhook is lost,
//! and no process or partial file is left.

mod damage;
mod host;
mod kills;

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

/// After a restart.
#[track_caller]
fn assert_converges(home: &Home, commit: &str, greeting: &str) {
    until(|| home.processes(), Vec::is_empty);
    assert_settles(home, &home.daemon(), commit, greeting);
}

#[track_caller]
fn assert_settles(home: &Home, daemon: &Daemon, commit: &str, greeting: &str) {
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
    // What an outdated commit has left in the Hub's cache is kept until then.
    daemon.cli(&["gc"]).ok();
    let is_part = |name: &String| name.contains("/.aside-") || name.ends_with(".incomplete");
    let all = walkdir::WalkDir::new(home.path("")).into_iter().flatten();
    let parts: Vec<_> = all.map(|file| file.path().display().to_string()).filter(is_part).collect();
    assert_eq!(parts, [""; 0]);
}
