//! Decides which jobs there are, from a reading of the folder and the jobs known so far. No I/O.

use std::collections::{BTreeMap, HashMap};

use enginery_model::Problem;
use enginery_spec::{Document, Job, Place};

use super::Snapshot;

/// A job as it was last recorded.
pub struct Known {
    pub name: String,
    pub file: String,
    pub aliases: Vec<String>,
    /// At any time.
    pub was_valid: bool,
}

/// What becomes of a job. One that is not mentioned is removed.
#[derive(Debug, PartialEq)]
pub enum Wanted {
    Valid(Box<Job>),
    /// It keeps its release.
    Broken {
        place: Place,
        problems: Vec<Problem>,
        /// Those that it seems to give. A job that has one of them answers to it until the spec is mended.
        aliases: Vec<String>,
    },
    Unchanged,
}

/// Also returns the problems that belong to no job.
pub fn settle(snapshot: &Snapshot, known: &[Known]) -> (BTreeMap<String, Wanted>, Vec<Problem>) {
    let mut wanted = BTreeMap::new();
    let mut stray: Vec<Problem> = snapshot.unreadable.values().chain(&snapshot.stray).cloned().collect();
    let broken = |document: &Document| Wanted::Broken {
        place: document.place.clone(),
        problems: document.job.clone().err().unwrap_or_default(),
        aliases: document.aliases.clone(),
    };

    let mut claims: BTreeMap<&str, Vec<&Document>> = BTreeMap::new();
    for document in snapshot.files.values().flatten() {
        if let Some(name) = &document.name {
            claims.entry(name).or_default().push(document);
        }
    }
    for (name, documents) in claims {
        let job = match documents[..] {
            [only] => only.job.clone().map_or_else(|_| broken(only), |job| Wanted::Valid(Box::new(job))),
            _ => duplicate(name, &documents),
        };
        wanted.insert(name.to_owned(), job);
    }

    for job in known.iter().filter(|job| snapshot.is_silent_on(job)) {
        wanted.entry(job.name.clone()).or_insert(Wanted::Unchanged);
    }
    for (file, documents) in &snapshot.files {
        // A broken spec may be any job that its file had and that no other spec claims.
        let mut faulty: Vec<&Document> = documents.iter().filter(|document| document.job.is_err()).collect();
        faulty.sort_by_key(|document| document.name.is_some());
        let Some(first) = faulty.first() else { continue };
        let mut held = false;
        for job in known.iter().filter(|job| job.file == *file) {
            wanted.entry(job.name.clone()).or_insert_with(|| {
                held = true;
                broken(first)
            });
        }
        let stem = enginery_spec::default_name(file);
        for document in faulty.iter().skip(held.into()).filter(|document| document.name.is_none()) {
            if wanted.contains_key(&stem) {
                stray.extend(document.job.clone().err().unwrap_or_default());
            } else {
                wanted.insert(stem.clone(), broken(document));
            }
        }
    }
    refuse_taken_aliases(&mut wanted, known);
    (wanted, stray)
}

fn duplicate(name: &str, documents: &[&Document]) -> Wanted {
    let first = &documents[0].place;
    let hint = "give each spec a `name` of its own, or choose one by its labels with --select; without a `name`, a job is named after its file";
    let again = documents[1..].iter().map(|other| {
        other.place.problem(format!("duplicate `name`: the job `{name}` is also defined at {first}"), hint)
    });
    let own = documents.iter().flat_map(|document| document.job.clone().err().unwrap_or_default());
    let aliases = documents.iter().flat_map(|document| document.aliases.clone()).collect();
    Wanted::Broken { place: first.clone(), problems: again.chain(own).collect(), aliases }
}

/// A job's name beats an alias, and a job that has an alias keeps it against a newcomer.
fn refuse_taken_aliases(wanted: &mut BTreeMap<String, Wanted>, known: &[Known]) {
    let mut owners: HashMap<String, String> =
        wanted.keys().map(|name| (name.clone(), name.clone())).collect();
    for job in known {
        for alias in &job.aliases {
            let keeps = match wanted.get(&job.name) {
                Some(Wanted::Valid(now)) => now.aliases().contains(alias),
                other => other.is_some(),
            };
            if keeps {
                owners.entry(alias.clone()).or_insert_with(|| job.name.clone());
            }
        }
    }
    for (name, entry) in wanted {
        let Wanted::Valid(job) = entry else { continue };
        let taken = job.aliases().iter().filter_map(|alias| {
            let owner = owners.entry(alias.clone()).or_insert_with(|| name.clone());
            let message = format!("`{alias}` in `serve.aliases` already names the job `{owner}`");
            (owner != name).then(|| job.place.problem(message, "a name or an alias can lead to one job only"))
        });
        let problems: Vec<Problem> = taken.collect();
        if !problems.is_empty() {
            *entry = Wanted::Broken { place: job.place.clone(), problems, aliases: job.aliases().to_vec() };
        }
    }
}
