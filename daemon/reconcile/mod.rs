//! Keeps every job true to its spec. Events only mean "look again".

mod decide;
mod status;
mod tend;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_model::Problem;
pub use status::{JobStatus, Phase};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::decide::{Observed, Trouble};
use crate::build::Builder;
use crate::build::engine::MANIFEST;
use crate::error::{Error, Result};
use crate::gateway::Routes;
use crate::source::{Snapshot, Watcher, settle};
use crate::store::{JobId, Recorded, Store};
use crate::supervisor::sweep_sockets;

/// Readings after which a caller stops waiting for files that keep changing.
const PATIENCE: usize = 20;

type Reader = oneshot::Sender<Result<Arc<Snapshot>>>;

pub struct Daemon {
    pub store: Store,
    pub routes: Routes,
    builder: Builder,
    live: Mutex<HashMap<JobId, Arc<Live>>>,
    /// Those of the source that belong to no job.
    problems: Mutex<Vec<Problem>>,
    readers: mpsc::Sender<Reader>,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

/// What is known of a job and not worth recording.
#[derive(Default)]
struct Live {
    wake: Notify,
    progress: Mutex<Option<(u64, u64)>>,
    troubles: Mutex<Vec<Trouble>>,
}

impl Daemon {
    /// Returns once the source has been read and every release has its route.
    pub async fn start(builder: Builder, mut watcher: Watcher) -> Result<Arc<Self>> {
        let store = Store::open(&builder.state).await?;
        store.forgive_failures().await?;
        drop(builder.state.sweep()?);
        sweep_sockets(&builder.state);
        let (readers, waiting) = mpsc::channel(256);
        let (routes, live, problems, stopping, tasks) = Default::default();
        let daemon = Arc::new(Self { store, routes, builder, live, problems, readers, stopping, tasks });
        daemon.read_source(&mut watcher).await?;
        for job in daemon.store.jobs().await?.into_values() {
            let seen = daemon.observe(job).await?;
            if let (None, Some(release)) = (daemon.routes.get(job), &seen.release) {
                daemon.routes.set(job, &seen.job.name, release, None);
            }
            daemon.wake(job);
        }
        daemon.spawn(daemon.clone().follow_source(watcher, waiting));
        Ok(daemon)
    }

    /// Ends builds and stops changing anything. Replicas go on, so that requests can drain.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// After the drain: stops the replicas and closes the database.
    pub async fn close(&self) {
        self.live.lock().unwrap().keys().for_each(|job| self.routes.remove(*job));
        self.store.close().await;
        // Whatever is left goes at the next start.
        let _ = self.builder.state.sweep();
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.problems.lock().unwrap().clone()
    }

    /// Returns once a reading that began after this call has been recorded. It is false if the files
    /// of this job, or without one any files, keep changing.
    pub async fn read_again(&self, job: Option<&str>) -> Result<bool> {
        for _ in 0..PATIENCE {
            let (reader, answer) = oneshot::channel();
            let _ = self.readers.send(reader).await;
            let stopping = |_| Error::stall("the daemon is stopping", "ask again once it is back");
            let snapshot = answer.await.map_err(stopping)??;
            let known = self.store.known().await?.into_iter().find(|known| Some(&*known.name) == job);
            if let Some(problem) = snapshot.failure(known.as_ref().map_or("", |job| &job.file)) {
                return Err(problem.clone().into());
            }
            if known.map_or(snapshot.is_settled(), |job| !snapshot.is_silent_on(&job)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Has the job looked at again.
    pub fn wake(self: &Arc<Self>, job: JobId) {
        let mut all = self.live.lock().unwrap();
        let live = all.entry(job).or_insert_with(|| {
            let live = Arc::new(Live::default());
            self.spawn(tend::tend(self.clone(), job, live.clone()));
            live
        });
        live.wake.notify_one();
    }

    pub async fn status(&self, job: JobId) -> Result<JobStatus> {
        let progress = self.live.lock().unwrap().get(&job).and_then(|live| *live.progress.lock().unwrap());
        let process = self.routes.get(job).and_then(|route| route.live()?.process);
        Ok(JobStatus::new(&self.observe(job).await?, progress, process))
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    async fn observe(&self, id: JobId) -> Result<Observed> {
        let Recorded { job, build, release } = self.store.recorded(id).await?;
        // The disk outranks the rows that describe it.
        let on_disk = |engine: &str| self.builder.state.engine(engine).join(MANIFEST).exists();
        let lost = |report: &crate::build::Report| report.verdict.passed && !on_disk(&report.engine);
        let route = self.routes.get(id);
        let troubles = self.live.lock().unwrap().get(&id).map(|live| live.troubles.lock().unwrap().clone());
        Ok(Observed {
            goal: job.goal(),
            job,
            build: build.filter(|build| !build.report.as_ref().is_some_and(lost)),
            release: release.filter(|release| !lost(&release.report)),
            has_route: route.is_some(),
            serving: route.filter(|route| route.live().is_some()).map(|route| route.release.clone()),
            troubles: troubles.unwrap_or_default(),
            now: crate::host::now(),
        })
    }

    async fn log(&self, job: JobId, name: &str, build: Option<i64>, text: &str) {
        for line in text.lines() {
            tracing::info!("{name}: {}", crate::cli::plain(line));
            if let Err(error) = self.store.log(job, build, line).await {
                tracing::warn!("{error}");
            }
        }
    }

    async fn follow_source(self: Arc<Self>, mut watcher: Watcher, mut waiting: mpsc::Receiver<Reader>) {
        loop {
            let mut readers = Vec::new();
            tokio::select! {
                () = watcher.due() => {}
                _ = waiting.recv_many(&mut readers, usize::MAX) => {}
            }
            let answer = self.read_source(&mut watcher).await.map(Arc::new);
            if let Err(error) = &answer {
                tracing::error!("{error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
                watcher.look_again();
            }
            readers.into_iter().for_each(|reader| drop(reader.send(answer.clone())));
        }
    }

    async fn read_source(self: &Arc<Self>, watcher: &mut Watcher) -> Result<Snapshot> {
        let snapshot = watcher.read().await?;
        let (wanted, problems) = settle(&snapshot, &self.store.known().await?);
        for change in self.store.apply(&wanted).await? {
            self.log(change.job, &change.name, None, &change.what).await;
            self.wake(change.job);
        }
        let old = std::mem::replace(&mut *self.problems.lock().unwrap(), problems.clone());
        for Problem { message, hint } in problems.iter().filter(|problem| !old.contains(problem)) {
            tracing::error!("{} (hint: {hint})", crate::cli::plain(message));
        }
        Ok(snapshot)
    }
}
