//! The handlers of `/v1/messages` and `/v1/messages/count_tokens`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use enginery_base::http::Rejection;
use schemars::JsonSchema;
use serde::Serialize;

use super::request::{self, ParsedRequest};
use super::writer::MessageWriter;
use crate::blocks;
use crate::engine::Engine;
use crate::fields::{Fields, invalid_field};
use crate::headers::Arrival;
use crate::reply::Reply;

#[derive(Serialize, JsonSchema)]
pub struct Counted {
    input_tokens: usize,
}

pub async fn count_tokens(
    State(engine): State<Arc<Engine>>,
    body: Body,
) -> Result<impl IntoResponse, Rejection> {
    let tokenize =
        |engine: Arc<Engine>, fields: &mut Fields| engine.tokenize(request::parse(fields)?.request);
    let (ignored, ids) = engine.process_body(body, tokenize).await?;
    Ok((ignored, Json(Counted { input_tokens: ids.len() })))
}

pub async fn messages(
    State(engine): State<Arc<Engine>>,
    arrival: Arrival,
    body: Body,
) -> Result<impl IntoResponse, Rejection> {
    let start = move |engine, fields: &mut Fields| {
        let ParsedRequest { request, omits_thinking } = request::parse(fields)?;
        if request.request.settings.max_new_tokens.is_none() {
            return Err(invalid_field("max_tokens", "is missing"));
        }
        let reply = Reply::start(engine, arrival, request, "msg_")?;
        let writer = MessageWriter::new(&reply, omits_thinking);
        Ok((reply, writer))
    };
    let (ignored, (reply, writer)) = engine.process_body(body, start).await?;
    Ok((ignored, blocks::respond(reply, writer).await?))
}
