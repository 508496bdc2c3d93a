//! What earlier versions wrote or promised holds, and what later ones wrote is left alone.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::support::case::files_in;
use crate::support::hub::Hub;
use crate::support::*;

/// Each word of the public contract: spec keys and their choices, commands and flags, routes, and the JSON's fields.
fn contract(home: &Home, daemon: &Daemon) -> BTreeSet<String> {
    fn keys(schema: &Value, path: &str, all: &mut BTreeSet<String>) {
        all.insert(path.into());
        all.extend(schema["enum"].as_array().into_iter().flatten().map(|word| format!("{path} = {word}")));
        schema["anyOf"]
            .as_array()
            .into_iter()
            .flatten()
            .chain(schema.get("items"))
            .for_each(|form| keys(form, path, all));
        schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, own)| keys(own, &format!("{path}.{key}"), all));
    }
    fn fields(value: &Value, path: &str, all: &mut BTreeSet<String>) {
        match value {
            Value::Object(own) => {
                own.iter().for_each(|(key, own)| fields(own, &format!("{path}.{key}"), all))
            }
            Value::Array(own) => own.iter().for_each(|own| fields(own, &format!("{path}[]"), all)),
            Value::Null => {}
            Value::Bool(_) => _ = all.insert(format!("{path}: boolean")),
            Value::Number(_) => _ = all.insert(format!("{path}: number")),
            Value::String(_) => _ = all.insert(format!("{path}: text")),
        }
    }
    let mut all = BTreeSet::new();
    keys(&home.run(&["schema", "job"]).json(), "spec", &mut all);
    for (route, methods) in home.run(&["schema", "openapi"]).json()["paths"].as_object().unwrap() {
        all.extend(methods.as_object().unwrap().keys().map(|method| format!("route {method} {route}")));
    }
    let help = home.run(&["--help"]).ok();
    let commands = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        let help = home.run(&[command, "--help"]).ok();
        let options = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
        let flags = options.filter_map(|line| line.split([' ', '[']).find(|word| word.starts_with("--")));
        all.extend(flags.map(|flag| format!("enginery {command} {flag}")));
    }
    for command in
        ["status", "status tiny", "history tiny", "report tiny", "pin tiny", "plan jobs", "gc --dry-run"]
    {
        let words: Vec<_> = command.split(' ').chain(["--json"]).collect();
        fields(&daemon.cli(&words).json(), &format!("`{command}` "), &mut all);
    }
    fields(&daemon.chat("tiny").ok(), "chat ", &mut all);
    all
}

/// Builds the specs from two commits of a model, so that there is a release to roll back to. A job named
/// `held` is rolled back.
fn live_through(jobs: &Path) -> (Hub, Home, BTreeSet<String>) {
    let hub = Hub::with(&parrot::new());
    let home = Home::using(&hub);
    files_in(jobs).iter().for_each(|(name, bytes)| home.write(&format!("jobs/{name}"), bytes));
    let daemon = home.daemon();
    daemon.jobs().iter().for_each(|job| _ = daemon.ready(job));
    hub.push("acme/tiny", "main", parrot::saying("JO!").files());
    daemon.cli(&["rebuild", "tiny", "--wait"]).ok();
    if daemon.jobs().contains(&"held".into()) {
        daemon.cli(&["rebuild", "held", "--wait"]).ok();
        daemon.cli(&["rollback", "held"]).ok();
    }
    let contract = contract(&home, &daemon);
    drop(daemon);
    (hub, home, contract)
}

fn is_small(name: &str) -> bool {
    ["manifest.json", "report.json", ".db"].iter().any(|end| name.ends_with(end))
}

/// No weights are stored, so they come from `new`. The same recipes give the same bytes, which the stored manifests check.
fn restore(fixture: &Path, new: &Home, home: &Home) {
    let large = files_in(&new.path("state/engines")).into_iter().filter(|(name, _)| !is_small(name));
    large.for_each(|(name, bytes)| home.write(&format!("state/engines/{name}"), bytes));
    files_in(fixture).iter().for_each(|(name, bytes)| home.write(name, bytes));
}

/// With ENGINERY_NEW_FIXTURE=NAME, it first stores what this version makes of tests/releases/NAME/jobs.
#[test]
fn the_specs_the_output_and_the_state_folder_of_every_release_still_hold() {
    for name in names(project("tests/releases")) {
        let fixture = project(&format!("tests/releases/{name}"));
        let (_hub, new, contract) = live_through(&fixture.join("jobs"));
        if std::env::var("ENGINERY_NEW_FIXTURE").is_ok_and(|wanted| wanted == name) {
            new.run(&["backup", fixture.join("state").to_str().unwrap()]).ok();
            let large = files_in(&fixture.join("state")).into_keys().filter(|name| !is_small(name));
            large.for_each(|name| fs::remove_file(fixture.join("state").join(name)).unwrap());
            fs::write(
                fixture.join("contract.txt"),
                contract.iter().map(|word| format!("{word}\n")).collect::<String>(),
            )
            .unwrap();
        }
        let promised = fs::read_to_string(fixture.join("contract.txt")).unwrap();
        assert_eq!(promised.lines().filter(|word| !contract.contains(*word)).collect::<Vec<_>>(), [""; 0]);

        let home = Home::new();
        restore(&fixture, &new, &home);
        let daemon = home.daemon();
        assert_eq!(
            ["tiny", "default", "small"].map(|model| daemon.chat(model).said()),
            ["JO!", "JO!", "HI!"]
        );
        assert_eq!(list(&daemon.cli(&["history", "tiny", "--json"]).json()["releases"]).len(), 2);
        assert_has(daemon.cli(&["logs", "tiny"]).ok(), &["released the engine"]);
        assert_has(daemon.cli(&["report", "export"]).ok(), &["passed in simulation"]);
        daemon.cli(&["rollback", "tiny"]).ok();
        assert_eq!(daemon.chat("tiny").said(), "HI!");
    }
}

#[test]
fn an_upgrade_compiles_nothing_and_a_stored_hold_blocks_its_bytes() {
    let fixture = project("tests/releases/0.1.0-24ac276");
    let (hub, new, _) = live_through(&fixture.join("jobs"));
    let home = Home::using(&hub);
    restore(&fixture, &new, &home);
    let engines = names(home.path("state/engines"));
    let daemon = home.daemon();
    for job in ["tiny", "small", "export"] {
        daemon.ready(job);
    }
    daemon.wait("held").fails(1, &["a rollback", "enginery resume held"]);
    daemon.sees("held", |job| job["unproven"].is_null());
    let log = daemon.log();
    assert!(log.matches("passed the gate").count() == 4 && !log.contains("compile took"), "{log}");
    assert_eq!(names(home.path("state/engines")), engines);
    let releases = daemon.cli(&["history", "held", "--json"]).json()["releases"].take();
    assert_eq!(
        list(&releases).iter().map(|release| &release["barred"]).collect::<Vec<_>>(),
        [false, true, false]
    );

    fs::remove_file(home.path("jobs/held.yaml")).unwrap();
    home.write(
        "jobs/renamed.yaml",
        "extends: _base.yaml\nquantization: {weights: float16, embedding: float16}",
    );
    daemon.wait("renamed").fails(1, &["a rollback"]);
    assert_eq!(daemon.chat("renamed").said(), "HI!");
    daemon.cli(&["resume", "renamed"]).ok();
    daemon.ready("renamed");
    assert_eq!(daemon.chat("renamed").said(), "JO!");
}

#[test]
fn a_state_folder_of_a_newer_version_is_refused_untouched() {
    let home = Home::with_parrot("");
    home.daemon().ready("tiny");
    home.sql(
        "INSERT INTO _sqlx_migrations VALUES (999, 'later', 0, 1, x'00', 0); PRAGMA wal_checkpoint(TRUNCATE)",
    );
    home.run(&["backup", "newer"]).ok();
    let before = (files_in(&home.path("newer")), names(home.path("newer")));
    for command in [&["run", "--listen", "127.0.0.1:0"][..], &["gc"]] {
        for state in ["newer", "state"] {
            home.run(&[command, &["--state", state]].concat()).fails(1, &["was written by a newer Enginery"]);
        }
    }
    assert!(before == (files_in(&home.path("newer")), names(home.path("newer"))));
}

#[test]
fn a_backup_of_a_running_daemon_serves_and_rolls_back_without_the_model() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    parrot::saying("JO~").save(home.path("model"));
    daemon.ready("tiny");
    assert_eq!(list(&home.run(&["backup", "saved", "--json"]).json()["engines"]).len(), 2);
    home.run(&["backup", "saved"]).fails(2, &["is not empty"]);
    home.run(&["backup", "other", "--state", "jobs"]).fails(2, &["is not a daemon's state folder"]);
    drop(daemon);

    until(|| home.processes(), Vec::is_empty);
    ["state", "model"].into_iter().for_each(|folder| fs::remove_dir_all(home.path(folder)).unwrap());
    fs::rename(home.path("saved"), home.path("state")).unwrap();
    let daemon = home.daemon();
    assert_eq!(daemon.chat("tiny").said(), "JO~");
    daemon.cli(&["rollback", "tiny"]).ok();
    assert_eq!(daemon.chat("tiny").said(), "HI!");
}
