//! The contents of `schemas/openapi.json`, from the types that the routes use.

use enginery_base::http::ErrorBody;
use enginery_controller::reconcile::{JobStatus, SourceStatus};
use enginery_controller::retention::Collected;
use enginery_controller::store::Past;
use enginery_controller::webhooks::SENDERS;
use enginery_server::anthropic::{Counted, MessagesReply, MessagesRequest};
use enginery_server::embeddings::{EmbeddingRequest, Embeddings};
use enginery_server::openai::messages::Message;
use enginery_server::openai::request::{Options, Prompt, idle_fields};
use enginery_server::openai::wire::Completion;
use enginery_server::wire::{Health, Model, Models, Tokens};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::actions::{Confirm, Gc, Rollback};
use super::report::JobReport;
use super::{Jobs, Logs, Pinned, Source, Specs};
use crate::hooks::Receipt;

struct Document {
    types: SchemaGenerator,
    paths: Map<String, Value>,
}

impl Document {
    fn route<Reply: JsonSchema>(&mut self, method: &str, path: &str, summary: &str) -> &mut Value {
        let json = |description: &str, schema| json!({ "description": description, "content": { "application/json": { "schema": schema } } });
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameters = names.map(
            |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }),
        );
        let operation = json!({
            "summary": summary,
            "parameters": parameters.collect::<Vec<_>>(),
            "responses": {
                "200": json("Success", self.types.subschema_for::<Reply>()),
                "default": json("An error, with a hint", self.types.subschema_for::<ErrorBody>()),
            },
        });
        &mut self.paths.entry(path).or_insert(json!({ method: operation }))[method]
    }

    fn action<Options: JsonSchema, Reply: JsonSchema>(&mut self, path: &str, summary: &str) {
        let content = json!({ "application/json": { "schema": self.types.subschema_for::<Options>() } });
        self.route::<Reply>("post", path, summary)["requestBody"] =
            json!({ "required": false, "content": content });
    }

    fn text(&mut self, path: &str, summary: &str, kind: &str) {
        self.route::<String>("get", path, summary)["responses"]["200"]["content"] =
            json!({ kind: { "schema": { "type": "string" } } });
    }

    fn generation(&mut self, path: &str, summary: &str, input: &str, schema: Value) {
        let mut properties =
            Map::from_iter([("model".into(), json!({ "type": "string" })), (input.into(), schema)]);
        for schema in [
            enginery_runtime::Generation::json_schema(&mut self.types),
            Options::json_schema(&mut self.types),
        ] {
            properties.extend(schema.to_value()["properties"].as_object().cloned().unwrap_or_default());
        }
        let is_chat = input == "messages";
        properties.extend(chat_fields().into_iter().filter(|_| is_chat));
        properties.extend(
            idle_fields(is_chat).into_iter().map(|(key, idle)| (key.into(), json!({ "enum": [idle, null] }))),
        );
        let operation = self.route::<Completion>("post", path, summary);
        operation["requestBody"] = body(properties.into(), &["model", input]);
        operation["responses"]["200"]["content"]["text/event-stream"] = events();
    }
}

fn chat_fields() -> [(String, Value); 2] {
    [
        ("tools".into(), json!({ "type": "array", "items": { "type": "object" } })),
        (
            "chat_template_kwargs".into(),
            json!({ "type": "object", "description": "Further names for the template" }),
        ),
    ]
}

/// The schema is of each event.
fn events() -> Value {
    let text = json!({ "type": "string" });
    json!({ "schema": { "type": "object", "properties": { "event": text, "data": text }, "required": ["data"] } })
}

fn body(properties: Value, required: &[&str]) -> Value {
    let schema = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
    json!({ "required": true, "content": { "application/json": { "schema": schema } } })
}

fn add_query(operation: &mut Value, name: &str, kind: &str, description: &str) {
    let parameter =
        json!({ "name": name, "in": "query", "description": description, "schema": { "type": kind } });
    operation["parameters"].as_array_mut().into_iter().for_each(|all| all.push(parameter.clone()));
}

pub fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut api = Document { types: settings.into_generator(), paths: Map::new() };
    api.route::<Health>("get", "/healthz", "Whether the daemon runs")["security"] = json!([]);
    api.route::<Health>("get", "/readyz", "Whether a model is served, or none is meant to be")["security"] =
        json!([]);
    api.route::<Models>("get", "/v1/models", "The names that requests can give as `model`");
    api.route::<Model>("get", "/v1/models/{model}", "One of those");

    let messages = api.types.subschema_for::<Vec<Message>>().to_value();
    let prompt = api.types.subschema_for::<Prompt>().to_value();
    api.generation("/v1/chat/completions", "The next message of a chat", "messages", messages.clone());
    api.generation("/v1/completions", "The continuation of a text", "prompt", prompt.clone());
    let content = json!({ "application/json": { "schema": api.types.subschema_for::<EmbeddingRequest>() } });
    api.route::<Embeddings>("post", "/v1/embeddings", "A vector for each text")["requestBody"] =
        json!({ "required": true, "content": content });
    let content = json!({ "application/json": { "schema": api.types.subschema_for::<MessagesRequest>() } });
    let request = json!({ "required": true, "content": content });
    let operation =
        api.route::<MessagesReply>("post", "/v1/messages", "The next message, in Anthropic's form");
    operation["requestBody"] = request.clone();
    operation["responses"]["200"]["content"]["text/event-stream"] = events();
    api.route::<Counted>("post", "/v1/messages/count_tokens", "The tokens of its prompt")["requestBody"] =
        request;
    let mut fields = json!({ "model": { "type": "string" }, "prompt": prompt, "messages": messages, "add_generation_prompt": { "const": true } });
    chat_fields().into_iter().for_each(|(key, schema)| fields[key] = schema);
    api.route::<Tokens>("post", "/tokenize", "The ids of either `prompt` or `messages`")["requestBody"] =
        body(fields, &["model"]);

    let fresh = "Reads the source first";
    add_query(api.route::<Jobs>("get", "/api/v1/jobs", "Every job's status"), "fresh", "boolean", fresh);
    add_query(
        api.route::<JobStatus>("get", "/api/v1/jobs/{name}", "A job's status"),
        "fresh",
        "boolean",
        fresh,
    );
    add_query(
        api.route::<Logs>("get", "/api/v1/jobs/{name}/logs", "A job's log"),
        "after",
        "integer",
        "Only lines after this id",
    );
    let report = api.route::<JobReport>(
        "get",
        "/api/v1/jobs/{name}/report",
        "The gate's report on the release, or without one the latest",
    );
    add_query(report, "build", "integer", "That of this build instead");
    add_query(report, "latest", "boolean", "That of the latest build that reached the gate instead");
    api.route::<Past>("get", "/api/v1/jobs/{name}/history", "A job's releases and builds");
    api.route::<Pinned>("get", "/api/v1/jobs/{name}/pin", "What names exactly the release's engine");
    api.route::<JobStatus>("post", "/api/v1/jobs/{name}/rebuild", "Resolves the revision anew, and builds");
    api.route::<JobStatus>("post", "/api/v1/jobs/{name}/cancel", "Cancels the build");
    api.action::<Rollback, JobStatus>(
        "/api/v1/jobs/{name}/rollback",
        "Releases an earlier engine, and bars this one",
    );
    api.route::<JobStatus>("post", "/api/v1/jobs/{name}/suspend", "Stops builds and new releases");
    api.route::<JobStatus>("post", "/api/v1/jobs/{name}/resume", "Ends a suspension, and lifts every bar");
    let source = api.route::<Source>("get", "/api/v1/source", "The folder or repository, and its commit");
    add_query(source, "fresh", "boolean", fresh);
    add_query(source, "contains", "string", "A commit's hash, or the start of it");
    api.action::<Confirm, SourceStatus>("/api/v1/source/confirm", "Applies a commit that removes every job");
    api.route::<Specs>("get", "/api/v1/specs", "What `plan --against` compares with");
    api.action::<Gc, Collected>("/api/v1/gc", "Removes what no job needs");
    api.text("/metrics", "Metrics for Prometheus", enginery_controller::metrics::CONTENT_TYPE);
    api.text("/", "The status page", "text/html");
    for (name, _) in SENDERS {
        let hook = api.route::<Receipt>(
            "post",
            &format!("/hooks/{name}"),
            "A webhook, proven as its sender proves it",
        );
        (hook["security"], hook["requestBody"]) =
            (json!([]), json!({ "content": { "application/json": { "schema": { "type": "object" } } } }));
    }

    json!({
        "openapi": "3.1.0",
        "info": { "title": "Enginery", "version": env!("CARGO_PKG_VERSION") },
        "security": [{}, { "bearer": [] }, { "header": [] }],
        "paths": api.paths,
        "components": {
            "securitySchemes": {
                "bearer": { "type": "http", "scheme": "bearer" },
                "header": { "type": "apiKey", "in": "header", "name": "x-api-key" },
            },
            "schemas": api.types.take_definitions(true),
        },
    })
}
