//! What is known of an engine that was built elsewhere, before its weights are fetched.

mod misfits;

use enginery_artifact::engine::Manifest;
use enginery_artifact::{Pin, Recipe, Report, Versions};
use enginery_gate::Limits;
use enginery_model::Files;
use enginery_spec::EnginePin;

pub struct Prebuilt {
    pub pin: EnginePin,
    pub manifest: Manifest,
    /// Its name in the state folder: its id, unless other bytes have that.
    pub name: String,
    /// Of the gate that it passed where it was built.
    pub report: Option<Report>,
    /// Those that a plan reads.
    pub files: Files,
    /// Of one that was published.
    pub on_hub: Option<Pin>,
    /// Whether the state folder lacks some of its files.
    pub is_missing: bool,
}

impl Prebuilt {
    /// The limits that its gate had, for the keys that the spec leaves out.
    pub fn limits(&self) -> Option<Limits> {
        let limits = self.report.as_ref()?.limits.clone();
        Some(Limits { tokens: None, ..limits })
    }

    /// The name and the recipe of the engine that a tool of these versions makes of it. A tool's files suit only
    /// its own version.
    pub fn for_tool(&self, tool: Option<Versions>) -> (String, Recipe) {
        let (own, recipe) = (&self.manifest.recipe, self.manifest.recipe.with_tool(tool.clone()));
        match tool.is_none() || recipe == *own {
            true => (self.name.clone(), own.clone()),
            // A build of that recipe here may have other bytes.
            false => (format!("{}-{:.8}", recipe.id(), self.pin.digest), recipe),
        }
    }
}
