//! A release whose files are damaged or missing is built again, falls back, or can be rolled back.

use std::fs;

use super::models::*;
use crate::support::*;

fn flip_a_bit(home: &Home, engine: &str) {
    let path = home.path(&format!("state/engines/{engine}/model.gguf"));
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

/// Releases these models in turn, rolls back from the last, and stops the daemon.
fn rolled_back<const N: usize>(home: &Home, models: [&str; N]) -> [String; N] {
    let daemon = home.daemon();
    let engines = models.map(|model| release(home, &daemon, "chat", spec(model, "")));
    daemon.cli(&["rollback", "chat"]).ok();
    engines
}

#[track_caller]
fn assert_tells(daemon: &Daemon, words: &[&str]) {
    let status = daemon.sees("chat", |job| words.iter().all(|word| job["error"].to_string().contains(word)));
    assert_eq!(status["phase"], "failed");
    assert_has(&status["hint"], &["enginery rollback chat"]);
    assert!(!status.to_string().contains("resume"), "{status}");
}

#[test]
fn a_damaged_release_that_a_rollback_holds_is_built_again_from_its_own_commit() {
    let hub = hub::Hub::with(&parrot::new());
    let home = Home::using(&hub);
    let daemon = home.daemon();
    let held = release(&home, &daemon, "chat", format!("model: acme/tiny\n{GATE}"));
    hub.push("acme/tiny", "main", parrot::saying("JO!").files());
    daemon.cli(&["rebuild", "chat", "--wait"]).ok();
    daemon.cli(&["rollback", "chat"]).ok();
    drop(daemon);

    let remove = || fs::remove_dir_all(home.path(&format!("state/engines/{held}"))).unwrap();
    let damages: [&dyn Fn(); 2] = [&|| flip_a_bit(&home, &held), &remove];
    for damage in damages {
        damage();
        let daemon = home.daemon();
        daemon.sees("chat", |job| job["phase"] == "suspended" && job["release"] == held);
        assert_eq!((daemon.chat("chat").said(), history(&daemon, "chat").len()), ("HI!".into(), 3));
    }
}

#[test]
fn a_damaged_release_that_cannot_be_built_again_falls_back_and_the_blocked_one_stays_blocked() {
    let home = home();
    let [a, b, c] = rolled_back(&home, ["a", "b", "c"]);
    flip_a_bit(&home, &b);
    // The folder now gives the blocked bytes.
    adaptable("PQ!").save(home.path("b"));
    let daemon = home.daemon();
    assert_tells(&daemon, &[&format!("fell back to {a}"), &format!("the release {b} is damaged")]);
    assert_eq!(daemon.chat("chat").said(), "HI!");

    drop(daemon);
    let daemon = home.daemon();
    assert_tells(&daemon, &["is damaged"]);
    daemon.cli(&["rollback", "chat", &b]).fails(1, &["damaged or no longer kept"]);
    let held = daemon.cli(&["rollback", "chat", &a, "--json"]).json();
    assert_eq!((&held["phase"], &held["barred"]), (&json!("suspended"), &json!([c, b])));
    assert_eq!(daemon.chat("chat").said(), "HI!");
}

#[test]
fn a_rollback_works_while_the_release_is_damaged_or_missing() {
    for is_missing in [false, true] {
        let home = home();
        let [a, b, _] = rolled_back(&home, ["a", "b", "c"]);
        // A suspended job does not fall back by itself.
        home.daemon().cli(&["suspend", "chat"]).ok();
        fs::remove_dir_all(home.path("b")).unwrap();
        if is_missing {
            fs::remove_dir_all(home.path(&format!("state/engines/{b}"))).unwrap();
        } else {
            flip_a_bit(&home, &b);
        }
        let daemon = home.daemon();
        assert_tells(
            &daemon,
            &[if is_missing { "is missing" } else { "is damaged" }, "cannot be built again"],
        );
        daemon.chat("chat").refused(424, &["not served"]);
        daemon.cli(&["gc"]).ok();
        let arguments = ["rollback", "chat", &a];
        daemon.cli(&arguments[..if is_missing { 2 } else { 3 }]).ok();
        assert_eq!(daemon.chat("chat").said(), "HI!");
    }
}

#[test]
fn a_damaged_release_falls_back_when_its_spec_cannot_be_built_and_returns_when_it_can() {
    let hub = hub::Hub::with(&parrot::new());
    hub.push("acme/next", "main", parrot::saying("JO!").files());
    let home = Home::using(&hub);
    let daemon = home.daemon();
    let [_, next] =
        ["tiny", "next"].map(|model| release(&home, &daemon, "chat", format!("model: acme/{model}\n{GATE}")));
    drop(daemon);
    flip_a_bit(&home, &next);
    fs::remove_dir_all(home.path("hf")).unwrap();
    hub.contents().outage = Some(hub::Fault::Status(403, &[]));
    let daemon = home.daemon();
    assert_tells(&daemon, &["fell back", "is damaged"]);
    assert_eq!(daemon.chat("chat").said(), "HI!");

    hub.contents().outage = None;
    daemon.cli(&["rebuild", "chat", "--wait"]).ok();
    assert_eq!(daemon.chat("chat").said(), "JO!");
}
