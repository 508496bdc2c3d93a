//! Tests `publish`, and published engines as models, against a stand-in, since no test may write to the real Hub.

use crate::support::hub::Hub;
use crate::support::uploads::WRITER;
use crate::support::xet::XET_TOKEN;
use crate::support::*;

/// A Hub that has the parrot as `acme/tiny`, with a licence.
fn licensed_hub() -> Hub {
    let mut model = parrot::new();
    model.companions.insert("README.md".into(), "---\nlicense: apache-2.0\n---\n".into());
    model.companions.insert("LICENSE".into(), "Keep this.".into());
    Hub::with(&model)
}

/// A home that may write to the Hub, with a job that has these further keys.
fn publisher(hub: &Hub, spec: &str) -> Home {
    let home = Home::using(hub).set("HF_TOKEN", WRITER);
    home.write("jobs/tiny.yaml", format!("model: acme/tiny\nvalidate: {{tokens: 64}}\n{spec}"));
    home
}

fn uploaded_parts(hub: &Hub) -> usize {
    hub.contents().requests.iter().filter(|request| request.path.starts_with("/parts/")).count()
}

#[test]
fn an_engine_goes_up_in_parts_that_resume_and_serves_elsewhere_without_a_compile() {
    let hub = licensed_hub();
    let home = publisher(&hub, "publish: {hub: me/parrot}");
    hub.contents().uploads.parts_left = Some(2);
    home.build().fails(3, &["502"]);
    let parts_before = uploaded_parts(&hub);
    hub.contents().uploads.parts_left = None;
    let report = home.build().json();
    assert_eq!(
        uploaded_parts(&hub) - parts_before,
        report["bytes"].as_u64().unwrap().div_ceil(100_000) as usize - 2
    );
    assert_eq!(hub.contents().uploads.private, ["me/parrot"]);
    let files = hub.contents().files("me/parrot");
    let words = [
        "license: \"apache-2.0\"",
        "base_model: \"acme/tiny\"",
        text(&report["commit"]),
        "\"tokens\": 64",
        "passed the gate",
    ];
    assert_has(String::from_utf8_lossy(&files["README.md"]), &words);
    assert_eq!(files["LICENSE"], b"Keep this.");
    assert_eq!(home.build().json()["published"], report["published"]);
    home.assert_keeps_secret(&[WRITER]);

    let consumer = Home::using(&hub);
    consumer.write("jobs/tiny.yaml", "model: me/parrot\nquantization: int4");
    consumer.run(&["plan", "jobs"]).fails(1, &["was built with q8_0"]);
    consumer.write("jobs/tiny.yaml", "model: {hub: me/parrot, follow: 1s}");
    let daemon = consumer.daemon();
    let job = daemon.ready("tiny");
    assert_eq!((&job["release"], &job["revision"]), (&report["engine"], &report["published"]["commit"]));
    assert!(daemon.chat("tiny").said() == "HI!" && !daemon.steps("tiny").contains(&"compile".into()));

    let newer = publisher(&hub, "publish: {hub: me/parrot}\nquantization: float16").build().json();
    daemon.sees("tiny", |job| job["release"] == newer["engine"]);
    drop(daemon);
    let offline = consumer.set("HF_HUB_OFFLINE", "1");
    assert_eq!(offline.build().json()["engine"], newer["engine"]);

    let mut files = hub.contents().files("me/parrot");
    *files.get_mut("model.gguf").unwrap().last_mut().unwrap() ^= 1;
    hub.push("me/parrot", "main", files);
    let third = Home::using(&hub);
    third.write("jobs/tiny.yaml", "model: me/parrot");
    third.build().fails(1, &["the engine in me/parrot is damaged", "model.gguf"]);
}

#[test]
fn an_export_is_published_into_a_folder_and_replaces_the_one_before() {
    let hub = licensed_hub();
    publisher(&hub, "publish: {hub: me/all, path: npu}\ntarget: {hardware: ascend}").build().ok();
    assert!(hub.contents().files("me/all").contains_key("npu/iter_0000001/mp_rank_00/model_optim_rng.pt"));
    let consumer = Home::using(&hub);
    let model = "model: {hub: me/all, file: npu/manifest.json}";
    let refused =
        [("", "is for mindspeed"), ("target: {hardware: ascend, batch_size: 1}", "was built with 4")];
    for (spec, words) in refused {
        consumer.write("jobs/tiny.yaml", format!("{model}\n{spec}"));
        consumer.run(&["plan", "jobs"]).fails(1, &[words]);
    }
    consumer.write("jobs/tiny.yaml", format!("{model}\ntarget: {{hardware: ascend}}"));
    assert_eq!(check(&consumer.build().json(), "kl")["ran"], "elsewhere");
    assert!(consumer.path("out/iter_0000001/mp_rank_00/model_optim_rng.pt").exists());

    let mut files = hub.contents().files("me/all");
    files.extend(["npu/LICENSE", "npu/build.sh"].map(|name| (name.into(), "Mine.".into())));
    hub.push("me/all", "main", files);
    publisher(&hub, "publish: {hub: me/all, path: npu}\ntarget: {runtime: tensorrt-llm}")
        .build()
        .fails(1, &["npu/build.sh"]);
    publisher(&hub, "publish: {hub: me/all, path: npu, private: false}")
        .build()
        .fails(1, &["me/all is private"]);
    publisher(&hub, "publish: {hub: me/all, path: npu}\ntarget: {runtime: vllm}").build().ok();
    assert!(!hub.contents().files("me/all").keys().any(|name| name.contains("iter_")));
    assert_eq!(hub.contents().files("me/all")["npu/LICENSE"], b"Mine.");
}

#[test]
fn nothing_is_uploaded_that_failed_or_would_be_public_or_replace_other_files() {
    let hub = licensed_hub();
    let refused = [
        ("publish: {hub: acme/tiny}", "which is public"),
        ("publish: {hub: acme/tiny, private: false}", "that Enginery did not put there"),
        ("publish: {hub: me/a, path: ../b}", "`publish.path` cannot be"),
    ];
    for (spec, words) in refused {
        publisher(&hub, spec).build().fails(1, &[words]);
    }
    publisher(&hub, "publish: {hub: me/a}")
        .set("HF_TOKEN", "hf_reader")
        .build()
        .fails(1, &["refuses to write"]);
    let home = publisher(&hub, "publish: {hub: me/a}").set("HF_TOKEN", "");
    let downloads = hub.downloads().len();
    home.build().fails(1, &["needs a token"]);
    assert_eq!(hub.downloads().len(), downloads);
    let home = publisher(&hub, "");
    home.write("jobs/tiny.yaml", "model: acme/tiny\npublish: {hub: me/a}\nvalidate: {tokens: 64, prompts: [{chat: Hi, contains: Bye}]}");
    home.build().fails(1, &["prompt"]);
    assert!(uploaded_parts(&hub) == 0 && hub.contents().uploads.private.is_empty());
}

#[test]
fn the_licence_is_published_with_an_engine_that_was_built_elsewhere() {
    let hub = licensed_hub();
    let local = Home::with_parrot("");
    local.write("model/LICENSE", "Keep this.");
    local.write("model/README.md", "---\r\nlicense: apache-2.0\r\n---\r\n");
    local.build().ok();
    std::fs::remove_dir_all(local.path("model")).unwrap();
    let from_hub = publisher(&hub, "");
    from_hub.build().ok();
    // Its report is as version 0.1.0 wrote them.
    let older = publisher(&hub, "");
    let mut report = older.build().json();
    report.as_object_mut().unwrap().remove("license").unwrap();
    older.write("out/report.json", report.to_string());

    for (repo, builder) in [("me/local", local), ("me/hub", from_hub), ("me/older", older)] {
        let home = publisher(&hub, "");
        let folder = builder.path("out");
        home.write("jobs/tiny.yaml", format!("model: {}\npublish: {{hub: {repo}}}", folder.display()));
        home.build().ok();
        let files = hub.contents().files(repo);
        assert_eq!(files["LICENSE"], b"Keep this.", "{repo}");
        assert_has(String::from_utf8_lossy(&files["README.md"]), &["license: \"apache-2.0\""]);
    }
}

#[test]
fn an_engine_goes_to_a_xet_only_repository_resumes_and_is_taken_from_there() {
    let hub = licensed_hub();
    let xet = hub.make_xet_only();
    let home = publisher(&hub, "publish: {hub: me/parrot}");
    xet.controls().uploaded_xorbs = 0;
    xet.controls().refuses_shards = true;
    home.build().fails(3, &["the transfer over Xet failed"]);
    assert_eq!(xet.controls().uploaded_xorbs, 1);
    assert!(!hub.contents().files("me/parrot").contains_key("model.gguf"));
    home.assert_keeps_secret(&[WRITER, XET_TOKEN]);

    xet.controls().refuses_shards = false;
    let report = home.build().json();
    assert_eq!((xet.controls().uploaded_xorbs, uploaded_parts(&hub)), (1, 0));
    assert!(xet.controls().authorizations.iter().all(|header| *header == format!("Bearer {XET_TOKEN}")));
    let published_weights = hub.contents().files("me/parrot").remove("model.gguf").unwrap();
    assert!(published_weights == std::fs::read(home.path("out/model.gguf")).unwrap());

    hub.contents().requests.clear();
    let consumer = Home::using(&hub);
    consumer.write("jobs/tiny.yaml", "model: me/parrot");
    assert_eq!(consumer.build().json()["engine"], report["engine"]);
    assert!(hub.downloads().is_empty());
}

#[test]
fn lfs_files_go_over_xet_where_the_hub_offers_it_and_through_lfs_where_xet_fails() {
    let hub = licensed_hub();
    let xet = hub.offer_xet();
    let assert_publishes = |repo: &str| {
        let home = publisher(&hub, &format!("publish: {{hub: {repo}}}"));
        home.build().ok();
        home.assert_keeps_secret(&[WRITER, XET_TOKEN]);
        assert!(
            hub.contents().files(repo)["model.gguf"] == std::fs::read(home.path("out/model.gguf")).unwrap()
        );
    };
    assert_publishes("me/xet");
    assert_eq!((xet.controls().uploaded_xorbs, uploaded_parts(&hub)), (1, 0));
    assert!(xet.controls().authorizations.iter().all(|header| *header == format!("Bearer {XET_TOKEN}")));

    hub.contents().withholds_xet_tokens = true;
    assert_publishes("me/lfs");
    assert!(uploaded_parts(&hub) > 0);
}

#[test]
fn an_upload_of_lfs_files_over_xet_resumes_and_renews_its_token() {
    let hub = licensed_hub();
    let xet = hub.offer_xet();
    let home = publisher(&hub, "publish: {hub: me/parrot}").set("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms");
    // The outage also stops Git LFS, which would otherwise take over.
    xet.controls().refuses_shards = true;
    hub.contents().uploads.parts_left = Some(0);
    home.build().fails(3, &["the transfer over Xet failed"]);
    assert_eq!(xet.controls().uploaded_xorbs, 1);

    xet.controls().refuses_shards = false;
    hub.contents().expires_xet_tokens = true;
    hub.contents().requests.clear();
    home.build().ok();
    assert_eq!(xet.controls().uploaded_xorbs, 1);
    assert_eq!(uploaded_parts(&hub), 0);
    let published_weights = hub.contents().files("me/parrot").remove("model.gguf").unwrap();
    assert!(published_weights == std::fs::read(home.path("out/model.gguf")).unwrap());
}

#[test]
fn an_upload_sends_no_telemetry_unless_the_user_asks_for_it() {
    let hub = licensed_hub();
    let xet = hub.offer_xet();
    publisher(&hub, "publish: {hub: me/quiet}").build().ok();
    assert_eq!(xet.controls().uploaded_xorbs, 1);
    assert_eq!(xet.controls().telemetry_reports, 0);

    publisher(&hub, "publish: {hub: me/reported}").set("HF_HUB_DISABLE_TELEMETRY", "0").build().ok();
    assert!(xet.controls().telemetry_reports > 0);
}

#[test]
fn an_endless_reply_to_a_write_is_cut_off() {
    let hub = licensed_hub();
    hub.offer_xet();
    let home = publisher(&hub, "publish: {hub: me/parrot}");
    for route in ["/repos/create", "/commit/"] {
        hub.contents().endless_route = Some(route);
        home.build().fails(1, &["the Hub's reply to a write cannot be read"]);
    }
}
