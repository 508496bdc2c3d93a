//! The child that compiles and gates. It takes an order, emits JSON, and never opens SQLite.

use enginery_compiler::gguf::Blueprint;
use enginery_gate::{Gate, Limits, Observer, Verdict};
use enginery_model::files::GGUF;
use enginery_model::text::Text;
use enginery_model::{Checkpoint, Files, Weights, digest};
use enginery_runtime::Load;
use serde::{Deserialize, Serialize};

use super::checkpoint::Folder;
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
    pub recipe: Recipe,
    pub files: Files,
    pub folder: Option<Folder>,
    pub template: Option<String>,
    pub gate_text: Option<String>,
    pub limits: Limits,
    pub load: Load,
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
    let outcome = run(receive_order()?, &mut Parent::default());
    send(&Message::Peak(host::take_peak_memory()));
    send(&Message::End(outcome.map(Box::new)));
    Ok(())
}

fn run(order: Order, parent: &mut Parent) -> Result<Outcome> {
    let folder = order.state.engine(&order.recipe.id());
    let exists = folder.exists();
    parent.step(if exists { "verify" } else { "compile" });
    let checkpoint = Checkpoint::open(&order.files)?;
    let text = Text::load(&order.files, order.template.as_deref())?;
    let manifest = match engine::verify(&folder, None) {
        Ok(manifest) => manifest,
        Err(damage) => {
            if exists {
                send(&Message::Log(damage.to_string()));
                parent.step("compile");
            }
            compile(&order, &checkpoint, &text, parent)?
        }
    };
    let gate = Gate {
        checkpoint: &checkpoint,
        checkpoint_id: &digest::of_value(&order.recipe.files),
        text: &text,
        engine: &folder,
        load: order.load,
        threads: host::threads(),
        limits: &Limits { text: order.gate_text, ..order.limits },
        cache: &order.state.cache("reference"),
    };
    // The plan has seen what a spec can get wrong, so this is the host: memory, most often.
    let verdict = gate.run(parent).map_err(|error| match Error::from(error) {
        error if error.class == Class::Stall => Error { class: Class::Retry, ..error },
        error => error,
    })?;
    Ok(Outcome { sha256: manifest.sha256(), verdict })
}

fn compile(order: &Order, checkpoint: &Checkpoint, text: &Text, parent: &mut Parent) -> Result<Manifest> {
    let blueprint = Blueprint::new(checkpoint.description(), text, order.recipe.precision)?;
    let staging = order.state.stage()?;
    let (staged, total) = (staging.folder.path(), blueprint.bytes());
    let sha256 = blueprint.write(checkpoint, &staged.join(GGUF), &mut |done| parent.progress(done, total))?;
    let manifest = engine::complete(staged, &order.recipe, sha256, &order.files, order.template.as_deref())?;
    // Or the recipe would name bytes that other files gave.
    order.folder.as_ref().map_or(Ok(()), Folder::confirm_unchanged)?;
    engine::publish(staged, manifest, &order.state)
}
