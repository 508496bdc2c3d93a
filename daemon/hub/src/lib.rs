//! The Hugging Face Hub, and the cache that all its clients share.
//!
//! [`Hub`] resolves a revision to a pin, reads the headers of weights with ranged requests, and downloads files into
//! the cache. [`Upload`] commits files to a repository.
//!
//! `hf-hub` supplies the types of the Hub's replies, and `hf-xet`, the library beneath it, makes the Xet transfers.
//! The requests themselves go through our own client, because those of `hf-hub` 1.0 read replies of any length and do
//! not wait for as long as a rate limit asks. `listing` and `upload` give the further reasons that apply to them.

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

pub use self::cache::Cache;
pub use self::hub::Hub;
pub use self::ledger::Ledger;
pub use self::upload::{Local, Upload};
