//! Error responses. They have OpenAI's form, which `dialect` translates for the routes of other APIs.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use enginery_model::{Problem, nearest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The most names that the hint for an unknown model or job lists.
const MAX_LISTED_NAMES: usize = 20;
/// The most bytes of an unknown name that the message quotes.
const MAX_QUOTED_BYTES: usize = 200;

/// An HTTP error response, with a status and a JSON body.
#[derive(Debug)]
pub struct Rejection {
    pub(super) status: StatusCode,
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
        let error = ErrorDetail {
            message: message.into(),
            kind: openai_error_type(status).into(),
            param: None,
            code: None,
            hint: None,
        };
        Self { status, body: Box::new(ErrorBody { error }) }
    }

    /// Makes a 400 response.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn from_problem(status: StatusCode, problem: Problem) -> Self {
        Self::new(status, problem.message).hint(problem.hint)
    }

    /// Makes a 404 response for an unknown name, with the known ones in its hint. `noun` is "model" or "job".
    pub fn unknown_name(noun: &str, name: &str, known_names: &[String]) -> Self {
        let hint = if let Some(intended_name) = nearest(name, known_names.iter().map(String::as_str)) {
            format!("did you mean `{intended_name}`?")
        } else if known_names.is_empty() {
            "there is none yet; add a spec to the daemon's folder or repository".into()
        } else {
            let listed_names = &known_names[..known_names.len().min(MAX_LISTED_NAMES)];
            format!("there are: {}", listed_names.join(", "))
        };
        let quoted_name = &name[..name.floor_char_boundary(MAX_QUOTED_BYTES)];
        let message = format!("there is no {noun} `{quoted_name}`");
        Self::new(StatusCode::NOT_FOUND, message).code(&format!("{noun}_not_found")).hint(hint)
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

    /// Changes the status, and with it the error's type.
    pub fn with_status(mut self, status: StatusCode) -> Self {
        self.status = status;
        self.body.error.kind = openai_error_type(status).into();
        self
    }
}

fn openai_error_type(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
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
        let headers = response.headers_mut();
        match self.status {
            StatusCode::UNAUTHORIZED => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            }
            _ => {}
        }
        response
    }
}
