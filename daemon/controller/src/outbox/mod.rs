//! Composes the daemon's notifications: webhooks, Slack messages and commit statuses.
//!
//! The caller queues them in SQLite, where they stay until their target's dispatcher has delivered them.

mod dispatcher;
mod forge;
mod identity;
mod secret_url;
mod target;

use std::sync::Arc;

use enginery_artifact::Report;
use enginery_base::clock::{now, rfc3339};
use enginery_base::error::{Error, Result};
use enginery_base::secrets::{NOTIFY_SECRET, NOTIFY_URL, SLACK_URL, Secret};
use serde_json::{Value, json};

use self::dispatcher::Dispatcher;
pub use self::forge::{Forge, GitHost};
pub use self::identity::DaemonIdentity;
use self::secret_url::SecretUrl;
use self::target::{NotificationTarget, TargetKind};
use crate::commit_status::CommitStatus;
use crate::store::{OutboxMessage, Provenance, Release, ReleaseCause, Store};

const MAX_SLACK_CHARACTERS: usize = 2000;

pub struct Outbox {
    identity: DaemonIdentity,
    targets: Vec<Arc<NotificationTarget>>,
}

/// What a notification says about a job that has failed.
pub(crate) struct JobFailure<'a> {
    pub job: &'a str,
    pub error: Option<&'a str>,
    pub hint: Option<&'a str>,
    /// The git commit that the spec is from.
    pub commit: Option<&'a str>,
    /// The model that the spec names.
    pub model: Option<&'a str>,
    /// The id of the engine that stays released.
    pub release: Option<&'a str>,
}

impl Outbox {
    /// Sets up the targets. The URLs of webhooks and of Slack come from the environment, because whoever has one can
    /// post to it.
    pub fn new(identity: DaemonIdentity, forge: Option<Forge>) -> Result<Self> {
        let mut targets = Vec::new();
        for (index, url) in SecretUrl::from_environment(NOTIFY_URL)?.into_iter().enumerate() {
            let Some(signing_secret) = Secret::from_environment(NOTIFY_SECRET)? else {
                let message = format!("{NOTIFY_URL} is set, but nothing to sign with");
                return Err(Error::usage(message, format!("set {NOTIFY_SECRET}")));
            };
            targets.push(NotificationTarget::new(
                numbered_name("webhook", index),
                TargetKind::Webhook { url, signing_secret },
            )?);
        }
        for (index, url) in SecretUrl::from_environment(SLACK_URL)?.into_iter().enumerate() {
            targets.push(NotificationTarget::new(numbered_name("slack", index), TargetKind::Slack(url))?);
        }
        if let Some(forge) = forge {
            let kind = TargetKind::CommitStatuses(forge.into(), identity.clone());
            targets.push(NotificationTarget::new("commit-status".into(), kind)?);
        }
        Ok(Self { identity, targets: targets.into_iter().map(Arc::new).collect() })
    }

    /// Whether there is nobody to notify.
    pub fn is_off(&self) -> bool {
        self.targets.is_empty()
    }

    /// Returns a task for each target, so that a target that is down holds up no other.
    pub fn dispatchers(&self, store: &Store) -> Vec<impl Future<Output = ()> + use<>> {
        self.targets.iter().map(|target| Dispatcher::new(target.clone(), store.clone()).run()).collect()
    }

    /// Makes the dispatchers look for new messages.
    pub fn wake(&self) {
        for target in &self.targets {
            target.wake.notify_one();
        }
    }

    pub fn release_messages(
        &self,
        job: &str,
        release: &Release,
        provenance: &Provenance,
    ) -> Vec<OutboxMessage> {
        let report = &release.report;
        let figures = &report.verdict.figures;
        let verb = match provenance.cause {
            ReleaseCause::Spec => "released",
            ReleaseCause::Rollback => "was rolled back to",
            ReleaseCause::Fallback if provenance.reason.is_some() => {
                "could not serve its release, and fell back to"
            }
            ReleaseCause::Fallback => "kept crashing, and fell back to",
        };
        let fields = json!({
            "engine": report.engine, "cause": provenance.cause, "commit": provenance.commit, "model": report.model,
            "revision": report.commit, "kl_mean": figures.kl_mean, "top1": figures.top1, "bytes": report.bytes,
        });
        self.event_messages("release", job, &format!("{verb} {}", summarize_report(report)), fields)
    }

    pub(crate) fn failure_messages(&self, failure: &JobFailure) -> Vec<OutboxMessage> {
        let JobFailure { job, error, hint, commit, model, release } = *failure;
        let about_release = match release {
            Some(engine) => format!("Its release is {engine}"),
            None => "It has no release".into(),
        };
        let text = format!("failed: {}\n{about_release}.", error.unwrap_or_default());
        let fields =
            json!({ "error": error, "hint": hint, "commit": commit, "model": model, "release": release });
        self.event_messages("failure", job, &text, fields)
    }

    pub(crate) fn status_messages(&self, status: &CommitStatus) -> Vec<OutboxMessage> {
        // Only the statuses of one job on one commit must arrive in order.
        let stream = format!("{} {}", status.commit, status.job.as_deref().unwrap_or_default());
        let targets = self.targets.iter().filter(|target| target.takes_commit_statuses());
        targets.map(|target| message_for(target, &stream, &json!(status))).collect()
    }

    /// Returns a message for each webhook and each Slack URL. A webhook's body also gets the object `fields`.
    fn event_messages(&self, event: &str, job: &str, text: &str, fields: Value) -> Vec<OutboxMessage> {
        let on_daemon = self.identity.name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        let text = format!("{job}{on_daemon} {text}");
        let page = self.identity.page_url(Some(job));
        let mut webhook_body = json!({
            "id": format!("msg_{:032x}", rand::random::<u128>()), "event": event, "at": rfc3339(now()),
            "daemon": self.identity.name, "job": job, "url": page, "text": text,
        });
        for (key, value) in fields.as_object().into_iter().flatten() {
            webhook_body[key] = value.clone();
        }
        let mut slack_text = escape_for_slack(&text);
        if let Some(page) = &page {
            slack_text += &format!("\n{page}");
        }
        let slack_body = json!({ "text": slack_text });

        // All events share the stream with the empty name, so they arrive in order.
        let mut messages = Vec::new();
        for target in &self.targets {
            match target.kind {
                TargetKind::Webhook { .. } => messages.push(message_for(target, "", &webhook_body)),
                TargetKind::Slack(_) => messages.push(message_for(target, "", &slack_body)),
                TargetKind::CommitStatuses(..) => {}
            }
        }
        messages
    }
}

/// Names the targets of one kind `slack`, `slack-2`, `slack-3` and so on.
fn numbered_name(kind: &str, index: usize) -> String {
    if index == 0 { kind.into() } else { format!("{kind}-{}", index + 1) }
}

fn message_for(target: &NotificationTarget, stream: &str, body: &Value) -> OutboxMessage {
    OutboxMessage { target: target.name.clone(), stream: stream.into(), body: body.to_string() }
}

/// Shortens and escapes a text. Unescaped, words from a spec could mention a whole channel.
fn escape_for_slack(text: &str) -> String {
    let shortened: String = text.chars().take(MAX_SLACK_CHARACTERS).collect();
    shortened.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('@', "@\u{200b}")
}

/// Returns a report's main figures in one line.
pub(crate) fn summarize_report(report: &Report) -> String {
    let figures = &report.verdict.figures;
    let eval = report.verdict.eval.as_ref();
    let parts = [
        Some(format!("engine {}", report.engine)),
        Some(format!("{} in {}", bytesize::ByteSize(report.bytes), report.precision.weights)),
        figures.kl_mean.map(|kl| format!("KL {kl:.4}")),
        figures.top1.map(|top1| format!("top-1 {:.1}%", 100.0 * top1)),
        figures.score_error.map(|error| format!("score error {error:.4}")),
        eval.map(|eval| format!("eval {:.3}", eval.score)),
        figures.tokens_per_second.map(|rate| format!("{rate:.0} tokens/s")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
