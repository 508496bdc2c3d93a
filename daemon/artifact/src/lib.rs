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

pub use self::attached::{ATTACHED, Attached, Attachments, Draft};
pub use self::contents::{Contents, Types, hundredths};
pub use self::journal::{Event, Journal, Progress, Step};
pub use self::launch::Launch;
pub use self::license::{CARD, FILE_NAMES, License, LicenseSource, MAX_TEXT_BYTES};
pub use self::pin::{Entry, Pin};
pub use self::placement::{Family, Placement};
pub use self::pod::{Conditions, InPod};
pub use self::quantization::{Account, TypeUsage};
pub use self::recipe::{EngineKind, Goal, Recipe, Tuning};
pub use self::report::{Published, Report, runtime_identity};
pub use self::store::{Artifacts, MAX_NOTE_BYTES};
pub use self::versions::Versions;
