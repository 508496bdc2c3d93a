//! Makes one commit to a repository on the Hub. An upload of a large file that broke off resumes.
//!
//! The Hub says for each file how it is to be sent: inside the commit, through Git LFS, or over Xet. `hf-hub` 1.0's
//! `create_commit` is not used, because it puts weights inside the commit, whatever their size, both for a Xet-only
//! repository and for a Hub without Xet.

mod commit;
mod destination;
mod lfs;
mod xet_only;

pub use self::destination::{Local, Upload};
