//! What is known of an engine that was built elsewhere, before its weights are fetched.

use enginery_artifact::engine::Manifest;
use enginery_artifact::{HubPin, Recipe, Report, ToolVersions};
use enginery_gate::Limits;
use enginery_model::Files;
use enginery_spec::EnginePin;

pub struct Prebuilt {
    pub pin: EnginePin,
    pub manifest: Manifest,
    /// The engine's name in the state folder. That is its id, unless an engine with other bytes has the id already.
    pub name: String,
    /// The report of the gate that it passed where it was built.
    pub report: Option<Report>,
    /// The small files that a plan reads.
    pub files: Files,
    /// Set for an engine that was published on the Hub.
    pub hub_pin: Option<HubPin>,
    /// Whether some of its files are not in the state folder yet.
    pub is_missing: bool,
}

impl Prebuilt {
    /// Returns the limits that its gate had. They are the defaults for the keys that the spec leaves out.
    pub(crate) fn gated_limits(&self) -> Option<Limits> {
        let limits = self.report.as_ref()?.limits.clone();
        Some(Limits { tokens: None, ..limits })
    }

    /// Returns the recipe of the engine that results when a vendor's tool of these versions compiles this prebuilt
    /// engine. The files that a tool writes work only with its own version.
    pub fn recipe_for_tool(&self, tool: Option<&ToolVersions>) -> Recipe {
        match tool {
            Some(versions) => self.manifest.recipe.with_tool(Some(versions.clone())),
            None => self.manifest.recipe.clone(),
        }
    }

    /// Returns the name in the state folder for a result of [`Self::recipe_for_tool`].
    pub fn name_for_recipe(&self, recipe: &Recipe) -> String {
        if *recipe == self.manifest.recipe {
            return self.name.clone();
        }
        // The id alone is not enough, because a local build of that recipe may have other bytes.
        format!("{}-{:.8}", recipe.id(), self.pin.digest)
    }
}
