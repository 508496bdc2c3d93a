//! OpenAI's `/v1/responses`, whole or streamed. A replica keeps no responses: [`store`] does, in front of it.

mod items;
mod request;
pub mod store;
mod stored;
mod tools;
mod writer;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use enginery_base::http::Rejection;

use self::request::ParsedRequest;
pub use self::request::ResponsesRequest;
pub use self::writer::ResponseObject;
use self::writer::ResponseWriter;
use crate::blocks;
use crate::engine::Engine;
use crate::fields::Fields;
use crate::headers::Arrival;
use crate::reply::Reply;

const ID_PREFIX: &str = "resp_";

pub(crate) async fn create(
    State(engine): State<Arc<Engine>>,
    arrival: Arrival,
    body: Body,
) -> Result<impl IntoResponse, Rejection> {
    let start = move |engine, fields: &mut Fields| {
        let ParsedRequest { request, output } = request::parse(fields)?;
        let reply = Reply::start(engine, arrival, request, ID_PREFIX)?;
        let writer = ResponseWriter::new(&reply, output);
        Ok((reply, writer))
    };
    let (ignored, (reply, writer)) = engine.process_body(body, start).await?;
    Ok((ignored, blocks::respond(reply, writer).await?))
}

/// The id of an item of a response's output. It names the response, so that a stored item can be found by its id.
fn item_id(kind: &str, response_id: &str, index: usize) -> String {
    format!("{kind}_{}_{index}", response_id.trim_start_matches(ID_PREFIX))
}

/// The response's id and the index from which [`item_id`] has made an id.
fn parse_item_id(id: &str) -> Option<(String, usize)> {
    let (_, rest) = id.split_once('_')?;
    let (response, index) = rest.split_once('_')?;
    Some((format!("{ID_PREFIX}{response}"), index.parse().ok()?))
}
