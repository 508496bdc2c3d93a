//! Commands, exit codes and their JSON.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::hub::{Fault, Hub};
use crate::support::*;

#[test]
fn the_exit_code_tells_who_said_no() {
    let home = Home::new();
    for command in ["status", "logs", "report", "rebuild", "cancel", "chat"] {
        home.run(&[command, "tiny"]).fails(3, &["no daemon answers", "enginery run"]);
    }
    let ran = home.run(&["wait", "tiny", "--timeout", "1s", "--json"]).fails(3, &[&home.nowhere]);
    assert_has(serde_json::from_str::<Value>(&ran.out).unwrap()["error"].take(), &["no daemon answers"]);
    home.run(&["plan", "jobs/lost.yaml"]).fails(2, &["no such file"]);
    for wrong in [&["frobnicate"][..], &["build", "a.yaml"], &["wait", "tiny", "--timeout", "soon"]] {
        assert_eq!(home.run(wrong).code, 2, "{wrong:?}");
    }
    assert_has(home.run(&["wait", "--json"]).out, &[r#""error": "the following required"#]);
    home.write("jobs/file.yaml", "name: tiny\n\tmodel: a/b");
    home.daemon().cli(&["status", "tiny"]).fails(1, &["there is no job `tiny`", "file.yaml:2"]);
}

#[test]
fn status_and_report_hold_what_scripts_rely_on() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let [status, report] =
        ["status", "report"].map(|command| daemon.cli(&[command, "tiny", "--json"]).json());
    assert_eq!(
        [&status["name"], &status["phase"], &status["release"]],
        ["tiny", "ready", text(&report["engine"])]
    );
    assert_eq!(status.get("error"), Some(&Value::Null));
    assert_eq!(
        [&report["passed"], &report["tokens"], &report["ranks"]],
        [&json!(true), &json!(2048), &json!(1)]
    );
    assert!(report["kl_mean"].as_f64().unwrap() < 0.01 && report["top1"].as_f64().unwrap() > 0.99);
    let weights = home.path(&format!("state/engines/{}/model.gguf", text(&report["engine"])));
    assert_eq!(report["bytes"], weights.metadata().unwrap().len());
    assert_eq!(
        daemon.steps("tiny"),
        ["plan", "fetch", "compile", "weights", "reference", "tune", "compare", "generate"]
    );
    for step in list(&report["steps"]) {
        assert!(
            step["seconds"].is_number() && step["peak_memory_bytes"].is_u64() == cfg!(target_os = "linux")
        );
    }

    assert_has(daemon.cli(&["status"]).ok(), &["tiny", "ready", text(&report["engine"])]);
    assert_has(daemon.cli(&["report", "tiny"]).ok(), &["passed the gate", "top-1 agreement"]);
    assert_has(daemon.cli(&["logs", "tiny", "--json"]).json(), &["compile took", "released the engine"]);
}

#[test]
fn watch_and_follow_print_what_happens_next() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    for (arguments, spec, news) in [
        (["status", "tiny", "--watch"], "serve: false", r#""phase":"built""#),
        (["logs", "tiny", "--follow"], "oops: 1", "unknown key `oops`"),
    ] {
        let mut command = home.command(&arguments);
        let mut child =
            command.args(["--json", "--url", &daemon.url]).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(!lines.next().unwrap().contains(news));
        home.spec("tiny.yaml", spec);
        assert!(lines.any(|line| line.contains(news)));
        child.kill().and_then(|()| child.wait()).unwrap();
    }
}

#[test]
fn wait_gives_up_at_its_timeout() {
    let hub = Hub::with(&Tiny::llama());
    hub.contents().faults.push_back(Fault::Stall);
    let home = Home::using(&hub).set("HF_HUB_DOWNLOAD_TIMEOUT", "600");
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let daemon = home.daemon();
    daemon.sees("tiny", |job| job["phase"] == "fetching");
    daemon.cli(&["wait", "tiny", "--timeout", "5s"]).fails(1, &["tiny is still fetching after 5s"]);
}

#[test]
fn a_built_folder_is_complete_in_itself() {
    let home = Home::with_parrot("serve: {defaults: {max_new_tokens: 2}}");
    assert_eq!(home.build().json(), read_json(home.path("out/report.json")));
    ["model", "state"].into_iter().for_each(|folder| fs::remove_dir_all(home.path(folder)).unwrap());
    let server = Daemon::start(&home, &["serve", "out", "--name", "moved"]);
    assert_eq!(server.chat("moved").said(), "HI");
    server.chat("tiny").refused(404, &["moved"]);

    home.write("out/chat_template.jinja", "1");
    home.run(&["serve", "out", "--listen", "127.0.0.1:0"]).fails(1, &["damaged", "chat_template.jinja"]);
}

#[test]
fn only_a_verdict_replaces_an_earlier_build_and_the_users_files_are_spared() {
    let home = Home::with_parrot("");
    home.write("out/notes.txt", "mine");
    home.build().ok();
    let earlier = names(home.path("out"));
    home.spec("tiny.yaml", "quantisation: int4");
    home.build().fails(1, &["unknown key"]);
    assert_eq!(names(home.path("out")), earlier);

    home.write("out/added_tokens.json", "{}");
    home.spec("tiny.yaml", "validate: {max_perplexity: 1}");
    home.build().fails(2, &["added_tokens.json", "would be replaced"]);
    std::fs::remove_file(home.path("out/added_tokens.json")).unwrap();
    home.build().fails(1, &["perplexity"]);
    assert_eq!(names(home.path("out")), ["notes.txt", "report.json"]);
    home.run(&["build", "jobs/tiny.yaml", "--out", "model"]).fails(2, &["would be replaced"]);
}

#[test]
fn build_takes_one_job_of_a_file() {
    let home = Home::with_parrot("");
    home.write("jobs/tiny.yaml", [home.spec_text("name: a"), home.spec_text("name: b")].join("---\n"));
    home.build().fails(2, &["has the jobs a, b", "--job"]);
    assert_eq!(
        home.run(&["build", "jobs/tiny.yaml", "--out", "out", "--job", "b", "--json"]).json()["job"],
        "b"
    );
}

#[test]
fn chat_keeps_the_conversation_with_a_job() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(daemon.cli(&["chat", "-m", "Hello", "--max-tokens", "2"]).ok(), "HI\n");
    let replies = daemon.cli_with_input(&["chat", "tiny", "--json"], "a\nb\n/reset\nc\n/exit\nd\n").ok();
    let prompts = replies
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["usage"]["prompt_tokens"].take());
    let expected = ["user=a;:", "user=a;assistant=HI!;user=b;:", "user=c;:"].map(|prompt| 1 + prompt.len());
    assert_eq!(prompts.collect::<Vec<_>>(), expected);
}

#[test]
fn chat_builds_a_hub_model_without_a_daemon_and_keeps_its_output_text() {
    let hub = Hub::with(&parrot::saying("\x1b[HI"));
    let home = Home::using(&hub);
    assert_eq!(home.run(&["chat", "acme/tiny", "-m", "Hello"]).ok(), "\u{fffd}[HI\n");
    assert_has(home.run(&["chat", "acme/tiny", "-m", "Hello"]).err, &["has passed this gate before"]);
    // One character that terminals read as the same two.
    hub.push("acme/tiny", "main", parrot::saying("\u{9b}H").files());
    assert_has(home.run(&["chat", "acme/tiny", "-m", "Hello", "--json"]).ok(), &["\\u009bH"]);
}

#[test]
fn a_spec_s_escapes_stay_text_in_every_log() {
    let home = Home::with_parrot(r#""\e[2Joops": 1"#);
    let daemon = home.daemon();
    let waited = daemon.wait("tiny").fails(1, &[]).err;
    for shown in
        [waited, daemon.cli(&["logs", "tiny"]).ok(), daemon.cli(&["status", "tiny"]).out, daemon.log()]
    {
        assert!(shown.contains("[2Joops") && !shown.contains('\x1b'), "{shown:?}");
    }
}

#[test]
fn a_bar_is_drawn_on_a_terminal_and_nowhere_else() {
    let hub = Hub::with(&Tiny::llama());
    hub.contents().faults.extend([Fault::Stall, Fault::Stall]);
    let home = || Home::using(&hub).set("HF_HUB_DOWNLOAD_TIMEOUT", "2").set("TERM", "xterm");
    assert_has(home().in_terminal(&["fetch", "acme/tiny"]), &["fetch", "[=", "%"]);
    hub.contents().faults.push_back(Fault::Stall);
    let piped = home().run(&["fetch", "acme/tiny"]);
    assert!(piped.code == 0 && !piped.err.contains(['\x1b', '\r', '%']), "{piped:?}");
}

#[test]
fn doctor_names_the_kernels_and_they_are_the_processors_best() {
    let found = Home::new().run(&["doctor", "--json"]).json();
    let status = |name| check(&found, name)["status"].clone();
    assert_eq!(
        ["kernels", "state", "hub", "daemon"].map(status),
        ["ok", "ok", "warning", "warning"],
        "{found:#}"
    );
    #[cfg(target_arch = "x86_64")]
    assert_eq!(list(&found["kernels"]).contains(&json!("AVX512")), is_x86_feature_detected!("avx512f"));
}

#[test]
fn a_setting_keeps_builds_on_the_cpu_and_an_unknown_device_is_refused() {
    let home = |device| Home::with_parrot("").set("ENGINERY_BUILD_DEVICE", device);
    let found = home("CPU").run(&["doctor", "--json"]).json();
    assert_eq!(check(&found, "build device")["detail"], "CPU");
    home("tpu").build().fails(2, &["ENGINERY_BUILD_DEVICE is \"tpu\"", "`auto` or `cpu`"]);
}

#[test]
fn a_setting_turns_our_kernels_off_and_the_engine_is_then_gated_again() {
    let build = |home: &Home| {
        home.build().ok();
        read_json(home.path("out/report.json"))
    };
    let home = Home::with_parrot("");
    let with_kernels = build(&home);
    assert_has(text(&with_kernels["runtime"]), &["kernels 1"]);
    if cfg!(all(target_arch = "x86_64", target_os = "linux")) {
        assert_has(text(&with_kernels["device"]), &["kernels avx"]);
    }
    let home = home.set("ENGINERY_KERNELS", "Off");
    assert_has(text(&build(&home)["device"]), &["kernels off"]);
    let home = home.set("ENGINERY_KERNELS", "sse");
    home.build().fails(2, &["ENGINERY_KERNELS is \"sse\"", "auto, off"]);
}

#[test]
fn completions_know_the_commands() {
    assert_has(Home::new().run(&["completions", "bash"]).ok(), &["rebuild", "--listen"]);
}
