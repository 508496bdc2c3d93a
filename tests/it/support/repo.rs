//! A team's repository of specs: a checkout in `work/`, which pushes to `remote.git`.

use std::process::Command;

use ring::hmac;

use super::home::Ran;
use super::web::Reply;
use super::{Daemon, Home, Web, json};

pub const SECRET: &str = "hook-secret";
pub const ADMIN: &str = "admin-secret";

pub struct Repo<'a> {
    home: &'a Home,
    pub url: String,
}

impl Home {
    /// With the secrets that webhooks need.
    pub fn hooked(self) -> Self {
        self.set("ENGINERY_WEBHOOK_SECRET", SECRET).set("ENGINERY_ADMIN_KEY", ADMIN)
    }
}

impl<'a> Repo<'a> {
    pub fn new(home: &'a Home) -> Self {
        let repo = Self::pushing_to(home, &format!("file://{}", home.path("remote.git").display()));
        repo.git(&["init", "--bare", "--initial-branch=main", "../remote.git"]);
        repo
    }

    pub fn pushing_to(home: &'a Home, url: &str) -> Self {
        let repo = Self { home, url: url.into() };
        home.write("work/README.md", "Our models.");
        repo.git(&["init", "--initial-branch=main"]);
        repo
    }

    pub fn git(&self, arguments: &[&str]) -> String {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]).args(arguments);
        git.current_dir(self.home.path("work")).env_clear().env("PATH", std::env::var("PATH").unwrap());
        Ran::of(git.env("GIT_CONFIG_NOSYSTEM", "1"), "").ok().trim().into()
    }

    pub fn write(&self, file: &str, contents: &str) -> &Self {
        self.home.write(&format!("work/{file}"), contents);
        self
    }

    /// A spec for the checkpoint in the home's `model/`.
    pub fn spec(&self, file: &str, more: &str) -> &Self {
        self.write(file, &self.home.spec_text(more))
    }

    /// Commits all, pushes, and returns the commit.
    pub fn push(&self) -> String {
        self.git(&["add", "--all"]);
        self.git(&["commit", "--allow-empty", "--message", "Change the specs"]);
        self.force_push()
    }

    pub fn force_push(&self) -> String {
        self.git(&["push", "--force", "--tags", &self.url, "HEAD"]);
        self.git(&["rev-parse", "HEAD"])
    }

    /// It never polls, so only a webhook or a question brings a commit.
    pub fn daemon(&self, more: &[&str]) -> Daemon<'a> {
        Daemon::start(self.home, &[&["run", &self.url, "--poll", "1h"], more].concat())
    }
}

pub fn signature(secret: &str, body: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), body.as_bytes()))
}

impl Web {
    /// A push as GitHub delivers it.
    pub fn github_push(&self, delivery: &str) -> Reply {
        let body = json!({ "ref": "refs/heads/main", "after": "not to be trusted" });
        let signed =
            self.with("x-hub-signature-256", &format!("sha256={}", signature(SECRET, &body.to_string())));
        signed.with("x-github-event", "push").with("x-github-delivery", delivery).post("/hooks/github", body)
    }

    pub fn hub_push(&self, repo: &str, reference: &str, commit: &str) -> Reply {
        let body = json!({
            "event": { "action": "update", "scope": "repo.content" },
            "repo": { "type": "model", "name": repo, "headSha": commit },
            "updatedRefs": [{ "ref": reference, "oldSha": null, "newSha": commit }],
        });
        self.with("x-webhook-secret", SECRET).post("/hooks/huggingface", body)
    }
}
