//! A user's machine: a folder with `jobs/`, `state/` and `hf/`, and an environment that names no other.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::inotify;
use rustix::pty;
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::hub::Hub;
use super::{Daemon, Tiny, Value, assert_has, parrot, until};

pub struct Home {
    folder: TempDir,
    variables: BTreeMap<String, String>,
    /// Bound but not listening, so that it refuses every connection.
    _nowhere: TcpSocket,
    pub nowhere: String,
    /// A process whose mounts the commands see.
    namespace: Option<std::process::Child>,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Home {
    pub fn new() -> Self {
        let (folder, socket) = (TempDir::new().unwrap(), TcpSocket::new_v4().unwrap());
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let nowhere = format!("http://{}", socket.local_addr().unwrap());
        let path = |name| folder.path().join(name).display().to_string();
        let variables = [
            ("ENGINERY_STATE", path("state")),
            ("ENGINERY_URL", nowhere.clone()),
            ("HF_HOME", path("hf")),
            ("HF_ENDPOINT", nowhere.clone()),
            ("PATH", std::env::var("PATH").unwrap()),
        ];
        fs::create_dir(path("jobs")).unwrap();
        Self {
            variables: variables.map(|(key, value)| (key.into(), value)).into(),
            folder,
            _nowhere: socket,
            nowhere,
            namespace: None,
        }
    }

    /// With a checkpoint in `model/`, and its job in `jobs/tiny.yaml`.
    pub fn with(model: &Tiny, more_spec: &str) -> Self {
        let home = Self::new();
        model.save(home.path("model"));
        home.spec("tiny.yaml", more_spec);
        home
    }

    pub fn with_parrot(more_spec: &str) -> Self {
        Self::with(&parrot::new(), more_spec)
    }

    pub fn using(hub: &Hub) -> Self {
        Self::new().set("HF_ENDPOINT", &hub.url)
    }

    /// With the real Hub and the user's own cache, so that a model is downloaded once.
    pub fn online() -> Self {
        let mut home = Self::new();
        home.variables.retain(|key, _| !key.starts_with("HF_"));
        home.variables.extend(std::env::vars().filter(|(key, _)| !key.starts_with("ENGINERY_")));
        home
    }

    pub fn set(mut self, variable: &str, value: &str) -> Self {
        self.variables.insert(variable.into(), value.into());
        self
    }

    /// Of the processes whose state folder is this home's.
    pub fn processes(&self) -> Vec<String> {
        let own = format!("ENGINERY_STATE={}\0", self.variables["ENGINERY_STATE"]);
        let is_ours = |id: &String| {
            fs::read(format!("/proc/{id}/environ"))
                .is_ok_and(|all| String::from_utf8_lossy(&all).contains(&own))
        };
        super::names("/proc").into_iter().filter(is_ours).collect()
    }

    /// The state folder lies on a file system of this size, in a namespace that ends with the home.
    pub fn with_disk(mut self, megabytes: u32) -> Self {
        self.write("disk/.keep", "");
        let script = format!("mount -t tmpfs -o size={megabytes}m none disk && echo ready && read end");
        let mut holder = Command::new("unshare");
        holder.args(["-Urm", "sh", "-c", &script]).current_dir(self.path(""));
        let holder =
            self.namespace.insert(holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let is_ready = holder.stdout.as_mut().unwrap().read(&mut [0; 6]).unwrap() > 0;
        assert!(is_ready, "this test needs user namespaces, to mount a small file system");
        self.set("ENGINERY_STATE", "disk/state")
    }

    /// That file system, as the test reaches it.
    pub fn disk(&self) -> String {
        format!("/proc/{}/cwd/disk", self.namespace.as_ref().unwrap().id())
    }

    /// Runs a statement on the daemon's database, behind its back.
    pub fn sql(&self, statement: &'static str) {
        use sqlx::Connection;
        let options = sqlx::sqlite::SqliteConnectOptions::new().filename(self.path("state/enginery.db"));
        super::web::RUNTIME.block_on(async {
            let mut database = sqlx::SqliteConnection::connect_with(&options).await.unwrap();
            sqlx::raw_sql(statement).execute(&mut database).await.unwrap();
        });
    }

    /// Neither the log nor any file of the state folder has one of these.
    #[track_caller]
    pub fn assert_keeps_secret(&self, secrets: &[&str]) {
        let files =
            walkdir::WalkDir::new(self.path("state")).into_iter().flatten().map(walkdir::DirEntry::into_path);
        for file in files.chain([self.path("log")]) {
            let contents = String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).into_owned();
            assert!(!secrets.iter().any(|secret| contents.contains(secret)), "{file:?}");
        }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), contents).unwrap();
    }

    /// A spec for the checkpoint in `model/`.
    pub fn spec_text(&self, more: &str) -> String {
        format!("model: {}\n{more}\n", self.path("model").display())
    }

    pub fn spec(&self, file: &str, more: &str) {
        self.write(&format!("jobs/{file}"), self.spec_text(more));
    }

    /// Deletes a file in `jobs/`, and returns as soon as the daemon has listed that folder without it. The daemon acts
    /// only on a second reading, so what the caller does next falls between the two.
    pub fn remove_spec_until_first_reading(&self, file: &str) {
        let watcher = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC).unwrap();
        let flags = inotify::WatchFlags::DELETE | inotify::WatchFlags::CLOSE_NOWRITE;
        inotify::add_watch(&watcher, self.path("jobs"), flags).unwrap();
        fs::remove_file(self.path("jobs").join(file)).unwrap();

        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&watcher, &mut buffer);
        let mut is_deleted = false;
        let has_been_listed = || {
            while let Ok(event) = events.next() {
                is_deleted |= event.events().contains(inotify::ReadFlags::DELETE);
                // An event without a name is about the folder itself.
                if is_deleted && event.file_name().is_none() {
                    return true;
                }
            }
            false
        };
        until(has_been_listed, |is_listed| *is_listed);
    }

    /// A script that finds `enginery` on its PATH, and ends at the first command that fails.
    pub fn shell(&self, script: &str) -> Command {
        let programs = Path::new(env!("CARGO_BIN_EXE_enginery")).parent().unwrap();
        let mut shell = Command::new("bash");
        shell.args(["-e", "-o", "pipefail", "-c", script]).current_dir(self.folder.path());
        shell.env_clear().envs(&self.variables);
        shell.env("PATH", format!("{}:{}", programs.display(), self.variables["PATH"]));
        shell
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let program = env!("CARGO_BIN_EXE_enginery");
        let mut command = Command::new(if self.namespace.is_some() { "nsenter" } else { program });
        if let Some(process) = &self.namespace {
            command.args([
                "--target",
                &process.id().to_string(),
                "--user",
                "--mount",
                "--wd",
                "--preserve-credentials",
                program,
            ]);
        }
        command.args(arguments).current_dir(self.folder.path()).env_clear().envs(&self.variables);
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(arguments), "")
    }

    /// With at most 400 MB of data and 20 seconds of a processor. Past them it is killed, which fails the test.
    #[track_caller]
    pub fn run_capped(&self, arguments: &[&str]) -> Ran {
        let mut capped = Command::new("prlimit");
        capped.args(["--data=400000000", "--cpu=20", env!("CARGO_BIN_EXE_enginery")]).args(arguments);
        Ran::of(capped.current_dir(self.folder.path()).env_clear().envs(&self.variables), "")
    }

    /// What a command draws on a terminal.
    pub fn in_terminal(&self, arguments: &[&str]) -> String {
        let screen = pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY).unwrap();
        pty::grantpt(&screen).and_then(|()| pty::unlockpt(&screen)).unwrap();
        let name = pty::ptsname(&screen, []).unwrap();
        let terminal = fs::File::options().write(true).open(name.to_str().unwrap()).unwrap();
        let mut child = self.command(arguments).stdout(Stdio::null()).stderr(terminal).spawn().unwrap();
        let mut drawn = Vec::new();
        // Linux tells of the other side's end with an error.
        let _ = fs::File::from(screen).read_to_end(&mut drawn);
        assert!(child.wait().unwrap().success());
        String::from_utf8_lossy(&drawn).into_owned()
    }

    /// Builds `jobs/tiny.yaml` into `out/`.
    pub fn build(&self) -> Ran {
        self.run(&["build", "jobs/tiny.yaml", "--out", "out", "--json"])
    }

    /// Where the Hub's cache has a model, once it is fetched.
    pub fn fetch(&self, model: &str) -> PathBuf {
        super::text(&self.run(&["fetch", model, "--json"]).json()["jobs"][0]["folder"]).into()
    }

    pub fn daemon(&self) -> Daemon<'_> {
        Daemon::start(self, &["run"])
    }
}

impl Ran {
    pub fn of(command: &mut Command, input: &str) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap_or_else(|| panic!("it was killed: {err}")), out, err }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// It ended with this code, and said these words and a hint.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, code, "{}{}", self.out, self.err);
        assert_has(&self.err, &[words, &["error: ", "hint: "]].concat());
        self
    }
}
