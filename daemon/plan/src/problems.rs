//! Collects the problems of a spec, so that one error can show all of them.

use enginery_base::error::Error;
use enginery_model::Problem;
use enginery_spec::Job;

pub const REMOVE_IT: &str = "remove it";

pub struct SpecProblems<'a> {
    job: &'a Job,
    problems: Vec<Problem>,
}

impl<'a> SpecProblems<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self { job, problems: Vec::new() }
    }

    /// Adds a problem whose message is the key followed by `predicate`. If the spec leaves the key out, the problem
    /// points at the enclosing key.
    pub fn refuse(&mut self, key: &str, predicate: &str, hint: &str) {
        self.problems.push(self.job.key_problem(key, predicate, hint));
    }

    /// Adds a problem whose message is the key followed by `predicate`, at the key's own line.
    pub fn refuse_at_key(&mut self, key: &str, predicate: &str, hint: &str) {
        self.problems.push(self.job.location_of(key).problem(format!("`{key}` {predicate}"), hint));
    }

    /// Adds a problem whose message is the key, a colon and `explanation`, at the key's own line.
    pub fn explain(&mut self, key: &str, explanation: &str, hint: &str) {
        self.problems.push(self.job.location_of(key).problem(format!("`{key}`: {explanation}"), hint));
    }

    pub fn into_vec(self) -> Vec<Problem> {
        self.problems
    }
}

/// Returns a function that puts the spec key before each message of an error that does not mention it yet.
pub fn prefix_with_key(key: &str) -> impl Fn(Error) -> Error {
    move |mut error| {
        for problem in &mut error.problems {
            if !problem.message.contains(key) {
                problem.message = format!("`{key}`: {}", problem.message);
            }
        }
        error
    }
}
