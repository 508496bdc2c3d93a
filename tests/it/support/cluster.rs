//! A real Kubernetes control plane and a real S3 server, with nodes that run pods as local processes.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::{Daemon, Home, Ran, Server, Value, list, project, text, until};

pub struct Cluster {
    process: Child,
    pub s3: Server,
    host: Home,
}

fn path() -> String {
    let programs = std::env::var("ENGINERY_TEST_KUBERNETES").expect("run the tests with scripts/test");
    let own = Path::new(env!("CARGO_BIN_EXE_enginery")).parent().unwrap();
    format!("{}:{programs}:{}", own.display(), std::env::var("PATH").unwrap())
}

impl Cluster {
    pub fn start() -> Self {
        let (host, mut python) = (Home::new(), Command::new(std::env::var("ENGINERY_TEST_PYTHON").unwrap()));
        python.arg("-B").arg(project("tests/cluster/cluster.py")).arg(host.path("")).env("PATH", path());
        let process = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut cluster = Self { s3: Server::s3(&host), process, host };
        assert!(BufReader::new(cluster.process.stdout.as_mut().unwrap()).lines().next().is_some());
        cluster
    }

    /// Gives it the daemon's service account and the store's keys.
    pub fn admit(&self, home: Home) -> Home {
        let home = home.set("KUBECONFIG", self.host.path("daemon").to_str().unwrap());
        let home = home.set("AWS_ENDPOINT_URL", &self.s3.url()).set("AWS_ACCESS_KEY_ID", "access");
        home.set("AWS_SECRET_ACCESS_KEY", "s3-secret")
    }

    /// `default` and `more` go on from the key `pods.default` of its config. The home's folder is on a volume.
    pub fn configure(home: &Home, default: &str, more: &str) {
        let pods =
            format!("pods:\n  default: {{volumes: {{{}: shared}}, {default}}}", home.path("").display());
        home.write("cluster.yaml", format!("executor: kubernetes\nstore: s3://engines/team\n{pods}\n{more}"));
    }

    pub fn daemon(home: &Home) -> Daemon<'_> {
        Daemon::start(home, &["run", "--config", "cluster.yaml"])
    }

    /// As the administrator.
    pub fn kubectl(&self, words: &str, input: &str) -> Ran {
        let mut kubectl = Command::new("kubectl");
        kubectl.env("PATH", path()).current_dir(self.host.path(""));
        Ran::of(kubectl.args(["--kubeconfig=admin", "--cache-dir=kubectl"]).args(words.split(' ')), input)
    }

    /// `what` is kinds, and perhaps a selector.
    pub fn get(&self, what: &str) -> Vec<Value> {
        list(&self.kubectl(&format!("get {what} --show-managed-fields -o json"), "").json()["items"]).into()
    }

    /// Once that many of a job's pods of this component run.
    #[track_caller]
    pub fn running(&self, job: &str, component: &str, count: usize) -> Vec<Value> {
        let pods = format!("pods -l enginery/job={job},app.kubernetes.io/component={component}");
        let runs = |pod: &Value| {
            pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
        };
        until(|| self.get(&pods).into_iter().filter(runs).collect::<Vec<_>>(), |pods| pods.len() == count)
    }

    pub fn process_of(pod: &Value) -> u64 {
        text(&pod["metadata"]["annotations"]["process"]).parse().unwrap()
    }

    /// All that the daemon has asked, each as `VERB RESOURCE`.
    pub fn requests(&self) -> Vec<String> {
        let log = std::fs::read_to_string(self.host.path("audit.log")).unwrap();
        let asked = log.lines().filter_map(|line| line.parse::<Value>().ok()).map(|asked| {
            let part = asked["objectRef"]["subresource"].as_str().map(|part| format!("/{part}"));
            format!(
                "{} {}{}",
                text(&asked["verb"]),
                text(&asked["objectRef"]["resource"]),
                part.unwrap_or_default()
            )
        });
        asked.collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.kubectl("get all,events", "").out);
        }
        // This closes its standard input.
        let _ = self.process.wait();
    }
}
