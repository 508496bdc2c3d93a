//! Makes one commit to a repository on the Hub. An upload of a large file that broke off resumes.
//!
//! `hf-hub` makes the commit where the Hub takes LFS files over Xet, as huggingface.co does. For a Xet-only repository
//! and for a Hub without Xet, `hf-hub` 1.0 would put the weights inside the commit, whatever their size, so there we
//! upload them and write the commit ourselves.

mod commit;
mod destination;
mod hf_hub_writes;
mod lfs;
mod xet_only;

pub use self::destination::{RepoState, Upload, UploadFile};
