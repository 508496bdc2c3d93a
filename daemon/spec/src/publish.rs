//! The keys under `publish`.

use enginery_base::engine_files::is_file_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::check::excerpt;
use crate::{is_hub_id, is_name};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Publish {
    /// The repository on the Hugging Face Hub that gets each engine that passes, as `owner/name`. It is made if need be.
    pub hub: String,
    /// A folder within it, such as `q4`. Default: its top.
    pub path: Option<String>,
    /// Only `false` makes a public repository, or uploads to one. Default: true.
    pub private: Option<bool>,
    /// The Hub's name of the licence, such as `apache-2.0`. Default: that in the model's own card.
    pub license: Option<String>,
}

impl Publish {
    pub(super) fn faults(&self, refuse: &mut impl FnMut(&str, String, &str)) {
        let keys = [
            (
                "hub",
                Some(&self.hub).filter(|id| !is_hub_id(id) || !id.contains('/')),
                "write `owner/name`, not a URL",
            ),
            (
                "path",
                self.path.as_ref().filter(|path| !is_file_name(path)),
                "write a plain folder's name, such as `q4`",
            ),
            (
                "license",
                self.license.as_ref().filter(|name| !is_name(name)),
                "write it as the Hub does, such as `mit`",
            ),
        ];
        for (key, text, hint) in keys.into_iter().filter_map(|(key, text, hint)| Some((key, text?, hint))) {
            let key = format!("publish.{key}");
            refuse(&key, format!("`{key}` cannot be `{}`", excerpt(text)), hint);
        }
    }
}
