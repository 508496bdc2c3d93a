//! Decides which jobs there should be, from a snapshot of the specs and the jobs known so far. It does no I/O.

use std::collections::{BTreeMap, HashMap};

use enginery_model::Problem;
use enginery_spec::{Job, SpecDocument, SpecLocation};

use super::known::KnownJob;
use super::snapshot::SourceSnapshot;

/// What a reading says about one job. A job that the reading does not mention is removed.
#[derive(Debug, PartialEq)]
pub enum DesiredJob {
    Valid(Box<Job>),
    /// The spec has errors. The job keeps its release.
    Broken {
        place: SpecLocation,
        problems: Vec<Problem>,
        /// The aliases that the spec seems to give. A job that has one of them answers to it until the spec is fixed.
        aliases: Vec<String>,
    },
    /// The spec's file is unreadable or still changing, so the job stays as it is.
    Unchanged,
}

/// Returns the jobs by name, and the problems that belong to no job.
pub fn resolve_jobs(
    snapshot: &SourceSnapshot,
    known: &[KnownJob],
) -> (BTreeMap<String, DesiredJob>, Vec<Problem>) {
    let mut wanted = named_jobs(snapshot);
    let mut stray_problems: Vec<Problem> =
        snapshot.unreadable.values().chain(&snapshot.stray_problems).cloned().collect();
    for job in known {
        if snapshot.is_inconclusive_for(job) {
            wanted.entry(job.name.clone()).or_insert(DesiredJob::Unchanged);
        }
    }
    for (file, documents) in &snapshot.files {
        stray_problems.extend(assign_broken_documents(file, documents, known, &mut wanted));
    }
    refuse_taken_aliases(&mut wanted, known);
    (wanted, stray_problems)
}

/// Returns a job for each name that a document has.
fn named_jobs(snapshot: &SourceSnapshot) -> BTreeMap<String, DesiredJob> {
    let mut by_name: BTreeMap<&str, Vec<&SpecDocument>> = BTreeMap::new();
    for document in snapshot.files.values().flatten() {
        if let Some(name) = &document.name {
            by_name.entry(name).or_default().push(document);
        }
    }
    let mut wanted = BTreeMap::new();
    for (name, documents) in by_name {
        let job = match documents[..] {
            [SpecDocument { job: Ok(job), .. }] => DesiredJob::Valid(Box::new(job.clone())),
            [document] => broken_job(document),
            _ => duplicate_job(name, &documents),
        };
        wanted.insert(name.to_owned(), job);
    }
    wanted
}

/// Finds jobs for a file's broken documents, whose names may be unreadable. Returns the problems of those that get none.
fn assign_broken_documents(
    file: &str,
    documents: &[SpecDocument],
    known: &[KnownJob],
    wanted: &mut BTreeMap<String, DesiredJob>,
) -> Vec<Problem> {
    let mut broken: Vec<&SpecDocument> = documents.iter().filter(|document| document.job.is_err()).collect();
    // Documents without a name come first.
    broken.sort_by_key(|document| document.name.is_some());
    let Some(first) = broken.first() else { return Vec::new() };

    // The first broken document could be the spec of any job that the file had and that no other spec defines. All
    // those jobs are marked as broken, so that none is removed.
    let mut is_first_assigned = false;
    for job in known {
        if job.file == file && !wanted.contains_key(&job.name) {
            wanted.insert(job.name.clone(), broken_job(first));
            is_first_assigned = true;
        }
    }
    let unassigned = if is_first_assigned { &broken[1..] } else { &broken[..] };
    let default_name = enginery_spec::default_job_name(file);
    let mut stray_problems = Vec::new();
    for document in unassigned.iter().filter(|document| document.name.is_none()) {
        if wanted.contains_key(&default_name) {
            stray_problems.extend(problems_of(document));
        } else {
            wanted.insert(default_name.clone(), broken_job(document));
        }
    }
    stray_problems
}

fn problems_of(document: &SpecDocument) -> Vec<Problem> {
    document.job.as_ref().err().cloned().unwrap_or_default()
}

fn broken_job(document: &SpecDocument) -> DesiredJob {
    DesiredJob::Broken {
        place: document.location.clone(),
        problems: problems_of(document),
        aliases: document.aliases.clone(),
    }
}

/// Returns the broken job for a name that several documents have.
fn duplicate_job(name: &str, documents: &[&SpecDocument]) -> DesiredJob {
    let first = &documents[0].location;
    let hint = "give each spec a `name` of its own, or choose one by its labels with --select; without a `name`, a job is named after its file";
    let mut problems = Vec::new();
    for document in &documents[1..] {
        let message = format!("duplicate `name`: the job `{name}` is also defined at {first}");
        problems.push(document.location.problem(message, hint));
    }
    problems.extend(documents.iter().flat_map(|document| problems_of(document)));
    let aliases = documents.iter().flat_map(|document| document.aliases.clone()).collect();
    DesiredJob::Broken { place: first.clone(), problems, aliases }
}

/// Marks a spec as broken if one of its aliases leads to another job. A job's name beats an alias, and a job that has
/// an alias keeps it against a newcomer.
fn refuse_taken_aliases(wanted: &mut BTreeMap<String, DesiredJob>, known: &[KnownJob]) {
    let mut owners: HashMap<String, String> =
        wanted.keys().map(|name| (name.clone(), name.clone())).collect();
    for job in known {
        for alias in &job.aliases {
            let keeps = match wanted.get(&job.name) {
                Some(DesiredJob::Valid(spec)) => spec.aliases().contains(alias),
                Some(DesiredJob::Broken { .. } | DesiredJob::Unchanged) => true,
                None => false,
            };
            if keeps {
                owners.entry(alias.clone()).or_insert_with(|| job.name.clone());
            }
        }
    }
    for (name, entry) in wanted {
        let DesiredJob::Valid(job) = entry else { continue };
        let mut problems = Vec::new();
        for alias in job.aliases() {
            let owner = owners.entry(alias.clone()).or_insert_with(|| name.clone());
            if owner != name {
                let message = format!("`{alias}` in `serve.aliases` already names the job `{owner}`");
                problems.push(job.location.problem(message, "a name or an alias can lead to one job only"));
            }
        }
        if !problems.is_empty() {
            *entry =
                DesiredJob::Broken { place: job.location.clone(), problems, aliases: job.aliases().to_vec() };
        }
    }
}
