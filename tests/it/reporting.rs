//! Commit statuses and outgoing webhooks, against a stand-in for their receivers.

use crate::support::*;

const NOTIFY_SECRET: &str = "whsec_bm90aWZ5IHNlY3JldCBvZiB0aGUgdGVzdA==";

#[test]
fn each_host_gets_pending_and_then_the_figures_or_the_cause() {
    for (host, route, header, token, failed) in [
        ("github", "/api/repos/home/remote/statuses", "authorization", "Bearer git-token", "failure"),
        ("gitea", "/api/repos/home/remote/statuses", "authorization", "token git-token", "failure"),
        ("gitlab", "home%2Fremote/statuses", "private-token", "git-token", "failed"),
    ] {
        let (receiver, home) =
            (Receiver::new(), Home::with_parrot("").set("ENGINERY_GIT_TOKEN", "git-token"));
        let repo = Repo::pushing_to(&home, &format!("file://{}", home.path("home/remote.git").display()));
        repo.git(&["init", "--bare", "--initial-branch=main", "../home/remote.git"]);
        let good = repo.spec("tiny.yaml", "").push();
        let api = format!("{}/api", receiver.url);
        let daemon = repo.daemon(&[
            "--commit-status",
            host,
            "--git-api",
            &api,
            "--name",
            "prod",
            "--public-url",
            "https://llm.example",
            "--branch",
            "main",
        ]);
        let statuses =
            |commit: &str, count| {
                daemon.look();
                let all = receiver.takes(count, &format!("{route}/{commit}"));
                assert!(all.iter().all(|one| one.headers[header] == token
                    && text(&one.body["description"]).chars().count() <= 140));
                (
                    all.iter().map(|one| text(&one.body["state"]).to_owned()).collect::<Vec<_>>(),
                    all[count - 1].body.clone(),
                )
            };
        let (states, last) = statuses(&good, 2);
        assert_eq!(states, ["pending", "success"]);
        assert_eq!(last["ref"], json!((host == "gitlab").then_some("main")));
        assert_eq!(
            [&last["context"], &last["target_url"]],
            ["enginery/prod/tiny", "https://llm.example/#/jobs/tiny"]
        );
        assert_has(&last["description"], &[text(&daemon.status("tiny")["release"]), "KL", "top-1"]);

        let (states, last) = statuses(&repo.write("README.md", "More.").push(), 1);
        assert_eq!((states, text(&last["context"])), (vec!["success".into()], "enginery/prod"));
        let refused = repo.spec("tiny.yaml", "validate: {prompts: [{chat: Hi, contains: Bonjour}]}").push();
        let (states, last) = statuses(&refused, 2);
        assert_eq!(states, ["pending", failed]);
        assert_has(&last["description"], &["lacks \\\"Bonjour"]);
        // A later commit that mends nothing is no better.
        assert_eq!(statuses(&repo.write("README.md", "Even more.").push(), 1).0, [failed]);
        assert!(!daemon.log().contains("git-token"));
    }
}

#[test]
fn a_commit_that_is_outdated_does_not_stay_pending() {
    let (receiver, hub) = (Receiver::new(), hub::Hub::with(&parrot::new()));
    hub.contents().faults.push_back(hub::Fault::Stall);
    let home = Home::using(&hub).set("ENGINERY_GIT_TOKEN", "git-token");
    let repo = Repo::new(&home);
    let first = repo.write("tiny.yaml", "model: acme/tiny").push();
    let daemon = repo.daemon(&["--commit-status", "github", "--git-api", &receiver.url]);
    until(|| hub.downloads().len(), |count| *count > 0);
    let between = repo.write("README.md", "More.").push();
    daemon.look();
    assert_eq!(receiver.takes(1, &between)[0].body["state"], "pending");
    let second = repo.write("tiny.yaml", "model: acme/tiny\nquantization: float16").push();
    daemon.ready("tiny");
    for commit in [first, between] {
        assert_has(&receiver.takes(2, &commit)[1].body, &["\"error\"", &format!("outdated by {second:.12}")]);
    }
    assert_eq!(receiver.takes(2, &second)[1].body["state"], "success");
}

#[test]
fn webhooks_are_signed_and_kept_through_an_outage_and_a_kill_until_they_are_delivered() {
    let (own, slack) = (Receiver::new(), Receiver::new());
    let home = Home::with_parrot("").set("ENGINERY_NOTIFY_URL", &format!("{}/events", own.url));
    home.run(&["run"]).fails(2, &["ENGINERY_NOTIFY_SECRET"]);
    let home = home
        .set("ENGINERY_NOTIFY_SECRET", NOTIFY_SECRET)
        .set("ENGINERY_SLACK_URL", &format!("{}/slack-secret", slack.url));
    own.answer_with(500);
    let daemon = home.daemon();
    let engine = daemon.ready("tiny")["release"].take();
    home.spec("tiny.yaml", "<!channel>: 1");
    daemon.wait("tiny").fails(1, &["unknown key"]);
    let messages = slack.takes(2, "/slack-secret");
    assert_has(&messages[0].body["text"], &["tiny released", text(&engine), "KL"]);
    assert_has(&messages[1].body["text"], &["tiny failed", "&lt;!channel&gt;"]);
    until(
        || daemon.cli(&["status"]).ok(),
        |status| status.contains("webhook has 2 undelivered: the answer is 500"),
    );
    until(|| daemon.get("/api/v1/jobs").ok()["outbox"].take(), |outbox| list(outbox).len() == 1);
    drop(daemon);

    own.answer_with(200);
    let daemon = home.daemon();
    until(|| daemon.get("/api/v1/jobs").ok()["outbox"].take(), |outbox| *outbox == json!([]));
    let events = own.takes(2, "/events");
    assert_eq!(
        events.iter().map(|event| text(&event.body["event"])).collect::<Vec<_>>(),
        ["release", "failure"]
    );
    assert_eq!([&events[0].body["engine"], &events[1].body["release"]], [&engine; 2]);
    for event in events {
        python(
            "standard_webhooks.py",
            &["verify", NOTIFY_SECRET, &event.raw, &json!(event.headers).to_string()],
        );
    }
    assert_eq!(slack.takes(2, "").len(), 2);
    home.assert_keeps_secret(&["slack-secret", NOTIFY_SECRET]);
}

#[test]
fn a_status_outlasts_one_refusal_and_follows_a_renamed_repository() {
    let (receiver, home) = (Receiver::new(), Home::with_parrot("").set("ENGINERY_GIT_TOKEN", "git-token"));
    let repo = Repo::new(&home);
    let commit = repo.spec("tiny.yaml", "").push();
    receiver.answer_with(400);
    let daemon =
        repo.daemon(&["--commit-status", "gitlab", "--git-api", &format!("{}/renamed", receiver.url)]);
    until(|| daemon.log(), |log| log.contains("the answer is 400 Bad Request; trying again"));
    receiver.answer_with(200);
    let all = receiver.takes(2, &commit);
    assert_eq!([&all[0].body["state"], &all[1].body["state"]], ["pending", "success"]);
    assert_eq!(all[1].headers["private-token"], "git-token");
}
