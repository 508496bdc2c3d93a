//! The errors that several parts of this crate report.

use enginery_base::error::{Error, ErrorClass};
use enginery_spec::DATASET_PREFIX;

/// `missing` says what an offline build needs and the cache does not have.
pub fn not_cached(repo: &str, missing: &str) -> Error {
    let hint = if repo.starts_with(DATASET_PREFIX) {
        "run `enginery fetch` on the spec where the Hub can be reached".to_owned()
    } else {
        format!("run `enginery fetch {repo}` where the Hub can be reached")
    };
    Error::new(
        ErrorClass::Unreachable,
        format!("HF_HUB_OFFLINE is set, and the cache lacks {missing} of `{repo}`"),
        hint,
    )
}

/// `defect` completes the sentence "the download of NAME ...".
pub fn bad_download(name: &str, defect: &str) -> Error {
    let hint = "if this repeats, check the mirror or proxy; if the model has changed, run `enginery rebuild`";
    Error::new(ErrorClass::Retry, format!("the download of {name} {defect}"), hint)
}

/// `request` completes the phrase "the Hub's reply to ...".
pub fn unreadable_reply(request: &str) -> Error {
    let message = format!("the Hub's reply to {request} cannot be read");
    Error::new(ErrorClass::Retry, message, "check HF_ENDPOINT and any proxy")
}

pub fn write_denied(repo: &str) -> Error {
    let message = format!("the Hub refuses to write to `{repo}`");
    Error::new(ErrorClass::Denied, message, "check the owner's name, and that HF_TOKEN may write there")
}
