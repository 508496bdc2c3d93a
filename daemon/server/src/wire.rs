//! The replies that are not a model's own.

use enginery_artifact::Launch;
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
pub struct Models {
    object: String,
    pub data: Vec<Model>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Model {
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
    created_at: String,
    /// Always `active`, for Anthropic's clients.
    #[serde(default)]
    lifecycle: String,
    owned_by: String,
    engine: String,
    /// The most tokens of prompt plus reply.
    max_model_len: usize,
    /// The name that the spec gives the adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
}

impl Model {
    pub fn new(name: &str, job: &str, engine: &str, load: Load, gated_at: Option<&str>) -> Self {
        let gated = gated_at
            .and_then(|at| humantime::parse_rfc3339(at).ok()?.duration_since(std::time::UNIX_EPOCH).ok());
        Self {
            id: name.into(),
            root: job.into(),
            object: "model".into(),
            created: gated.unwrap_or_default().as_secs(),
            r#type: "model".into(),
            display_name: name.into(),
            lifecycle: "active".into(),
            created_at: gated_at.unwrap_or("1970-01-01T00:00:00Z").into(),
            owned_by: "enginery".into(),
            engine: engine.into(),
            max_model_len: load.sequence_length,
            adapter: None,
        }
    }

    fn adapted(&self, id: String, adapter: &str) -> Self {
        Self { display_name: id.clone(), id, adapter: Some(adapter.into()), ..self.clone() }
    }
}

impl Models {
    pub fn new(data: Vec<Model>) -> Self {
        Self { object: "list".into(), data }
    }

    /// Of one engine without a gateway. The first name is its job's.
    pub fn of(names: &[String], launch: &Launch, gated_at: Option<&str>) -> Self {
        let job = &names[0];
        let model = |name: &String| Model::new(name, job, &launch.engine, launch.load, gated_at);
        let adapters = launch.attached.adapters.keys();
        let adapted = adapters
            .flat_map(|own| [format!("{job}:{own}"), own.clone()].map(|id| model(job).adapted(id, own)));
        Self::new(names.iter().map(model).chain(adapted).collect())
    }

    pub fn named(&self, name: &str) -> Result<Model, Rejection> {
        self.data.iter().find(|model| model.id == name).cloned().ok_or_else(|| {
            let names: Vec<String> = self.data.iter().map(|model| model.id.clone()).collect();
            Rejection::unknown("model", name, &names).param("model")
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Tokens {
    pub tokens: Vec<u32>,
    pub count: usize,
    pub max_model_len: usize,
}
