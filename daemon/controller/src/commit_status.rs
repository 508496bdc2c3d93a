//! The status that a git host shows beside a commit.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CommitStatus {
    pub commit: String,
    /// This is `None` for the status of the commit as a whole.
    pub job: Option<String>,
    pub outcome: CommitState,
    pub description: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CommitState {
    Pending,
    Success,
    Failure,
    Cancelled,
}
