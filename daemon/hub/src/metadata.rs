//! Small reads from a repository that bypass the cache: its description, and the start of a file.

use enginery_artifact::Journal;
use enginery_base::error::Result;
use serde_json::Value;

use crate::client::RequestError;
use crate::hub::Hub;
use crate::reply::{read_body, read_json};

impl Hub {
    /// The Hub's description of a model, with keys such as `sha`, `private` and `cardData`. It is null if the revision
    /// does not exist.
    pub async fn model_info(&self, repo: &str, revision: &str, journal: &Journal) -> Result<Value> {
        let url = self.client.api_url(repo, "revision", revision);
        match self.client.get(&url, None, repo, journal).await {
            Ok(reply) => read_json(reply, "a question about the model").await,
            Err(RequestError::NotFound) => Ok(Value::Null),
            Err(RequestError::Other(error)) => Err(error),
        }
    }

    /// Reads the first `limit` bytes of a file from the Hub. Returns `None` if there is no file of that name.
    pub async fn read_file_start(
        &self,
        repo: &str,
        revision: &str,
        name: &str,
        limit: usize,
        journal: &Journal,
    ) -> Result<Option<Vec<u8>>> {
        let url = self.client.file_url(repo, revision, name);
        match self.client.get(&url, None, repo, journal).await {
            Ok(reply) => Ok(Some(read_body(reply, limit).await?)),
            Err(RequestError::NotFound) => Ok(None),
            Err(RequestError::Other(error)) => Err(error),
        }
    }
}
