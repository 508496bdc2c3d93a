//! The child that compiles and gates. It takes an order, emits JSON, and never opens SQLite.

use enginery_compiler::gguf::{Blueprint, Ready};
use enginery_gate::{Eval, Gate, Known, Limits, Observer, Trial, Verdict};
use enginery_model::files::{GGUF, is_weights};
use enginery_model::text::Text;
use enginery_model::{Changes, Checkpoint, Files, Header, Parts, Weights};
use enginery_runtime::Load;
use serde::{Deserialize, Serialize};

use super::checkpoint::Folder;
use super::contents::{self, Contents};
use super::engine::{self, Manifest};
use super::recipe::Recipe;
use crate::child::{receive_order, send};
use crate::error::{Class, Error, Result};
use crate::host;
use crate::state::State;

/// Builds yield the processor to replicas.
const NICENESS: i32 = 10;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub state: State,
    /// Its name in the state folder.
    pub engine: String,
    pub work: Work,
    pub gate_text: Option<String>,
    pub limits: Limits,
    pub load: Load,
    pub eval: Option<Eval>,
}

#[derive(Serialize, Deserialize)]
pub enum Work {
    Compile(Box<Source>),
    /// An engine from elsewhere, with the verdict that it got there.
    Adopt(Option<Box<Verdict>>),
}

#[derive(Serialize, Deserialize)]
pub struct Source {
    pub recipe: Recipe,
    pub contents: Contents,
    pub files: Files,
    pub adapters: Changes<Files>,
    pub reference: Option<Files>,
    pub reference_id: Option<String>,
    pub folders: Vec<Folder>,
    pub template: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub sha256: String,
    pub verdict: Verdict,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Step(String),
    /// Of the step that is ending.
    Peak(Option<u64>),
    Progress(u64, u64),
    Log(String),
    End(Result<Box<Outcome>>),
}

#[derive(Default)]
struct Parent {
    in_step: bool,
}

impl Observer for Parent {
    fn step(&mut self, name: &'static str) {
        let peak = host::take_peak_memory();
        if std::mem::replace(&mut self.in_step, true) {
            send(&Message::Peak(peak));
        }
        send(&Message::Step(name.into()));
    }

    fn progress(&mut self, done: u64, total: u64) {
        send(&Message::Progress(done, total));
    }
}

pub fn main() -> Result<()> {
    // Before any thread starts, as each inherits it. Neither setting is needed for a right result.
    let _ = rustix::process::nice(NICENESS);
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    Some(host::memory()).filter(|memory| *memory > 0).into_iter().for_each(enginery_runtime::llama::fit_into);
    let outcome = run(receive_order()?, &mut Parent::default());
    send(&Message::Peak(host::take_peak_memory()));
    send(&Message::End(outcome.map(Box::new)));
    Ok(())
}

fn run(order: Order, parent: &mut Parent) -> Result<Outcome> {
    let (state, folder) = (&order.state, order.state.engine(&order.engine));
    let limits = Limits { text: order.gate_text, ..order.limits };
    let trial = Trial {
        engine: &folder,
        load: order.load,
        threads: host::threads(),
        limits: &limits,
        eval: order.eval.as_ref(),
    };
    let check_baseline = || {
        let baseline = trial.eval.and_then(|eval| eval.baseline.as_ref());
        baseline.map(|baseline| engine::verify(&baseline.folder, Some(&baseline.sha256))).transpose().map_err(
            |damage| {
                Error::stall(
                    format!("`validate.eval` needs the current release, but {damage}"),
                    "leave out `validate.eval` for one release",
                )
            },
        )
    };
    let exists = folder.exists();
    parent.step(if exists { "verify" } else { "compile" });
    let (manifest, verdict) = match &order.work {
        Work::Adopt(gated) => {
            let manifest = engine::verify(&folder, None)?;
            check_baseline()?;
            (manifest, trial.adopt(gated.as_deref(), parent))
        }
        Work::Compile(source) => {
            let opened = Opened::new(source)?;
            let manifest = engine::verify(&folder, None).or_else(|damage| {
                if exists {
                    send(&Message::Log(damage.to_string()));
                    parent.step("compile");
                }
                compile(source, state, &opened, parent)
            })?;
            check_baseline()?;
            let (id, cache) = (&source.recipe.weights_id(&source.recipe.files), &state.cache("reference"));
            let checkpoint = opened.checkpoint.as_ref().map(|weights| Known { weights, id });
            let original = opened
                .original
                .as_ref()
                .zip(source.reference_id.as_ref())
                .map(|(weights, id)| Known { weights, id });
            (manifest, Gate { checkpoint, original, text: opened.text.as_ref(), trial, cache }.run(parent))
        }
    };
    // The plan has seen what a spec can get wrong, so this is the host: memory, most often.
    let verdict = verdict.map_err(|error| match Error::from(error) {
        error if error.class == Class::Stall => Error { class: Class::Retry, ..error },
        error => error,
    })?;
    Ok(Outcome { sha256: manifest.sha256(), verdict })
}

/// What a compile and its gate read.
struct Opened {
    /// `None` for a ready GGUF, whose headers are in `ready`.
    checkpoint: Option<Checkpoint>,
    ready: Parts,
    original: Option<Checkpoint>,
    /// The files that the engine takes over, and the template that it gets.
    companions: Files,
    template: Option<String>,
    text: Option<Text>,
}

impl Opened {
    fn new(source: &Source) -> Result<Self> {
        let changes = Changes { long_context: source.recipe.changes.long_context, ..source.adapters.clone() };
        let checkpoint =
            source.recipe.precision.map(|_| Checkpoint::changed(&source.files, &changes)).transpose()?;
        let original =
            source.reference.as_ref().map(|files| Checkpoint::changed(files, &changes)).transpose()?;
        let weights = source.files.0.iter().filter(|(name, _)| checkpoint.is_none() && is_weights(name));
        let headers = weights.map(|(name, path)| Header::read(name, path)).collect::<Result<_, _>>()?;
        let (ready, companions) =
            (Parts { files: source.files.clone(), headers }, source.files.with_text_of(changes.adapters()));
        let template = match checkpoint {
            Some(_) => source.template.clone(),
            None => contents::template(source.template.as_deref(), &ready)?,
        };
        let tokenizer =
            [&companions].into_iter().chain(&source.reference).find(|files| files.has_tokenizer());
        let text = tokenizer.map(|files| Text::load(files, template.as_deref())).transpose()?;
        let text = text.map(|text| text.fitted(source.contents.summary.vocabulary));
        Ok(Self { checkpoint, ready, original, companions, template, text })
    }
}

fn compile(source: &Source, state: &State, opened: &Opened, parent: &mut Parent) -> Result<Manifest> {
    let staging = state.stage()?;
    let (staged, mut progress) = (staging.folder.path(), |done| parent.progress(done, source.contents.bytes));
    let sha256 = match (&opened.checkpoint, &opened.text, source.recipe.precision) {
        (Some(checkpoint), Some(text), Some(precision)) => {
            let blueprint =
                Blueprint::of(checkpoint.description(), text, precision, &|role| checkpoint.storage(role))?;
            blueprint.write(checkpoint, &staged.join(GGUF), &mut progress)?
        }
        _ => {
            let paths: Vec<_> =
                opened.ready.headers.iter().map(|header| source.files.0[&header.file].as_path()).collect();
            Ready(contents::tables(&opened.ready)).write(&paths, &staged.join(GGUF), &mut progress)?
        }
    };
    let manifest = engine::complete(
        staged,
        &source.recipe,
        &source.contents,
        sha256,
        &opened.companions,
        opened.template.as_deref(),
    )?;
    // Or the recipe would name bytes that other files gave.
    source.folders.iter().try_for_each(Folder::confirm_unchanged)?;
    engine::publish(staged, manifest, &source.recipe.id(), state)
}
