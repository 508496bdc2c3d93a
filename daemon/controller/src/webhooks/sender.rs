//! The services that can send webhooks.

/// Each sender, with the last segment of its route's path.
pub const SENDERS: [(&str, Sender); 5] = [
    ("github", Sender::Github),
    ("gitlab", Sender::Gitlab),
    ("gitea", Sender::Gitea),
    ("forgejo", Sender::Gitea),
    ("huggingface", Sender::Huggingface),
];

#[derive(Clone, Copy, PartialEq)]
// RENAME: WebhookSender
pub enum Sender {
    Github,
    Gitlab,
    Gitea,
    Huggingface,
}
