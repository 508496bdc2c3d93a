//! TLS, metrics, JSON logs, the config file and the status page.

use std::process::Command;

use crate::support::*;

/// A new authority in `NAME.pem`, and a certificate of its own in `cert.pem` and `key.pem`.
fn certify(home: &Home, name: &str) {
    let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    for arguments in [
        format!("{new} -subj /CN={name} -keyout {name}.key -out {name}.pem"),
        format!(
            "{new} -subj /CN=daemon -keyout key.pem -out cert.pem -CA {name}.pem -CAkey {name}.key \
                 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        ),
    ] {
        let made =
            Command::new("openssl").args(arguments.split(' ')).current_dir(home.path("")).output().unwrap();
        assert!(made.status.success(), "{made:?}");
    }
}

#[test]
fn the_port_speaks_tls_and_takes_up_a_renewed_certificate() {
    let home = Home::with_parrot("").set("SSL_CERT_FILE", "trusted.pem");
    let arguments = |key| ["run", "--tls-cert", "cert.pem", "--tls-key", key];
    certify(&home, "trusted");
    home.run(&arguments("cert.pem")).fails(2, &["no private key"]);
    home.run(&arguments("trusted.key")).fails(2, &["cannot be used"]);
    let daemon = Daemon::start(&home, &arguments("key.pem"));
    let _silent = std::net::TcpStream::connect(daemon.url.strip_prefix("https://").unwrap()).unwrap();
    daemon.ready("tiny");
    assert_has(daemon.cli(&["chat", "tiny", "--message", "Hi"]).ok(), &["HI!"]);
    daemon.cli(&["status", "--url", &daemon.url.replace("https", "http")]).fails(3, &["https://"]);

    certify(&home, "renewed");
    daemon.cli(&["status"]).fails(3, &["SSL_CERT_FILE"]);
    std::fs::rename(home.path("renewed.pem"), home.path("trusted.pem")).unwrap();
    daemon.cli(&["status"]).ok();
    home.write("key.pem", "half written");
    daemon.cli(&["status"]).ok();
}

#[test]
fn prometheus_s_own_parser_reads_builds_figures_queues_and_speeds() {
    let home = Home::with_parrot("");
    home.spec("refused.yaml", "validate: {prompts: [{chat: Hi, contains: Bonjour}]}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    daemon.wait("refused").fails(1, &[]);
    daemon.chat("tiny").ok();
    daemon.stream_completion("a", json!({ "max_tokens": 20 })).rest();
    daemon.complete("a", json!({ "max_tokens": 3, "num_beams": 2 })).ok();
    daemon.complete("a", json!({ "top_p": 5 })).refused(400, &[]);
    daemon.chat("made-up").refused(404, &[]);
    python("metrics.py", &[&daemon.url]);
}

#[test]
fn a_config_file_has_the_options_and_every_line_of_the_log_can_be_json() {
    let home = Home::with_parrot("labels: {env: prod}").set("ENGINERY_STATE", "from-environment");
    home.spec("other.yaml", "");
    let config = "\u{feff}source: ../jobs\r\nstate: from-file\r\nselect: [env=prod]\r\nmemory: 1GiB\r\nlog-format: json\r\nlisten: nowhere\r\n";
    home.write("etc/daemon.yaml", config);
    let daemon = Daemon::start(&home, &["run", "--config", "etc/daemon.yaml"]);
    daemon.ready("tiny");
    assert_eq!(
        (daemon.jobs(), &daemon.look()["memory"]["budget_bytes"]),
        (vec!["tiny".into()], &json!(1 << 30))
    );
    assert!(home.path("from-environment/enginery.db").exists());
    home.spec("tiny.yaml", "labels: {env: prod}\nvalidat: \"\\e[2J\"");
    daemon.wait("tiny").fails(1, &[]);
    let lines: Vec<Value> = daemon.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().all(|line| ["timestamp", "level", "message"].iter().all(|key| line[key].is_string()))
    );
    assert!(lines.iter().any(|line| line["job"] == "tiny"
        && line["build"] == 1
        && text(&line["message"]).starts_with("released")));
    assert!(lines.iter().any(|line| line["job"] == "tiny" && line["level"] == "ERROR"));
}

#[test]
fn a_wrong_config_file_is_refused_at_its_line() {
    let home = Home::new();
    home.run(&["run", "--config", "daemon.yaml"]).fails(2, &["daemon.yaml: cannot be read"]);
    for (line, words) in [
        ("pol: 1m", ["`pol` is not a key", "did you mean `poll`?"]),
        ("poll: often", ["`poll` cannot be `often`", "30s"]),
        ("memory: 48", ["cannot be `48`", "48GiB"]),
        ("builds: [1]", ["must be one value", "How many"]),
        ("commit_status: svn", ["cannot be `svn`", "github, gitlab"]),
        ("git_token: sesame", ["is not a key", "from the environment"]),
    ] {
        home.write("daemon.yaml", format!("drain: 1s\n{line}"));
        let ran = home
            .run(&["run", "--config", "daemon.yaml"])
            .fails(2, &[&["daemon.yaml:2"], &words[..]].concat());
        assert!(!ran.err.contains("sesame"));
    }
}

#[test]
fn the_shipped_config_starts_a_daemon() {
    let (home, config) = (Home::new(), project("deploy/enginery.yaml"));
    let daemon = Daemon::start(&home, &["run", "jobs", "--config", config.to_str().unwrap()]);
    assert_eq!(daemon.get("/readyz").status, 200);
}

#[test]
fn the_status_page_works_in_chromium() {
    let home = Home::with_parrot("quantization: float16").set("ENGINERY_API_KEY", "sesame");
    parrot::saying("<B>").save(home.path("model"));
    let daemon = home.daemon();
    for more in [
        "quantization: float16",
        "quantization: q4_0\nvalidate: {prompts: [{chat: Hi, contains: <img src=x>}]}",
        "labels: {env: prod}",
    ] {
        home.spec("tiny.yaml", more);
        daemon.wait("tiny");
    }
    daemon.cli(&["rollback", "tiny"]).ok();
    python("status_page.py", &[&daemon.url, home.path("").to_str().unwrap()]);
}
