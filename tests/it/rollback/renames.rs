//! A job that is renamed stays the same job.

use std::fs;

use super::models::*;
use crate::support::*;

const ALIAS: &str = "serve: {aliases: [default]}";

/// Releases `a` and then `b` as the job `chat`, and rolls back.
fn roll_back(home: &Home, daemon: &Daemon, more: &str) {
    release(home, daemon, "chat", spec("a", more));
    release(home, daemon, "chat", spec("b", more));
    daemon.cli(&["rollback", "chat"]).ok();
}

#[track_caller]
fn assert_holds(daemon: &Daemon, job: &str) {
    daemon.wait(job).fails(1, &["a rollback", &format!("enginery resume {job}")]);
    assert_eq!((daemon.chat(job).said(), daemon.jobs()), ("HI!".into(), vec![job.into()]));
    assert_eq!(history(daemon, job).last().unwrap()["build"], 1);
}

#[test]
fn git_mv_carries_the_hold_the_history_and_the_service_over() {
    let home = home();
    let repo = Repo::new(&home);
    let push = |model: &str| {
        repo.write("chat.yaml", &format!("model: {}\n{GATE}\n{ALIAS}", home.path(model).display())).push();
    };
    push("a");
    let daemon = repo.daemon(&[]);
    daemon.ready("chat");
    push("b");
    daemon.ready("chat");
    let before = daemon.cli(&["rollback", "chat", "--json"]).json();
    let releases = history(&daemon, "chat");
    let load = Load::on(&daemon, &["default", "default"]);

    repo.git(&["mv", "chat.yaml", "assistant.yaml"]);
    repo.push();
    assert_holds(&daemon, "assistant");
    assert_eq!(load.end(), [["HI!"]; 2]);
    let after = daemon.status("assistant");
    assert_eq!((&after["replica"], &after["build"]), (&before["replica"], &before["build"]));
    assert_eq!(history(&daemon, "assistant"), releases);
    assert_has(daemon.cli(&["logs", "assistant"]).ok(), &["rolled back", "renamed from `chat`"]);
    daemon.chat("chat").refused(404, &["no model `chat`"]);
    until(
        || daemon.get("/metrics").body.to_string(),
        |all| all.contains(r#"tokens_total{model=\"assistant\""#),
    );

    daemon.cli(&["resume", "assistant"]).ok();
    daemon.ready("assistant");
    assert_eq!(daemon.chat("default").said(), "JO!");
}

#[test]
fn a_hold_follows_a_rename_with_an_edit_across_a_restart_or_in_two_steps() {
    let home = home();
    let mut daemon = home.daemon();
    roll_back(&home, &daemon, "quantization: float16");
    let twin = "quantization: {weights: float16, embedding: float16}";

    commit(&home, &[("edited", spec("b", twin))]);
    assert_holds(&daemon, "edited");
    commit(&home, &[("edited", spec("b", &format!("{twin}\nname: by-key")))]);
    assert_holds(&daemon, "by-key");

    drop(daemon);
    commit(&home, &[("restarted", spec("b", "quantization: float16"))]);
    daemon = home.daemon();
    assert_holds(&daemon, "restarted");

    commit(&home, &[]);
    assert_eq!(daemon.look()["jobs"], json!([]));
    commit(&home, &[("later", spec("b", "quantization: float16"))]);
    assert_holds(&daemon, "later");
}

#[test]
fn a_rename_in_parts_fails_no_request() {
    let home = home();
    let daemon = home.daemon();
    roll_back(&home, &daemon, ALIAS);
    let load = Load::on(&daemon, &["default"]);

    home.remove_spec_until_first_reading("chat.yaml");
    home.write("jobs/written.yaml", spec("b", ALIAS));
    daemon.sees("written", |job| job["phase"] == "suspended");
    assert_holds(&daemon, "written");

    home.write("jobs/copied.yaml", spec("b", ALIAS));
    daemon.wait("copied").fails(1, &["already names the job `written`"]);
    fs::remove_file(home.path("jobs/written.yaml")).unwrap();
    assert_holds(&daemon, "copied");

    commit(&home, &[("mistyped", spec("b", &format!("{ALIAS}\nquantisation: int8")))]);
    daemon.wait("mistyped").fails(1, &["unknown key"]);
    commit(&home, &[("mistyped", spec("b", ALIAS))]);
    assert_holds(&daemon, "mistyped");
    assert_eq!(load.end(), [["HI!"]]);
}

#[test]
fn a_job_that_takes_a_held_job_s_alias_or_spec_takes_its_hold_and_no_other_job_does() {
    let home = home();
    let daemon = home.daemon();
    roll_back(&home, &daemon, ALIAS);
    let load = Load::on(&daemon, &["default"]);

    commit(&home, &[("chat", spec("b", ALIAS)), ("trial", spec("b", "")), ("other", spec("c", ""))]);
    daemon.ready("trial");
    daemon.ready("other");
    assert_eq!(daemon.chat("trial").said(), "JO!");

    commit(&home, &[("chat", spec("c", "")), ("trial", spec("b", ALIAS)), ("other", spec("b", ""))]);
    for job in ["trial", "other"] {
        daemon.wait(job).fails(1, &["a rollback", &format!("enginery resume {job}")]);
    }
    daemon.ready("chat");
    assert_eq!(daemon.chat("other").said(), "PQ!");
    assert_eq!(load.end(), [["HI!", "PQ!"]]);

    daemon.cli(&["resume", "trial"]).ok();
    daemon.ready("trial");
    assert_eq!(daemon.chat("default").said(), "JO!");
}

#[test]
fn a_new_name_for_another_model_waits_for_that_model() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "chat", spec("a", ALIAS));
    let load = Load::on(&daemon, &["default"]);
    commit(&home, &[("next", spec("refused", ALIAS))]);
    daemon.wait("next").fails(1, &["the gate refused"]);
    daemon.chat("next").refused(424, &["its job is failed"]);
    let status = daemon.status("next");
    assert!(text(&status["model"]).ends_with("/a") && text(&status["spec_model"]).ends_with("/refused"));

    release(&home, &daemon, "next", spec("b", ALIAS));
    assert_eq!(daemon.chat("next").said(), "JO!");
    daemon.cli(&["rollback", "next"]).ok();
    assert_eq!(daemon.chat("next").said(), "HI!");
    assert_eq!(load.end(), [["HI!", "JO!", "HI!"]]);

    // A spec that has nothing of the old one is another job.
    release(&home, &daemon, "stranger", spec("c", ""));
    assert_eq!(history(&daemon, "stranger").len(), 1);
}

#[test]
fn a_new_name_for_another_fine_tune_or_for_a_held_job_s_next_model_waits_too() {
    let home = home();
    let daemon = home.daemon();
    let tuned = |adapter: &str, reply: &str| {
        save_adapter(&home, adapter, reply);
        let gate = "validate: {tokens: 32, skip: [speed], prompts: [{chat: Hi, contains: END}]}";
        format!("model: {{path: ../a, lora: [{{path: ../{adapter}}}]}}\n{gate}")
    };
    release(&home, &daemon, "sql", tuned("sql", "END."));
    commit(&home, &[("legal", tuned("legal", "K"))]);
    daemon.wait("legal").fails(1, &["the gate refused"]);
    daemon.chat("legal").refused(424, &["its job is failed"]);

    roll_back(&home, &daemon, ALIAS);
    commit(&home, &[("next", spec("refused", ALIAS))]);
    daemon.wait("next").fails(1, &["the gate refused"]);
    daemon.chat("next").refused(424, &["its job is failed"]);
    assert_eq!(daemon.chat("default").said(), "HI!");
}

#[test]
fn a_job_that_takes_the_name_of_a_removed_one_carries_on_and_gets_its_hold() {
    let home = home();
    let daemon = home.daemon();
    roll_back(&home, &daemon, "");
    commit(&home, &[]);
    daemon.look();
    release(&home, &daemon, "later", spec("c", ALIAS));
    let releases = history(&daemon, "later");
    let load = Load::on(&daemon, &["default"]);
    release(&home, &daemon, "chat", spec("c", ALIAS));
    assert_eq!(history(&daemon, "chat"), releases);
    commit(&home, &[("chat", spec("b", ALIAS))]);
    daemon.wait("chat").fails(1, &["a rollback"]);
    assert_eq!(load.end(), [["PQ!"]]);
}
