//! Errors in OpenAI's form, on every route but Anthropic's.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use enginery_model::{Problem, nearest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::Error;

#[derive(Debug)]
pub struct Rejection {
    status: StatusCode,
    pub body: Box<ErrorBody>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorDetail {
    pub message: String,
    #[serde(rename = "type")]
    kind: String,
    /// The request's field that is at fault.
    param: Option<String>,
    code: Option<String>,
    pub hint: Option<String>,
}

impl Rejection {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let kind = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let error =
            ErrorDetail { message: message.into(), kind: kind.into(), param: None, code: None, hint: None };
        Self { status, body: Box::new(ErrorBody { error }) }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn problem(status: StatusCode, problem: Problem) -> Self {
        Self::new(status, problem.message).hint(problem.hint)
    }

    /// `what` is "model" or "job".
    pub fn unknown(what: &str, name: &str, known: &[String]) -> Self {
        let hint = match (nearest(name, known.iter().map(String::as_str)), known) {
            (Some(name), _) => format!("did you mean `{name}`?"),
            (None, []) => "there is none yet; add a spec to the daemon's folder or repository".into(),
            (None, _) => format!("there are: {}", known[..known.len().min(20)].join(", ")),
        };
        let message = format!("there is no {what} `{}`", &name[..name.floor_char_boundary(200)]);
        Self::new(StatusCode::NOT_FOUND, message).code(&format!("{what}_not_found")).hint(hint)
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.body.error.hint = Some(hint.into());
        self
    }

    pub fn param(mut self, param: impl Into<String>) -> Self {
        self.body.error.param = Some(param.into());
        self
    }

    pub fn code(mut self, code: &str) -> Self {
        self.body.error.code = Some(code.into());
        self
    }

    pub fn for_anthropic(&self) -> Value {
        let kind = match self.status {
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => &self.body.error.kind,
        };
        let mut body = json!({ "type": "error", "error": self.body.error });
        body["error"]["type"] = kind.into();
        body
    }

    pub fn status(self, status: StatusCode) -> Self {
        let ErrorDetail { message, param, code, hint, .. } = self.body.error;
        let mut changed = Self::new(status, message);
        changed.body.error = ErrorDetail { param, code, hint, ..changed.body.error };
        changed
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).hint(error.hint())
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body)).into_response();
        let extra = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((header::RETRY_AFTER, "1"))
            }
            _ => None,
        };
        response.headers_mut().extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

pub fn is_anthropic(path: &str) -> bool {
    path.starts_with("/v1/messages")
}

/// Gives the errors of Anthropic's routes its form, wherever they arose.
pub async fn translate(request: Request, next: Next) -> Response {
    let is_anthropic = is_anthropic(request.uri().path());
    let response = next.run(request).await;
    if !is_anthropic || response.status().is_success() {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, 1 << 20).await.unwrap_or_default();
    let Ok(body) = serde_json::from_slice(&bytes) else { return (parts, bytes).into_response() };
    let body = Json(Rejection { status: parts.status, body }.for_anthropic());
    parts.headers.remove(header::CONTENT_LENGTH);
    (parts, body).into_response()
}
