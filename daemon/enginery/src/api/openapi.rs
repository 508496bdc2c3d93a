//! The contents of `schemas/openapi.json`, from the types that the routes use.

use enginery_base::http::{Dialect, ErrorBody, JSON_LINES};
use enginery_controller::reconcile::{JobStatus, SourceStatus};
use enginery_controller::retention::GcReport;
use enginery_controller::store::JobHistory;
use enginery_controller::webhooks::SENDERS;
use enginery_runtime::Generation;
use enginery_server::anthropic::{Counted, MessagesReply, MessagesRequest};
use enginery_server::embeddings::{EmbeddingRequest, Embeddings};
use enginery_server::ollama::models::{Tags, Version};
use enginery_server::ollama::{ChatRequest, EmbedReply, EmbedRequest, GenerateRequest};
use enginery_server::openai::messages::OpenAiMessage;
use enginery_server::openai::request::{Options, PromptField};
use enginery_server::openai::wire::Completion;
use enginery_server::rerank::{Ranking, RerankRequest};
use enginery_server::responses::{ResponseObject, ResponsesRequest};
use enginery_server::wire::{Health, ModelCard, ModelList, Tokens};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::actions::{ConfirmOptions, GcOptions, RollbackOptions};
use super::queries::{JobList, LogPage, PinReply, SourceReply, SpecList};
use super::report::JobReport;
use crate::hooks::WebhookReceipt;

const FRESH: &str = "Reads the source first";

/// A reply whose fields are those of the API that the route follows.
type Object = Map<String, Value>;

/// The document while it is put together.
struct Document {
    types: SchemaGenerator,
    paths: Map<String, Value>,
}

/// One route's entry in the document.
struct Operation<'a>(&'a mut Value);

impl Document {
    fn schema<T: JsonSchema>(&mut self) -> Value {
        self.types.subschema_for::<T>().to_value()
    }

    /// The schema for the body of a request to a model.
    fn request_schema<T: JsonSchema>(&mut self) -> Value {
        let reference = self.schema::<T>();
        allow_nulls(&mut self.types.definitions_mut()[&*T::schema_name()]);
        reference
    }

    fn get<Reply: JsonSchema>(&mut self, path: &str, summary: &str) -> Operation<'_> {
        self.add_route::<Reply>("get", path, summary)
    }

    fn post<Reply: JsonSchema>(&mut self, path: &str, summary: &str) -> Operation<'_> {
        self.add_route::<Reply>("post", path, summary)
    }

    /// Adds a route that answers with JSON. Each `{name}` in its path becomes a parameter.
    fn add_route<Reply: JsonSchema>(&mut self, method: &str, path: &str, summary: &str) -> Operation<'_> {
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameters: Vec<_> = names
            .map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }))
            .collect();
        let error = match Dialect::of_route(path) {
            Dialect::Ollama => {
                object(Map::from_iter([("error".into(), json!({ "type": "string" }))]), &["error"])
            }
            _ => self.schema::<ErrorBody>(),
        };
        let operation = json!({
            "summary": summary,
            "parameters": parameters,
            "responses": {
                "200": { "description": "Success", "content": json_content(self.schema::<Reply>()) },
                "default": { "description": "An error, with a hint", "content": json_content(error) },
            },
        });
        let entry = &mut self.paths.entry(path).or_insert(json!({}))[method];
        *entry = operation;
        Operation(entry)
    }

    /// Adds a route whose body has options, and may be left out.
    fn add_action<Options: JsonSchema, Reply: JsonSchema>(&mut self, path: &str, summary: &str) {
        let content = json_content(self.schema::<Options>());
        self.post::<Reply>(path, summary).0["requestBody"] = json!({ "required": false, "content": content });
    }

    fn add_text_route(&mut self, path: &str, summary: &str, media_type: &str) {
        let operation = self.get::<String>(path, summary);
        operation.0["responses"]["200"]["content"] =
            json!({ media_type: { "schema": { "type": "string" } } });
    }

    /// Adds one of OpenAI's two routes for completions. Their fields come from several types, so no one type has the schema.
    fn add_completion_route(&mut self, path: &str, summary: &str, input_field: &str, input_schema: Value) {
        let mut fields = Map::new();
        fields.insert("model".into(), json!({ "type": "string" }));
        fields.insert(input_field.into(), input_schema);
        for schema in [Generation::json_schema(&mut self.types), Options::json_schema(&mut self.types)] {
            fields.extend(schema.to_value()["properties"].as_object().cloned().unwrap_or_default());
        }
        if input_field == "messages" {
            fields.extend(chat_fields());
        } else {
            let description = "Asks for the text between the prompt and this";
            fields.insert("suffix".into(), json!({ "type": "string", "description": description }));
        }
        self.post::<Completion>(path, summary)
            .with_body(object(fields, &["model", input_field]))
            .with_events();
    }
}

impl Operation<'_> {
    fn with_body(self, schema: Value) -> Self {
        self.0["requestBody"] = json!({ "required": true, "content": json_content(schema) });
        self
    }

    fn with_query(self, name: &str, json_type: &str, description: &str) -> Self {
        let parameter = json!({ "name": name, "in": "query", "description": description, "schema": { "type": json_type } });
        self.0["parameters"].as_array_mut().expect("every operation has the list").push(parameter);
        self
    }

    /// Says that the reply may be a stream. The schema is that of each event.
    fn with_events(self) -> Self {
        let text = json!({ "type": "string" });
        let event =
            json!({ "type": "object", "properties": { "event": text, "data": text }, "required": ["data"] });
        self.0["responses"]["200"]["content"]["text/event-stream"] = json!({ "schema": event });
        self
    }

    /// Says that the reply may be a stream with an object in each line.
    fn with_lines(self) -> Self {
        self.0["responses"]["200"]["content"][JSON_LINES] = json!({});
        self
    }

    fn without_key(self) -> Self {
        self.0["security"] = json!([]);
        self
    }
}

fn json_content(schema: Value) -> Value {
    json!({ "application/json": { "schema": schema } })
}

fn object(fields: Map<String, Value>, required: &[&str]) -> Value {
    let mut schema = json!({ "type": "object", "properties": fields, "required": required });
    allow_nulls(&mut schema);
    schema
}

/// In a request to a model, a field that is null counts as absent.
fn allow_nulls(object: &mut Value) {
    let required = object["required"].as_array().cloned().unwrap_or_default();
    let null_schema = json!({ "type": "null" });
    for (name, field) in object["properties"].as_object_mut().into_iter().flatten() {
        let lists = |key: &str, value: &Value| field[key].as_array().is_some_and(|all| all.contains(value));
        let is_nullable = lists("type", &null_schema["type"]) || lists("anyOf", &null_schema);
        if !is_nullable && !required.contains(&name.as_str().into()) {
            *field = json!({ "anyOf": [field, null_schema] });
        }
    }
}

fn chat_fields() -> [(String, Value); 3] {
    let efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
    [
        ("reasoning_effort".into(), json!({ "enum": efforts })),
        ("tools".into(), json!({ "type": "array", "items": { "type": "object" } })),
        (
            "chat_template_kwargs".into(),
            json!({ "type": "object", "description": "Further names for the template" }),
        ),
    ]
}

fn add_model_routes(api: &mut Document) {
    api.get::<Health>("/health", "The same as /healthz").without_key();
    api.get::<Health>("/healthz", "Whether the daemon runs").without_key();
    api.get::<Health>("/readyz", "Whether a model is served, or none is meant to be").without_key();
    api.get::<ModelList>("/v1/models", "The names that requests can give as `model`");
    api.get::<ModelCard>("/v1/models/{model}", "One of those models");

    let messages = api.schema::<Vec<OpenAiMessage>>();
    let prompt = api.schema::<PromptField>();
    api.add_completion_route(
        "/v1/chat/completions",
        "The next message of a chat",
        "messages",
        messages.clone(),
    );
    api.add_completion_route("/v1/completions", "The continuation of a text", "prompt", prompt.clone());

    let embedding_request = api.request_schema::<EmbeddingRequest>();
    api.post::<Embeddings>("/v1/embeddings", "A vector for each text").with_body(embedding_request);
    let rerank_request = api.request_schema::<RerankRequest>();
    api.post::<Ranking>("/v1/rerank", "Documents by their relevance to a query")
        .with_body(rerank_request.clone());
    api.post::<Ranking>("/v2/rerank", "The same, where Cohere's clients look for it")
        .with_body(rerank_request);

    let messages_request = api.request_schema::<MessagesRequest>();
    api.post::<MessagesReply>("/v1/messages", "The next message, in Anthropic's form")
        .with_body(messages_request.clone())
        .with_events();
    api.post::<Counted>("/v1/messages/count_tokens", "The number of tokens in such a request's prompt")
        .with_body(messages_request);

    let mut fields = Map::new();
    fields.insert("model".into(), json!({ "type": "string" }));
    fields.insert("prompt".into(), prompt);
    fields.insert("messages".into(), messages);
    fields.extend(chat_fields());
    api.post::<Tokens>("/tokenize", "The ids of either `prompt` or `messages`")
        .with_body(object(fields, &["model"]));
}

fn add_response_routes(api: &mut Document) {
    let request = api.request_schema::<ResponsesRequest>();
    api.post::<ResponseObject>("/v1/responses", "The next items of a conversation")
        .with_body(request)
        .with_events();
    api.get::<ResponseObject>("/v1/responses/{id}", "A stored response");
    api.add_route::<Object>("delete", "/v1/responses/{id}", "Deletes a stored response");
}

fn add_ollama_routes(api: &mut Document) {
    api.get::<Version>("/api/version", "The version of Ollama whose API is followed");
    api.get::<Tags>("/api/tags", "The names that requests can give as `model`");
    api.get::<Tags>("/api/ps", "The jobs that are loaded");
    let text_fields = |keys: &[&str]| {
        object(keys.iter().map(|key| ((*key).into(), json!({ "type": "string" }))).collect(), keys)
    };
    api.post::<Object>("/api/show", "A model's template and capabilities").with_body(text_fields(&["model"]));
    let chat = api.request_schema::<ChatRequest>();
    api.post::<Object>("/api/chat", "The next message, in Ollama's form").with_body(chat).with_lines();
    let generate = api.request_schema::<GenerateRequest>();
    api.post::<Object>("/api/generate", "The reply to a prompt").with_body(generate).with_lines();
    let embed = api.request_schema::<EmbedRequest>();
    api.post::<EmbedReply>("/api/embed", "A vector for each text").with_body(embed);
    api.post::<Object>("/api/embeddings", "The vector for one text")
        .with_body(text_fields(&["model", "prompt"]));
}

fn add_job_routes(api: &mut Document) {
    api.get::<JobList>("/api/v1/jobs", "Every job's status").with_query("fresh", "boolean", FRESH);
    api.get::<JobStatus>("/api/v1/jobs/{name}", "A job's status").with_query("fresh", "boolean", FRESH);
    api.get::<LogPage>("/api/v1/jobs/{name}/logs", "A job's log").with_query(
        "after",
        "integer",
        "Only lines after this id",
    );
    api.get::<JobReport>(
        "/api/v1/jobs/{name}/report",
        "The gate's report on the release, or without one the latest report",
    )
    .with_query("build", "integer", "The report of this build instead")
    .with_query("latest", "boolean", "The report of the latest build that reached the gate instead");
    api.get::<JobHistory>("/api/v1/jobs/{name}/history", "A job's releases and builds");
    api.get::<PinReply>(
        "/api/v1/jobs/{name}/pin",
        "The value of `model.engine` that names exactly the release's engine",
    );
    api.post::<JobStatus>("/api/v1/jobs/{name}/rebuild", "Resolves the revision anew, and builds");
    api.post::<JobStatus>("/api/v1/jobs/{name}/cancel", "Cancels the build");
    api.add_action::<RollbackOptions, JobStatus>(
        "/api/v1/jobs/{name}/rollback",
        "Releases an earlier engine, and blocks the current one",
    );
    api.post::<JobStatus>("/api/v1/jobs/{name}/suspend", "Stops builds and new releases");
    api.post::<JobStatus>("/api/v1/jobs/{name}/resume", "Ends a suspension, and lifts every rollback hold");
}

fn add_daemon_routes(api: &mut Document) {
    api.get::<SourceReply>("/api/v1/source", "The folder or repository, and its commit")
        .with_query("fresh", "boolean", FRESH)
        .with_query("contains", "string", "A commit's hash, or the start of it");
    api.add_action::<ConfirmOptions, SourceStatus>(
        "/api/v1/source/confirm",
        "Applies a commit that removes every job",
    );
    api.get::<SpecList>("/api/v1/specs", "What `plan --against` compares with");
    api.add_action::<GcOptions, GcReport>("/api/v1/gc", "Removes what no job needs");
    api.add_text_route("/metrics", "Metrics for Prometheus", enginery_controller::metrics::CONTENT_TYPE);
    api.add_text_route("/", "The status page", "text/html");
    for (name, _) in SENDERS {
        let summary = "A webhook, authenticated by its sender's signature or secret";
        let webhook = api.post::<WebhookReceipt>(&format!("/hooks/{name}"), summary).without_key();
        webhook.0["requestBody"] = json!({ "content": json_content(json!({ "type": "object" })) });
    }
}

/// Returns the whole OpenAPI document.
pub fn document() -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut api = Document { types: settings.into_generator(), paths: Map::new() };
    add_model_routes(&mut api);
    add_response_routes(&mut api);
    add_ollama_routes(&mut api);
    add_job_routes(&mut api);
    add_daemon_routes(&mut api);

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
