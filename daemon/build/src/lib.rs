//! One attempt at a job: plan, fetch, compile, gate and publish. This crate knows nothing of SQLite.

mod builder;
mod capacity;
pub mod checkpoint;
mod config;
pub mod device;
mod engine_builder;
pub mod export;
mod fetcher;
mod history;
mod host_info;
mod misread;
mod new_report;
mod new_request;
pub mod out;
mod planner;
pub mod prebuilt;
mod protocol;
mod publish;
mod regate;
mod report_cache;
mod setting;
pub mod show;
mod sources;
pub mod template;
pub mod worker;

pub use self::builder::Builder;
pub use self::config::BuildConfig;
pub use self::history::BuildHistory;
pub use self::planner::LocatedInput;
pub use self::regate::Regate;
pub use self::setting::BuildSetting;
