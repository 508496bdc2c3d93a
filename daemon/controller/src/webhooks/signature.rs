//! Verifies that a webhook is from somebody who has the secret, in the way that its sender proves that. Every
//! comparison takes constant time.

use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use enginery_base::clock::now;
use enginery_base::secrets::Secret;
use ring::hmac;
use subtle::ConstantTimeEq;

use super::sender::WebhookSender;

/// How far a signed time may be from ours, as the Standard Webhooks specification advises.
const MAX_SKEW_SECONDS: u64 = 300;

pub enum Verifier {
    /// A header had the secret itself, and it was right.
    SecretMatched,
    /// The body is signed, and any one of the offered signatures must match.
    Signed { hmac: Box<hmac::Context>, offered: Vec<Vec<u8>> },
}

/// Returns a header's value, unless it is empty or not text.
pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim).filter(|value| !value.is_empty())
}

impl Verifier {
    /// Returns `None` if the headers alone show that the webhook is not authentic.
    pub fn from_headers(sender: WebhookSender, headers: &HeaderMap, secret: &Secret) -> Option<Self> {
        match sender {
            WebhookSender::Github => Self::from_github_signature(headers, secret),
            WebhookSender::Gitea => {
                match header(headers, "x-forgejo-signature").or(header(headers, "x-gitea-signature")) {
                    Some(signature) => Self::from_hex_signature(signature, secret),
                    None => Self::from_github_signature(headers, secret),
                }
            }
            WebhookSender::Gitlab => Self::from_plain_secret(headers, "x-gitlab-token", secret)
                .or_else(|| Self::from_standard_signature(headers, secret)),
            WebhookSender::Huggingface => Self::from_plain_secret(headers, "x-webhook-secret", secret),
        }
    }

    fn from_plain_secret(headers: &HeaderMap, name: &str, secret: &Secret) -> Option<Self> {
        secret.matches(header(headers, name)?).then_some(Self::SecretMatched)
    }

    fn from_github_signature(headers: &HeaderMap, secret: &Secret) -> Option<Self> {
        let signature = header(headers, "x-hub-signature-256")?.strip_prefix("sha256=")?;
        Self::from_hex_signature(signature, secret)
    }

    fn from_hex_signature(signature: &str, secret: &Secret) -> Option<Self> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.expose().as_bytes());
        Some(Self::Signed {
            hmac: hmac::Context::with_key(&key).into(),
            offered: vec![hex::decode(signature).ok()?],
        })
    }

    /// Reads the headers of Standard Webhooks, which GitLab's signing tokens use.
    fn from_standard_signature(headers: &HeaderMap, secret: &Secret) -> Option<Self> {
        let id = header(headers, "webhook-id")?;
        let time = header(headers, "webhook-timestamp")?;
        if time.parse::<i64>().ok()?.abs_diff(now() / 1000) > MAX_SKEW_SECONDS {
            return None;
        }
        let signatures = header(headers, "webhook-signature")?.split(' ');
        let offered = signatures.filter_map(|signature| STANDARD.decode(signature.strip_prefix("v1,")?).ok());
        Some(Self::Signed { hmac: standard_signer(secret, id, time).into(), offered: offered.collect() })
    }

    /// Takes the next part of the body.
    pub fn update(&mut self, part: &[u8]) {
        if let Self::Signed { hmac, .. } = self {
            hmac.update(part);
        }
    }

    /// Returns whether the webhook is authentic. Call it after the last part of the body.
    pub fn verify(self) -> bool {
        match self {
            Self::SecretMatched => true,
            Self::Signed { hmac, offered } => {
                let expected = hmac.sign();
                offered.iter().any(|signature| bool::from(expected.as_ref().ct_eq(signature)))
            }
        }
    }
}

/// Starts a signature of the Standard Webhooks specification. The caller adds the body.
pub fn standard_signer(secret: &Secret, id: &str, time: &str) -> hmac::Context {
    let secret = secret.expose();
    let decoded = secret.strip_prefix("whsec_").and_then(|key| STANDARD.decode(key).ok());
    let key = hmac::Key::new(hmac::HMAC_SHA256, decoded.as_deref().unwrap_or(secret.as_bytes()));
    let mut context = hmac::Context::with_key(&key);
    context.update(format!("{id}.{time}.").as_bytes());
    context
}
