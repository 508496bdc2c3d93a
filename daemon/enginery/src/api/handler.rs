//! What the admin API's handlers have in common.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use enginery_base::error::Error;
use enginery_base::http::Rejection;
use enginery_controller::reconcile::Daemon;
use enginery_executor::JobId;
use enginery_model::Problem;

pub type DaemonState = State<Arc<Daemon>>;
pub type JsonReply<T> = Result<Json<T>, Rejection>;
/// A query string that may be malformed. The handler refuses it itself, so that the error has the API's own form.
pub type RawQuery<T> = Result<Query<T>, QueryRejection>;

pub fn parse_query<T>(query: RawQuery<T>) -> Result<T, Rejection> {
    match query {
        Ok(Query(parameters)) => Ok(parameters),
        Err(cause) => Err(Rejection::invalid(cause.body_text())),
    }
}

/// Refuses a request that is well-formed, but does not suit the state that the daemon is in.
pub fn conflict(error: Error) -> Rejection {
    Rejection::from(error).with_status(StatusCode::CONFLICT)
}

/// Finds a job by its name. If there is none, the error tries to say why.
pub async fn find_job(daemon: &Daemon, name: &str) -> Result<JobId, Rejection> {
    let jobs = daemon.store.job_ids().await?;
    if let Some(id) = jobs.get(name) {
        return Ok(*id);
    }
    let names: Vec<_> = jobs.into_keys().collect();
    let rejection = Rejection::unknown_name("job", name, &names);
    for job in daemon.store.known_jobs().await? {
        if job.aliases.iter().any(|alias| alias == name) {
            return Err(rejection.hint(format!("it is an alias; its job is `{}`", job.name)));
        }
    }
    let Some(problem) = first_unreadable_spec(daemon).await? else {
        return Err(rejection);
    };
    let hint = rejection.body.error.hint.clone().unwrap_or_default();
    Err(rejection.hint(format!("{hint}\nit may also be behind this: {problem}")))
}

/// A spec that has never been parsed goes by its file's name, so it may be the job that a user asks for.
async fn first_unreadable_spec(daemon: &Daemon) -> Result<Option<Problem>, Rejection> {
    let mut problems = daemon.source.problems();
    for recorded in daemon.store.all_job_rows().await? {
        if recorded.job.inputs.is_none() {
            problems.extend(recorded.job.problems.unwrap_or_default());
        }
    }
    Ok(problems.into_iter().next())
}
