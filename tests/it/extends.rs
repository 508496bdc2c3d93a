//! `extends`, `labels` and `--select`.

use crate::support::*;

fn plan(home: &Home) -> Value {
    home.run(&["plan", "jobs", "--json"]).json()["jobs"][0].take()
}

#[test]
fn a_spec_is_merged_over_its_bases_whose_paths_are_their_own() {
    let home = Home::with_parrot("");
    home.write("common/root.yaml", "model: ../model\nquantization: float16\nvalidate: {max_kl: 0.5, min_top1: 0.5, file: text.txt, skip: [speed]}");
    home.write("common/text.txt", "The river runs past the mill, and on to the sea.");
    home.write(
        "jobs/_base.yaml",
        "extends: ../common/root.yaml\ntarget: {batch_size: 2, sequence_length: 64}",
    );
    let spec = "extends: ./_base.yaml\nquantization: {kv_cache: float32}\ntarget:\n  # batch_size: 3\nvalidate: {max_kl: 0.25, min_top1: null, skip: [tokenizer]}";
    home.write("jobs/tiny.yaml", spec);
    let found = plan(&home);
    assert_eq!((&found["name"], &found["precision"]["weights"]), (&json!("tiny"), &json!("f16")));
    assert_eq!(found["load"], json!({ "batch_size": 2, "sequence_length": 64, "kv_cache": "float32" }));
    assert_eq!(
        ["max_kl", "min_top1", "skip"].map(|key| &found["limits"][key]),
        [&json!(0.25), &json!(0.95), &json!(["tokenizer"])]
    );
    assert!(found["defaults"]["validate.tokens"].as_u64() < Some(100));
}

#[test]
fn another_model_does_not_inherit_the_base_s_revision() {
    let hub = hub::Hub::with(&parrot::new());
    hub.push("acme/old", "v1", parrot::new().files());
    let home = Home::using(&hub);
    parrot::new().save(home.path("model"));
    home.write("jobs/_base.yaml", "model: {hub: acme/old, revision: v1, follow: 1h}");
    for (model, expected) in
        [("{follow: 2h}", "acme/old@v1"), ("acme/tiny", "acme/tiny"), ("../model", "/model")]
    {
        home.write("jobs/tiny.yaml", format!("extends: _base.yaml\nmodel: {model}"));
        assert!(text(&plan(&home)["model"]).ends_with(expected), "{model}");
    }
}

#[test]
fn a_fault_in_a_base_names_both_files() {
    let home = Home::with_parrot("extends: _base.yaml");
    let refused = |words: &[&str]| {
        home.run(&["plan", "jobs"]).fails(1, &[&["tiny.yaml:2: `extends`: _base.yaml"], words].concat())
    };
    refused(&["cannot be read"]);
    for (base, cause) in [
        ("\n\nquantisation: int4", "_base.yaml:3: unknown key `quantisation`"),
        ("a:\n\tb: 1", "_base.yaml:2: a tab"),
        ("extends: tiny.yaml", "circle"),
        ("name: a\n---\nname: b", "exactly one spec"),
    ] {
        home.write("jobs/_base.yaml", base);
        refused(&[cause]);
    }
}

#[test]
fn times_pins_and_labels_are_held_to_their_forms() {
    let home = Home::new();
    for (spec, cause) in [
        ("model: {hub: a/b, follow: often}", "`model.follow` must be a time"),
        ("model: {path: ., follow: 1h}", "`model.follow` has no effect on a folder"),
        (&format!("model: {{hub: a/b, revision: {}, follow: 1h}}", "a".repeat(40)), "is a commit"),
        ("model: {engine: ../../up@1}", "must be `ID@DIGEST`"),
        ("model: {hub: a/b, engine: x}", "only one of them"),
        ("model: a/b\nserve: {idle_unload: 0}", "from a second to a year"),
        ("model: a/b\nserve: {idle_unload: 1m, pinned: true}", "no effect on a job that is `pinned`"),
        ("model: a/b\nlabels: {env: 'a,b'}", "`labels.env` cannot be selected"),
        ("model: a/b\nlabels: {env: [a]}", "`labels.env` must be a text"),
    ] {
        home.write("jobs/tiny.yaml", spec);
        home.run(&["plan", "jobs"]).fails(1, &["tiny.yaml:", cause]);
    }
}

#[test]
fn a_daemon_has_only_the_jobs_that_it_selects_and_a_broken_label_removes_none() {
    let home = Home::new();
    parrot::new().save(home.path("model"));
    home.spec("_base.yaml", "name: tiny");
    let spec =
        |env: &str| format!("extends: _base.yaml\nlabels: {{env: {env}}}\nserve: {{aliases: [{env}]}}");
    ["prod", "staging"].iter().for_each(|env| home.write(&format!("jobs/{env}.yaml"), spec(env)));
    home.spec("unlabelled.yaml", "");
    let daemon = Daemon::start(&home, &["run", "--select", "env=prod"]);
    let first = daemon.ready("tiny");
    assert_eq!(
        (daemon.jobs(), &first["aliases"], &first["labels"]),
        (vec!["tiny".into()], &json!(["prod"]), &json!({ "env": "prod" }))
    );

    for broken in [spec("staging") + "\nvalidat: 1", "[".into()] {
        home.write("jobs/staging.yaml", broken);
        assert_eq!((daemon.ready("tiny"), daemon.jobs().len()), (first.clone(), 1));
    }
    home.write("jobs/prod.yaml", spec("prod").replace("labels", "lables"));
    daemon.wait("tiny").fails(1, &["did you mean `labels`"]);
    assert_eq!(daemon.chat("prod").said(), "HI!");

    home.write("jobs/prod.yaml", spec("prod"));
    home.spec("_base.yaml", "name: tiny\nquantization: float16");
    daemon.sees("tiny", |job| job["phase"] == "ready" && job["release"] != first["release"]);
    home.write("jobs/prod.yaml", spec("retired"));
    until(|| daemon.jobs(), Vec::is_empty);
}

#[test]
fn a_base_s_draft_adapters_and_publishing_are_its_own_and_can_be_replaced_or_removed() {
    let home = Home::with_parrot("");
    let serve = "serve: {draft: {path: ./lost-draft}, adapters: {sql: {path: ./lost-sql}}}";
    home.write("common/base.yaml", format!("model: ../model\n{serve}\npublish: {{hub: nobody}}"));
    let planned = |more: &str| {
        home.write("jobs/tiny.yaml", format!("extends: ../common/base.yaml\n{more}"));
        home.run(&["plan", "jobs"])
    };
    planned("serve: false").fails(1, &["`publish.hub` cannot be `nobody`"]);
    planned("publish: null\nserve: {draft: null}").fails(1, &["common/lost-sql"]);
    planned("publish: null\nserve: {adapters: null}").fails(1, &["common/lost-draft"]);
    planned("publish: null\nserve: {draft: {path: ../model}, adapters: {sql: null}}").ok();
    planned("publish: null\nserve: {draft: {hub: a/b}, adapters: {sql: {hub: a/b}}}")
        .fails(3, &["cannot be reached"]);
}
