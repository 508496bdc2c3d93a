//! Against a real Gitea.

use std::process::Command;

use crate::support::repo::SECRET;
use crate::support::*;

#[test]
fn a_push_its_webhook_and_the_commit_status() {
    let host = Home::new();
    let (gitea, ssh_port, token) = Server::gitea(&host);
    let (api, url) = (gitea.gitea_api(&token), format!("{}/team/models.git", gitea.url()));
    let home = Home::with_parrot("").hooked().set("ENGINERY_GIT_TOKEN", &token);
    let repo = Repo::pushing_to(&home, &url.replace("://", &format!("://team:{token}@")));
    repo.push();
    let daemon = Daemon::start(&home, &["run", &url, "--poll", "1h", "--commit-status", "gitea"]);
    daemon.look();
    let config =
        json!({ "url": format!("{}/hooks/gitea", daemon.url), "content_type": "json", "secret": SECRET });
    let hook = json!({ "type": "gitea", "active": true, "events": ["push"], "config": config });
    assert_eq!(api.post("/repos/team/models/hooks", hook).status, 201);

    let statuses = |commit: &str, last: &str| {
        let ask = || api.get(&format!("/repos/team/models/statuses/{commit}?sort=leastindex")).ok();
        let mut all =
            list(&until(ask, |all| list(all).iter().any(|status| status["status"] == last))).to_vec();
        all.sort_by_key(|status| status["id"].as_u64());
        all
    };
    let good = statuses(&repo.spec("jobs/tiny.yaml", "").push(), "success");
    assert_eq!([&good[0]["status"], &good[1]["context"]], ["pending", "enginery/tiny"]);
    assert_has(&good[1]["description"], &["ready", "KL"]);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    let bad = repo.spec("jobs/tiny.yaml", "quantisation: int4").push();
    assert_has(&statuses(&bad, "failure")[0]["description"], &["jobs/tiny.yaml:2: unknown key"]);
    home.assert_keeps_secret(&[&token]);

    // The other ways in to the private repository.
    let source = |home: Home, url: &str| {
        let found = Daemon::start(&home, &["run", url]).get("/api/v1/source?fresh=true").ok();
        home.assert_keeps_secret(&[&token]);
        found
    };
    assert_eq!(source(Home::new(), &repo.url)["commit"], bad);
    assert_has(source(Home::new(), &url), &["cannot be read"]);
    assert_has(source(Home::new().set("ENGINERY_GIT_TOKEN", "wrong"), &url), &["Authentication failed"]);

    let key = host.path("key").display().to_string();
    assert!(
        Command::new("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f", &key])
            .status()
            .unwrap()
            .success()
    );
    let public = std::fs::read_to_string(format!("{key}.pub")).unwrap();
    assert_eq!(
        api.post("/repos/team/models/keys", json!({ "title": "daemon", "key": public, "read_only": true }))
            .status,
        201
    );
    let over_ssh = |options: &str| {
        let ssh =
            format!("ssh -F none -i {key} -o IdentitiesOnly=yes -o UserKnownHostsFile={key}.hosts {options}");
        source(
            Home::new().set("GIT_SSH_COMMAND", &ssh),
            &format!("ssh://git@127.0.0.1:{ssh_port}/team/models.git"),
        )
    };
    assert_has(over_ssh(""), &["Host key verification failed"]);
    assert_eq!(over_ssh("-o StrictHostKeyChecking=accept-new")["commit"], bad);
}
