//! Releases from before an upgrade that the job's own builds do not gate again, or that today's plan refuses.

use std::fs;

use enginery_model::digest;

use super::models::*;
use crate::support::*;

/// Makes every build one of an earlier version, which awaits the migration.
const UPGRADE: &str =
    "UPDATE builds SET goal = 'earlier', content = NULL, report = json_set(report, '$.runtime', 'earlier')";
/// 0.1.0 kept no build's spec.
const FORGET_SPECS: &str = "UPDATE builds SET inputs = NULL, definition = NULL, pins = NULL";

/// `b/` with this key in its config.
fn save_variant(home: &Home, folder: &str, key: &str, value: Value) {
    let mut model = adaptable("JO!");
    model.config[key] = value;
    model.save(home.path(folder));
}

/// Puts other bytes into an engine as if they had been compiled so, and returns their digest.
fn replace_file(home: &Home, engine: &str, name: &str, bytes: &[u8]) -> String {
    let path = format!("state/engines/{engine}/manifest.json");
    let mut manifest = read_json(home.path(&path));
    manifest["files"][name] = digest::of_bytes(bytes).into();
    home.write(&path, manifest.to_string());
    home.write(&format!("state/engines/{engine}/{name}"), bytes);
    digest::of_bytes(bytes)
}

/// What a compiler makes of `odd/` that does not read its epsilon: the engine of `b/`.
struct Misread {
    gguf: Vec<u8>,
    contents: Value,
}

impl Misread {
    fn new() -> Self {
        let home = home();
        let engine = release(&home, &home.daemon(), "chat", spec("b", ""));
        let folder = home.path(&format!("state/engines/{engine}"));
        let contents = read_json(folder.join("manifest.json"))["contents"].take();
        Self { gguf: fs::read(folder.join("model.gguf")).unwrap(), contents }
    }

    fn home() -> Home {
        let home = home();
        save_variant(&home, "odd", "rms_norm_eps", json!(2e-5));
        home
    }

    /// Plants the fault so that the engine's own files do not give it away.
    fn plant(&self, home: &Home, engine: &str) {
        self.plant_beside_true_config(home, engine);
        replace_file(home, engine, "config.json", &fs::read(home.path("b/config.json")).unwrap());
    }

    fn plant_beside_true_config(&self, home: &Home, engine: &str) {
        let sha256 = replace_file(home, engine, "model.gguf", &self.gguf);
        let path = format!("state/engines/{engine}/manifest.json");
        let mut manifest = read_json(home.path(&path));
        manifest["contents"] = self.contents.clone();
        home.write(&path, manifest.to_string());
        let sql = format!(
            "UPDATE builds SET report = json_set(report, '$.engine_sha256', '{sha256}') WHERE engine = '{engine}'"
        );
        home.sql(sql.leak());
        // An earlier version's proofs have other names.
        fs::remove_dir_all(home.path("state/cache/reports")).unwrap();
    }
}

fn assert_falls_back(daemon: &Daemon, to: &str, cause: &str) {
    let job =
        daemon.sees("chat", |job| job["release"] == to && job["phase"] == "failed" && job["serving"] == true);
    assert_has(&job["error"], &["fell back", "is a wrong model", cause]);
    assert_eq!(daemon.chat("chat").said(), "HI!");
}

fn assert_is_unproven(daemon: &Daemon, cause: &str) {
    daemon.sees("chat", |job| job["unproven"].as_str().is_some_and(|why| why.contains(cause)));
    assert_has(daemon.cli(&["status", "chat"]).out, &["unproven", "could not be proven again"]);
}

#[test]
fn a_wrong_release_ends_if_a_rollback_holds_it_or_goes_to_it() {
    let misread = Misread::new();
    for is_held in [true, false] {
        let home = Misread::home();
        let daemon = home.daemon();
        let [sound, wrong, _] =
            ["a", "odd", "c"].map(|model| release(&home, &daemon, "chat", spec(model, "")));
        if is_held {
            daemon.cli(&["rollback", "chat"]).ok();
        }
        drop(daemon);
        misread.plant(&home, &wrong);
        home.sql(UPGRADE);
        if is_held {
            home.sql(FORGET_SPECS);
        }
        let engines = names(home.path("state/engines"));

        let daemon = home.daemon();
        if !is_held {
            daemon.ready("chat");
            daemon.cli(&["rollback", "chat"]).ok();
        }
        assert_falls_back(&daemon, &sound, "layer_norm_rms_epsilon");
        daemon.cli(&["rollback", "chat", &wrong]).fails(1, &["is a wrong model"]);
        daemon.sees("chat", |job| job["unproven"].is_null());
        assert_eq!(names(home.path("state/engines")), engines);
    }
}

#[test]
fn a_held_release_serves_on_without_its_sources_and_its_status_says_so() {
    let home = home();
    let daemon = home.daemon();
    release(&home, &daemon, "chat", spec("a", ""));
    release(&home, &daemon, "chat", spec("b", "quantization: float16"));
    daemon.cli(&["rollback", "chat"]).ok();
    drop(daemon);
    home.sql(UPGRADE);
    home.sql(FORGET_SPECS);
    fs::rename(home.path("a"), home.path("away")).unwrap();

    let daemon = home.daemon();
    assert_is_unproven(&daemon, "`model.path`");
    assert_eq!(daemon.chat("chat").said(), "HI!");
    // The gate would refuse the engine against these weights, which proves nothing.
    adaptable("PQ!").save(home.path("a"));
    daemon.cli(&["rebuild", "chat"]).ok();
    assert_is_unproven(&daemon, "have changed since");
    assert_eq!(daemon.chat("chat").said(), "HI!");

    adaptable("HI!").save(home.path("a"));
    daemon.cli(&["rebuild", "chat"]).ok();
    daemon.sees("chat", |job| job["unproven"].is_null());
    drop(daemon);
    fs::remove_dir_all(home.path("a")).unwrap();
    let daemon = home.daemon();
    assert_eq!(
        (daemon.status("chat")["unproven"].take(), daemon.chat("chat").said()),
        (Value::Null, "HI!".into())
    );
}

#[test]
fn a_config_that_the_plan_refuses_ends_a_release_only_if_its_engine_was_compiled_from_it() {
    let home = home();
    let daemon = home.daemon();
    let [sound, last] = ["a", "b"].map(|model| release(&home, &daemon, "chat", spec(model, "")));
    drop(daemon);
    save_variant(&home, "b", "is_causal", json!(false));
    home.sql(UPGRADE);
    let daemon = home.daemon();
    daemon.wait("chat").fails(1, &["`is_causal`"]);
    assert_is_unproven(&daemon, "`is_causal`");
    assert_eq!(daemon.chat("chat").said(), "JO!");
    drop(daemon);

    replace_file(&home, &last, "config.json", &fs::read(home.path("b/config.json")).unwrap());
    home.sql("UPDATE builds SET content = NULL");
    let daemon = home.daemon();
    assert_falls_back(&daemon, &sound, "`is_causal`");
    commit(&home, &[("chat", spec(&format!("state/engines/{last}"), ""))]);
    daemon.wait("chat").fails(1, &["`is_causal`"]);
    assert_eq!(daemon.chat("chat").said(), "HI!");
}

#[test]
fn an_engine_from_a_misread_config_is_compiled_afresh() {
    let home = Misread::home();
    let wrong = release(&home, &home.daemon(), "chat", spec("odd", ""));
    Misread::new().plant(&home, &wrong);
    home.sql(UPGRADE);

    let daemon = home.daemon();
    let afresh = daemon.ready("chat")["release"].take();
    assert_ne!(afresh, wrong);
    assert_eq!(check(&daemon.get("/api/v1/jobs/chat/report").ok(), "settings")["passed"], true);
    daemon.cli(&["rollback", "chat"]).fails(1, &["no earlier engine"]);
    fs::remove_dir_all(home.path(&format!("state/engines/{wrong}"))).unwrap();
    daemon.cli(&["rebuild", "chat", "--wait"]).ok();
    assert_eq!((daemon.ready("chat")["release"].take(), daemon.chat("chat").said()), (afresh, "JO!".into()));
}

#[test]
fn a_misread_release_ends_even_if_its_replacement_is_never_released() {
    let home = Misread::home();
    let daemon = home.daemon();
    let [sound, wrong] = ["a", "odd"].map(|model| release(&home, &daemon, "chat", spec(model, "")));
    drop(daemon);
    Misread::new().plant(&home, &wrong);
    home.sql(UPGRADE);
    // No machine is this fast, so the gate refuses the replacement.
    commit(&home, &[("chat", "model: ../odd\nvalidate: {tokens: 32, min_tokens_per_second: 1e12}".into())]);

    let daemon = home.daemon();
    assert_falls_back(&daemon, &sound, "misread `config.json`");
    daemon.cli(&["rollback", "chat", &wrong]).fails(1, &["is a wrong model"]);
}

#[test]
fn an_engine_that_contradicts_its_own_config_is_served_in_no_way() {
    let home = Misread::home();
    let daemon = home.daemon();
    let [sound, wrong, _] = ["a", "odd", "c"].map(|model| release(&home, &daemon, "chat", spec(model, "")));
    daemon.cli(&["rollback", "chat"]).ok();
    drop(daemon);
    Misread::new().plant_beside_true_config(&home, &wrong);
    home.sql(UPGRADE);
    // Without its sources the release could not be gated again.
    fs::remove_dir_all(home.path("odd")).unwrap();
    assert_falls_back(&home.daemon(), &sound, "misread `config.json`");

    let folder = format!("state/engines/{wrong}");
    home.run(&["serve", &folder, "--listen", "127.0.0.1:0"]).fails(1, &["misread `config.json`"]);
    // The planted bytes are not those of the report.
    fs::remove_file(home.path(&format!("{folder}/report.json"))).unwrap();
    commit(&home, &[("copy", format!("model: ../{folder}"))]);
    home.run(&["plan", "jobs"]).fails(1, &["misread `config.json`", "build it again"]);
}
