//! The result of `enginery plan --against`, in the shape of its JSON output.

use enginery_model::Problem;
use enginery_plan::Plan;
use serde::Serialize;
use serde_json::Value;

/// What a daemon would do to a job.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// The job is new.
    Build,
    Rebuild,
    Revalidate,
    Reload,
    Update,
    /// The job's name changes, and any other change is no more than an `Update`.
    Rename,
    Remove,
    /// The spec is broken, so the job would fail and keep its release.
    Fail,
    Unchanged,
}

/// The command's whole result.
#[derive(Serialize)]
pub struct Comparison {
    pub ok: bool,
    pub against: String,
    pub jobs: Vec<Entry>,
    /// These problems belong to no job.
    pub problems: Vec<Problem>,
    pub warnings: Vec<String>,
}

impl Comparison {
    pub fn new(against: String, problems: Vec<Problem>) -> Self {
        Self { ok: true, against, jobs: Vec::new(), problems, warnings: Vec::new() }
    }

    /// The problems of each job, and then those that belong to none.
    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        self.jobs.iter().flat_map(|job| &job.problems).chain(&self.problems)
    }
}

/// What would happen to one job.
#[derive(Serialize)]
pub struct Entry {
    pub name: String,
    pub ok: bool,
    pub action: Action,
    pub changes: Vec<Change>,
    pub problems: Vec<Problem>,
    /// Only a job that would change has a plan.
    pub plan: Option<Plan>,
}

/// A key of a spec with its old and its new value.
#[derive(Serialize)]
pub struct Change {
    pub key: String,
    pub from: Option<Value>,
    pub to: Option<Value>,
}
