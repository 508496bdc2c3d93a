//! The Hugging Face Hub, and the cache that all its clients share.
//!
//! [`Hub`] resolves a revision to a pin, reads the headers of weights with ranged requests, and downloads files into
//! the cache. [`Upload`] commits files to a repository.
//!
//! `hf-hub` lists files, creates repositories and makes ordinary commits, always through the `relay`. `hf-xet`, the
//! library beneath it, transfers the files of Xet-only repositories. `download` and `upload` say why our own client
//! does the rest.

mod cache;
mod client;
mod download;
mod errors;
mod header;
mod hub;
mod ledger;
mod listing;
mod metadata;
mod partial_file;
mod relay;
mod reply;
mod resolve;
mod selection;
mod upload;
mod xet_hash;
mod xet_transfer;

pub use self::cache::HubCache;
pub use self::hub::Hub;
pub use self::ledger::DownloadLedger;
pub use self::upload::{RepoState, Upload, UploadFile};
pub use self::xet_transfer::XET_VARIABLES;
