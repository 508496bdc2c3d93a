//! Keeps responses for `previous_response_id`. It stands in front of the replicas, so that a chain of responses
//! outlasts a replica and may change its model. A replica gets each request with its whole history.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::body::{Body, to_bytes};
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use axum::{Json, Router};
use enginery_base::http::{LineBuffer, MAX_BODY_BYTES, Rejection, is_event_stream, read_body};
use enginery_model::exact_json;
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use super::parse_item_id;
use super::stored::{KEEP_FOR, StoredResponse, StoredResponses};

/// The event that has the whole response starts with one of these.
const LAST_EVENTS: [&str; 2] =
    [r#"data: {"type":"response.completed""#, r#"data: {"type":"response.incomplete""#];

#[derive(Clone, Default)]
struct Store(Arc<Mutex<StoredResponses>>);

/// The routes of responses. `create` answers a request whose history is all in its `input`.
pub fn routes<S: Clone + Send + Sync + 'static>(create: MethodRouter<S>) -> Router<S> {
    let store = Store::default();
    let create = create.route_layer(middleware::from_fn_with_state(store.clone(), expand_and_keep));
    Router::new()
        .route("/v1/responses", create)
        .route("/v1/responses/{id}", get(show).delete(delete).with_state(store))
}

async fn show(State(store): State<Store>, Path(id): Path<String>) -> Result<impl IntoResponse, Rejection> {
    Ok(([(header::CONTENT_TYPE, "application/json")], store.find(&id)?.response.clone()))
}

async fn delete(State(store): State<Store>, Path(id): Path<String>) -> Result<Json<Value>, Rejection> {
    store.find(&id)?;
    store.lock().remove(&id);
    Ok(Json(json!({ "id": id, "object": "response.deleted", "deleted": true })))
}

async fn expand_and_keep(
    State(store): State<Store>,
    request: Request,
    next: Next,
) -> Result<Response, Rejection> {
    let (mut parts, body) = request.into_parts();
    let mut body = read_body(body).await?;
    let parsed = std::str::from_utf8(&body).ok().and_then(|text| exact_json::parse(text).ok());
    // The handler says what is wrong with any other body.
    let Some(mut fields) = parsed.filter(Value::is_object) else {
        return Ok(next.run(Request::from_parts(parts, body.into())).await);
    };
    let mut history = History::default();
    if let Some(id) = fields["previous_response_id"].as_str() {
        let previous = store.find(id).map_err(|missing| missing.param("previous_response_id"))?;
        for item in previous.input.iter().chain(&previous.output) {
            history.add_stored(item)?;
        }
    }
    let is_input_valid = history.add_input(&fields["input"], &store)?;
    if is_input_valid && history.stored_bytes > 0 {
        fields["input"] = exact_json::parse(&format!("[{}]", history.items.join(",")))
            .map_err(|cause| Rejection::invalid(format!("the stored history cannot be read: {cause}")))?;
        body = exact_json::to_string(&fields).into();
        parts.headers.remove(header::CONTENT_LENGTH);
    }

    let response = next.run(Request::from_parts(parts, body.into())).await;
    if fields["store"] == false || !response.status().is_success() {
        return Ok(response);
    }
    store.keep_from(response, history.items).await
}

/// The JSON of a request's items, with those that it refers to.
#[derive(Default)]
struct History {
    items: Vec<String>,
    /// The size of the items that come from the store.
    stored_bytes: usize,
}

impl History {
    fn add_stored(&mut self, item: &str) -> Result<(), Rejection> {
        self.stored_bytes += item.len();
        if self.stored_bytes > MAX_BODY_BYTES {
            let message = format!("the history is larger than the limit of {} MiB", MAX_BODY_BYTES >> 20);
            return Err(
                Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, message).hint("start a new conversation")
            );
        }
        self.items.push(item.into());
        Ok(())
    }

    /// Adds a request's `input`, and returns whether that is of a valid type.
    fn add_input(&mut self, input: &Value, store: &Store) -> Result<bool, Rejection> {
        match input {
            Value::Null => {}
            Value::String(text) => self.items.push(json!({ "role": "user", "content": text }).to_string()),
            Value::Array(items) => {
                for item in items {
                    match item["id"].as_str() {
                        Some(id) if item["type"] == "item_reference" => {
                            self.add_stored(&store.find_item(id)?)?
                        }
                        _ => self.items.push(exact_json::to_string(item)),
                    }
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

impl Store {
    fn lock(&self) -> MutexGuard<'_, StoredResponses> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, id: &str) -> Result<Arc<StoredResponse>, Rejection> {
        self.lock().get(id, Instant::now()).ok_or_else(|| not_stored("response", id))
    }

    fn find_item(&self, id: &str) -> Result<String, Rejection> {
        let item = parse_item_id(id)
            .and_then(|(response_id, index)| self.find(&response_id).ok()?.output.get(index).cloned());
        item.ok_or_else(|| not_stored("item", id).param("input"))
    }

    fn keep(&self, response: &Value, input: Vec<String>) {
        let (Some(id), Some(output)) = (response["id"].as_str(), response["output"].as_array()) else {
            return;
        };
        let output = output.iter().map(exact_json::to_string).collect();
        let stored = StoredResponse { input, output, response: exact_json::to_string(response) };
        self.lock().insert(id.into(), stored, Instant::now());
    }

    /// Passes a response on to the client. It is stored before the client has its end, and so can refer to it.
    async fn keep_from(self, response: Response, mut input: Vec<String>) -> Result<Response, Rejection> {
        let (parts, body) = response.into_parts();
        if !is_event_stream(&parts.headers) {
            let bytes = to_bytes(body, usize::MAX)
                .await
                .map_err(|cause| Rejection::new(StatusCode::BAD_GATEWAY, cause.to_string()))?;
            self.keep(&exact_json::parse(&String::from_utf8_lossy(&bytes)).unwrap_or_default(), input);
            return Ok((parts, bytes).into_response());
        }
        let mut pending = LineBuffer::default();
        let chunks = body.into_data_stream().inspect_ok(move |chunk| {
            for line in pending.push_chunk(chunk).lines() {
                if LAST_EVENTS.iter().any(|start| line.starts_with(start)) {
                    let event = exact_json::parse(line.trim_start_matches("data: ")).unwrap_or_default();
                    self.keep(&event["response"], std::mem::take(&mut input));
                }
            }
        });
        Ok(Response::from_parts(parts, Body::from_stream(chunks)))
    }
}

fn not_stored(noun: &str, id: &str) -> Rejection {
    let hint = format!(
        "a response is kept for up to {}, until a restart, and not with `store: false`; send the whole history",
        humantime::format_duration(KEEP_FOR)
    );
    Rejection::new(StatusCode::NOT_FOUND, format!("there is no stored {noun} `{id:.200}`"))
        .code("previous_response_not_found")
        .hint(hint)
}
