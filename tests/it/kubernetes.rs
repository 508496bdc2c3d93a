//! The daemon with Kubernetes as its executor, under the shipped RBAC.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::support::hub::{Fault, Hub};
use crate::support::*;

const IMAGE: &str = "image: enginery:1";
const ALL: &str = "jobs,deployments,replicasets,leaderworkersets,services,pods";

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// Once its build is stuck in a download, where it is then stopped.
fn stopped(cluster: &Cluster, daemon: &Daemon, job: &str) -> Value {
    daemon.sees(job, |job| job["phase"] == "fetching");
    let pod = cluster.running(job, "build", 1).remove(0);
    signal(Cluster::process_of(&pod), Signal::STOP);
    pod
}

fn changes(cluster: &Cluster) -> usize {
    let is_of_a_job =
        |asked: &&String| ["jobs", "deployments", "services"].iter().any(|kind| asked.ends_with(kind));
    cluster.requests().iter().filter(is_of_a_job).filter(|asked| asked.starts_with(['p', 'd'])).count()
}

#[test]
fn a_build_s_pod_gets_the_hub_s_token_as_it_is_now() {
    let (cluster, hub) = (Cluster::start(), Hub::with(&parrot::new()));
    hub.contents().token = Some("hf_new".into());
    let home = cluster.admit(Home::using(&hub));
    home.write("hf/token", "hf_old");
    Cluster::configure(&home, IMAGE, "");
    let daemon = Cluster::daemon(&home);
    home.write("hf/token", "hf_new");
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "HI!");
}

#[test]
fn two_builds_outlast_a_killed_pod_and_a_killed_daemon_and_both_models_answer() {
    let (cluster, hub) = (Cluster::start(), Hub::with(&parrot::new()));
    hub.push("acme/other", "main", parrot::saying("JO~").files());
    hub.contents().token = Some("hf_sesame".into());
    hub.contents().faults.extend([Fault::Stall, Fault::Stall]);
    let home =
        cluster.admit(Home::using(&hub)).set("HF_TOKEN", "hf_sesame").set("HF_HUB_DOWNLOAD_TIMEOUT", "20");
    home.write("jobs/tiny.yaml", "model: acme/tiny");
    home.write("jobs/other.yaml", "model: acme/other");
    Cluster::configure(&home, IMAGE, "");
    let daemon = Cluster::daemon(&home);
    let [killed, spared] = ["tiny", "other"].map(|job| stopped(&cluster, &daemon, job));

    signal(Cluster::process_of(&killed), Signal::KILL);
    until(|| daemon.log(), |log| log.contains(&format!("the pod {} ended with status 137", name(&killed))));
    drop(daemon);
    let daemon = Cluster::daemon(&home);
    daemon.sees("other", |job| job["phase"] == "fetching");
    assert_eq!(name(&cluster.running("other", "build", 1)[0]), name(&spared));
    signal(Cluster::process_of(&spared), Signal::CONT);
    let jobs = ["tiny", "other"].map(|job| daemon.ready(job));
    assert_eq!(["tiny", "other"].map(|job| daemon.chat(job).said()), ["HI!", "JO~"]);
    let log = daemon.cli(&["logs", "other"]).ok();
    assert_has(&log, &["is taken up", "compile took", "store took", "passed the gate"]);
    assert_eq!(log.matches("runs it on enginery:1").count(), 1);
    assert_has(daemon.cli(&["report", "other"]).ok(), &["passed", "enginery:1"]);
    assert_eq!(names(home.path(&format!("state/engines/{}", text(&jobs[0]["release"])))), ["manifest.json"]);
    until(|| daemon.get("/metrics").body.to_string(), |all| all.contains("tokens_total{model=\\\"other\\\""));

    // Its pods outlive it, and it takes them up without a word.
    let before = changes(&cluster);
    drop(daemon);
    let daemon = Cluster::daemon(&home);
    assert_eq!(
        (daemon.chat("other").said(), &daemon.ready("tiny")["pods"]),
        ("JO~".into(), &jobs[0]["pods"])
    );
    assert_eq!(changes(&cluster), before);

    let everything = json!(cluster.get(&format!("{ALL},configmaps"))).to_string();
    assert!(!everything.contains("hf_sesame") && !everything.contains("s3-secret"));
    home.assert_keeps_secret(&["hf_sesame", "s3-secret"]);
    assert!(
        cluster.get("secrets --field-selector metadata.name=enginery-replicas")[0]["data"]["HF_TOKEN"]
            .is_null()
    );
    let [service, deployment] = ["services", "deployments"]
        .map(|kind| cluster.get(&format!("{kind} -l enginery/job=tiny")).remove(0));
    for meta in [&service["metadata"], &deployment["metadata"]] {
        assert_eq!(
            [&meta["ownerReferences"][0]["name"], &meta["managedFields"][0]["operation"]],
            ["enginery-owner", "Apply"]
        );
    }
    let labels = service["spec"]["selector"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| format!("{key}={}", text(value)));
    let selected = cluster.get(&format!("pods -l {}", labels.collect::<Vec<_>>().join(",")));
    assert_eq!(json!(selected.iter().map(name).collect::<Vec<_>>()), jobs[0]["pods"]);

    // With our labels, and yet not ours.
    let stranger = json!({
        "apiVersion": "v1", "kind": "Service", "spec": { "ports": [{ "port": 1 }] },
        "metadata": { "name": "stranger", "labels": service["metadata"]["labels"] },
    });
    cluster.kubectl("create -f -", &stranger.to_string()).ok();
    std::fs::remove_file(home.path("jobs/tiny.yaml")).unwrap();
    let left = until(|| cluster.get(&format!("{ALL} -l enginery/job=tiny")), |left| left.len() == 1);
    assert_eq!((name(&left[0]), daemon.chat("other").said()), ("stranger", "JO~".into()));

    // The Role has nothing to spare.
    let rules = cluster.get("roles").remove(0)["rules"].take();
    let granted = list(&rules).iter().flat_map(|rule| {
        list(&rule["verbs"]).iter().map(|verb| format!("{} {}", text(verb), text(&rule["resources"][0])))
    });
    let is_plain = |asked: &String| !asked.starts_with("create") && !asked.ends_with("leaderworkersets");
    let [granted, asked] = [granted.collect(), cluster.requests()]
        .map(|all| all.into_iter().filter(is_plain).collect::<BTreeSet<_>>());
    assert_eq!(granted, asked);

    home.run(&["run", "--config", "cluster.yaml", "--state", "second", "--listen", "127.0.0.1:0"])
        .fails(1, &["belongs to a daemon with another state folder"]);
    drop(daemon);
    cluster.kubectl("delete configmap enginery-owner", "").ok();
    until(|| cluster.get(&format!("{ALL},secrets")), |left| left.len() == 1);
}

#[test]
fn traffic_moves_only_to_pods_that_are_ready_and_an_edit_costs_what_it_must() {
    let cluster = Cluster::start();
    let spec = "parallelism: {data: 2}\nserve: {defaults: {stop: ['$(AWS_ACCESS_KEY_ID)']}}";
    let home = cluster.admit(Home::with_parrot(spec));
    Cluster::configure(&home, IMAGE, "");
    let daemon = Cluster::daemon(&home);
    let first = daemon.ready("tiny");
    assert_eq!(list(&first["pods"]).len(), 2);
    let load = Load::on(&daemon, &["tiny", "tiny"]);

    let pod = cluster.running("tiny", "replica", 2).remove(0);
    let told = std::fs::read(format!("/proc/{}/environ", Cluster::process_of(&pod))).unwrap();
    assert_has(String::from_utf8_lossy(&told), &["(AWS_ACCESS_KEY_ID)"]);
    let (direct, key) = (
        Web::new(&format!("http://{}:8642", text(&pod["status"]["podIP"]))),
        std::fs::read_to_string(home.path("state/replicas.key")).unwrap(),
    );
    direct.chat("tiny").refused(401, &["key"]);
    assert_eq!(direct.with_key(&key).with("x-enginery-group", "another").chat("tiny").status, 421);
    signal(Cluster::process_of(&pod), Signal::KILL);
    daemon.sees("tiny", |job| list(&job["pods"]).len() == 1);
    daemon.sees("tiny", |job| job["pods"] == first["pods"]);

    home.spec("tiny.yaml", &format!("{spec}\nvalidate: {{prompts: [{{chat: Hi, contains: JO}}]}}"));
    daemon.wait("tiny").fails(1, &["the gate refused the engine: prompt"]);
    assert!(
        !daemon.steps("tiny").contains(&"compile".into()) && daemon.status("tiny")["pods"] == first["pods"]
    );
    parrot::saying("JO~").save(home.path("model"));
    assert_ne!(daemon.ready("tiny")["release"], first["release"]);
    load.goes_on();
    assert_eq!(daemon.cli(&["rollback", "tiny", "--json"]).json()["release"], first["release"]);
    assert_eq!(load.end(), [["HI!", "JO~", "HI!"]; 2]);
    until(|| cluster.get("deployments,jobs"), |all| all.len() == 1);

    // A rename starts no pod, also after a restart.
    let pods = daemon.status("tiny")["pods"].take();
    let rename = |from: &str, to: &str| {
        std::fs::rename(home.path(&format!("jobs/{from}.yaml")), home.path(&format!("jobs/{to}.yaml")))
            .unwrap();
    };
    rename("tiny", "renamed");
    daemon.wait("renamed").fails(1, &["a rollback"]);
    drop(daemon);
    let daemon = Cluster::daemon(&home);
    assert_eq!((daemon.chat("renamed").said(), &daemon.status("renamed")["pods"]), ("HI!".into(), &pods));
    rename("renamed", "tiny");

    // The release is the baseline of the next gate, and comes from the store.
    home.write("jobs/cases.jsonl", r#"{"chat": "Hi", "expected": "HI!"}"#);
    home.spec("tiny.yaml", "quantization: float16\nvalidate: {eval: {file: cases.jsonl}}");
    daemon.wait("tiny").fails(1, &["eval: the share of right replies"]);

    // Whatever is changed or deleted behind its back comes again.
    cluster.kubectl("set image deployments --all enginery=missing", "").ok();
    until(|| json!(cluster.get("deployments")).to_string(), |all| !all.contains(r#""image":"missing""#));
    cluster.kubectl("set env deployments --all BY_HAND=1", "").ok();
    until(|| json!(cluster.get("deployments")).to_string(), |all| !all.contains("BY_HAND"));
    cluster.kubectl("delete deployments --all", "").ok();
    daemon.sees("tiny", |job| list(&job["pods"]).iter().any(|pod| !list(&first["pods"]).contains(pod)));
    assert_eq!(daemon.chat("tiny").said(), "HI!");
}

#[test]
fn another_image_is_gated_before_it_serves_and_an_idle_job_has_no_pod() {
    let (cluster, case) = (Cluster::start(), Case::new("adapters/lora", ""));
    let spec = "model: {lora: []}\nserve: {adapters: {tuned: {path: ../adapter}}";
    case.untuned_spec(&format!("{spec}}}"));
    let home = cluster.admit(case.home);
    let replies = |daemon: &Daemon| {
        ["tiny", "tiny:tuned"].map(|model| {
            daemon
                .post("/v1/completions", json!({ "model": model, "prompt": [5, 6], "temperature": 0 }))
                .said()
        })
    };
    let local = home.daemon();
    local.ready("tiny");
    let expected = replies(&local);
    assert_ne!(expected[0], expected[1]);
    drop(local);

    for image in ["enginery:1", "enginery:2"] {
        Cluster::configure(&home, &format!("image: '{image}'"), "");
        let daemon = Cluster::daemon(&home);
        daemon.ready("tiny");
        assert_eq!(
            (&daemon.get("/api/v1/jobs/tiny/report").ok()["pod"]["image"], replies(&daemon)),
            (&json!(image), expected.clone())
        );
        assert_eq!(cluster.running("tiny", "replica", 1)[0]["spec"]["containers"][0]["image"], image);
    }
    let daemon = Cluster::daemon(&home);
    assert!(!daemon.steps("tiny").contains(&"compile".into()));
    // As with a garbage collector that lags, the pod outlives its Deployment.
    let old = cluster.running("tiny", "replica", 1).remove(0);
    let set = text(&old["metadata"]["ownerReferences"][0]["name"]);
    let finalizer = json!({ "metadata": { "finalizers": ["example.com/slow"] } });
    cluster.kubectl(&format!("patch replicaset {set} --type merge --patch {finalizer}"), "").ok();
    home.write("jobs/tiny.yaml", format!("extends: ../_short.yaml\n{spec}, idle_unload: 2s}}"));
    until(|| cluster.get("deployments"), Vec::is_empty);
    assert_eq!(replies(&daemon), expected);
    assert!(!list(&daemon.status("tiny")["pods"]).contains(&json!(name(&old))));
    drop(daemon);

    let local = home.daemon();
    assert!(local.ready("tiny")["pods"] == json!([]) && replies(&local) == expected);
}

#[test]
fn each_way_for_a_pod_to_fail_has_its_own_words_and_its_own_retries() {
    let (cluster, hub) = (Cluster::start(), Hub::with(&parrot::new()));
    hub.contents().faults.extend([Fault::Stall, Fault::Stall]);
    let home = cluster.admit(Home::using(&hub));
    let targets = [
        ("crowded", "{node_selector: {pool: new}, patience: 1s}"),
        ("unpulled", "{image: missing}"),
        ("starved", "{memory_factor: 0.01}"),
    ];
    home.write(
        "devices.yaml",
        targets.map(|(name, _)| format!("{name}: {{hardware: cpu, memory: 64GiB}}\n")).concat(),
    );
    let configure = |targets: &[(&str, &str)]| {
        let pods: String = targets.iter().map(|(name, own)| format!("  {name}: {own}\n")).collect();
        Cluster::configure(&home, IMAGE, &format!("{pods}devices: devices.yaml"));
    };
    configure(&targets);
    let daemon = Cluster::daemon(&home);
    let fails = |job: &str, words: &[&str], is_retried: bool| {
        let seen = daemon.sees(job, |job| job["error"].is_string() && job["build"]["state"] == "failed");
        assert_has(&seen, words);
        assert_eq!(seen["build"]["retry_at"].is_string(), is_retried, "{seen}");
    };

    home.write("jobs/cancelled.yaml", "model: acme/tiny");
    daemon.sees("cancelled", |job| job["phase"] == "fetching");
    until(|| hub.downloads().len(), |count| *count == 1);
    daemon.cli(&["cancel", "cancelled"]).ok();
    until(|| cluster.get("jobs,pods"), Vec::is_empty);

    home.write("jobs/evicted.yaml", "model: acme/tiny");
    until(|| hub.downloads().len(), |count| *count == 2);
    let pod = cluster.running("evicted", "build", 1).remove(0);
    let eviction =
        json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name(&pod) } });
    cluster
        .kubectl(
            &format!("create --raw /api/v1/namespaces/enginery/pods/{}/eviction -f -", name(&pod)),
            &eviction.to_string(),
        )
        .ok();
    fails("evicted", &["was evicted", "priority_class"], true);
    assert_eq!(daemon.ready("evicted")["build"]["attempt"], 2);

    for (name, _) in targets {
        home.write(&format!("jobs/{name}.yaml"), format!("model: acme/tiny\ntarget: {{device: {name}}}"));
    }
    fails("crowded", &["no node can take the pod", "didn't match Pod's node affinity/selector"], true);
    fails("unpulled", &["cannot pull the image missing: manifest unknown", "pull_secrets"], true);
    fails("starved", &["ran out of memory", "memory_factor"], false);

    // The pod has stayed in the scheduler's queue, where an autoscaler sees it.
    cluster.kubectl("label node plain pool=new --overwrite", "").ok();
    daemon.sees("crowded", |job| job["phase"] == "ready");
    let log = daemon.cli(&["logs", "crowded"]).ok();
    assert!(log.contains("is taken up") && log.matches("runs it on").count() == 1, "{log}");

    drop(daemon);
    configure(&[]);
    let daemon = Cluster::daemon(&home);
    assert_eq!(["unpulled", "starved"].map(|job| daemon.ready(job)["phase"].take()), ["ready"; 2]);
}

#[test]
fn vllm_gets_its_devices_and_across_nodes_its_leader_is_held_to_the_gate() {
    let cluster = Cluster::start();
    let spec = "target: {runtime: vllm, sequence_length: 512}\nvalidate: {tokens: 64, prompts: [{chat: Hi, contains: HI!}]}";
    let home = cluster.admit(Home::with(&parrot::for_three(), spec));
    let start = |env: &str| {
        crate::tools::with_vllm(&home, "0.11.0", &format!("CUDA_VISIBLE_DEVICES: '0', {env}"));
        let gpus =
            "{node_selector: {pool: gpu}, tolerations: [{key: gpu, operator: Exists}], devices_per_node: 1}";
        Cluster::configure(
            &home,
            IMAGE,
            &format!("  cuda: {gpus}\n  vllm/cuda: {{image: 'vllm:1'}}\ntools: config.yaml"),
        );
        Cluster::daemon(&home)
    };
    let devices = |pod: &Value| pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"].clone();
    let daemon = start("");
    let build = cluster.running("tiny", "build", 1).remove(0);
    assert!(
        devices(&build) == "1"
            && build["spec"]["nodeName"] != "plain"
            && build["spec"]["containers"][0]["image"] == "vllm:1"
    );
    daemon.ready("tiny");
    assert_eq!(check(&daemon.get("/api/v1/jobs/tiny/report").ok(), "conversion")["ran"], "runtime");

    home.spec("tiny.yaml", &format!("{spec}\nparallelism: {{tensor: 3}}"));
    let leader = daemon.ready("tiny")["pods"][0].take();
    assert_eq!(daemon.chat("tiny").said(), "HI!");
    let worker = cluster.running("tiny", "worker", 2).remove(0);
    let [first, second] =
        [text(&leader), name(&worker)].map(|pod| cluster.kubectl(&format!("logs {pod}"), "").ok());
    let address = format!("--master-addr {}.", text(&leader));
    assert_has(
        first,
        &[
            "--tensor-parallel-size 3",
            "--nnodes 3 --node-rank 0",
            &address,
            "has passed the gate's questions",
        ],
    );
    assert_has(second, &["--nnodes 3 --node-rank 1", &address, "--headless"]);
    assert_eq!(devices(&worker), "1");
    std::fs::remove_file(home.path("jobs/tiny.yaml")).unwrap();
    daemon.look();
    drop(daemon);

    home.spec("wrong.yaml", &format!("{spec}\nparallelism: {{tensor: 3}}"));
    let daemon = start("STAND_IN: wrong");
    daemon.wait("wrong").fails(1, &["conversion", "the runtime computes another model"]);
    assert!(
        daemon.status("wrong")["release"].is_null()
            && cluster.get("leaderworkersets -l enginery/job=tiny").is_empty()
    );
}

#[test]
fn a_release_that_finds_no_room_holds_up_neither_the_old_one_nor_the_next_edit() {
    let cluster = Cluster::start();
    let home = cluster.admit(Home::with_parrot(""));
    // The node has room for two such pods.
    Cluster::configure(&home, &format!("{IMAGE}, node_selector: {{pool: cpu}}, cpu: 1000"), "");
    let room = json!({ "status": { "allocatable": { "cpu": "2500" } } });
    cluster.kubectl(&format!("patch node plain --subresource status -p {room}"), "").ok();
    let daemon = Cluster::daemon(&home);
    let first = daemon.ready("tiny");
    home.spec("tiny.yaml", "parallelism: {data: 2}");
    until(|| daemon.log(), |log| log.contains("Insufficient cpu"));
    assert_eq!(daemon.status("tiny")["pods"], first["pods"]);

    drop(daemon);
    let daemon = Cluster::daemon(&home);
    assert_eq!((daemon.chat("tiny").said(), &daemon.status("tiny")["pods"]), ("HI!".into(), &first["pods"]));
    home.spec("tiny.yaml", "");
    assert_eq!(daemon.ready("tiny")["pods"], first["pods"]);
    until(|| cluster.get("deployments"), |all| all.len() == 1);
}

#[test]
fn settings_that_cannot_work_are_refused_at_the_start() {
    let home = Home::with_parrot("");
    let store = "executor: kubernetes\nstore: s3://b";
    let refused = [
        ("pods: {default: {image: a}}", "have no effect on this machine"),
        ("executor: kubernetes\npods: {default: {image: a}}", "--store"),
        (store, "pods need an image"),
        (&format!("{store}\nmemory: 1GiB"), "--memory has no effect"),
        (&format!("{store}\nnamespace: My_Team"), "cluster.yaml:3"),
        (&format!("{store}\npods:\n  cdua: {{}}"), "cluster.yaml:4: unknown target `cdua`"),
        (&format!("{store}\npods:\n  cuda: {{nodeSelector: {{}}}}"), "did you mean `node_selector`"),
        (&format!("{store}\npods:\n  cpu: {{env: {{HF_TOKEN: x}}}}"), "passes it on in a Secret"),
        (&format!("{store}\npods:\n  cpu: {{patience: long}}"), "is not a time"),
        (&format!("{store}\npods:\n  cpu: {{}}"), "KUBECONFIG"),
    ];
    let home = home.set("KUBECONFIG", "none");
    for (config, words) in refused {
        home.write("cluster.yaml", config);
        home.run(&["run", "--config", "cluster.yaml", "--listen", "127.0.0.1:0"]).fails(2, &[words]);
    }
}
