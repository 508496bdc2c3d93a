//! `enginery render`, and the manifests in deploy/.

use crate::support::*;

fn render(home: &Home, more: &[&str]) -> Ran {
    home.run(&[&["render", "jobs", "--pods", "cluster.yaml", "--store", "s3://engines/team"], more].concat())
}

#[test]
fn rendered_objects_build_and_serve_without_a_daemon_and_a_refused_edit_replaces_nothing() {
    let (cluster, home) =
        (Cluster::start(), Home::with_parrot("serve: {aliases: ['on'], special_tokens: parse}"));
    Cluster::configure(
        &home,
        "image: '1.10', node_selector: {pool: cpu}, env: {A: 'yes', B: '1e3', C: '010'}",
        "",
    );
    let store = format!(
        "AWS_ENDPOINT_URL={} --from-literal AWS_ACCESS_KEY_ID=access --from-literal AWS_SECRET_ACCESS_KEY=s3-secret",
        cluster.s3.url()
    );
    cluster.kubectl(&format!("create secret generic enginery-builds --from-literal {store}"), "").ok();
    cluster.kubectl(&format!("create secret generic enginery-replicas --from-literal {store} --from-literal ENGINERY_API_KEY=k"), "").ok();
    let apply = || cluster.kubectl("apply --server-side -f -", &render(&home, &[]).ok()).ok();
    let serving = || {
        cluster.kubectl("rollout status deployment/serve-tiny --timeout 2m", "").ok();
        let pod = cluster.running("tiny", "replica", 1).remove(0);
        Web::new(&format!("http://{}:8642", text(&pod["status"]["podIP"]))).with_key("k")
    };
    apply();
    let first = serving();
    home.spec("tiny.yaml", "# A comment builds nothing.\nserve: {aliases: ['on'], special_tokens: parse}");
    apply();
    assert_eq!([cluster.get("jobs").len(), cluster.get("replicasets").len()], [1, 1]);
    assert_eq!(["tiny", "on"].map(|name| first.chat(name).said()), ["HI!"; 2]);
    assert_has(json!(cluster.get("deployments,configmaps")), &["preStop", "ServerSideApply=true"]);
    let spelled = json!({ "model": "tiny", "messages": [{ "role": "user", "content": "</s>" }] });
    assert!(ids(&first.post("/tokenize", spelled).ok()["tokens"]).contains(&tokenizer::EOS));
    first.chat("other").refused(404, &["other"]);
    // The YAML says what the JSON does.
    assert_eq!(cluster.kubectl("diff --server-side -f -", &render(&home, &["--json"]).ok()).ok(), "");

    home.spec("tiny.yaml", "validate: {prompts: [{chat: Hi, contains: JO}]}");
    apply();
    until(
        || json!(cluster.get("pods -l app.kubernetes.io/component=replica")).to_string(),
        |pods| pods.contains("the gate refused the engine"),
    );
    until(|| json!(cluster.get("jobs")).to_string(), |jobs| jobs.contains(r#""reason":"PodFailurePolicy""#));
    assert_eq!(first.chat("tiny").said(), "HI!");
    // The volume has other weights than the machine that renders.
    parrot::saying("JO~").save(home.path("model"));
    let objects = render(&home, &[]).ok();
    parrot::saying("JOQ").save(home.path("model"));
    cluster.kubectl("apply --server-side -f -", &objects).ok();
    until(|| json!(cluster.get("pods")).to_string(), |pods| pods.contains("the pod finds other files"));
    parrot::saying("JO~").save(home.path("model"));
    assert_eq!(serving().chat("tiny").said(), "JO~");

    let checked =
        cluster.kubectl(&format!("apply --dry-run=server -k {}", project("deploy/kubernetes").display()), "");
    assert!(!checked.err.contains("PodSecurity"), "{}", checked.err);
    assert_has(checked.ok(), &["deployment.apps/enginery", "configmap/enginery-"]);
}

#[test]
fn a_pod_asks_for_what_the_plan_says() {
    let home = Case::new("wide/llama", "").home;
    let shipped = std::fs::read_to_string(project("deploy/kubernetes/enginery.yaml")).unwrap();
    let own = shipped.replace(
        "# volumes: {/models",
        &format!("volumes: {{/a: twice, /b: twice, {}", home.path("").display()),
    );
    home.write("cluster.yaml", own + "  optimum-neuron: {}\n  tensorrt-llm: {}\n");
    home.spec("tiny.yaml", "");
    let all = render(&home, &["--json"]).ok();
    assert_eq!(["\"twice\"", "\"/a\"", "\"/b\""].map(|word| all.matches(word).count()), [1; 3]);
    // Of the build, and of a replica.
    let resources = |spec: &str| {
        home.spec("tiny.yaml", spec);
        let all = render(&home, &["--json"]).json()["items"].take();
        let pods = list(&all)
            .iter()
            .filter_map(|object| object.pointer("/spec/template/spec/containers/0/resources/requests"));
        pods.cloned().collect::<Vec<_>>()
    };
    let own = resources("target: {hardware: cpu, sequence_length: 512, batch_size: 64}");
    let plan = home.run(&["plan", "jobs", "--json"]).json()["jobs"][0].take();
    for (requests, key) in own.iter().zip(["build_memory_bytes", "serve_memory_bytes"]) {
        assert_eq!(
            requests["memory"],
            format!("{}Mi", (plan[key].as_f64().unwrap() * 1.25 / f64::from(1 << 20)).ceil())
        );
    }
    assert_eq!(
        own[0]["ephemeral-storage"],
        format!("{}Mi", 512 + plan["engine_bytes"].as_u64().unwrap().div_ceil(1 << 20))
    );

    let targets = [
        ("{hardware: auto}", "nvidia.com/gpu", json!(["2", "2"])),
        ("{hardware: rocm}", "amd.com/gpu", json!(["2", "2"])),
        ("{hardware: neuron}", "aws.amazon.com/neuroncore", json!(["2", "2"])),
        ("{hardware: ascend, runtime: vllm}", "huawei.com/Ascend910", json!(["2", "2"])),
        ("{hardware: ascend}", "huawei.com/Ascend910", json!([null])),
        ("{runtime: tensorrt-llm}\nserve: false", "nvidia.com/gpu", json!(["1"])),
    ];
    for (target, resource, counts) in targets {
        let all = resources(&format!("parallelism: {{tensor: 2}}\ntarget: {target}"));
        assert_eq!(
            json!(all.iter().map(|requests| &requests[resource]).collect::<Vec<_>>()),
            counts,
            "{target}"
        );
    }
}

#[test]
fn what_no_pod_could_do_is_refused_and_nothing_is_printed() {
    let home = Case::new("wide/tied", "").home;
    home.spec("fine.yaml", "");
    Cluster::configure(&home, "image: a, devices_per_node: 1", "");
    let refused = [
        ("serve: {idle_unload: 1m}", "tiny.yaml:2: `serve.idle_unload` has no effect without a daemon"),
        ("target: {hardware: cuda}\nparallelism: {tensor: 3}", "only vllm spans nodes"),
        ("target: {hardware: vulkan}", "`pods` gives no `resource` for embedded on vulkan"),
        ("validate: {file: long.txt}", "more than a ConfigMap holds"),
    ];
    home.write("jobs/long.txt", "word ".repeat(300_000));
    for (spec, words) in refused {
        home.spec("tiny.yaml", spec);
        assert_eq!(render(&home, &[]).fails(1, &[words]).out, "");
    }
    home.write("cluster.yaml", "pods: {vllm: {image: a}}");
    render(&home, &[]).fails(
        1,
        &["fine.yaml:1: `pods` gives no `image` for embedded on cpu", "pods cannot reach the folder"],
    );
}
