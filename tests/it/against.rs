//! `enginery plan --against`.

use crate::support::*;

/// Each job with its edit, and what that would do.
const EDITS: [(&str, &str, &str); 9] = [
    ("cache", "quantization: {kv_cache: float32}", "revalidate"),
    ("comment", "# a comment", "unchanged"),
    ("label", "labels: {team: a}", "update"),
    ("limit", "validate: {max_kl: 0.5}", "revalidate"),
    ("names", "serve: {aliases: ['a|<b>`@all']}", "reload"),
    ("slots", "target: {batch_size: 2}", "revalidate"),
    ("spelling", "quantization: Q8_0", "unchanged"),
    ("unserved", "serve: false", "reload"),
    ("weights", "quantization: float16", "rebuild"),
];

#[test]
fn it_says_what_the_daemon_then_does_against_a_ref_a_repository_or_the_daemon() {
    let home = Home::with_parrot("");
    let repo = Repo::new(&home);
    let template = |end: &str| format!("{{{{ messages[0].content }}}}{end}");
    parrot::new().save(home.path("work/model"));
    EDITS
        .iter()
        .map(|edit| edit.0)
        .chain(["moved"])
        .for_each(|job| _ = repo.spec(&format!("jobs/{job}.yaml"), ""));
    repo.spec("jobs/gone.yaml", "quantization: bfloat16").spec("jobs/old-name.yaml", "");
    repo.write("jobs/own.yaml", "model: ../model")
        .write("jobs/template.yaml", "model: {path: ../model, chat_template: ../t.jinja}");
    repo.write("t.jinja", &template(":")).push();
    let daemon = repo.daemon(&["--path", "jobs"]);
    daemon.look();
    let report = |job: &str| (daemon.ready(job), daemon.get(&format!("/api/v1/jobs/{job}/report")).ok()).1;
    let before: Vec<Value> = EDITS.iter().map(|(job, ..)| report(job)).collect();

    EDITS.iter().for_each(|(job, edit, _)| _ = repo.spec(&format!("jobs/{job}.yaml"), edit));
    repo.git(&["rm", "jobs/gone.yaml", "jobs/moved.yaml", "jobs/old-name.yaml"]);
    repo.spec("jobs/deeper/moved.yml", "").spec("jobs/new-name.yaml", "").write("t.jinja", &template("1"));
    parrot::saying("JO!").save(home.path("work/other"));
    repo.write("jobs/new.yaml", "model: ../other");
    let others = [
        ("gone", "remove"),
        ("moved", "unchanged"),
        ("new", "build"),
        ("new-name", "rename"),
        ("own", "unchanged"),
        ("template", "rebuild"),
    ];
    let expected: Value = EDITS.iter().map(|(job, _, action)| (*job, *action)).chain(others).collect();
    let checkout = repo.git(&["status", "--porcelain"]);
    for base in ["main", &repo.url, &daemon.url] {
        let found = home.run(&["plan", "work/jobs", "--against", base, "--json"]).json();
        let actions: Value =
            list(&found["jobs"]).iter().map(|job| (text(&job["name"]), job["action"].clone())).collect();
        assert_eq!(actions, expected, "{base}");
    }
    assert_eq!(repo.git(&["status", "--porcelain"]), checkout);
    let shown = |format| home.run(&["plan", "work/jobs", "--against", "main", "--format", format]).ok();
    assert_has(
        shown("text"),
        &["quantization.weights: q8_0 → f16", "name: old-name → new-name", "11 of 15 jobs would change"],
    );
    assert_has(
        shown("markdown"),
        &["| `gone` | remove |", r#"| `serve.aliases: unset → ["a\|<b>'@all"]` |"#],
    );

    repo.push();
    for ((job, _, action), before) in EDITS.iter().zip(before) {
        let after = report(job);
        let done = [after["engine"] != before["engine"], after["steps"] != before["steps"]];
        assert_eq!(done, [*action == "rebuild", ["rebuild", "revalidate"].contains(action)], "{job}");
    }
    assert_has(daemon.cli(&["logs", "new-name"]).ok(), &["renamed from `old-name`"]);
}

#[test]
fn a_renamed_job_is_compared_with_its_old_spec() {
    let home = Home::with_parrot("");
    let repo = Repo::new(&home);
    repo.spec("jobs/old.yaml", "").push();
    repo.git(&["rm", "jobs/old.yaml"]);
    repo.spec("jobs/new.yaml", "quantization: float16");
    let found = home.run(&["plan", "work/jobs", "--against", "main", "--json"]).json();
    let [job] = list(&found["jobs"]) else { panic!("{found}") };
    let changes = json!([
        { "key": "name", "from": "old", "to": "new" },
        { "key": "quantization.weights", "from": "q8_0", "to": "f16" },
    ]);
    assert_eq!((&job["action"], &job["changes"]), (&json!("rebuild"), &changes));
}

#[test]
fn a_change_that_would_fail_or_remove_everything_is_said_to() {
    let home = Home::with_parrot("");
    let repo = Repo::new(&home);
    repo.spec("jobs/tiny.yaml", "").push();
    let plan = |base| home.run(&["plan", "work/jobs", "--against", base, "--format", "markdown"]);
    plan("mian").fails(2, &["has no `mian`"]);
    plan(&home.nowhere).fails(3, &["no daemon answers"]);
    home.run(&["plan", "jobs", "--against", "main"]).fails(2, &["not in a git work tree"]);
    for (edit, row, cause) in [
        ("quantisation: int4", "| fail |", "unknown key"),
        ("target: {sequence_length: 99999}", "revalidate (would fail)", "positions"),
    ] {
        repo.spec("jobs/tiny.yaml", edit);
        assert_has(plan("main").fails(1, &["tiny.yaml:2", cause]).out, &[row, cause]);
    }
    repo.git(&["rm", "-rf", "jobs"]);
    assert_has(plan("main").ok(), &["| `tiny` | remove |", "enginery confirm"]);
}

#[test]
fn a_host_that_is_no_daemon_does_not_get_the_key() {
    let (host, home) = (Receiver::new(), Home::with_parrot("").hooked());
    Repo::new(&home).spec("jobs/tiny.yaml", "").push();
    assert_ne!(home.run(&["plan", "work/jobs", "--against", &format!("{}/acme/models", host.url)]).code, 0);
    assert!(host.takes(2, "").iter().all(|request| !request.headers.contains_key("authorization")));
}

#[test]
fn environments_are_compared_as_their_daemon_sees_them() {
    let home = Home::with_parrot("");
    let repo = Repo::new(&home);
    ["prod", "staging"].iter().for_each(|env| {
        _ = repo.write(&format!("{env}.yaml"), &format!("extends: _base.yaml\nlabels: {{env: {env}}}"))
    });
    repo.spec("_base.yaml", "name: tiny").push();
    let daemon = repo.daemon(&["--select", "env=prod"]);
    daemon.ready("tiny");
    let plan = |more: &[&str]| home.run(&[&["plan", "work", "--against"], more].concat());
    assert_has(plan(&[&daemon.url]).ok(), &["0 of 1 job"]);
    plan(&["main"]).fails(1, &["duplicate", "--select"]);
    plan(&["main", "--select", "env=prd"]).fails(1, &["no spec on either side"]);

    home.write("outside.txt", "Some text.");
    for (edit, cause) in
        [("quantisation: int4", "unknown key"), ("validate: {file: ../outside.txt}", "leaves the commit")]
    {
        repo.spec("_base.yaml", &format!("name: tiny\n{edit}"));
        assert_has(
            plan(&["main", "--select", "env=prod"]).fails(1, &[cause]).out,
            &["tiny  fail", "1 of 1 job"],
        );
    }
}

/// The entry and the warnings of `plan --against` for one edit to a spec of this case.
fn edited(case: &str, before: &str, after: &str) -> (Value, Value) {
    let case = Case::new(case, "");
    let repo = Repo::new(&case.home);
    repo.spec("tiny.yaml", before).push();
    repo.spec("tiny.yaml", after);
    let mut found = case.home.run(&["plan", "work", "--against", "main", "--json"]).json();
    (found["jobs"][0].take(), found["warnings"].take())
}

#[test]
fn defaults_are_those_of_the_checkpoint_s_kind() {
    let rtn = "quantization: {weights: int4, method: rtn}";
    for (case, before, after, action) in [
        ("families/llama3", "", "quantization: int8", "unchanged"),
        ("families/llama3", "quantization: int4", rtn, "rebuild"),
        ("families/llama3", "quantization: q4_k", rtn, "unchanged"),
        ("quantized/awq", "", "quantization: int8", "rebuild"),
        ("quantized/awq", "quantization: int8", "", "rebuild"),
        ("quantized/awq", "quantization: int4", rtn, "unchanged"),
        ("quantized/awq", "quantization: q4_k", rtn, "rebuild"),
        ("embeddings/bert-mean", "quantization: int4", rtn, "unchanged"),
    ] {
        let (job, warnings) = edited(case, before, after);
        assert_eq!((&job["action"], warnings), (&json!(action), json!([])), "{case}: {before} to {after}");
        assert_eq!(job["plan"].is_null(), action == "unchanged");
    }
}

#[test]
fn an_embedding_model_gets_its_own_method_and_a_warning_that_its_vectors_change() {
    let (job, warnings) = edited("embeddings/bert-mean", "", "quantization: int4");
    assert_eq!(job["changes"], json!([{ "key": "quantization.weights", "from": "q8_0", "to": "q4_k" }]));
    assert_eq!(job["plan"]["method"], "rtn");
    assert_has(warnings, &["tiny is an embedding model", "vectors will change"]);
    let (job, warnings) = edited("embeddings/bert-mean", "", "validate: {min_cosine: 0.9}");
    assert_eq!((&job["action"], warnings), (&json!("revalidate"), json!([])));
}
