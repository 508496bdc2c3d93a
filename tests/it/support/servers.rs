//! Real servers on loopback, from the programs that `scripts/test` installs.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Pid, Signal, kill_process_group};

use super::home::Ran;
use super::{Home, Web, json, until};

pub struct Server {
    process: Child,
    log: PathBuf,
    pub port: u16,
}

fn programs() -> PathBuf {
    std::env::var("ENGINERY_TEST_SERVERS").expect("run the tests with scripts/test").into()
}

fn program(name: &str, home: &Home) -> Command {
    let mut command = Command::new(programs().join(name));
    let path = format!("{}:{}", programs().display(), std::env::var("PATH").unwrap());
    command.env_clear().env("PATH", path).env("HOME", home.path("")).current_dir(home.path(""));
    command
}

/// From below the range that the kernel hands out, where another test could get one before its server binds it.
fn free_ports<const N: usize>() -> [u16; N] {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next =
        || (10_000 + (std::process::id() * 200 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16;
    [(); N].map(|()| {
        std::iter::repeat_with(next).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
    })
}

impl Server {
    fn start(mut command: Command, log: PathBuf, port: u16) -> Self {
        let file = File::create(&log).unwrap();
        let process = command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .process_group(0)
            .spawn()
            .unwrap();
        let mut server = Self { process, log, port };
        let is_up = || {
            assert!(server.process.try_wait().unwrap().is_none(), "the server has ended");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        };
        until(is_up, |up| *up);
        server
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Stock llama.cpp's own server, with a float32 KV cache.
    pub fn llama(home: &Home, more: &[&str]) -> Self {
        let ([port], tools) =
            (free_ports(), std::env::var("PEER_BIN").expect("run the slow suite with scripts/test --slow"));
        let mut command = Command::new(PathBuf::from(tools).join("llama-server"));
        command.arg("-m").arg(home.path("out/model.gguf")).args([
            "--port",
            &port.to_string(),
            "-np",
            "1",
            "-t",
            "1",
        ]);
        command
            .args([
                "-c",
                "1024",
                "-ctk",
                "f32",
                "-ctv",
                "f32",
                "-fa",
                "off",
                "--no-jinja",
                "--chat-template",
                "chatml",
            ])
            .args(more);
        let server = Self::start(command, home.path("llama.log"), port);
        until(|| Web::new(&server.url()).get("/health").status, |status| *status == 200);
        server
    }

    /// With the private repository `team/models`, and ssh on the second port. Also gives the owner's token.
    pub fn gitea(home: &Home) -> (Self, u16, String) {
        let ([port, ssh], folder) = (free_ports(), home.path("gitea").display().to_string());
        let settings = format!(
            "WORK_PATH = {folder}\nI_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true\n\
             [server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {port}\nROOT_URL = http://127.0.0.1:{port}/\nOFFLINE_MODE = true\n\
             START_SSH_SERVER = true\nSSH_LISTEN_HOST = 127.0.0.1\nSSH_PORT = {ssh}\nBUILTIN_SSH_SERVER_USER = git\n\
             [database]\nDB_TYPE = sqlite3\n[security]\nINSTALL_LOCK = true\n[webhook]\nALLOWED_HOST_LIST = loopback\n\
             [actions]\nENABLED = false\n[cron.update_checker]\nENABLED = false\n[log]\nLEVEL = Warn\n"
        );
        home.write("gitea/app.ini", settings);
        let gitea = |arguments: &str| {
            let mut command = program("gitea", home);
            command
                .args(["--config", &format!("{folder}/app.ini"), "--work-path", &folder])
                .args(arguments.split(' '));
            command
        };
        Ran::of(&mut gitea("migrate"), "").ok();
        let user = "admin user create --username team --random-password --must-change-password=false --email team@example.invalid";
        Ran::of(&mut gitea(user), "").ok();
        let token =
            Ran::of(&mut gitea("admin user generate-access-token --username team --scopes all --raw"), "")
                .ok();
        let (server, token) = (
            Self::start(gitea("web"), home.path("gitea/log.txt"), port),
            token.lines().last().unwrap().trim().to_owned(),
        );
        let made = server.gitea_api(&token).post("/user/repos", json!({ "name": "models", "private": true }));
        assert_eq!(made.status, 201, "{}", made.body);
        (server, ssh, token)
    }

    pub fn gitea_api(&self, token: &str) -> Web {
        Web::new(&format!("{}/api/v1", self.url()))
            .with("authorization", &format!("token {token}"))
            .with("content-type", "application/json")
    }

    /// SeaweedFS, with the bucket `engines`, which the key `access` and the secret `s3-secret` open.
    pub fn s3(home: &Home) -> Self {
        let identity = json!({
            "name": "test", "actions": ["Admin", "Read", "Write", "List"],
            "credentials": [{ "accessKey": "access", "secretKey": "s3-secret" }],
        });
        home.write("s3/keys.json", json!({ "identities": [identity] }).to_string());
        let ports: [u16; 8] = free_ports();
        let mut weed = program("weed", home);
        weed.args([
            "server",
            "-dir=s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-s3",
            "-s3.config=s3/keys.json",
            "-s3.port.iceberg=0",
        ]);
        weed.args([
            "-master.volumeSizeLimitMB=64",
            "-volume.max=100",
            "-volume.minFreeSpace=0",
            "-master.telemetry=false",
        ]);
        for (part, ports) in ["master", "volume", "filer", "s3"].iter().zip(ports.chunks(2)) {
            weed.args([format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
        }
        let server = Self::start(weed, home.path("s3/log.txt"), ports[6]);
        let mut shell = program("weed", home);
        shell.args([
            "shell",
            &format!("-master=127.0.0.1:{}.{}", ports[0], ports[1]),
            &format!("-filer=127.0.0.1:{}.{}", ports[4], ports[5]),
        ]);
        Ran::of(&mut shell, "s3.bucket.create -name engines\n").ok();
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}
