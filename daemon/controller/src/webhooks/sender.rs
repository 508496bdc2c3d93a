//! The services that can send webhooks.

/// Each sender, with the last segment of its route's path.
pub const SENDERS: [(&str, WebhookSender); 5] = [
    ("github", WebhookSender::Github),
    ("gitlab", WebhookSender::Gitlab),
    ("gitea", WebhookSender::Gitea),
    ("forgejo", WebhookSender::Gitea),
    ("huggingface", WebhookSender::Huggingface),
];

#[derive(Clone, Copy, PartialEq)]
pub enum WebhookSender {
    Github,
    Gitlab,
    Gitea,
    Huggingface,
}
