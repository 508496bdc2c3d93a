//! Whether a webhook is from whoever has the secret, checked as its sender proves it. Every
//! comparison takes constant time.

use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use enginery_base::clock::now;
use enginery_base::secrets::Secret;
use ring::hmac;
use subtle::ConstantTimeEq;

use super::Sender;

/// How far a signed time may be from ours, as Standard Webhooks advise.
const MAX_SKEW_SECONDS: u64 = 300;

pub enum Proof {
    /// The secret itself came, and is right.
    Shown,
    /// The body is signed; any one of the signatures must fit.
    Signed(Box<hmac::Context>, Vec<Vec<u8>>),
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim).filter(|value| !value.is_empty())
}

impl Proof {
    /// `None` if the headers alone show that there is none.
    pub fn begin(sender: Sender, headers: &HeaderMap, secret: &Secret) -> Option<Self> {
        let shown =
            |name| header(headers, name).filter(|offered| secret.matches(offered)).map(|_| Self::Shown);
        let signed = |hex: &str| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, secret.expose().as_bytes());
            Some(Self::Signed(hmac::Context::with_key(&key).into(), vec![hex::decode(hex).ok()?]))
        };
        let as_github = || signed(header(headers, "x-hub-signature-256")?.strip_prefix("sha256=")?);
        match sender {
            Sender::Github => as_github(),
            Sender::Gitea => header(headers, "x-forgejo-signature")
                .or(header(headers, "x-gitea-signature"))
                .map_or_else(as_github, signed),
            Sender::Gitlab => shown("x-gitlab-token").or_else(|| Self::standard(headers, secret)),
            Sender::Huggingface => shown("x-webhook-secret"),
        }
    }

    /// GitLab's signing tokens.
    fn standard(headers: &HeaderMap, secret: &Secret) -> Option<Self> {
        let (id, time) = (header(headers, "webhook-id")?, header(headers, "webhook-timestamp")?);
        let signatures = header(headers, "webhook-signature")?.split(' ');
        let signatures =
            signatures.filter_map(|signature| STANDARD.decode(signature.strip_prefix("v1,")?).ok());
        let is_fresh = time.parse::<i64>().ok()?.abs_diff(now() / 1000) <= MAX_SKEW_SECONDS;
        is_fresh.then(|| Self::Signed(standard_signer(secret, id, time).into(), signatures.collect()))
    }

    pub fn read(&mut self, body: &[u8]) {
        if let Self::Signed(context, _) = self {
            context.update(body);
        }
    }

    pub fn holds(self) -> bool {
        let Self::Signed(context, offered) = self else { return true };
        let ours = context.sign();
        offered.iter().any(|theirs| bool::from(ours.as_ref().ct_eq(theirs)))
    }
}

/// Signs as Standard Webhooks do, once it is given the body.
pub fn standard_signer(secret: &Secret, id: &str, time: &str) -> hmac::Context {
    let secret = secret.expose();
    let decoded = secret.strip_prefix("whsec_").and_then(|key| STANDARD.decode(key).ok());
    let key = hmac::Key::new(hmac::HMAC_SHA256, decoded.as_deref().unwrap_or(secret.as_bytes()));
    let mut context = hmac::Context::with_key(&key);
    context.update(format!("{id}.{time}.").as_bytes());
    context
}
