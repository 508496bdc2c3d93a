//! What the reading of specs needs to know about the jobs that exist already.

/// A job as it was last recorded.
pub struct KnownJob {
    pub name: String,
    pub file: String,
    pub aliases: Vec<String>,
    /// Whether the job has ever had a valid spec.
    pub was_valid: bool,
}
