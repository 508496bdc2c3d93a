//! Fetches the weights of a model that has been located.

use enginery_artifact::Journal;
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_hub::Hub;
use enginery_plan::{Plan, PlanInput};
use tokio::sync::Semaphore;

use crate::planner::LocatedInput;
use crate::{checkpoint, prebuilt};

pub struct Fetcher<'a> {
    pub state: &'a StateFolder,
    pub hub: &'a Hub,
    pub download_permits: &'a Semaphore,
}

impl Fetcher<'_> {
    pub async fn fetch(&self, located: &mut LocatedInput, plan: &Plan, journal: &Journal) -> Result<()> {
        journal.begin_step("fetch");
        let _permit = self.download_permits.acquire().await;
        match &mut located.input {
            PlanInput::Sources(sources) => {
                for checkpoint in sources.all_mut() {
                    checkpoint::fetch_weights(checkpoint, self.hub, journal).await?;
                }
            }
            PlanInput::Prebuilt(prebuilt) => {
                if let Some(copy) = located.pending_copy.take() {
                    prebuilt::fetch_weights(prebuilt, copy, plan.contents.bytes, self.state, journal).await?;
                }
            }
        }
        Ok(())
    }

    /// Fetches for a later build. The files then belong to the user, so `gc` leaves them alone.
    pub async fn prefetch(&self, located: &mut LocatedInput, plan: &Plan, journal: &Journal) -> Result<()> {
        self.fetch(located, plan, journal).await?;
        for checkpoint in located.input.checkpoints() {
            for path in checkpoint.parts.files.0.values() {
                self.hub.ledger.disown(path);
            }
        }
        Ok(())
    }
}
