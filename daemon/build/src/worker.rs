//! The child that compiles and gates. It takes an order, emits JSON, and never opens SQLite.

use std::collections::BTreeMap;

use enginery_artifact::{Attached, Contents, Placement, Recipe, engine, runtime_identity};
use enginery_base::child::{end_with_parent, read_order, send};
use enginery_base::error::{Class, Error, Result};
use enginery_base::host;
use enginery_base::state::State;
use enginery_gate::{Adopted, Choices, Eval, Limits, Observer, Trial, Verdict};
use enginery_model::{Changes, Files, digest};
use enginery_plan::Folder;
use enginery_runtime::{Load, Serving, Tuning};
use enginery_targets::{devices, network};
use serde::{Deserialize, Serialize};

use crate::attached::Adapter;
use crate::compile::Compile;
use crate::device;
use crate::export::{self, Vendor};
use crate::opened::Opened;
use crate::tune::tune;

/// Builds yield the processor to replicas.
const NICENESS: i32 = 10;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub state: State,
    /// Its name in the state folder.
    pub engine: String,
    pub work: Work,
    pub placement: Placement,
    pub vendor: Option<Vendor>,
    pub gate_text: Option<String>,
    pub limits: Limits,
    pub load: Load,
    pub serving: Serving,
    pub eval: Option<Eval>,
    /// Nothing that was measured before then is used again.
    pub rebuilt_at: Option<i64>,
    /// The build starts programs that listen without a key.
    pub needs_private_network: bool,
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
    /// The calibration's token ids.
    pub windows: Vec<Vec<u32>>,
    pub unmerged: Vec<Adapter>,
}

impl Order {
    /// Names all that a report depends on. An adoption's must never stand for a whole gate's.
    pub fn proof_name(&self) -> String {
        let conditions = (&self.limits, &self.gate_text, self.load, runtime_identity(), self.rebuilt_at);
        let plain = digest::of_value(&(&self.engine, conditions));
        let source = if let Work::Compile(source) = &self.work { Some(source) } else { None };
        let reference = source.and_then(|source| source.reference_id.as_ref());
        let plain = reference.map_or(plain.clone(), |reference| digest::of_value(&(plain, reference)));
        let adapters =
            source.iter().flat_map(|source| &source.unmerged).map(|own| (&own.name, own.recipe.id()));
        let Serving { use_cache, attention_sinks, replicas, .. } = self.serving;
        let plain = match (use_cache, attention_sinks, replicas, &adapters.collect::<Vec<_>>()[..]) {
            (true, None, 1, []) => plain,
            serving => digest::of_value(&(plain, serving)),
        };
        let plain = match self.placement == Placement::default() {
            true => plain,
            false => {
                digest::of_value(&(plain, &self.placement, self.vendor.as_ref().map(|vendor| vendor.serves)))
            }
        };
        match (&self.work, &self.eval) {
            (Work::Compile(_), None) => plain,
            (Work::Compile(_), Some(eval)) => digest::of_value(&(plain, eval)),
            (Work::Adopt(gated), eval) => {
                let figures = gated.as_ref().map(|gated| (gated.figures.kl_mean, gated.figures.top1));
                match gated.as_ref().and_then(|gated| gated.figures.cosine) {
                    None => digest::of_value(&(plain, eval, "adopted", figures)),
                    Some(cosine) => digest::of_value(&(plain, "adopted", cosine)),
                }
            }
        }
    }
}

impl Source {
    pub fn changes(&self) -> Changes<Files> {
        Changes { long_context: self.recipe.changes.long_context, ..self.adapters.clone() }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// The order's, unless an export was refused before its tool ran.
    pub engine: String,
    pub sha256: String,
    pub verdict: Verdict,
    /// As the engine's manifest has them.
    pub contents: Option<Contents>,
    pub tuning: Option<Tuning>,
    pub adapters: BTreeMap<String, Attached>,
    /// Of an export whose server could not be started here.
    pub choices: Option<Choices>,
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
        // What one step has freed must not add to the next one's peak.
        enginery_runtime::trim_heaps();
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

pub(super) fn log(line: String) {
    send(&Message::Log(line));
}

pub fn main() -> Result<()> {
    // Before any thread starts, as each inherits it. Neither setting is needed for a right result.
    let _ = rustix::process::nice(NICENESS);
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    enginery_runtime::map_large_blocks();
    Some(host::memory()).filter(|memory| *memory > 0).into_iter().for_each(enginery_runtime::llama::fit_into);
    let order: Order = read_order()?;
    if order.needs_private_network
        && let Err(error) = network::enter_private()
    {
        send(&Message::End(Err(error)));
        return Ok(());
    }
    end_with_parent();
    let has_reference = matches!(&order.work, Work::Compile(source) if source.recipe.is_compiled() || source.reference.is_some());
    match if has_reference { device::open() } else { Ok(None) } {
        Ok(None) => {}
        Ok(Some(kind)) => log(format!("the reference and the solver use {kind}")),
        Err(error) => log(error.to_string()),
    }
    let outcome = run(order, &mut Parent::default());
    send(&Message::Peak(host::take_peak_memory()));
    send(&Message::End(outcome.map(Box::new)));
    Ok(())
}

fn run(order: Order, parent: &mut Parent) -> Result<Outcome> {
    let (state, folder) = (&order.state, order.state.engine(&order.engine));
    let limits = Limits { text: order.gate_text.clone(), ..order.limits.clone() };
    let devices = match order.vendor {
        Some(_) => Default::default(),
        None => devices::open(&order.placement, host::threads(), Some(&state.seats()))?,
    };
    let trial = Trial {
        engine: &folder,
        devices: &devices,
        load: order.load,
        serving: order.serving,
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
    if exists {
        parent.step("verify");
    }
    let opened = match &order.work {
        Work::Adopt(_) => None,
        Work::Compile(source) => Some(Opened::new(source)?),
    };
    if let Some(vendor) = &order.vendor {
        return export::run(&order, vendor, opened.as_ref(), trial, parent);
    }
    let manifest = engine::verify(&folder, None).or_else(|damage| {
        let Some(opened) = &opened else { return Err(damage) };
        if exists {
            log(damage.to_string());
        }
        Compile { opened, state, trial }.run(parent)
    })?;
    check_baseline()?;
    let mut tuning = None;
    let mut tune = |observer: &mut dyn Observer| {
        let tuned;
        (tuning, tuned) = tune(&order, &manifest, &devices, observer);
        tuned
    };
    let verdict = match (&opened, &order.work) {
        (Some(opened), _) => opened.gate(trial, &state.cache("reference")).run_tuned(tune, parent),
        (None, Work::Adopt(gated)) => {
            let adopted = Adopted { verdict: gated.as_deref(), is_compiled: manifest.recipe.is_compiled() };
            trial.adopt(adopted, tune(parent), parent)
        }
        (None, Work::Compile(_)) => unreachable!("a source is opened"),
    };
    // The plan has seen what a spec can get wrong, so this is the host: memory, most often.
    let mut verdict = verdict.map_err(|error| match Error::from(error) {
        error if error.class == Class::Stall => Error { class: Class::Retry, ..error },
        error => error,
    })?;
    let mut adapters = BTreeMap::new();
    if let Some(opened) = opened.filter(|opened| verdict.passed && !opened.source.unmerged.is_empty()) {
        parent.step("adapters");
        let flash_attention =
            tuning.as_ref().and_then(|tuning| tuning.flash_attention).or(order.load.flash_attention);
        let trial = Trial { load: Load { flash_attention, ..order.load }, ..trial };
        for adapter in &opened.source.unmerged {
            adapters
                .insert(adapter.name.clone(), adapter.build(&opened, state, trial, &mut verdict, parent)?);
        }
    }
    Ok(Outcome {
        engine: order.engine.clone(),
        sha256: manifest.sha256(),
        verdict,
        contents: manifest.contents,
        tuning,
        adapters,
        choices: None,
    })
}
