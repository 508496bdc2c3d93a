//! Webhooks that come in, and models that are followed on the Hub.

use reqwest::Method;

use crate::support::hub::{Fault, Hub};
use crate::support::repo::{ADMIN, SECRET, signature};
use crate::support::*;

fn builds(daemon: &Daemon, job: &str) -> usize {
    list(&daemon.get(&format!("/api/v1/jobs/{job}/history")).ok()["builds"]).len()
}

#[test]
fn each_sender_is_checked_as_it_signs_and_a_repeat_is_dropped() {
    Home::new().daemon().github_push("1").refused(404, &["webhooks are off", "ENGINERY_WEBHOOK_SECRET"]);

    let home = Home::new().hooked().set("ENGINERY_API_KEY", "user");
    let body = r#"{"repo": {"type": "model", "name": "acme/tiny"}}"#;
    type Prove<'a> = &'a dyn Fn(&str) -> String;
    let senders: [(&str, &str, Prove, &str); 5] = [
        (
            "github",
            "x-hub-signature-256",
            &|secret| format!("sha256={}", signature(secret, body)),
            "x-github-delivery",
        ),
        ("gitea", "x-gitea-signature", &|secret| signature(secret, body), "x-gitea-delivery"),
        ("gitea", "x-forgejo-signature", &|secret| signature(secret, body), "x-forgejo-delivery"),
        ("gitlab", "x-gitlab-token", &|secret| secret.into(), "idempotency-key"),
        ("huggingface", "x-webhook-secret", &|secret| secret.into(), "x-no-delivery-id"),
    ];
    for is_restarted in [false, true] {
        let daemon = home.daemon();
        for (sender, proof, prove, id) in senders {
            // A tunnel keeps its own name, and a sender has no key.
            let (web, route) =
                (daemon.with("host", "tunnel.example").with(id, proof), format!("/hooks/{sender}"));
            let send = |web: Web, body: &'static str| web.send(Method::POST, &route, body);
            for wrong in
                [web.clone(), web.with(proof, ""), web.with(proof, &prove("hook-secre")), web.with_key(ADMIN)]
            {
                send(wrong, body).refused(401, &["missing or wrong"]);
            }
            if proof.contains("signature") {
                send(web.with(proof, &prove(SECRET)), "{}").refused(401, &[]);
            }
            let repeats =
                [(); 2].map(|()| send(web.with(proof, &prove(SECRET)), body).ok()["repeat"].clone());
            assert_eq!(repeats, [is_restarted, true], "{proof}");
        }
        let hub = daemon.with("x-webhook-secret", SECRET);
        hub.send(Method::POST, "/hooks/huggingface", "[").refused(400, &["repo.name"]);
        hub.send(Method::POST, "/hooks/huggingface", vec![b' '; (1 << 20) + 1]).refused(413, &["1 MiB"]);
        assert!(!daemon.log().contains(SECRET));
    }
}

#[test]
fn gitlab_s_signing_tokens_are_checked_as_the_standard_s_own_library_signs() {
    let secret = "whsec_c2lnbmluZyB0b2tlbiBvZiB0aGUgdGVzdA==";
    let home = Home::new().set("ENGINERY_WEBHOOK_SECRET", secret);
    python("standard_webhooks.py", &["send", secret, &home.daemon().url]);
}

#[test]
fn a_delivery_that_cannot_be_recorded_gets_503_and_counts_when_it_comes_again() {
    let home = Home::new().hooked();
    let daemon = home.daemon();
    home.sql("CREATE TRIGGER broken BEFORE INSERT ON deliveries BEGIN SELECT RAISE(FAIL, 'the disk is on fire'); END");
    daemon.github_push("1").refused(503, &["on fire"]);
    home.sql("DROP TRIGGER broken");
    assert_eq!(daemon.github_push("1").ok()["repeat"], false);
}

#[test]
fn a_burst_of_webhooks_folds_into_few_fetches_and_loses_no_update() {
    let home = Home::with_parrot("").hooked();
    let trace = home.path("trace").display().to_string();
    let home = home.set("GIT_TRACE", &trace);
    let repo = Repo::new(&home);
    repo.push();
    let daemon = repo.daemon(&[]);
    daemon.look();
    (0..20).for_each(|index| _ = repo.spec(&format!("job{index}.yaml"), "serve: false"));
    repo.push();
    let web: &Web = &daemon;
    std::thread::scope(|scope| {
        (0..50).for_each(|index| _ = scope.spawn(move || web.github_push(&index.to_string()).ok()));
        daemon.cli(&["status"]).ok();
    });
    (0..20).for_each(|index| _ = daemon.sees(&format!("job{index}"), |job| job["phase"] == "built"));
    assert!((0..20).all(|index| builds(&daemon, &format!("job{index}")) == 1));
    let fetches = std::fs::read_to_string(trace).unwrap().matches("built-in: git fetch").count();
    assert!((2..40).contains(&fetches), "{fetches}");
}

#[test]
fn a_push_to_the_hub_rebuilds_only_its_followers_and_only_for_a_file_that_they_use() {
    let hub = Hub::with(&parrot::new());
    hub.push("acme/tiny", "stable", parrot::new().files());
    hub.push("acme/other", "main", parrot::new().files());
    let home = Home::using(&hub).hooked();
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home.write("jobs/stable.yaml", "model: {hub: acme/tiny, revision: stable}");
    home.write("jobs/other.yaml", "model: acme/other");
    let daemon = home.daemon();
    let [first, ..] = ["tiny", "stable", "other"].map(|job| daemon.ready(job));
    let wait =
        |commit: &str| daemon.cli(&["wait", "tiny", "--revision", commit, "--timeout", "2m", "--json"]);

    let mut files = parrot::new().files();
    files.extend([
        ("README.md".into(), b"Better.".into()),
        ("consolidated.safetensors".into(), b"unused".into()),
    ]);
    let commit = hub.push("acme/tiny", "main", files);
    assert_has(daemon.hub_push("acme/tiny", "refs/pr/7", &commit).ok(), &["revision: 0"]);
    assert_has(daemon.hub_push("ACME/tiny", "refs/heads/main", &commit).ok(), &["revision: 1"]);
    assert_eq!(wait(&commit).json()["build"], first["build"]);

    let [commit, ..] = [("acme/tiny", "main"), ("acme/tiny", "stable"), ("acme/other", "main")]
        .map(|(repo, branch)| hub.push(repo, branch, parrot::saying("JO~").files()));
    daemon
        .cli(&["wait", "tiny", "--revision", &commit, "--timeout", "1"])
        .fails(1, &["is still at the revision"]);
    daemon.hub_push("acme/tiny", "refs/heads/main", "the payload's commit is not used").ok();
    let second = wait(&commit).json();
    assert_eq!(["tiny", "stable", "other"].map(|job| daemon.chat(job).said()), ["JO~", "HI!", "HI!"]);

    let mut broken = parrot::new();
    broken.tensor("lm_head.weight")[5] = f32::INFINITY;
    let mut without_weights = parrot::new().files();
    without_weights.remove("model.safetensors");
    for (files, cause) in [(broken.files(), "lm_head"), (without_weights, "neither model.safetensors")] {
        let commit = hub.push("acme/tiny", "main", files);
        daemon.hub_push("acme/tiny", "refs/heads/main", &commit).ok();
        wait(&commit).fails(1, &[cause]);
        assert_eq!(
            (&daemon.status("tiny")["release"], daemon.chat("tiny").said()),
            (&second["release"], "JO~".into())
        );
    }
}

#[test]
fn a_push_that_was_accepted_outlasts_an_outage_and_a_kill() {
    let hub = Hub::with(&parrot::new());
    let home = Home::using(&hub).hooked();
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let commit = hub.push("acme/tiny", "main", parrot::saying("JO~").files());
    hub.contents().outage = Some(Fault::Status(503, &[("retry-after", "100")]));
    daemon.hub_push("acme/tiny", "refs/heads/main", &commit).ok();
    drop(daemon);
    hub.contents().outage = None;
    home.daemon().sees("tiny", |job| job["revision"] == commit && job["phase"] == "ready");
}

#[test]
fn follow_polls_and_an_update_that_fails_the_gate_is_not_released() {
    let hub = Hub::with(&parrot::new());
    let home = Home::using(&hub);
    home.write(
        "jobs/tiny.yaml",
        "model: {hub: acme/tiny, follow: 1s}\nvalidate: {prompts: [{chat: Hi, contains: '!'}]}",
    );
    let daemon = home.daemon();
    daemon.ready("tiny");
    hub.push("acme/tiny", "main", parrot::saying("JO~").files());
    assert_has(daemon.sees("tiny", |job| job["phase"] == "failed"), &["the gate refused"]);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    let commit = hub.push("acme/tiny", "main", parrot::saying("JO!").files());
    daemon.sees("tiny", |job| job["revision"] == commit && job["phase"] == "ready");

    let looks =
        || hub.contents().requests.iter().filter(|request| request.path.ends_with("revision/main")).count();
    let before = looks();
    until(looks, |now| *now >= before + 2);
    assert_eq!((builds(&daemon, "tiny"), daemon.chat("tiny").said()), (3, "JO!".into()));
}
