//! The responses of the routes that run no model: the probes, the list of models and `/tokenize`.

use enginery_artifact::{LaunchSettings, Report};
use enginery_base::http::Rejection;
use enginery_runtime::Load;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, JsonSchema)]
pub struct Health {
    status: &'static str,
}

impl Health {
    pub const OK: Self = Self { status: "ok" };
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Models")]
pub struct ModelList {
    object: String,
    pub data: Vec<ModelCard>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Model")]
pub struct ModelCard {
    /// A job's name or alias, or `JOB:ADAPTER`.
    pub id: String,
    /// The job's name.
    pub root: String,
    object: String,
    /// When the engine passed the gate, in seconds since 1970.
    created: u64,
    /// These three repeat `object`, `id` and `created` for Anthropic's clients.
    #[serde(default)]
    r#type: String,
    #[serde(default)]
    display_name: String,
    #[serde(default)]
    pub(crate) created_at: String,
    /// This is always `active`, for Anthropic's clients.
    #[serde(default)]
    lifecycle: String,
    owned_by: String,
    engine: String,
    /// The most tokens of prompt plus reply.
    pub(crate) max_model_len: usize,
    /// The name that the spec gives the adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
    #[serde(skip)]
    pub facts: EngineFacts,
}

/// What Ollama's lists say of a model, and OpenAI's does not.
#[derive(Clone, Default)]
pub struct EngineFacts {
    pub sha256: String,
    pub bytes: u64,
    pub parameters: u64,
    pub weights_type: String,
    pub memory_bytes: u64,
    pub is_unloaded: bool,
}

impl From<&Report> for EngineFacts {
    fn from(report: &Report) -> Self {
        Self {
            sha256: report.engine_sha256.clone(),
            bytes: report.bytes,
            parameters: (8.0 * report.bytes as f64 / report.bits_per_weight) as u64,
            weights_type: report.precision.weights.clone(),
            memory_bytes: report.serve_memory_bytes,
            is_unloaded: false,
        }
    }
}

/// Ollama's clients add this tag to a name that has none. It is dropped only if no model has the whole name.
pub fn without_latest_tag(name: &str) -> &str {
    name.strip_suffix(":latest").unwrap_or(name)
}

impl ModelCard {
    pub fn new(name: &str, job: &str, engine: &str, load: Load, report: Option<&Report>) -> Self {
        let gated_at = report.map(|report| report.created_at.as_str());
        let gate_time = gated_at.and_then(|text| humantime::parse_rfc3339(text).ok());
        let since_epoch = gate_time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        Self {
            id: name.into(),
            root: job.into(),
            object: "model".into(),
            created: since_epoch.unwrap_or_default().as_secs(),
            r#type: "model".into(),
            display_name: name.into(),
            lifecycle: "active".into(),
            created_at: gated_at.unwrap_or("1970-01-01T00:00:00Z").into(),
            owned_by: "enginery".into(),
            engine: engine.into(),
            max_model_len: load.sequence_length,
            adapter: None,
            facts: report.map(EngineFacts::from).unwrap_or_default(),
        }
    }

    fn with_adapter(&self, id: String, adapter: &str) -> Self {
        Self { display_name: id.clone(), id, adapter: Some(adapter.into()), ..self.clone() }
    }
}

impl ModelList {
    pub fn new(data: Vec<ModelCard>) -> Self {
        Self { object: "list".into(), data }
    }

    /// The list for one engine that is served without a gateway. The first of `names` is its job's.
    pub fn for_engine(names: &[String], launch: &LaunchSettings, report: Option<&Report>) -> Self {
        let job = &names[0];
        let card = |name: &String| ModelCard::new(name, job, &launch.engine, launch.load, report);
        let mut cards: Vec<ModelCard> = names.iter().map(card).collect();
        for adapter in launch.attached.adapters.keys() {
            cards.push(card(job).with_adapter(format!("{job}:{adapter}"), adapter));
            cards.push(card(job).with_adapter(adapter.clone(), adapter));
        }
        Self::new(cards)
    }

    /// The model with this name, or an error that lists the known names.
    pub fn find(&self, name: &str) -> Result<ModelCard, Rejection> {
        let named = |name: &str| self.data.iter().find(|model| model.id == name);
        named(name).or_else(|| named(without_latest_tag(name))).cloned().ok_or_else(|| {
            let names: Vec<String> = self.data.iter().map(|model| model.id.clone()).collect();
            Rejection::unknown_name("model", name, &names).param("model")
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Tokens {
    pub tokens: Vec<u32>,
    pub count: usize,
    pub max_model_len: usize,
}
