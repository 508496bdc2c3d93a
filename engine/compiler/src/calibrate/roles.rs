//! Names roles for the files and the tables of a calibration.

use enginery_model::Role;

/// A name for the role that is safe as a file's name, such as `Weight-layer-0-part-Query`.
pub fn label(role: Role) -> String {
    let debug = format!("{role:?}");
    let words: Vec<&str> =
        debug.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    words.join("-")
}
