//! Downloads, from a stand-in for the Hub.

use std::fs;
use std::time::Duration;

use crate::support::hub::{Fault, Hub};
use crate::support::xet::XET_TOKEN;
use crate::support::*;

const MODEL: &str = "acme/tiny";
const BLOBS: &str = "hf/hub/models--acme--tiny/blobs";
const TOKEN: &str = "hf_NotForAnyLog";

/// A Hub whose next downloads of weights have these faults, and a home that uses it.
fn hub_with_faults(faults: impl IntoIterator<Item = Fault>) -> (Hub, Home) {
    let hub = Hub::with(&Tiny::llama());
    hub.contents().faults.extend(faults);
    let home = Home::using(&hub);
    (hub, home)
}

fn weights() -> Vec<u8> {
    Tiny::llama().files().remove("model.safetensors").unwrap()
}

#[track_caller]
fn assert_fetches(home: &Home) {
    let fetched_weights = fs::read(home.fetch(MODEL).join("model.safetensors")).unwrap();
    assert!(fetched_weights == weights());
}

#[track_caller]
fn assert_no_file_contains(home: &Home, secret: &str) {
    let entries = walkdir::WalkDir::new(home.path("")).into_iter().flatten();
    for file in entries.filter(|entry| entry.file_type().is_file()) {
        let contents = fs::read(file.path()).unwrap();
        assert!(!String::from_utf8_lossy(&contents).contains(secret), "{file:?}");
    }
}

#[test]
fn what_the_cache_has_is_not_fetched_again() {
    let (hub, home) = hub_with_faults([]);
    let snapshot = home.fetch(MODEL);
    let repository = home.path("hf/hub/models--acme--tiny");
    let commit = fs::read_to_string(repository.join("refs/main")).unwrap();
    assert_eq!(snapshot, repository.join("snapshots").join(commit));

    // The new commit has the same weights.
    let mut model = Tiny::llama();
    model.edit("generation_config.json", |config| config["top_k"] = 5.into());
    hub.push(MODEL, "main", model.files());
    assert_ne!(home.fetch(MODEL), snapshot);
    assert_fetches(&home);
    assert_eq!(hub.downloads().len(), 1);
}

#[test]
fn a_damaged_copy_in_the_cache_is_replaced() {
    let (_hub, home) = hub_with_faults([]);
    let path = home.fetch(MODEL).join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    assert_fetches(&home);
}

#[test]
fn only_one_set_of_weights_is_fetched() {
    let (hub, home) = hub_with_faults([]);
    let mut files = Tiny { shards: 3, ..Tiny::llama() }.files();
    let needed: Vec<String> = files.keys().cloned().collect();
    for unused_name in
        ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.safetensors", "modeling.py"]
    {
        files.insert(unused_name.into(), weights());
    }
    hub.push(MODEL, "main", files);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home.build().ok();
    assert_eq!(hub.downloads().len(), 3);
    assert_eq!(names(home.fetch(MODEL)), needed);
}

#[test]
fn a_gated_model_says_where_to_accept_the_licence_and_the_token_stays_secret() {
    let (hub, home) = hub_with_faults([]);
    hub.contents().token = Some(TOKEN.into());
    let advice = format!("accept the licence at {}/acme/tiny", hub.url);
    home.run(&["fetch", MODEL]).fails(1, &["is gated", &advice, "HF_TOKEN"]);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home.daemon().wait("tiny").fails(1, &[&advice]);

    let home = home.set("HF_TOKEN", TOKEN).set("ENGINERY_LOG", "trace,tokenizers=off,llama.cpp=off");
    home.daemon().ready("tiny");
    assert_no_file_contains(&home, TOKEN);
}

#[test]
fn the_token_of_a_login_is_used() {
    let (hub, home) = hub_with_faults([]);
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
    let (_hub, home) = hub_with_faults([]);
    home.run(&["fetch", "acme/other"]).fails(1, &["no model `acme/other`"]);
    home.run(&["fetch", "acme/tiny@v9"]).fails(1, &["no revision `v9`"]);
    Home::new().run(&["fetch", MODEL]).fails(3, &["cannot be reached", "HF_HUB_OFFLINE"]);
}

#[test]
fn silence_times_out_and_the_download_resumes() {
    let (hub, home) = hub_with_faults([Fault::Stall]);
    assert_fetches(&home.set("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    let half = weights().len() / 2;
    assert_eq!(hub.downloads()[1].range, Some(format!("bytes={half}-")));
}

#[test]
fn a_stalled_download_holds_up_no_other_job_and_resumes_after_a_kill() {
    let (hub, home) = hub_with_faults([Fault::Stall]);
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
    let (_hub, home) = hub_with_faults([Fault::FlipByte]);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home.build().fails(1, &["model.safetensors failed its digest check"]);
    let digest = enginery_model::digest::of_bytes(&weights());
    assert!(names(home.path(BLOBS)).iter().all(|name| !name.starts_with(&digest)));
    assert_fetches(&home);
}

#[test]
fn a_whole_file_in_answer_to_a_range_overwrites() {
    let (hub, home) = hub_with_faults([Fault::Stall, Fault::IgnoreRange]);
    assert_fetches(&home.set("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    assert_eq!(hub.downloads().len(), 2);
}

#[test]
fn a_rate_limit_is_waited_out_with_a_short_message() {
    let quota = &[("ratelimit", r#""api";r=489;t=189"#)];
    let (hub, home) =
        hub_with_faults([Fault::Status(429, &[("retry-after", "2")]), Fault::Status(503, quota)]);
    let ran = home.run(&["fetch", MODEL]);
    assert_has(
        &ran.err,
        &["the Hub limits our rate (429); trying again in 2s", "Unavailable; trying again in 1s"],
    );
    assert!(ran.code == 0 && !ran.err.contains("Go away"), "{ran:?}");
    let downloads = hub.downloads();
    assert!(downloads[1].received_at - downloads[0].received_at >= Duration::from_secs(2));
}

#[test]
fn redirects_are_followed_and_the_token_goes_to_the_hub_alone() {
    let elsewhere = Hub::with(&Tiny::llama());
    let (hub, home) =
        hub_with_faults([Fault::Redirect("/moved".into()), Fault::Redirect(elsewhere.url.clone())]);
    assert_fetches(&home.set("HF_TOKEN", TOKEN));
    let moved = &hub.downloads()[1];
    assert!(moved.path.starts_with("/moved/") && moved.authorization == Some(format!("Bearer {TOKEN}")));
    assert_eq!(elsewhere.downloads()[0].authorization, None);
}

#[test]
fn every_page_of_a_listing_is_asked_of_the_same_mirror() {
    let elsewhere = Hub::with(&Tiny::llama());
    let (hub, home) = hub_with_faults([]);
    hub.contents().page_link_host = Some(elsewhere.url.clone());
    assert_fetches(&home.set("HF_TOKEN", TOKEN));
    assert!(elsewhere.contents().requests.is_empty());

    let contents = hub.contents();
    let pages: Vec<_> = contents.requests.iter().filter(|request| request.path.contains("/tree/")).collect();
    assert_eq!(pages.len(), contents.files(MODEL).len() + 1);
    assert!(pages.iter().all(|page| page.authorization == Some(format!("Bearer {TOKEN}"))));
}

#[test]
fn a_listing_without_an_end_is_cut_off() {
    let (hub, home) = hub_with_faults([]);
    hub.contents().endless_route = Some("/tree/");
    home.run(&["fetch", MODEL]).fails(3, &["the Hub's reply cannot be read"]);
}

#[test]
fn fetch_prepares_an_offline_build_of_the_same_engine() {
    let (hub, home) = hub_with_faults([]);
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

#[test]
fn xet_only_weights_are_fetched_once_and_build_the_same_engine_offline() {
    let (hub, home) = hub_with_faults([]);
    let xet = hub.make_xet_only();
    hub.contents().token = Some(TOKEN.into());
    hub.contents().expires_xet_tokens = true;
    let home = home.set("HF_TOKEN", TOKEN).set("ENGINERY_LOG", "trace,tokenizers=off,llama.cpp=off");
    let first_fetch = home.run(&["fetch", MODEL]);
    assert_eq!(first_fetch.code, 0, "{first_fetch:?}");
    assert!(!first_fetch.err.contains(TOKEN) && !first_fetch.err.contains(XET_TOKEN));
    let token_requests =
        hub.contents().requests.iter().filter(|request| request.path.contains("/xet-read-token/")).count();
    assert!(token_requests > 1);
    assert!(hub.downloads().is_empty());
    assert!(xet.controls().authorizations.iter().all(|header| *header == format!("Bearer {XET_TOKEN}")));

    xet.controls().download_offsets.clear();
    let home = home.set("ENGINERY_LOG", "error");
    assert_fetches(&home);
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let online_engine = home.build().json()["engine"].clone();
    assert!(xet.controls().download_offsets.is_empty());
    assert_no_file_contains(&home, XET_TOKEN);
    assert_eq!(home.set("HF_HUB_OFFLINE", "1").build().json()["engine"], online_engine);
}

#[test]
fn a_corrupted_xet_download_is_refused_and_a_damaged_copy_is_replaced() {
    let (hub, home) = hub_with_faults([]);
    let xet = hub.make_xet_only();
    let mut corrupted = weights();
    *corrupted.last_mut().unwrap() ^= 1;
    let right_hash = xet.store(&weights());
    let corrupted_hash = xet.store(&corrupted);
    xet.controls().substitutes.insert(right_hash.clone(), corrupted_hash);
    home.run(&["fetch", MODEL]).fails(1, &["model.safetensors failed its digest check"]);
    assert!(names(home.path(BLOBS)).iter().all(|name| !name.contains(&right_hash)));

    xet.controls().substitutes.clear();
    assert_fetches(&home);
    home.write(&format!("{BLOBS}/xet-{right_hash}"), corrupted);
    assert_fetches(&home);
}

#[test]
fn a_xet_download_resumes() {
    let (hub, home) = hub_with_faults([]);
    let xet = hub.make_xet_only();
    let hash = xet.store(&weights());
    let half = weights().len() / 2;
    home.write(&format!("{BLOBS}/xet-{hash}.incomplete"), &weights()[..half]);
    assert_fetches(&home);
    assert_eq!(xet.controls().download_offsets.iter().min(), Some(&(half as u64)));
    assert!(hub.downloads().is_empty());
}

#[test]
fn a_silent_xet_server_times_out_and_plain_http_takes_over() {
    let (hub, home) = hub_with_faults([]);
    hub.make_xet_only().controls().stalls_downloads = true;
    assert_fetches(&home.set("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    assert_eq!(hub.downloads().len(), 1);
}

#[test]
fn a_mirror_without_xet_serves_xet_only_weights_over_http_and_they_are_verified() {
    let (hub, home) = hub_with_faults([Fault::FlipByte]);
    hub.make_xet_only();
    hub.contents().withholds_xet_tokens = true;
    home.run(&["fetch", MODEL]).fails(1, &["over plain HTTP", "failed its digest check"]);
    assert_fetches(&home);
}

#[test]
fn xet_only_weights_that_another_client_has_cached_are_used() {
    let (hub, home) = hub_with_faults([]);
    // This leaves the weights in a blob that is not named by their Xet hash.
    home.fetch(MODEL);
    let xet = hub.make_xet_only();
    assert_fetches(&home);
    assert_eq!((hub.downloads().len(), xet.controls().download_offsets.len()), (1, 0));

    home.write("jobs/tiny.yaml", "model: acme/tiny");
    let online_engine = home.build().json()["engine"].clone();
    assert_eq!(home.set("HF_HUB_OFFLINE", "1").build().json()["engine"], online_engine);
}
