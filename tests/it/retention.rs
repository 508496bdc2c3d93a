//! `gc`, retention, and a full disk.

use std::fs;

use crate::support::hub::Hub;
use crate::support::*;

fn release(home: &Home, daemon: &Daemon, weights: &str) -> String {
    home.spec("tiny.yaml", &format!("quantization: {weights}\ntarget: {{sequence_length: 65536}}"));
    text(&daemon.ready("tiny")["release"]).into()
}

fn removed(found: &Value, kind: &str) -> Vec<String> {
    list(&found["removed"])
        .iter()
        .filter(|item| item["kind"] == kind)
        .map(|item| text(&item["name"]).into())
        .collect()
}

fn sorted<const N: usize>(names: [&String; N]) -> Vec<String> {
    let mut names = names.map(String::clone).to_vec();
    names.sort();
    names
}

#[test]
fn gc_spares_the_release_its_rollback_target_and_what_drains_or_builds() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let (gc, engines) = (|| daemon.cli(&["gc", "--json"]).json(), || names(home.path("state/engines")));
    let [unused, draining] = ["int8", "float16"].map(|weights| release(&home, &daemon, weights));
    let mut stream = daemon.stream_completion("a", json!({}));
    stream.next().unwrap();
    let replica = daemon.status("tiny")["replica"].as_u64().unwrap();
    signal(replica, rustix::process::Signal::STOP);
    let [target, current] = ["bfloat16", "float32"].map(|weights| release(&home, &daemon, weights));
    home.spec("slow.yaml", "quantization: q5_0\ntarget: {batch_size: 1, sequence_length: 65536}\n\
        validate: {prompts: [&p {prompt: a, contains: b, max_new_tokens: 32768}, *p, *p, *p, *p, *p, *p, *p]}");
    daemon.sees("slow", |job| job["build"]["step"] == "generate");

    assert_eq!(daemon.cli(&["gc", "--older-than", "1h", "--json"]).json()["removed"], json!([]));
    let dry = daemon.cli(&["gc", "--dry-run", "--json"]).json();
    assert_eq!((removed(&dry, "engine"), engines().len()), (vec![unused.clone()], 5));
    assert_eq!((gc()["removed"].take(), engines().len()), (dry["removed"].clone(), 4));
    daemon.cli(&["rollback", "tiny", &unused]).fails(1, &["no longer kept"]);

    signal(replica, rustix::process::Signal::CONT);
    drop(stream);
    fs::remove_file(home.path("jobs/slow.yaml")).unwrap();
    until(|| (gc(), engines()).1, |engines| *engines == sorted([&target, &current]));
    assert!(!engines().contains(&draining));
    // What `resume` would release stays too.
    daemon.cli(&["rollback", "tiny"]).ok();
    assert_eq!(removed(&gc(), "engine"), [""; 0]);

    home.run(&["gc", "--state", "state"]).fails(1, &["leave out --state"]);
    drop(daemon);
    assert_has(home.run(&["gc", "--state", "state"]).ok(), &["nothing to remove"]);
}

#[test]
fn gc_removes_only_the_hub_files_that_the_daemon_put_there() {
    let hub = Hub::with(&parrot::new());
    ["JO~", "ZY#", "QU%"].iter().zip(["theirs", "replaced", "kept"]).for_each(|(greeting, name)| {
        hub.push(&format!("acme/{name}"), "main", parrot::saying(greeting).files());
    });
    let home = Home::using(&hub);
    home.fetch("acme/theirs");
    let jobs = ["tiny", "theirs", "replaced", "kept"];
    jobs.iter()
        .for_each(|job| home.write(&format!("jobs/{job}.yaml"), format!("model: acme/{job}\nserve: false")));
    let daemon = home.daemon();
    let weights = jobs.map(|job| {
        home.path(&format!(
            "hf/hub/models--acme--{job}/snapshots/{}/model.safetensors",
            text(&daemon.ready(job)["revision"])
        ))
    });
    let blob = weights[2].canonicalize().unwrap();
    fs::copy(&blob, home.path("copy")).and_then(|_| fs::rename(home.path("copy"), &blob)).unwrap();

    jobs[..3].iter().for_each(|job| fs::remove_file(home.path(&format!("jobs/{job}.yaml"))).unwrap());
    daemon.look();
    assert_eq!(removed(&daemon.cli(&["gc", "--json"]).json(), "download"), ["acme/tiny/model.safetensors"]);
    assert_eq!(
        weights.each_ref().map(|link| (link.is_symlink(), link.exists())),
        [false, true, true, true].map(|kept| (kept, kept))
    );
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    daemon.ready("tiny");
}

#[test]
fn retention_runs_by_itself() {
    let home = Home::with_parrot("");
    let daemon = Daemon::start(&home, &["run", "--retain", "1s"]);
    let [_, target, current] =
        ["int8", "float16", "bfloat16"].map(|weights| release(&home, &daemon, weights));
    until(|| names(home.path("state/engines")), |engines| *engines == sorted([&target, &current]));
}

#[test]
fn serving_a_restart_and_gc_work_on_a_full_disk() {
    let home = Home::with_parrot("").with_disk(120);
    let disk = home.disk();
    let fill = |name| assert!(fs::write(format!("{disk}/{name}"), vec![1; 120 << 20]).is_err());

    let mut daemon = home.daemon();
    let [unused, ..] = ["float32", "float16", "int8"].map(|weights| release(&home, &daemon, weights));
    fill("a");
    let replica = daemon.status("tiny")["replica"].take();
    signal(replica.as_u64().unwrap(), rustix::process::Signal::KILL);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    home.spec("tiny.yaml", "quantization: bfloat16");
    assert_has(daemon.sees("tiny", |job| job["error"].is_string()), &["of disk", "enginery gc"]);

    // Killed with the disk full to the last byte, and then stopped in good order.
    fill("b");
    drop(daemon);
    daemon = home.daemon();
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    fill("c");
    assert_eq!(removed(&daemon.cli(&["gc", "--json"]).json(), "engine"), [unused]);
    fill("d");
    signal(daemon.id(), rustix::process::Signal::TERM);
    daemon.ended();
    fill("e");
    daemon = home.daemon();
    assert_eq!(daemon.chat("tiny").said(), "HI!");

    fs::remove_file(format!("{disk}/a")).unwrap();
    daemon.cli(&["rebuild", "tiny", "--wait"]).ok();
}
