//! The handlers of `/api/chat` and `/api/generate`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use enginery_base::http::Rejection;

use super::request::{parse_chat, parse_generate};
use super::writer::{ChunkWriter, Endpoint};
use crate::blocks;
use crate::client_request::PromptInput;
use crate::engine::Engine;
use crate::fields::Fields;
use crate::headers::Arrival;
use crate::reply::Reply;

pub async fn chat(
    State(engine): State<Arc<Engine>>,
    arrival: Arrival,
    body: Body,
) -> Result<Response, Rejection> {
    respond(engine, arrival, body, Endpoint::Chat).await
}

pub async fn generate(
    State(engine): State<Arc<Engine>>,
    arrival: Arrival,
    body: Body,
) -> Result<Response, Rejection> {
    respond(engine, arrival, body, Endpoint::Generate).await
}

async fn respond(
    engine: Arc<Engine>,
    arrival: Arrival,
    body: Body,
    endpoint: Endpoint,
) -> Result<Response, Rejection> {
    let start = move |engine: Arc<Engine>, fields: &mut Fields| {
        let request = match endpoint {
            Endpoint::Chat => parse_chat(fields)?,
            Endpoint::Generate => parse_generate(fields, engine.text.template.is_some())?,
        };
        let writer = ChunkWriter::new(endpoint, &request, arrival.at);
        let only_loads_model = matches!(&request.input, PromptInput::Raw(prompts) if prompts.is_empty());
        if only_loads_model {
            engine.resolve_model_name(&request.model)?;
            return Ok((None, writer));
        }
        Ok((Some(Reply::start(engine, arrival, request, "ollama-")?), writer))
    };
    let (ignored, (reply, writer)) = engine.process_body(body, start).await?;
    let response = match reply {
        Some(reply) => blocks::respond(reply, writer).await?,
        None => Json(writer.loaded()).into_response(),
    };
    Ok((ignored, response).into_response())
}
