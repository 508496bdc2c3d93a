//! The ways by which outside data comes in, for scripts/fuzz. Any error is a right answer; a panic is none.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, Request};
use enginery_artifact::{Journal, LaunchSettings, Report};
use enginery_base::secrets::Secret;
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_build::{BuildConfig, BuildHistory, Builder};
use enginery_controller::webhooks::{self, SENDERS};
use enginery_model::text::reply::{ParsedReply, ReplyParser, ReplyShape, Tool};
use enginery_model::text::{ChatFormat, Template};
use enginery_server::LoadedEngine;
use enginery_targets::devices::DeviceCatalog;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::Value;
use tokio::runtime::Runtime;

/// Takes an input's first line, which says where it goes, and the rest.
pub type Target = Box<dyn Fn(&str, &[u8])>;

/// `work` is what tests/fuzz/seeds.py wrote.
pub fn target(name: &str, work: PathBuf) -> Target {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    match name {
        "spec" | "checkpoint" | "tokenizer" => plan(runtime, work),
        "header" => Box::new(|file, bytes| _ = enginery_model::Header::parse(file, &bytes)),
        "webhook" => Box::new(move |sender, bytes| runtime.block_on(webhook(sender, bytes))),
        "request" => request(runtime, &work.join("engine")),
        "reply" => reply(&work.join("turns.json")),
        _ => panic!("there is no target `{name}`"),
    }
}

/// The input stands in for one file of a case, `CASE/jobs/tiny.yaml` or `CASE/model/NAME`, which is then planned.
fn plan(runtime: Runtime, work: PathBuf) -> Target {
    let state = StateFolder::new(Some(&work.join("state"))).expect("a state folder");
    let config =
        BuildConfig::open(state, None, DeviceCatalog::load(None).expect("a catalog")).expect("a config");
    let builder = Builder::new(config, 1);
    Box::new(move |place, bytes| {
        let (case, path) = (
            work.join("cases").join(place.split('/').next().unwrap_or(place)),
            work.join("cases").join(place),
        );
        let original = fs::read(work.join("originals").join(place)).expect("the file of a seed");
        fs::write(&path, bytes).expect("room");
        let documents = enginery_spec::read_spec_file(&case.join("jobs/tiny.yaml"), "tiny.yaml", Some(&case));
        for job in documents.into_iter().filter_map(|document| document.job.ok()).take(2) {
            let (history, claims, builder) = (BuildHistory::default(), Claims::default(), &builder);
            let plan = async move |journal| builder.plan(&job, &history, &claims, &journal).await;
            let planned = runtime.block_on(Journal::run(plan, |_| async {}));
            planned.iter().for_each(|(_, plan)| _ = enginery_build::show::plan(plan));
        }
        fs::write(&path, original).expect("room");
    })
}

/// The input is `{"headers": {...}, "body": ...}`.
async fn webhook(sender: &str, bytes: &[u8]) {
    let sent: Value = serde_json::from_slice(bytes).unwrap_or_default();
    let headers = sent["headers"].as_object().into_iter().flatten();
    let headers: HeaderMap = headers
        .filter_map(|(name, value)| Some((name.parse().ok()?, value.as_str()?.parse().ok()?)))
        .collect();
    let body = sent["body"].as_str().map_or_else(|| sent["body"].to_string(), String::from);
    for (_, sender) in SENDERS.into_iter().filter(|(name, _)| *name == sender) {
        let _ =
            webhooks::read_delivery(sender, Secret::new("", "secret").ok(), &headers, body.clone().into())
                .await;
    }
}

/// A real engine answers, so the input reaches the template, the grammar and the scheduler.
fn request(runtime: Runtime, engine: &Path) -> Target {
    let report = Report::read(engine).ok().flatten().expect("an engine");
    let launch = LaunchSettings::new(&report, Default::default(), Default::default());
    let models = enginery_server::wire::ModelList::for_engine(&["tiny".into()], &launch, None);
    let service = TowerToHyperService::new(
        LoadedEngine::embedded(engine, launch, Some(models), None).expect("it loads").router,
    );
    Box::new(move |route, bytes| {
        let request = Request::post(route).body(Body::from(bytes.to_vec())).expect("the route of a seed");
        let answer = async {
            let Ok(response) = service.call(request).await;
            let status = response.status();
            let body = axum::body::to_bytes(response.into_body(), usize::MAX).await;
            assert!(!status.is_server_error(), "{status}: {body:?}");
        };
        // A lawful request may ask for a long reply.
        runtime.block_on(async { _ = tokio::time::timeout(Duration::from_millis(200), answer).await });
    })
}

/// The input is a model's reply under a published template. It must be read alike whole and in pieces.
fn reply(turns_file: &Path) -> Target {
    let turns: Vec<Value> = serde_json::from_slice(&fs::read(turns_file).expect("the turns")).expect("JSON");
    let parsers: HashMap<String, ReplyParser> = turns.iter().map(named_parser).collect();
    Box::new(move |name, bytes| {
        let reply = String::from_utf8_lossy(bytes);
        let mut parser = parsers[name].clone();
        let whole = parser.clone().parse_whole(&reply);
        let characters: Vec<char> = reply.chars().collect();
        let mut segments = Vec::new();
        for piece in characters.chunks(1 + bytes.len() % 7) {
            segments.extend(parser.push(&String::from_iter(piece), false));
        }
        segments.extend(parser.push("", true));
        assert_eq!(ParsedReply::new(segments), whole);
    })
}

/// `turn` is one of those that tests/templates/turns.py prints.
fn named_parser(turn: &Value) -> (String, ReplyParser) {
    let text = |value: &Value| value.as_str().expect("a text").to_owned();
    let source = fs::read_to_string(text(&turn["path"])).expect("a template");
    let named = [("eos_token".to_owned(), "</s>".to_owned())].into();
    let template =
        Template::load(&Default::default(), Some(&source), &named).ok().flatten().expect("it compiles");
    let ends: Vec<String> = turn["ends"].as_array().into_iter().flatten().map(text).collect();
    let syntax = ChatFormat::probe(&template, &Value::Null, &ends).syntax;
    let functions = turn["tools"].as_array().into_iter().flatten().map(|tool| &tool["function"]);
    let tools = functions.map(|tool| Tool::new(&text(&tool["name"]), tool["parameters"].clone())).collect();
    let shape = ReplyShape { tools, ..ReplyShape::after_prompt(syntax, &text(&turn["prompt"])) };
    (text(&turn["name"]), ReplyParser::new(shape, false))
}
