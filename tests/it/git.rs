//! A git repository as the source, with real git.

use std::fs;

use crate::support::*;

#[test]
fn a_commit_is_served_a_bad_one_refused_and_a_rollback_holds_without_a_failed_request() {
    let hub = hub::Hub::with(&parrot::new());
    hub.push("acme/tiny", "next", parrot::saying("JO~").files());
    let mut damaged = parrot::saying("ZY#");
    damaged.tensor("model.norm.weight")[0] = f32::NAN;
    hub.push("acme/tiny", "damaged", damaged.files());
    let home = Home::using(&hub).hooked();
    let repo = Repo::new(&home);
    repo.push();
    let daemon = repo.daemon(&["--branch", "main", "--path", "jobs"]);
    daemon.look();
    let deliver = |revision: &str, more: &str| {
        let commit = repo
            .write("jobs/tiny.yaml", &format!("model: {{hub: acme/tiny, revision: {revision}}}\n{more}"))
            .push();
        assert_eq!(daemon.github_push(&commit).ok()["repeat"], false);
        commit
    };
    let ready_at =
        |commit: &str| daemon.sees("tiny", |job| job["phase"] == "ready" && job["commit"] == commit);

    let first = ready_at(&deliver("main", ""));
    let load = Load::on(&daemon, &["tiny", "tiny"]);
    let second = ready_at(&deliver("next", ""));
    load.goes_on();

    for (revision, more, cause) in [
        ("damaged", "", "NaN"),
        ("main", "validate: {prompts: [{chat: Hi, contains: Bonjour}]}", "the gate refused"),
        ("main", "quantisation: int4", "tiny.yaml:2: unknown key"),
    ] {
        deliver(revision, more);
        let job = daemon.sees("tiny", |job| job["phase"] == "failed" && text(&job["error"]).contains(cause));
        assert_eq!((&job["release"], &job["commit"]), (&second["release"], &second["commit"]));
        load.goes_on();
    }

    let back = daemon.cli(&["rollback", "tiny", "--json"]).json();
    assert_eq!((&back["release"], &back["commit"]), (&first["release"], &first["commit"]));
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    let again = deliver("next", "");
    daemon.cli(&["wait", "tiny", "--commit", &again]).fails(1, &["a rollback", "enginery resume tiny"]);
    assert_eq!(load.end(), [["HI!", "JO~", "HI!"]; 2]);

    let past = daemon.cli(&["history", "tiny", "--json"]).json();
    let commits =
        |part: &str| list(&past[part]).iter().map(|entry| entry["commit"].clone()).collect::<Vec<_>>();
    assert_eq!(
        commits("releases"),
        [first["commit"].clone(), second["commit"].clone(), first["commit"].clone()]
    );
    assert!(commits("builds").len() == 5 && commits("builds").iter().all(Value::is_string));
    assert_eq!(daemon.cli(&["report", "tiny", "--latest", "--json"]).json()["spec_commit"], again);
}

#[test]
fn force_pushes_and_moved_tags_are_followed_by_polling() {
    for following in [["--branch", "main"], ["--tag", "live"]] {
        let home = Home::with_parrot("");
        let repo = Repo::new(&home);
        let publish = || {
            repo.git(&["tag", "--force", "--message", "Live", "live"]);
            repo.force_push()
        };
        repo.spec("tiny.yaml", "serve: {aliases: [one]}").push();
        let first = publish();
        let daemon = Daemon::start(&home, &[&["run", &repo.url, "--poll", "0.2"], &following[..]].concat());
        let sees = |alias: &str, commit: &str| {
            daemon.sees("tiny", |job| job["aliases"] == json!([alias]) && job["commit"] == commit)
        };
        sees("one", &first);

        repo.spec("tiny.yaml", "serve: {aliases: [two]}").git(&["commit", "--all", "--amend", "--no-edit"]);
        sees("two", &publish());
        repo.git(&["reset", "--hard", &first]);
        sees("one", &publish());
    }
}

#[test]
fn an_outage_removes_nothing_and_a_restart_needs_no_remote() {
    let home = Home::with_parrot("").hooked();
    let repo = Repo::new(&home);
    repo.spec("tiny.yaml", "").push();
    repo.daemon(&[]).ready("tiny");
    let commit = repo.spec("other.yaml", "").push();
    fs::rename(home.path("remote.git"), home.path("away")).unwrap();

    let daemon = repo.daemon(&[]);
    daemon.wait("tiny").fails(1, &["cannot be read", "no job is removed"]);
    assert_eq!((daemon.chat("tiny").said(), daemon.jobs()), ("HI!".into(), vec!["tiny".into()]));
    // The webhook meets the outage, and is not lost to it.
    daemon.github_push("1").ok();
    fs::rename(home.path("away"), home.path("remote.git")).unwrap();
    assert_eq!(daemon.sees("other", |job| job["phase"] == "ready")["commit"], commit);

    drop(daemon);
    let daemon = repo.daemon(&["--branch", "mian"]);
    daemon.wait("tiny").fails(1, &["has no refs/heads/mian"]);
    assert_eq!(daemon.jobs(), ["other", "tiny"]);
}

#[test]
fn a_damaged_clone_is_repaired() {
    let home = Home::with_parrot("");
    let repo = Repo::new(&home);
    repo.spec("tiny.yaml", "").push();
    let daemon = repo.daemon(&[]);
    daemon.ready("tiny");
    let remove = |path: &str| fs::remove_dir_all(home.path(&format!("state/git/{path}"))).unwrap();
    let damages: [&dyn Fn(); 7] = [
        &|| home.write("state/git/clone/index.lock", ""),
        &|| home.write("state/git/clone/refs/enginery/source.lock", ""),
        &|| home.write("state/git/clone/HEAD", "rubbish"),
        &|| home.write("state/git/clone/config", "[rubbish"),
        &|| remove("clone/objects"),
        &|| remove(""),
        &|| {
            ["tiny.yaml", "planted.yaml"]
                .iter()
                .for_each(|file| home.write(&format!("state/git/files/{file}"), "rubbish"))
        },
    ];
    for (index, damage) in damages.iter().enumerate() {
        damage();
        let commit = repo.write("README.md", &index.to_string()).push();
        let all = daemon.look();
        assert_eq!((&all["source"]["commit"], &all["problems"]), (&json!(commit), &json!([])), "{index}");
        assert_eq!(
            (daemon.jobs(), &all["jobs"][0]["phase"]),
            (vec!["tiny".into()], &json!("ready")),
            "{index}"
        );
    }
}

#[test]
fn a_commit_that_removes_every_job_waits_for_a_confirmation() {
    let home = Home::with_parrot("");
    let repo = Repo::new(&home);
    repo.spec("jobs/first.yaml", "").write("mkdocs.yml", "site_name: Models").push();
    let daemon = repo.daemon(&[]);
    daemon.ready("first");
    daemon.cli(&["confirm"]).fails(1, &["no commit waits"]);
    repo.git(&["mv", "jobs/first.yaml", "jobs/tiny.yaml"]);
    let renamed = repo.push();
    daemon.ready("tiny");

    repo.git(&["rm", "-r", "jobs"]);
    let emptied = repo.push();
    daemon.wait("tiny").fails(1, &["would remove every job", &format!("enginery confirm {emptied:.12}")]);
    drop(daemon);
    let daemon = repo.daemon(&["--path", "jobs"]);
    daemon.cli(&["confirm", &renamed]).fails(1, &["waits for no confirmation"]);
    assert_eq!(
        (daemon.chat("tiny").said(), &daemon.get("/api/v1/source").ok()["commit"]),
        ("HI!".into(), &json!(renamed))
    );

    assert_eq!(daemon.cli(&["confirm", &emptied[..8], "--json"]).json()["commit"], emptied);
    assert!(daemon.jobs().is_empty());
    assert_eq!(names(home.path("state/engines")).len(), 1);
}

#[test]
fn a_spec_s_files_come_from_its_commit_and_cannot_leave_it() {
    let home = Home::with_parrot("");
    let (repo, outside) = (Repo::new(&home), home.path("private/template.jinja"));
    let template =
        |end: &str| format!("{{% for message in messages %}}{{{{ message.content }}}}{{% endfor %}}{end}");
    home.write("private/template.jinja", template("1"));
    home.write("private/spec.yaml", home.spec_text(""));
    parrot::new().save(home.path("work/model"));
    let spec = |template: &str| format!("model: {{path: ../model, chat_template: {template}}}");
    repo.write("templates/own.jinja", &template("1"))
        .write("jobs/tiny.yaml", &spec("../templates/own.jinja"))
        .push();
    let daemon = repo.daemon(&["--path", "jobs"]);
    let first = daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "END.");
    repo.write("README.md", "Changed.").push();
    assert_eq!(daemon.ready("tiny"), first);
    repo.write("templates/own.jinja", &template("4")).push();
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "K");

    let link = |target: &str, name: &str| {
        std::os::unix::fs::symlink(home.path(target), home.path(&format!("work/{name}"))).unwrap()
    };
    link("private/template.jinja", "templates/link.jinja");
    link("private", "templates/folder");
    link("private/spec.yaml", "jobs/linked.yaml");
    link("model", "templates/model");
    let up = "../../../../private";
    for escape in [
        spec(&outside.display().to_string()),
        spec(&format!("{up}/template.jinja")),
        spec(&format!("{up}/missing.jinja")),
        spec("../templates/link.jinja"),
        spec("../templates/folder/template.jinja"),
        format!("extends: {up}/spec.yaml"),
        "model: ../templates/model".into(),
    ] {
        repo.write("jobs/tiny.yaml", &format!("name: tiny\n{escape}")).push();
        daemon.wait("tiny").fails(1, &["tiny.yaml:2", "leaves the commit"]);
    }
    assert_has(&daemon.look()["problems"], &["jobs/linked.yaml: the link leaves the commit"]);
    assert_eq!((daemon.jobs(), daemon.chat("tiny").said()), (vec!["tiny".into()], "K".into()));
}

#[test]
fn wait_takes_a_commit_or_one_after_it() {
    let home = Home::with_parrot("");
    let repo = Repo::new(&home);
    let first = repo.spec("tiny.yaml", "").push();
    let daemon = repo.daemon(&[]);
    repo.push();
    daemon.cli(&["wait", "tiny", "--commit", &first[..10]]).ok();
    repo.git(&["commit", "--allow-empty", "--message", "Not pushed"]);
    let local = repo.git(&["rev-parse", "HEAD"]);
    daemon
        .cli(&["wait", "tiny", "--commit", &local, "--timeout", "2"])
        .fails(1, &["does not have the commit"]);
    drop(daemon);
    home.daemon().cli(&["wait", "tiny", "--commit", &first]).fails(1, &["watches a folder"]);
}

#[test]
fn options_that_would_have_no_effect_are_refused() {
    let home = Home::new();
    home.run(&["run", "--branch", "main"]).fails(2, &["no effect on a folder"]);
    home.run(&["run", "ftp://127.0.0.1/specs.git"]).fails(2, &["not the address of a git repository"]);
    home.run(&["run", "file:///specs.git", "--commit-status", "gitea"]).fails(2, &["ENGINERY_GIT_TOKEN"]);
    assert_eq!(home.run(&["run", "file:///specs.git", "--path", "../up"]).code, 2);
    home.set("PATH", "/nowhere").run(&["run", "file:///specs.git"]).fails(2, &["install git"]);
}

#[test]
fn a_repository_may_name_its_objects_by_sha_256() {
    let home = Home::with_parrot("");
    let repo = Repo::pushing_to(&home, &format!("file://{}", home.path("remote.git").display()));
    fs::remove_dir_all(home.path("work/.git")).unwrap();
    for place in [&["."][..], &["--bare", "../remote.git"]] {
        repo.git(&[&["init", "--object-format=sha256", "--initial-branch=main"], place].concat());
    }
    let first = repo.spec("tiny.yaml", "").push();
    let daemon = repo.daemon(&[]);
    assert_eq!((first.len(), &daemon.ready("tiny")["commit"]), (64, &json!(first)));
    let second = repo.spec("tiny.yaml", "quantization: float16").push();
    daemon.cli(&["wait", "tiny", "--commit", &second]).ok();
}
