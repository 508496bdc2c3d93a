//! What a build stores and passes on: recipes, manifests, reports, pins and launch settings.

mod attached;
mod contents;
pub mod engine;
pub mod export;
mod journal;
mod launch;
mod license;
mod license_lookup;
mod manifest;
mod pin;
mod placement;
mod pod;
mod quantization;
mod recipe;
mod report;
mod store;
mod versions;

pub use self::attached::{ATTACHMENTS_FOLDER, Attachment, Attachments, DraftAttachment};
pub use self::contents::{EngineContents, TypeNames, expert_bytes_by_layer, round_to_hundredths};
pub use self::journal::{BuildEvent, BuildStep, Journal, Progress};
pub use self::launch::LaunchSettings;
pub use self::license::{LICENSE_FILES, License, LicenseSource, MAX_LICENSE_BYTES, MODEL_CARD};
pub use self::pin::{HubPin, PinnedFile};
pub use self::placement::{NeuronFamily, Placement};
pub use self::pod::{PodConditions, PodReport};
pub use self::quantization::{QuantizationReport, TypeUsage};
pub use self::recipe::{AutoGoal, EngineKind, Recipe, RoundingRecipe};
pub use self::report::{Published, Report, RuntimeIdentity};
pub use self::store::{ArtifactStore, MAX_NOTE_BYTES};
pub use self::versions::ToolVersions;
