//! Uploads a large file to a Xet-only repository, which does not accept Git LFS.

use enginery_base::error::{Error, ErrorClass, Result};

use super::destination::{BRANCH, Upload, UploadFile};
use crate::partial_file::OnProgress;
use crate::xet_transfer::{self, XetAccess};

impl Upload<'_> {
    /// Returns the file's Xet hash, by which the commit names it.
    pub(super) async fn upload_over_xet(
        &self,
        file: &UploadFile,
        on_progress: OnProgress<'_>,
    ) -> Result<String> {
        let client = &self.hub.client;
        let access = XetAccess::for_writing(client, self.repo, BRANCH, self.journal).await?;
        self.create_resume_folder()?;
        let work_folder = self.resume_path(file).with_extension("xet");
        if work_folder.exists() {
            self.journal.log(format!("resuming the upload of {}", file.name));
        }
        let result = xet_transfer::upload(client, access, &file.path, &work_folder, on_progress).await;
        // Only an outage leaves state that is worth resuming from. After any other failure, the state may be the cause.
        let is_outage = result.as_ref().is_err_and(|error| error.class == ErrorClass::Unreachable);
        if !is_outage {
            let _ = tokio::fs::remove_dir_all(&work_folder).await;
        }
        let uploaded = result?;
        // Under Git LFS, the Hub checks the content against its SHA-256. Over Xet the Hub is given no SHA-256, so we
        // check it here.
        if uploaded.sha256() != Some(file.sha256.as_str()) {
            let message = format!("{} changed while it was uploaded", file.path.display());
            return Err(Error::new(ErrorClass::Retry, message, "if this repeats, check the disk"));
        }
        Ok(uploaded.hash().to_owned())
    }
}
