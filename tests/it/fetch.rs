//! Downloads, from a stand-in for the Hub.

use std::fs;
use std::time::Duration;

use crate::support::hub::{Fault, Hub};
use crate::support::*;

const MODEL: &str = "acme/tiny";
const TOKEN: &str = "hf_NotForAnyLog";

fn meeting(faults: impl IntoIterator<Item = Fault>) -> (Hub, Home) {
    let hub = Hub::with(&Tiny::llama());
    hub.contents().faults.extend(faults);
    let home = Home::using(&hub);
    (hub, home)
}

#[track_caller]
fn assert_fetches(home: &Home) {
    let weights = fs::read(home.fetch(MODEL).join("model.safetensors")).unwrap();
    assert!(weights == Tiny::llama().files()["model.safetensors"]);
}

#[test]
fn what_the_cache_has_is_not_fetched_again() {
    let (hub, home) = meeting([]);
    let snapshot = home.fetch(MODEL);
    let repository = home.path("hf/hub/models--acme--tiny");
    let commit = fs::read_to_string(repository.join("refs/main")).unwrap();
    assert_eq!(snapshot, repository.join("snapshots").join(commit));

    // A new commit with the same weights.
    let mut model = Tiny::llama();
    model.edit("generation_config.json", |config| config["top_k"] = 5.into());
    hub.push(MODEL, "main", model.files());
    assert_ne!(home.fetch(MODEL), snapshot);
    assert_fetches(&home);
    assert_eq!(hub.downloads().len(), 1);
}

#[test]
fn a_damaged_copy_in_the_cache_is_replaced() {
    let (_hub, home) = meeting([]);
    let path = home.fetch(MODEL).join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    assert_fetches(&home);
}

#[test]
fn only_one_set_of_weights_is_fetched() {
    let (hub, home) = meeting([]);
    let mut files = Tiny { shards: 3, ..Tiny::llama() }.files();
    let needed: Vec<String> = files.keys().cloned().collect();
    for other in ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.safetensors", "modeling.py"] {
        files.insert(other.into(), Tiny::llama().files()["model.safetensors"].clone());
    }
    hub.push(MODEL, "main", files);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home.build().ok();
    assert_eq!(hub.downloads().len(), 3);
    assert_eq!(names(home.fetch(MODEL)), needed);
}

#[test]
fn a_gated_model_says_where_to_accept_the_licence_and_the_token_stays_secret() {
    let (hub, home) = meeting([]);
    hub.contents().token = Some(TOKEN.into());
    let advice = format!("accept the licence at {}/acme/tiny", hub.url);
    home.run(&["fetch", MODEL]).fails(1, &["is gated", &advice, "HF_TOKEN"]);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home.daemon().wait("tiny").fails(1, &[&advice]);

    let home = home.set("HF_TOKEN", TOKEN).set("ENGINERY_LOG", "trace,tokenizers=off,llama.cpp=off");
    home.daemon().ready("tiny");
    let files = walkdir::WalkDir::new(home.path("")).into_iter().flatten();
    for file in files.filter(|file| file.file_type().is_file()) {
        let contents = String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned();
        assert!(!contents.contains(TOKEN), "{file:?}");
    }
}

#[test]
fn the_token_of_a_login_is_used() {
    let (hub, home) = meeting([]);
    hub.contents().token = Some(TOKEN.into());
    home.write("hf/token", format!("{TOKEN}\n"));
    assert_fetches(&home);
}

#[test]
fn a_login_that_is_renewed_reaches_a_running_daemon() {
    let hub = Hub::with(&parrot::new());
    hub.contents().token = Some(TOKEN.into());
    let home = Home::using(&hub);
    home.write("hf/token", "hf_Expired");
    home.write("jobs/tiny.yaml", format!("model: {MODEL}"));
    let daemon = home.daemon();
    daemon.wait("tiny").fails(1, &["hf auth login"]);
    home.write("hf/token", TOKEN);
    daemon.cli(&["rebuild", "tiny", "--wait"]).ok();
}

#[test]
fn what_the_hub_lacks_is_told_apart_from_a_hub_that_is_away() {
    let (_hub, home) = meeting([]);
    home.run(&["fetch", "acme/other"]).fails(1, &["no model `acme/other`"]);
    home.run(&["fetch", "acme/tiny@v9"]).fails(1, &["no revision `v9`"]);
    Home::new().run(&["fetch", MODEL]).fails(3, &["cannot be reached", "HF_HUB_OFFLINE"]);
}

#[test]
fn silence_times_out_and_the_download_resumes() {
    let (hub, home) = meeting([Fault::Stall]);
    assert_fetches(&home.set("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    let half = Tiny::llama().files()["model.safetensors"].len() / 2;
    assert_eq!(hub.downloads()[1].range, Some(format!("bytes={half}-")));
}

#[test]
fn a_stalled_download_holds_up_no_other_job_and_resumes_after_a_kill() {
    let (hub, home) = meeting([Fault::Stall]);
    let home = home.set("HF_HUB_DOWNLOAD_TIMEOUT", "600");
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let daemon = home.daemon();
    daemon.sees("tiny", |job| job["build"]["progress"].as_f64() > Some(0.0));
    parrot::new().save(home.path("model"));
    home.spec("local.yaml", "");
    daemon.ready("local");
    assert_eq!(daemon.status("tiny")["phase"], "fetching");
    drop(daemon);

    home.daemon().ready("tiny");
    assert!(hub.downloads()[1].range.is_some());
}

#[test]
fn a_flipped_byte_is_never_used() {
    let (_hub, home) = meeting([Fault::FlipByte]);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home.build().fails(1, &["model.safetensors failed its digest check"]);
    let digest = enginery_model::digest::of_bytes(&Tiny::llama().files()["model.safetensors"]);
    assert!(
        names(home.path("hf/hub/models--acme--tiny/blobs")).iter().all(|name| !name.starts_with(&digest))
    );
    assert_fetches(&home);
}

#[test]
fn a_whole_file_in_answer_to_a_range_overwrites() {
    let (hub, home) = meeting([Fault::Stall, Fault::IgnoreRange]);
    assert_fetches(&home.set("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    assert_eq!(hub.downloads().len(), 2);
}

#[test]
fn a_rate_limit_is_waited_out_with_a_short_message() {
    let quota = &[("ratelimit", r#""api";r=489;t=189"#)];
    let (hub, home) = meeting([Fault::Status(429, &[("retry-after", "2")]), Fault::Status(503, quota)]);
    let ran = home.run(&["fetch", MODEL]);
    assert_has(
        &ran.err,
        &["the Hub limits our rate (429); trying again in 2s", "Unavailable; trying again in 1s"],
    );
    assert!(ran.code == 0 && !ran.err.contains("Go away"), "{ran:?}");
    let downloads = hub.downloads();
    assert!(downloads[1].at - downloads[0].at >= Duration::from_secs(2));
}

#[test]
fn redirects_are_followed_and_the_token_goes_to_the_hub_alone() {
    let elsewhere = Hub::with(&Tiny::llama());
    let (hub, home) = meeting([Fault::Redirect("/moved".into()), Fault::Redirect(elsewhere.url.clone())]);
    assert_fetches(&home.set("HF_TOKEN", TOKEN));
    let moved = &hub.downloads()[1];
    assert!(moved.path.starts_with("/moved/") && moved.authorization == Some(format!("Bearer {TOKEN}")));
    assert_eq!(elsewhere.downloads()[0].authorization, None);
}

#[test]
fn fetch_prepares_an_offline_build_of_the_same_engine() {
    let (hub, home) = meeting([]);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let home = home.set("HF_HUB_OFFLINE", "1");
    home.build().fails(3, &["enginery fetch acme/tiny"]);
    let home = home.set("HF_HUB_OFFLINE", "0");
    home.run(&["fetch", "jobs"]).ok();
    hub.contents().requests.clear();

    let home = home.set("HF_HUB_OFFLINE", "1");
    let offline = home.build().json();
    assert_eq!(hub.contents().requests.len(), 0);
    assert_eq!(home.set("HF_HUB_OFFLINE", "0").build().json()["engine"], offline["engine"]);
}
