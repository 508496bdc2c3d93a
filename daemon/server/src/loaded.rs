//! Puts an engine's routes together with the checks that end a faulty replica.

use std::path::Path;
use std::sync::Arc;

use axum::{Router, middleware};
use enginery_artifact::LaunchSettings;
use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_model::files::GGUF;
use futures_util::future::BoxFuture;

use crate::engine::Engine;
use crate::vendor_chats::VendorChatChecker;
use crate::weights_guard::{self, WeightsGuard};
use crate::wire::ModelList;
use crate::{proxy, routes, watchdog};

/// An engine that takes requests.
pub struct LoadedEngine {
    pub router: Router,
    /// This resolves to the cause if the engine can no longer serve.
    pub stopped: BoxFuture<'static, Error>,
}

impl LoadedEngine {
    /// Loads an engine into this process, and blocks meanwhile. `device_leases` is the folder with the locks of GPUs.
    pub fn embedded(
        folder: &Path,
        launch: LaunchSettings,
        models: Option<ModelList>,
        device_leases: Option<&Path>,
    ) -> Result<Self> {
        let weights = folder.join(GGUF);
        // The guard must open the file before the load checks its digest. The guard's error is held back, because the
        // load explains a missing file better.
        let guard = WeightsGuard::new(&weights);
        let engine = Arc::new(Engine::load(folder, launch, models, device_leases)?);
        let guard = guard?;
        let guard_layer = middleware::from_fn_with_state(guard.clone(), weights_guard::block_if_changed);
        let router = routes::engine_routes(engine.clone()).layer(guard_layer);
        let timeout_seconds =
            watchdog::step_timeout_seconds(host::total_file_size(&weights), engine.load.sequence_length);
        let heartbeat = engine.heartbeat();
        let stopped = async move {
            tokio::select! {
                error = watchdog::wait_for_hang(heartbeat, timeout_seconds) => error,
                error = engine.wait_for_failure() => error,
                error = guard.wait_for_change() => error,
            }
        };
        Ok(Self { router, stopped: Box::pin(stopped) })
    }

    /// Serves an exported engine through the vendor's own server, which is running already.
    pub fn proxied(
        server: Arc<enginery_targets::tools::VendorServer>,
        chats: VendorChatChecker,
        models: Option<ModelList>,
    ) -> Self {
        Self {
            router: proxy::router(server.clone(), chats, models),
            stopped: Box::pin(async move { server.wait_for_exit().await }),
        }
    }
}
