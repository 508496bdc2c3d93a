//! The Hugging Face Hub, and the cache that all its clients share.
//!
//! [`Hub`] resolves a revision to a pin, reads the headers of weights with ranged requests, and downloads files into
//! the cache. [`Upload`] commits files to a repository.
//!
//! `hf-hub` creates repositories and makes ordinary commits, and `hf-xet`, the library beneath it, transfers the files
//! of Xet-only repositories. Reads go through our own client, because `hf-hub` 1.0 does not wait for as long as a rate
//! limit asks. `listing`, `download` and `upload` give the further reasons that apply to them.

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
mod reply;
mod resolve;
mod selection;
mod upload;
mod xet_hash;
mod xet_transfer;

pub use self::cache::HubCache;
pub use self::hub::Hub;
pub use self::ledger::DownloadLedger;
pub use self::upload::{Upload, UploadFile};
