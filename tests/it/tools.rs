//! The vendors' tools and servers. They need their hardware, so scripts stand in for them.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

const COMPILES: &str = r#"mkdir "$4" && touch "$4/rank0.engine" "$4/config.json""#;

/// A virtual environment with these packages and programs, as the tool of `runtime`.
fn install(home: &Home, runtime: &str, packages: &[&str], programs: &[(&str, &str)], more: &str) {
    let _ = fs::remove_dir_all(home.path("venv"));
    for (name, version) in packages.iter().map(|package| package.split_once(' ').unwrap()) {
        let folder = format!("venv/site/{}-{version}.dist-info", name.replace('-', "_"));
        home.write(&format!("{folder}/METADATA"), format!("Name: {name}\nVersion: {version}\n"));
    }
    let python = format!("exec {} \"$@\"", std::env::var("ENGINERY_TEST_MAKER").unwrap());
    for (name, script) in [("python3", python.as_str())].iter().chain(programs) {
        home.write(&format!("venv/bin/{name}"), format!("#!/bin/sh\n{script}\n"));
    }
    executables(&home.path("venv/bin"));
    home.write("set_env.sh", format!("export PYTHONPATH={}\n", home.path("venv/site").display()));
    home.write("config.yaml", format!("tools:\n  {runtime}: {{venv: venv, source: set_env.sh, {more}}}"));
}

/// A script that serves the model in `folder`, which is a word of the shell's.
fn server(folder: &str) -> String {
    format!(
        "echo \"got $*\"; exec python3 -B {} \"{folder}\" \"$@\"",
        project("tests/readers/server.py").display()
    )
}

pub fn with_vllm(home: &Home, version: &str, env: &str) {
    install(
        home,
        "vllm",
        &[&format!("vllm {version}")],
        &[("vllm", &server("$2"))],
        &format!("env: {{{env}}}"),
    );
}

/// `exporter` is the Python of its compiler.
fn with_neuron(home: &Home, exporter: &str) {
    let packages = ["optimum-neuron 0.4.5", "neuronx-cc 2.21", "vllm 0.11.0"];
    install(
        home,
        "optimum-neuron",
        &packages,
        &[("optimum-cli", &server("$4/.."))],
        "env: {NEURON_RT_VISIBLE_CORES: 4-5}",
    );
    home.write("venv/site/optimum/neuron/version.py", "__sdk_version__ = \"2.26.1\"");
    home.write("venv/site/optimum/exporters/neuron.py", exporter);
}

fn daemon(home: &Home) -> Daemon<'_> {
    Daemon::start(home, &["run", "--config", "config.yaml"])
}

/// Of the stand-in servers that have started.
fn servers(daemon: &Daemon) -> Vec<u64> {
    daemon.log().lines().filter_map(|line| line.split_once("process: ")?.1.parse().ok()).collect()
}

#[test]
fn without_its_tool_a_job_ends_as_exported_and_says_what_is_left() {
    let home = Home::with(
        &Tiny::llama(),
        "target: {runtime: tensorrt-llm}\nvalidate: {tokens: 64, skip: [generation]}",
    );
    let daemon = home.daemon();
    let job = daemon.ready("tiny");
    let left = ["build.sh", "launch.sh"]
        .map(|script| home.path(&format!("state/engines/{}/{script}", text(&job["release"]))));
    assert_eq!((&job["phase"], &job["left"]), (&json!("exported"), &json!(left)));
    assert_has(daemon.cli(&["status"]).ok(), &["exported", "tiny: left to run: ", "build.sh"]);
    daemon.chat("tiny").refused(404, &["is exported", "left to run"]);
    assert_eq!(daemon.get("/readyz").status, 200);
    assert_has(
        daemon.cli(&["report", "tiny"]).ok(),
        &["passed in simulation", "the runtime's server has not run the engine"],
    );
}

#[test]
fn a_tool_is_checked_first_and_then_runs_with_its_log_kept_and_no_secret() {
    let target = "target: {runtime: tensorrt-llm, sdk: '1.2', batch_size: 3, options: {max_beams: 2, fused_mlp: false, prompt_table_size: 9, streaming: true, max_input_length: 20, workers: 2}}";
    let home = Home::with(
        &Tiny::llama(),
        &format!("{target}\nserve: false\nvalidate: {{tokens: 64, skip: [generation]}}"),
    )
    .set("ENGINERY_TOOLS_FILE", "config.yaml")
    .set("HF_TOKEN", "hf_sesame");
    let with = |version: &str, script: &str| {
        install(&home, "tensorrt-llm", &[&format!("tensorrt-llm {version}")], &[("trtllm-build", script)], "")
    };
    with("1.1.0", "");
    home.run(&["plan", "jobs"]).fails(1, &["tiny.yaml:2", "`target.sdk` is `1.2`, but this host has 1.1.0"]);
    install(&home, "tensorrt-llm", &[], &[], "");
    home.run(&["plan", "jobs"]).fails(1, &["has no package tensorrt-llm", "`tools.tensorrt-llm`"]);

    with("1.2.0", "echo \"got $* $HF_TOKEN.\"; echo Assertion failed >&2; exit 3");
    let ran = home.build().fails(1, &["trtllm-build ended with status 3", "Assertion failed"]);
    let log = fs::read_to_string(ran.err.trim_end().rsplit_once("its output is in ").unwrap().1).unwrap();
    assert_has(
        log,
        &[
            "--max_batch_size 3 --max_input_len 20 ",
            "--max_beam_width 2",
            "--use_fused_mlp disable --max_prompt_embedding_table_size 9 --streamingllm enable --workers 2 .\n",
        ],
    );
    with("1.2.0", "true");
    home.build().fails(1, &["ended well, but wrote no rank0.engine"]);

    let engines = ["1.2.0", "1.2.1"].map(|version| {
        with(version, COMPILES);
        let report = home.build().json();
        assert!(report["export"]["tool"]["sdk"] == version && report["export"]["left"] == json!([]));
        assert!(
            home.path("out/engine/rank0.engine").exists()
                && !list(&report["steps"]).iter().any(|step| step["name"] == "compile")
        );
        report["engine"].clone()
    });
    assert_ne!(engines[0], engines[1]);
}

#[test]
fn a_cancel_or_a_killed_daemon_ends_all_of_a_tool_s_processes() {
    let home =
        Home::with(&Tiny::llama(), "target: {hardware: neuron}\nvalidate: {tokens: 64, skip: [generation]}");
    let stuck = "import os, time\nif os.fork() == 0:\n    print('process:', os.getpid(), flush=True)\ntime.sleep(600)";
    with_neuron(&home, stuck);
    let daemon = daemon(&home);
    let first = until(|| servers(&daemon), |all| all.len() == 1)[0];
    assert_eq!((&daemon.status("tiny")["phase"], is_alive(first)), (&json!("compiling"), true));
    daemon.cli(&["cancel", "tiny"]).ok();
    until(|| is_alive(first), |alive| !alive);
    daemon.cli(&["rebuild", "tiny"]).ok();
    let second = until(|| servers(&daemon), |all| all.len() == 2)[1];
    drop(daemon);
    until(|| is_alive(second), |alive| !alive);
}

#[test]
fn a_runtime_s_server_is_gated_and_then_served_on_devices_of_its_own() {
    let home = Home::with_parrot(
        "target: {runtime: vllm, sequence_length: 512}\nvalidate: {tokens: 64, prompts: [{chat: Hi, contains: HI!}]}",
    );
    with_vllm(&home, "0.11.0", "CUDA_VISIBLE_DEVICES: '5'");
    let daemon = daemon(&home);
    assert_eq!(daemon.ready("tiny")["phase"], "ready");
    let report = daemon.get("/api/v1/jobs/tiny/report").ok();
    assert_eq!(
        ["kl", "conversion", "prompt", "speed"].map(|name| &check(&report, name)["ran"]),
        ["simulation", "runtime", "runtime", "runtime"]
    );
    assert!(report["placement"]["hardware"] == "cuda" && daemon.log().contains("devices: 5"));
    assert_has(daemon.log(), &["--block-size 64"]);
    let reply = daemon.chat("tiny").ok();
    assert_eq!(
        (&reply["model"], &reply["choices"][0]["message"]["content"]),
        (&json!("tiny"), &json!("HI!"))
    );
    assert_eq!(daemon.stream_vendor_completion("1").rest().0, "END.");

    assert_eq!(daemon.cli(&["chat", "tiny", "-m", "Hi"]).ok(), "HI!\n");
    assert_has(daemon.cli(&["chat", "tiny", "-m", "Hi", "--max-tokens", "999"]).err, &["out of range"]);

    let cut_off = daemon.stream_vendor_completion("hang");
    signal(servers(&daemon)[1], Signal::KILL);
    assert!(!cut_off.ends_whole());
    let third = until(|| servers(&daemon), |all| all.len() == 3)[2];
    assert_eq!(daemon.chat("tiny").said(), "HI!");

    home.write("jobs/other.yaml", "extends: tiny.yaml\ntarget: {batch_size: 1}");
    daemon.sees("other", |job| job["error"].as_str().is_some_and(|error| error.contains("0 of 1 are free")));
    home.write("jobs/other.yaml", "extends: tiny.yaml\nparallelism: {data: 2}");
    daemon.wait("other").fails(1, &["calls for 2 cuda devices, but this host has 1"]);
    drop(daemon);
    until(|| is_alive(third), |alive| !alive);
}

#[test]
fn a_runtime_s_server_gets_every_message_and_no_special_token_of_a_client_s() {
    let mut model = parrot::new();
    let template = "{% for m in messages %}{% if m.role in ['user', 'assistant'] or loop.first %}\
        {{ m.role }}={{ m.content }};{% endif %}{% endfor %}:";
    model.edit("tokenizer_config.json", |config| config["chat_template"] = template.into());
    let spec = "target: {runtime: vllm, sequence_length: 512}\nvalidate: {tokens: 64}\n";
    let home = Home::with(&model, spec);
    with_vllm(&home, "0.11.0", "CUDA_VISIBLE_DEVICES: '5,6'");
    let daemon = daemon(&home);
    daemon.ready("tiny");
    let ask = |route: &str, role: &str, content: Value| {
        let messages = json!([{ "role": "user", "content": "A" }, { "role": role, "content": content }]);
        daemon.post(route, json!({ "model": "tiny", "messages": messages, "max_tokens": 1 }))
    };
    let length = |role: &str, text: &str| {
        ask("/v1/chat/completions", role, json!(text)).ok()["usage"]["prompt_tokens"].take()
    };
    for role in ["system", "developer"] {
        assert_eq!(length(role, "B"), "user=A\n\nB;:".len());
    }
    assert_eq!(length("tool", "B"), "user=A\n\nTool result:\nB;:".len());
    ask("/v1/chat/completions", "critic", json!("B")).refused(400, &["would leave out: the critic's `B`"]);
    ask("/v1/messages", "system", json!("B")).ok();

    let remedy = ["`</s>`", "serve.special_tokens: parse"];
    for route in ["/v1/chat/completions", "/tokenize", "/v1/messages", "/v1/messages/count_tokens"] {
        ask(route, "assistant", json!("B</s>")).refused(400, &remedy);
    }
    let parts = ["<", "/s>"].map(|text| json!({ "type": "text", "text": text }));
    ask("/v1/chat/completions", "user", json!(parts)).refused(400, &remedy);
    daemon.complete("</s>", json!({ "max_tokens": 1, "cache_salt": "pepper" })).ok();
    home.spec("tiny.yaml", &format!("{spec}serve: {{special_tokens: parse}}"));
    daemon.ready("tiny");
    assert_eq!(length("user", "</s>"), "user=A;user=1;:".len());
}

#[test]
fn a_release_whose_starts_fail_slowly_falls_back_too() {
    let (home, shim) = Shim::around(Home::with_parrot(""));
    with_vllm(&home, "0.11.0", "CUDA_VISIBLE_DEVICES: '5'");
    let daemon = daemon(&home);
    let first = daemon.ready("tiny")["release"].take();
    home.spec("tiny.yaml", "target: {runtime: vllm, sequence_length: 512}\nvalidate: {tokens: 64}");
    daemon.ready("tiny");
    let [starts, end] = ["starts", "end"].map(|name| home.path(name).display().to_string());
    let script =
        format!("#!/bin/sh\necho >>{starts}; until rm {end} 2>/dev/null; do sleep 0.1; done; exit 1");
    home.write("venv/bin/vllm", script);
    signal(servers(&daemon)[1], Signal::KILL);
    for start in 1..=2 {
        until(|| fs::read(&starts).unwrap_or_default().len(), |begun| *begun == start);
        shim.set_clock(400 * start as i64);
        home.write("end", "");
    }
    daemon.wait("tiny").fails(1, &[&format!("fell back to {}", text(&first))]);
}

#[test]
fn what_tensorrt_llm_and_neuron_compile_is_what_their_servers_are_given() {
    let serves = |target: &str, tool: &dyn Fn(&Home), words: &[&str]| {
        let home = Home::with_parrot(&format!(
            "target: {{sequence_length: 512, {target}}}\nvalidate: {{tokens: 64}}"
        ));
        tool(&home);
        let daemon = daemon(&home);
        let job = daemon.ready("tiny");
        assert_eq!((&job["phase"], daemon.chat("tiny").said()), (&json!("ready"), "HI!".into()));
        let folder = home.path(&format!("state/engines/{}", text(&job["release"])));
        assert_has(daemon.log().replace(folder.to_str().unwrap(), "ENGINE"), words);
    };
    let tensorrt = |version: &'static str, model: &'static str| {
        move |home: &Home| {
            let server = server(&model.replace("MODEL", home.path("model").to_str().unwrap()));
            let programs = [("trtllm-build", COMPILES), ("trtllm-serve", &server)];
            install(home, "tensorrt-llm", &[version], &programs, "env: {CUDA_VISIBLE_DEVICES: '0'}")
        }
    };
    // transformers reads no ranks, so that stand-in answers from the checkpoint.
    serves(
        "runtime: tensorrt-llm",
        &tensorrt("tensorrt-llm 1.2.0", "MODEL"),
        &["got ENGINE/engine --backend tensorrt"],
    );
    serves(
        "runtime: tensorrt-llm",
        &tensorrt("tensorrt-llm 1.3.0", "$1"),
        &["got ENGINE --backend pytorch", "--extra_llm_api_options"],
    );
    let exporter = "import os, sys\nos.mkdir(sys.argv[-1])\nfor name in 'model.pt', 'neuron_config.json':\n    open(f'{sys.argv[-1]}/{name}', 'w')";
    serves(
        "hardware: neuron",
        &|home| with_neuron(home, exporter),
        &["got neuron serve --model ENGINE/neuron"],
    );
}

#[test]
fn a_disk_that_is_too_small_for_the_tool_shows_in_the_plan() {
    // The export's 11 MB fit beside the spare room; the compiler's three copies do not.
    let case = Case::new("wide/llama", "target: {hardware: neuron}\nserve: false");
    let home = case.home.with_disk(80);
    with_neuron(&home, "");
    let warnings = |more: &[&str]| {
        home.run(&[&["plan", "jobs", "--json"], more].concat()).json()["jobs"][0]["warnings"].to_string()
    };
    assert!(!warnings(&[]).contains("of disk"));
    assert_has(warnings(&["--tools", "config.yaml"]), &["disk/state needs", "of disk"]);
    let ran = home
        .run(&["build", "jobs/tiny.yaml", "--out", "out", "--tools", "config.yaml"])
        .fails(1, &["of disk"]);
    assert!(!ran.err.contains("compile took"));
}

#[test]
fn a_server_that_computes_another_model_is_refused() {
    let home = Home::with_parrot(
        "target: {runtime: vllm, hardware: cpu, sequence_length: 512}\nvalidate: {tokens: 64}",
    )
    .set("ENGINERY_TOOLS_FILE", "config.yaml");
    with_vllm(&home, "0.11.0", "STAND_IN: wrong");
    home.build().fails(1, &["conversion", "the runtime computes another model than its files hold"]);
    assert_eq!(names(home.path("out")), ["report.json"]);
}

#[test]
fn a_config_s_tools_are_checked_like_a_spec() {
    let home = Home::with_parrot("");
    for (tools, words) in [
        ("vlm: {}", "unknown tool `vlm`"),
        ("vllm: {vnev: a}", "did you mean `venv`"),
        ("vllm: {command: ls}", "must be a list"),
    ] {
        home.write("config.yaml", format!("tools:\n  {tools}"));
        home.run(&["run", "--config", "config.yaml"]).fails(2, &["config.yaml:2", words]);
    }
}
