//! The checkpoints that tests/checkpoints/make.py writes with the real libraries.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{Home, Value, hub, json, names, read_json};

/// Each with its type, shape and bytes.
pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// A user's machine with a copy of a case in it, which a test may damage.
pub struct Case {
    pub home: Home,
    pub expected: Value,
}

pub fn cases_folder() -> PathBuf {
    std::env::var("ENGINERY_TEST_CHECKPOINTS").expect("run the tests with scripts/test").into()
}

impl Case {
    /// `name` is `GROUP/CASE`. Its job is `tiny`, whose spec has `more` over the case's own.
    pub fn new(name: &str, more: &str) -> Self {
        let home = Home::new();
        files_in(&cases_folder().join(name)).iter().for_each(|(name, bytes)| home.write(name, bytes));
        let case = Self { expected: read_json(home.path("expected.json")), home };
        case.spec(more);
        case
    }

    /// Runs a check on every case of a group, and then tells of all that failed.
    pub fn each(group: &str, more: &str, check: impl Fn(&Self)) {
        let all = names(cases_folder().join(group));
        let fails = |name: &&String| {
            let run = std::panic::AssertUnwindSafe(|| check(&Self::new(&format!("{group}/{name}"), more)));
            std::panic::catch_unwind(run).inspect_err(|_| println!("that was {group}/{name}")).is_err()
        };
        assert!(!all.is_empty());
        assert_eq!(all.iter().filter(fails).collect::<Vec<_>>(), [""; 0]);
    }

    pub fn spec(&self, more: &str) {
        self.spec_skipping("", more);
    }

    /// For replies of two builds that must be equal. Each tuning guesses other numbers of tokens in a step, which shifts
    /// the logits, and those of random weights are all but tied.
    pub fn untuned_spec(&self, more: &str) {
        self.spec_skipping("speed", more);
    }

    fn spec_skipping(&self, check: &str, more: &str) {
        // Random weights may say nothing, and their likeliest tokens are all but tied.
        let validate = format!("{{tokens: 256, skip: [generation, top1, {check}]}}");
        self.home.write("_short.yaml", format!("extends: _spec.yaml\nvalidate: {validate}"));
        self.home.write("jobs/tiny.yaml", format!("extends: ../_short.yaml\n{more}"));
    }

    pub fn plan(&self) -> Value {
        self.home.run(&["plan", "jobs", "--json"]).json()["jobs"][0].take()
    }

    #[track_caller]
    pub fn assert_plan_fails(&self, words: &[&str]) {
        self.home.run(&["plan", "jobs"]).fails(1, words);
    }

    pub fn edit_json(&self, file: &str, changes: Value) {
        let mut values = read_json(self.home.path(file));
        values.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.home.write(file, json!(values).to_string());
    }

    pub fn edit_tensors(&self, file: &str, change: impl FnOnce(&mut Tensors)) {
        let bytes = fs::read(self.home.path(file)).unwrap();
        let views = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let mut tensors: Tensors = views
            .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
            .collect();
        change(&mut tensors);
        let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        self.home.write(file, safetensors::serialize(views, None).unwrap());
    }

    /// Puts each folder on a Hub of its own as `acme/FOLDER`, and has the commands use that.
    pub fn on_hub(self, folders: &[&str]) -> (Self, hub::Hub) {
        let hub = hub::Hub::with(&super::Tiny::llama());
        for folder in folders {
            hub.push(&format!("acme/{folder}"), "main", files_in(&self.home.path(folder)));
        }
        (Self { home: self.home.set("HF_ENDPOINT", &hub.url), ..self }, hub)
    }
}

pub fn files_in(folder: &Path) -> hub::Files {
    let files =
        walkdir::WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    let name = |path: &Path| path.strip_prefix(folder).unwrap().display().to_string();
    files.map(|entry| (name(entry.path()), fs::read(entry.path()).unwrap())).collect()
}
