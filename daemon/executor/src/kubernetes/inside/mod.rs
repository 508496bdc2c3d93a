//! The pods' side: `enginery build --order`, and `enginery serve` on what that has delivered.

pub mod build;
mod serve;

use enginery_base::error::Error;
use enginery_base::secrets::variable;
use enginery_model::Problem;
use enginery_runtime::Generation;
use enginery_spec::Tokenization;
use enginery_targets::tools::Tool;
use reqwest::header::HeaderName;
use serde::{Deserialize, Serialize};

pub use self::build::build;
pub use self::serve::open;

/// The variable that holds a [`Post`].
pub const POST: &str = "ENGINERY_POST";
/// The one that names the file in which Kubernetes looks for a container's last words.
pub const TERMINATION_LOG: &str = "ENGINERY_TERMINATION_LOG";
/// The header in which the gateway says whose pod it means to ask.
pub const FOR_GROUP: HeaderName = HeaderName::from_static("x-enginery-group");
/// The route on which a pod tells of each reply that it has finished.
pub const SERVED: &str = "/served";
const MAX_LAST_WORDS: usize = 4096;

/// What a replica's pod is told. An older image must still read it, so fields may only be added.
#[derive(Serialize, Deserialize)]
pub struct Post {
    pub group: String,
    /// The job's and its aliases. Empty behind the gateway, which has matched the name already.
    pub names: Vec<String>,
    pub defaults: Generation,
    #[serde(default, skip_serializing_if = "Tokenization::is_default")]
    pub tokenization: Tokenization,
    pub tool: Option<Tool>,
    /// Of one replica.
    pub nodes: usize,
}

/// In a pod, leaves the error where the daemon finds it, class and all.
pub fn leave(error: &Error) {
    let Some(path) = variable(TERMINATION_LOG) else { return };
    let within = |length: usize| {
        let short = |problem: &Problem| {
            Problem::new(format!("{:.length$}", problem.message), format!("{:.length$}", problem.hint))
        };
        serde_json::json!(Error {
            class: error.class,
            problems: error.problems.iter().take(3).map(short).collect()
        })
        .to_string()
    };
    // The log has it too.
    let _ = [2000, 500, 100]
        .map(within)
        .into_iter()
        .find(|text| text.len() <= MAX_LAST_WORDS)
        .map(|text| std::fs::write(path, text));
}
