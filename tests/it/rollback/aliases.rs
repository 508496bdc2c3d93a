//! A name that moves to another job is answered by the old one until the new one is ready.

use super::models::*;
use crate::support::*;

fn with_aliases(model: &str, aliases: &str) -> String {
    spec(model, &format!("serve: {{aliases: [{aliases}]}}"))
}

#[test]
fn a_moved_alias_waits_for_a_new_job_that_is_broken_refused_or_building_also_after_a_restart() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "old", with_aliases("a", "default, dropped"));
    let load = Load::on(&daemon, &["default", "default"]);
    let move_to =
        |model: &str| commit(&home, &[("old", spec("a", "")), ("new", with_aliases(model, "default"))]);
    move_to("nowhere");
    daemon.wait("new").fails(1, &["`model.path`"]);
    assert_eq!(daemon.ready("old")["aliases"], json!(["default"]));
    daemon.chat("dropped").refused(404, &["no model"]);
    move_to("refused");
    daemon.wait("new").fails(1, &["the gate refused"]);
    assert_eq!(load.end(), [["HI!"]; 2]);

    drop(daemon);
    let daemon = home.daemon();
    let load = Load::on(&daemon, &["default", "default"]);
    move_to("b");
    daemon.ready("new");
    assert_eq!(daemon.chat("default").said(), "JO!");
    assert_eq!(load.end(), [["HI!", "JO!"]; 2]);
    daemon.sees("old", |job| job["aliases"] == json!([]));
}

#[test]
fn a_job_whose_spec_is_deleted_answers_to_its_moved_names_until_they_are_taken() {
    let home = home();
    let daemon = home.daemon();
    commit(&home, &[("old", with_aliases("a", "default")), ("new", spec("c", ""))]);
    daemon.ready("old");
    daemon.ready("new");
    let load = Load::on(&daemon, &["default", "old"]);
    commit(&home, &[("new", with_aliases("refused", "default, old"))]);
    daemon.wait("new").fails(1, &["the gate refused"]);
    daemon.wait("old").fails(1, &["its spec is gone", "until the job `new` does"]);
    daemon.cli(&["gc"]).ok();
    assert_eq!(load.end(), [["HI!"]; 2]);

    drop(daemon);
    let daemon = home.daemon();
    let load = Load::on(&daemon, &["default", "old"]);
    release(&home, &daemon, "new", with_aliases("b", "default, old"));
    assert_eq!(load.end(), [["HI!", "JO!"]; 2]);
    until(|| (daemon.jobs(), daemon.children().len()), |left| *left == (vec!["new".into()], 1));
}

#[test]
fn a_job_stops_keeping_an_alias_that_no_spec_has_any_more() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "old", with_aliases("a", "default"));
    let unserved = ("old", spec("a", "serve: false"));
    commit(&home, &[unserved.clone(), ("new", with_aliases("refused", "default"))]);
    daemon.wait("new").fails(1, &["the gate refused"]);
    assert_eq!(daemon.chat("default").said(), "HI!");
    commit(&home, &[unserved]);
    daemon.sees("old", |job| job["phase"] == "built");
    daemon.chat("default").refused(404, &["no model"]);
}

#[test]
fn two_jobs_swap_their_aliases_without_a_failed_request() {
    let home = home();
    let daemon = home.daemon();
    let apply = |first: String, second: String| {
        commit(&home, &[("first", first), ("second", second)]);
        daemon.ready("first");
        daemon.ready("second");
        ["blue", "green"].map(|alias| daemon.chat(alias).said())
    };
    apply(with_aliases("a", "blue"), with_aliases("b", "green"));
    let load = Load::on(&daemon, &["blue", "green"]);
    assert_eq!(apply(with_aliases("a", "green"), with_aliases("b", "blue")), ["JO!", "HI!"]);
    load.goes_on();
    assert_eq!(apply(with_aliases("c", "blue"), with_aliases("b", "green")), ["PQ!", "JO!"]);
    assert_eq!(load.end(), [["HI!", "JO!", "PQ!"], ["JO!", "HI!", "JO!"]]);
}

#[test]
fn a_job_s_name_becomes_an_alias_and_an_alias_a_job_s_name_without_a_failed_request() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "chat", spec("a", ""));
    let load = Load::on(&daemon, &["chat", "chat"]);
    let v1 = ("v1", spec("a", ""));
    commit(&home, &[v1.clone(), ("v2", with_aliases("b", "chat"))]);
    daemon.ready("v2");
    load.goes_on();
    commit(&home, &[v1, ("v2", spec("b", "")), ("chat", spec("c", ""))]);
    daemon.ready("chat");
    load.goes_on();
    commit(&home, &[("v3", with_aliases("c", "chat"))]);
    daemon.ready("v3");
    assert_eq!(load.end(), [["HI!", "JO!", "PQ!"]; 2]);
}
