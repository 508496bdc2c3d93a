//! The APIs that the routes follow, and the form that an error has in each.

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::rejection::Rejection;

const MAX_TRANSLATED_BODY_BYTES: usize = 1 << 20;
/// The daemon's own routes start with this. Ollama's start with `/api/` too.
pub(super) const ADMIN_ROUTES: &str = "/api/v1";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// OpenAI's completions and embeddings. Our own routes have their form of errors too.
    OpenAi,
    /// OpenAI's `/v1/responses`.
    Responses,
    Anthropic,
    Ollama,
}

impl Dialect {
    pub fn of_route(path: &str) -> Self {
        if path.starts_with("/v1/messages") {
            Self::Anthropic
        } else if path.starts_with("/v1/responses") {
            Self::Responses
        } else if path.starts_with("/api/") && !path.starts_with(ADMIN_ROUTES) {
            Self::Ollama
        } else {
            Self::OpenAi
        }
    }

    /// The body of a response that has this error's status.
    fn error_body(self, rejection: &Rejection) -> Value {
        let error = &rejection.body.error;
        match self {
            Self::OpenAi | Self::Responses => json!(rejection.body),
            Self::Anthropic => {
                let mut body = json!({ "type": "error", "error": error });
                if let Some(kind) = anthropic_error_type(rejection.status) {
                    body["error"]["type"] = kind.into();
                }
                body
            }
            Self::Ollama => match &error.hint {
                Some(hint) => json!({ "error": format!("{}; hint: {hint}", error.message) }),
                None => json!({ "error": error.message }),
            },
        }
    }

    /// The last event of a stream that has failed.
    pub fn error_event(self, rejection: &Rejection) -> Value {
        let mut event = self.error_body(rejection);
        // The API documents these keys beside `type`, and OpenAI's clients raise an error for the key `error`.
        if self == Self::Responses {
            event["type"] = "error".into();
            for key in ["message", "code", "param"] {
                event[key] = event["error"][key].clone();
            }
        }
        event
    }
}

/// Returns `None` where Anthropic has OpenAI's name for the error.
fn anthropic_error_type(status: StatusCode) -> Option<&'static str> {
    match status {
        StatusCode::NOT_FOUND => Some("not_found_error"),
        StatusCode::PAYLOAD_TOO_LARGE => Some("request_too_large"),
        StatusCode::SERVICE_UNAVAILABLE => Some("overloaded_error"),
        _ if status.is_server_error() => Some("api_error"),
        _ => None,
    }
}

/// A middleware that rewrites errors into the form of their route's dialect, whichever layer made them.
pub(super) async fn translate_errors(request: Request, next: Next) -> Response {
    let dialect = Dialect::of_route(request.uri().path());
    let response = next.run(request).await;
    if matches!(dialect, Dialect::OpenAi | Dialect::Responses) || response.status().is_success() {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, MAX_TRANSLATED_BODY_BYTES).await.unwrap_or_default();
    let Ok(body) = serde_json::from_slice(&bytes) else { return (parts, bytes).into_response() };
    let body = Json(dialect.error_body(&Rejection { status: parts.status, body }));
    parts.headers.remove(header::CONTENT_LENGTH);
    (parts, body).into_response()
}
