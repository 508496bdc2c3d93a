//! Engines that one daemon built and another serves.

use std::fs;

use crate::support::*;

fn weights(home: &Home, job: &Value) -> Vec<u8> {
    fs::read(home.path(&format!("state/engines/{}/model.gguf", text(&job["release"])))).unwrap()
}

/// Builds `tiny` on a daemon with this store, and returns the pin.
fn staged(more: &str, store: &str) -> (Home, String) {
    let home = Home::with_parrot(more).set("ENGINERY_STORE", store);
    let daemon = home.daemon();
    daemon.ready("tiny");
    let pin = text(&daemon.cli(&["pin", "tiny", "--json"]).json()["engine"]).into();
    drop(daemon);
    (home, pin)
}

#[test]
fn promotion_is_a_commit_and_the_very_bytes_travel_through_s3() {
    let host = Home::with_parrot("");
    let (s3, repo) = (Server::s3(&host), Repo::new(&host));
    let machine = |secret| {
        let home = Home::new().set("AWS_ENDPOINT_URL", &s3.url()).set("AWS_ACCESS_KEY_ID", "access");
        home.set("AWS_SECRET_ACCESS_KEY", secret).set("ENGINERY_STORE", "s3://engines/team")
    };
    fn start<'a>(home: &'a Home, repo: &Repo, selector: &str) -> Daemon<'a> {
        Daemon::start(home, &["run", &repo.url, "--select", selector])
    }
    repo.spec(
        "_tiny.yaml",
        "name: tiny\nquantization: float16\nvalidate: {max_kl: 0.01, prompts: [{chat: Hi, contains: HI}]}",
    );
    repo.write("staging.yaml", "extends: _tiny.yaml\nlabels: {env: staging}").push();
    let homes = [machine("s3-secret"), machine("s3-secret"), machine("wrong")];
    let (staging, production) = (start(&homes[0], &repo, "env=staging"), start(&homes[1], &repo, "env=prod"));
    let tested = staging.ready("tiny");
    assert_eq!(production.look()["jobs"], json!([]));

    let line = staging.cli(&["pin", "tiny"]).ok();
    let commit =
        repo.write("prod.yaml", &format!("extends: _tiny.yaml\nlabels: {{env: prod}}\n{line}")).push();
    let served = production.cli(&["wait", "tiny", "--commit", &commit, "--json"]).json();
    assert_eq!((&served["release"], production.chat("tiny").said()), (&tested["release"], "HI!".into()));
    assert!(weights(&homes[0], &tested) == weights(&homes[1], &served));
    assert_eq!(production.steps("tiny"), ["plan", "fetch", "verify", "tune", "generate"]);
    let [theirs, ours] = [&staging, &production].map(|daemon| daemon.get("/api/v1/jobs/tiny/report").ok());
    assert_eq!(
        ["kl", "generation", "prompt"].map(|name| text(&check(&ours, name)["ran"])),
        ["elsewhere", "runtime", "runtime"]
    );
    assert_eq!(ours["kl_mean"], theirs["kl_mean"]);
    assert_eq!(staging.ready("tiny"), tested);

    let stranger = start(&homes[2], &repo, "env=prod");
    assert_has(
        stranger.sees("tiny", |job| job["error"].is_string()),
        &["the artifact store s3://engines/team failed", "403"],
    );
    drop((s3, production));
    assert_eq!(start(&homes[1], &repo, "env=prod").chat("tiny").said(), "HI!");
    homes[1].assert_keeps_secret(&["s3-secret"]);
}

#[test]
fn what_comes_back_from_the_store_is_checked_and_a_rebuild_mends_it() {
    let shared = Home::new();
    let store = shared.path("store").display().to_string();
    let (staging, pin) = staged("", &store);
    let home = Home::new();
    home.write("jobs/tiny.yaml", format!("model: {{engine: {pin}}}"));
    home.build().fails(1, &["there is no artifact store", "--store"]);
    let home = home.set("ENGINERY_STORE", &store);

    for name in ["tokenizer.json", "model.gguf", "manifest.json"] {
        let path = shared.path(&format!("store/engines/{}/{name}", pin.replace('@', "/")));
        fs::write(&path, [fs::read(&path).unwrap(), b" ".into()].concat()).unwrap();
        home.build().fails(1, &["is damaged", name]);
        assert!(names(home.path("state/engines")).is_empty());
        let daemon = staging.daemon();
        daemon.cli(&["rebuild", "tiny", "--wait"]).ok();
        daemon.cli(&["pin", "tiny"]).ok();
    }
    // What staging tries later does not reach a pinned engine.
    staging.spec("tiny.yaml", "quantization: {kv_cache: float32}");
    let daemon = staging.daemon();
    daemon.ready("tiny");
    daemon.cli(&["pin", "tiny"]).ok();
    assert_eq!(home.build().json()["load"]["kv_cache"], "float16");
    home.write("jobs/tiny.yaml", format!("model: {{engine: {}@{}}}", &pin[..16], "0".repeat(64)));
    home.build().fails(1, &["has no engine", "enginery pin"]);
}

#[test]
fn a_key_that_a_pinned_engine_cannot_follow_is_refused_and_a_limit_is_applied() {
    let shared = Home::new();
    let (home, pin) = staged("quantization: q4_0", &shared.path("store").display().to_string());
    home.write("jobs/text.txt", "Some other text than it was gated on.");
    for (more, cause) in [
        ("quantization: int8", "`quantization.weights`: the engine"),
        ("quantization: {kv_cache: float32}", "`quantization.kv_cache`"),
        ("validate: {file: text.txt}", "`validate.file`"),
        ("validate: {skip: [generation]}", "`generation` is the one check"),
        ("validate: {max_perplexity: 1}", "perplexity: the figure of the engine's own gate"),
        ("validate: {prompts: [{chat: Hi, contains: Bonjour}]}", "lacks"),
    ] {
        home.write("jobs/tiny.yaml", format!("model: {{engine: {pin}}}\n{more}"));
        home.build().fails(1, &[cause]);
    }
}

#[test]
fn a_copied_engine_is_a_model_path_on_an_offline_machine() {
    let builder = Home::with_parrot("");
    let built = builder.build().json();
    let home = Home::new().set("HF_HUB_OFFLINE", "1");
    let copy = |from: &str| {
        let _ = fs::remove_dir_all(home.path("copy"));
        for name in names(builder.path(from)) {
            home.write(&format!("copy/{name}"), fs::read(builder.path(from).join(&name)).unwrap());
        }
    };
    home.write("jobs/tiny.yaml", "model: {path: ../copy}");
    copy("out");
    home.write("copy/model.gguf", "cut off");
    let daemon = home.daemon();
    daemon
        .wait("tiny")
        .fails(1, &["model.gguf is not as manifest.json describes it", "copy the folder again"]);
    copy("out");
    assert_eq!(daemon.ready("tiny")["release"], built["engine"]);
    assert!(!daemon.steps("tiny").contains(&"compile".into()));

    builder.spec("tiny.yaml", "quantization: float16\nvalidate: {prompts: [{chat: Hi, contains: Bonjour}]}");
    builder.build().fails(1, &[]);
    copy(&format!("state/engines/{}", text(&read_json(builder.path("out/report.json"))["engine"])));
    daemon.wait("tiny").fails(1, &["the gate refused"]);

    copy(&format!("state/engines/{}", text(&built["engine"])));
    fs::remove_file(home.path("copy/report.json")).unwrap();
    daemon.ready("tiny");
    let report = daemon.get("/api/v1/jobs/tiny/report").ok();
    assert_eq!(["kl", "generation"].map(|name| text(&check(&report, name)["ran"])), ["skipped", "runtime"]);
    fs::remove_dir_all(home.path("copy")).unwrap();
    drop(daemon);
    assert_eq!(home.daemon().chat("tiny").said(), "HI!");
}

#[test]
fn other_bytes_of_the_same_recipe_do_not_stand_in_for_the_pinned_ones() {
    let home = Home::with_parrot("");
    let own = home.build().json();
    let other = Home::with(&parrot::saying("JO~"), "");
    let foreign = other.build().json();
    let manifest = fs::read_to_string(other.path("out/manifest.json")).unwrap();
    other.write("out/manifest.json", manifest.replace(text(&foreign["engine"]), text(&own["engine"])));
    home.write("jobs/copied.yaml", format!("model: {}", other.path("out").display()));
    let daemon = home.daemon();
    ["tiny", "copied"].iter().for_each(|job| _ = daemon.ready(job));
    assert_eq!(["tiny", "copied"].map(|job| daemon.chat(job).said()), ["HI!", "JO~"]);
}
