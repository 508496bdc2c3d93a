//! The daemon follows its folder. `Daemon::sees` relies on file events alone.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::*;

fn is_ready(job: &Value) -> bool {
    job["phase"] == "ready"
}

fn with_alias(alias: &str) -> String {
    format!("serve: {{aliases: [{alias}]}}")
}

#[test]
fn adding_editing_renaming_and_deleting_take_effect() {
    let home = Home::new();
    parrot::new().save(home.path("model"));
    let daemon = home.daemon();
    let both = [home.spec_text("name: a"), home.spec_text("name: b")].join("---\n");
    home.write("jobs/team/deep/both.yml", both);
    home.spec("c.YAML", "");
    let [a, _, c] = ["a", "b", "c"].map(|job| daemon.sees(job, is_ready));
    assert_eq!((&a["file"], &a["release"]), (&json!("team/deep/both.yml"), &c["release"]));

    home.spec("c.YAML", "quantization: float16");
    daemon.sees("c", |job| is_ready(job) && job["release"] != c["release"]);

    fs::rename(home.path("jobs/team"), home.path("jobs/crew")).unwrap();
    let moved = daemon.sees("a", |job| job["file"] == "crew/deep/both.yml");
    assert_eq!((&moved["build"], &moved["replica"]), (&a["build"], &a["replica"]));

    fs::rename(home.path("jobs/c.YAML"), home.path("jobs/d.yaml")).unwrap();
    daemon.sees("d", is_ready);
    assert_eq!(daemon.jobs(), ["a", "b", "d"]);

    fs::remove_dir_all(home.path("jobs/crew")).unwrap();
    fs::remove_file(home.path("jobs/d.yaml")).unwrap();
    until(|| (daemon.jobs(), daemon.children()), |(jobs, children)| jobs.is_empty() && children.is_empty());
    daemon.chat("a").refused(404, &["no model `a`"]);
    assert_eq!(names(home.path("state/engines")).len(), 2);
}

#[test]
fn an_edit_costs_what_it_must() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let first = daemon.ready("tiny");
    let edit = |more: &str| {
        home.spec("tiny.yaml", more);
        daemon.ready("tiny")
    };
    let kept = |job: &Value, was: &Value| ["release", "build", "replica"].map(|key| job[key] == was[key]);

    home.write(
        "jobs/tiny.yaml",
        format!("\u{feff}# A comment\r\n{}", home.spec_text("").replace('\n', "\r\n")),
    );
    assert_eq!(kept(&daemon.ready("tiny"), &first), [true; 3]);
    assert_eq!(kept(&edit(&with_alias("other")), &first), [true; 3]);
    assert_eq!(kept(&edit("serve: {defaults: {max_new_tokens: 1}}"), &first), [true, true, false]);
    assert_eq!(daemon.chat("tiny").said(), "H");

    for gated_again in ["validate: {min_top1: 0.5}", "target: {batch_size: 2}"] {
        assert_eq!(kept(&edit(gated_again), &first)[..2], [true, false]);
        let steps = daemon.steps("tiny");
        assert!(steps.contains(&"compare".into()) && !steps.contains(&"compile".into()), "{steps:?}");
    }
    assert_eq!(kept(&edit("quantization: float16"), &first), [false; 3]);
}

#[test]
fn a_broken_spec_keeps_its_release_and_spares_the_others() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let before = daemon.ready("tiny");
    home.spec("tiny.yaml", "target:\n\tbatch_size: 2");
    home.write("jobs/two.yaml", format!("name: [\n---\n{}", home.spec_text("name: sound")));

    daemon.sees("two", |job| job["phase"] == "failed");
    let broken = daemon.sees("tiny", |job| job["phase"] == "failed");
    assert_has(&broken["error"], &["tiny.yaml:3", "tab"]);
    assert_has(daemon.cli(&["status"]).ok(), &["tiny.yaml:3", "two.yaml:1", "hint: indent with spaces"]);
    assert_eq!((&broken["release"], &broken["replica"]), (&before["release"], &before["replica"]));
    daemon.ready("sound");
    assert_eq!([daemon.chat("tiny").said(), daemon.chat("sound").said()], ["HI!"; 2]);

    home.spec("tiny.yaml", "");
    assert_eq!(daemon.sees("tiny", is_ready), before);
}

#[test]
fn a_name_or_an_alias_leads_to_one_job() {
    let home = Home::with_parrot(&with_alias("default"));
    let daemon = home.daemon();
    let before = daemon.ready("tiny");

    home.spec("another.yaml", &with_alias("default"));
    daemon.wait("another").fails(1, &["another.yaml:1", "`default`", "the job `tiny`"]);
    home.spec("another.yaml", "name: tiny\nquantization: float16");
    daemon.wait("tiny").fails(1, &["duplicate `name`", "another.yaml:1", "tiny.yaml:1"]);
    assert_eq!(daemon.chat("default").ok()["system_fingerprint"], before["release"]);

    fs::remove_file(home.path("jobs/another.yaml")).unwrap();
    assert_eq!(daemon.ready("tiny"), before);
}

#[test]
fn a_missing_folder_removes_nothing() {
    let home = Home::with_parrot("");
    let before = home.daemon().ready("tiny");
    fs::rename(home.path("jobs"), home.path("away")).unwrap();
    let daemon = home.daemon();
    assert_has(daemon.cli(&["status"]).ok(), &["error: ", "jobs", "no job is removed"]);
    assert_eq!(daemon.chat("tiny").ok()["system_fingerprint"], before["release"]);

    // Root can read any folder, but not through a link that leads nowhere.
    symlink(home.path("nowhere"), home.path("jobs")).unwrap();
    daemon.wait("tiny").fails(1, &["jobs"]);
    assert_eq!(daemon.chat("tiny").said(), "HI!");

    fs::remove_file(home.path("jobs")).unwrap();
    home.write("away/tiny.yaml", home.spec_text(&with_alias("back")));
    fs::rename(home.path("away"), home.path("jobs")).unwrap();
    daemon.sees("tiny", |job| job["aliases"] == json!(["back"]));
}

#[test]
fn an_unreadable_subfolder_keeps_its_jobs() {
    let home = Home::with_parrot("");
    home.write("mount/far.yaml", home.spec_text(""));
    symlink(home.path("mount"), home.path("jobs/team")).unwrap();
    let daemon = home.daemon();
    daemon.ready("far");
    fs::rename(home.path("mount"), home.path("unmounted")).unwrap();
    assert_has(&daemon.look()["problems"], &["team"]);
    daemon.wait("far").fails(1, &["team"]);
    daemon.ready("tiny");
    assert_eq!(daemon.chat("far").said(), "HI!");
}

#[test]
fn saves_by_rename_are_all_seen_and_an_editors_files_are_no_specs() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let before = daemon.ready("tiny");
    for litter in
        [".tiny.yaml.swp", "tiny.yaml~", "#tiny.yaml#", "tiny.yaml.bak", "_base.yaml", ".git/x.yaml"]
    {
        home.spec(litter, "name: litter");
    }
    symlink("someone@host.1", home.path("jobs/.#tiny.yaml")).unwrap();
    for alias in ["one", "two", "three"] {
        fs::rename(home.path("jobs/tiny.yaml"), home.path("jobs/tiny.yaml~")).unwrap();
        home.spec("4913.tmp", &with_alias(alias));
        fs::rename(home.path("jobs/4913.tmp"), home.path("jobs/tiny.yaml")).unwrap();
        let after = daemon.sees("tiny", |job| job["aliases"] == json!([alias]));
        assert_eq!(after["replica"], before["replica"]);
    }
    assert_eq!((daemon.look()["problems"].take(), daemon.jobs()), (json!([]), vec!["tiny".into()]));
}

#[test]
fn a_config_map_is_one_job_that_follows_its_link() {
    let home = Home::new();
    parrot::new().save(home.path("model"));
    let point = |version: &str| {
        home.spec(&format!("..{version}/a.yaml"), &with_alias(version));
        symlink(format!("..{version}"), home.path("jobs/..data_tmp")).unwrap();
        fs::rename(home.path("jobs/..data_tmp"), home.path("jobs/..data")).unwrap();
    };
    point("v1");
    symlink("..data/a.yaml", home.path("jobs/a.yaml")).unwrap();
    let daemon = home.daemon();
    daemon.ready("a");
    for (old, new) in [("v1", "v2"), ("v2", "v3")] {
        point(new);
        fs::remove_dir_all(home.path(&format!("jobs/..{old}"))).unwrap();
        daemon.sees("a", |job| job["aliases"] == json!([new]));
        assert_eq!(daemon.jobs(), ["a"]);
    }
}

#[test]
fn a_truncated_spec_serves_on_and_then_builds_once() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let before = daemon.ready("tiny");
    home.write("jobs/tiny.yaml", "");
    daemon.sees("tiny", |job| job["error"].as_str().is_some_and(|error| error.contains("is empty")));
    assert_eq!(daemon.chat("tiny").ok()["system_fingerprint"], before["release"]);

    home.spec("tiny.yaml", "quantization: float16");
    let after = daemon.sees("tiny", is_ready);
    assert_eq!(after["build"]["id"], before["build"]["id"].as_i64().unwrap() + 1);
}

#[test]
fn a_changed_checkpoint_or_template_rebuilds_and_a_missing_one_keeps_the_release() {
    let home = Home::with_parrot("");
    home.write("jobs/tiny.yaml", "model: {path: ../model, chat_template: ../chat.jinja}");
    home.write("chat.jinja", "{{ messages[0].content }}:");
    let daemon = home.daemon();
    daemon.ready("tiny");

    parrot::saying("JO~").save(home.path("model"));
    until(|| daemon.chat("tiny").said(), |reply| reply == "JO~");
    home.write("chat.jinja", "{{ messages[0].content }}1");
    until(|| daemon.chat("tiny").said(), |reply| reply == "END.");

    fs::remove_dir_all(home.path("model")).unwrap();
    daemon.wait("tiny").fails(1, &["`model.path`"]);
    assert_eq!(daemon.chat("tiny").said(), "END.");
}

#[test]
fn a_spec_that_is_deleted_and_written_elsewhere_as_git_does_it_stays_the_same_job() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let before = daemon.ready("tiny");
    home.remove_spec_until_first_reading("tiny.yaml");
    home.spec("team/tiny.yaml", "");
    assert_eq!(daemon.sees("tiny", |job| job["file"] == "team/tiny.yaml")["replica"], before["replica"]);
}

#[test]
fn wait_does_not_answer_for_an_older_spec_while_a_checkpoint_is_being_copied() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    std::thread::scope(|scope| {
        parrot::saying("JO~").save(home.path("model"));
        let waiting = scope.spawn(|| daemon.get("/api/v1/jobs/tiny?fresh=true").ok());
        for length in (0..).take_while(|_| !waiting.is_finished()) {
            home.write("model/extra.safetensors", vec![0; length]);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        assert_ne!(waiting.join().unwrap()["phase"], "ready");
    });
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "JO~");
}

#[test]
fn an_alias_moves_even_from_a_job_whose_build_fails() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let stable = daemon.ready("tiny");
    home.spec("canary.yaml", &format!("quantization: float16\n{}", with_alias("live")));
    daemon.ready("canary");
    home.spec("canary.yaml", "validate: {max_perplexity: 1}");
    daemon.wait("canary").fails(1, &["perplexity"]);
    home.spec("tiny.yaml", &with_alias("live"));
    daemon.ready("tiny");
    assert_eq!(daemon.chat("live").ok()["system_fingerprint"], stable["release"]);
}

#[test]
fn correcting_the_serving_defaults_is_enough() {
    let home = Home::with_parrot("serve: {defaults: {stop_token_ids: [9999]}}");
    let daemon = home.daemon();
    daemon.wait("tiny").fails(1, &["stop_token_ids"]);
    home.spec("tiny.yaml", "serve: {defaults: {stop_token_ids: [33]}}");
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "HI");
}
