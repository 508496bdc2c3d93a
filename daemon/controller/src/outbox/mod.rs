//! What the daemon tells others: webhooks, Slack messages and commit statuses. This writes the
//! letters; they wait in SQLite until a courier has delivered them.

mod address;
mod courier;
mod forge;

use std::sync::Arc;

use enginery_artifact::Report;
use enginery_base::clock::{now, rfc3339};
use enginery_base::error::{Error, Result};
use enginery_base::http;
use enginery_base::secrets::{NOTIFY_SECRET, NOTIFY_URL, SLACK_URL, Secret};
use reqwest::Url;
use serde_json::{Value, json};
use tokio::sync::Notify;

use self::address::Address;
pub use self::forge::{CommitStatus, Forge, Host, Outcome};
use crate::reconcile::JobStatus;
use crate::store::{Cause, Letter, Provenance, Release, Store};

/// How a daemon names itself.
#[derive(Clone)]
pub struct Identity {
    pub name: Option<String>,
    /// Of its status page.
    pub url: Option<Url>,
}

pub struct Outbox {
    identity: Identity,
    targets: Vec<Arc<Target>>,
}

struct Target {
    /// Letters go by it, so those that wait follow a corrected address.
    name: String,
    kind: Kind,
    client: reqwest::Client,
    wake: Notify,
}

enum Kind {
    Webhook(Address, Secret),
    Slack(Address),
    Statuses(Box<Forge>, Identity),
}

impl Outbox {
    /// Addresses come from the environment, as whoever has one can post to it.
    pub fn new(identity: Identity, forge: Option<Forge>) -> Result<Self> {
        let numbered =
            |name: &str, at: usize| if at == 0 { name.into() } else { format!("{name}-{}", at + 1) };
        let mut kinds = Vec::new();
        for (at, url) in Address::all_in(NOTIFY_URL)?.into_iter().enumerate() {
            let unsigned = || {
                Error::usage(
                    format!("{NOTIFY_URL} is set, but nothing to sign with"),
                    format!("set {NOTIFY_SECRET}"),
                )
            };
            let secret = Secret::from_environment(NOTIFY_SECRET)?.ok_or_else(unsigned)?;
            kinds.push((numbered("webhook", at), Kind::Webhook(url, secret)));
        }
        kinds.extend(
            Address::all_in(SLACK_URL)?
                .into_iter()
                .enumerate()
                .map(|(at, url)| (numbered("slack", at), Kind::Slack(url))),
        );
        kinds.extend(
            forge.map(|forge| ("commit-status".into(), Kind::Statuses(forge.into(), identity.clone()))),
        );
        let targets = kinds.into_iter().map(|(name, kind)| {
            let client = http::client(|builder| {
                builder
                    .redirect(reqwest::redirect::Policy::custom(courier::redirect))
                    .timeout(courier::ANSWER_TIME)
            })?;
            Ok(Arc::new(Target { name, kind, client, wake: Notify::new() }))
        });
        Ok(Self { targets: targets.collect::<Result<_>>()?, identity })
    }

    pub fn is_off(&self) -> bool {
        self.targets.is_empty()
    }

    /// One for each target, so that one that is down holds up no other.
    pub fn couriers(&self, store: &Store) -> Vec<impl Future<Output = ()> + use<>> {
        self.targets.iter().map(|target| courier::run(target.clone(), store.clone())).collect()
    }

    pub fn wake(&self) {
        self.targets.iter().for_each(|target| target.wake.notify_one());
    }

    pub fn release(&self, job: &str, release: &Release, provenance: &Provenance) -> Vec<Letter> {
        let (report, found) = (&release.report, &release.report.verdict.figures);
        let did = match provenance.cause {
            Cause::Spec => "released",
            Cause::Rollback => "was rolled back to",
            Cause::Fallback if provenance.reason.is_some() => "could not serve its release, and fell back to",
            Cause::Fallback => "kept crashing, and fell back to",
        };
        let fields = json!({
            "engine": report.engine, "cause": provenance.cause, "commit": provenance.commit, "model": report.model,
            "revision": report.commit, "kl_mean": found.kl_mean, "top1": found.top1, "bytes": report.bytes,
        });
        self.event("release", job, &format!("{did} {}", figures(report)), fields)
    }

    pub fn failure(&self, job: &JobStatus, commit: Option<&str>) -> Vec<Letter> {
        let stays = job
            .release
            .as_ref()
            .map_or("It has no release".into(), |engine| format!("Its release is {engine}"));
        let text = format!("failed: {}\n{stays}.", job.error.as_deref().unwrap_or_default());
        let model = job.spec_model.as_ref().or(job.model.as_ref());
        let fields = json!({ "error": job.error, "hint": job.hint, "commit": commit, "model": model, "release": job.release });
        self.event("failure", &job.name, &text, fields)
    }

    pub fn status(&self, status: &CommitStatus) -> Vec<Letter> {
        let stream = format!("{} {}", status.commit, status.job.as_deref().unwrap_or_default());
        self.letters(&stream, |kind| matches!(kind, Kind::Statuses(..)).then(|| json!(status)))
    }

    fn event(&self, event: &str, job: &str, text: &str, fields: Value) -> Vec<Letter> {
        let on = self.identity.name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        let (text, page) = (format!("{job}{on} {text}"), self.identity.page(Some(job)));
        let mut body = json!({
            "id": format!("msg_{:032x}", rand::random::<u128>()), "event": event, "at": rfc3339(now()),
            "daemon": self.identity.name, "job": job, "url": page, "text": text,
        });
        fields.as_object().into_iter().flatten().for_each(|(key, value)| body[key] = value.clone());
        // Or a spec's text could mention a whole channel.
        let escaped = text
            .chars()
            .take(2000)
            .collect::<String>()
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        let slack = json!({ "text": escaped.replace('@', "@\u{200b}") + &page.map(|page| format!("\n{page}")).unwrap_or_default() });
        self.letters("", |kind| match kind {
            Kind::Webhook(..) => Some(body.clone()),
            Kind::Slack(_) => Some(slack.clone()),
            Kind::Statuses(..) => None,
        })
    }

    fn letters(&self, stream: &str, body: impl Fn(&Kind) -> Option<Value>) -> Vec<Letter> {
        let letter = |target: &Arc<Target>| {
            Some(Letter {
                target: target.name.clone(),
                stream: stream.into(),
                body: body(&target.kind)?.to_string(),
            })
        };
        self.targets.iter().filter_map(letter).collect()
    }
}

impl Identity {
    fn page(&self, job: Option<&str>) -> Option<String> {
        let mut url = self.url.clone()?;
        url.set_fragment(job.map(|job| format!("/jobs/{job}")).as_deref());
        Some(url.into())
    }
}

/// A report in one line.
pub fn figures(report: &Report) -> String {
    let (found, eval) = (&report.verdict.figures, report.verdict.eval.as_ref());
    let parts = [
        Some(format!("engine {}", report.engine)),
        Some(format!("{} in {}", bytesize::ByteSize(report.bytes), report.precision.weights)),
        found.kl_mean.map(|kl| format!("KL {kl:.4}")),
        found.top1.map(|top1| format!("top-1 {:.1}%", 100.0 * top1)),
        eval.map(|eval| format!("eval {:.3}", eval.score)),
        found.tokens_per_second.map(|rate| format!("{rate:.0} tokens/s")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
