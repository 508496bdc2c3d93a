//! The options for Kubernetes, and `enginery render`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use enginery_artifact::Journal;
use enginery_base::error::{Error, Result};
use enginery_build::BuildConfig;
use enginery_executor::kubernetes::{self, ClusterConfig, PodConfigs};
use enginery_spec::yaml;
use serde_json::json;

use super::exit::CommandResult;
use super::local::{self, NamedJob};
use super::options::BuildOptions;
use super::print;
use super::progress::{self, StepTimes};

#[derive(Args, Default, PartialEq)]
pub struct ClusterOptions {
    /// A YAML file whose key `pods` gives the image and the nodes for each target
    #[arg(long, value_name = "FILE")]
    pods: Option<PathBuf>,
    /// The namespace of the objects [default for the daemon: that of its pod or its kubeconfig]
    #[arg(long, value_parser = parse_namespace, value_name = "NAME")]
    namespace: Option<String>,
}

#[derive(Args)]
pub struct RenderCommand {
    /// Spec files, or folders of them
    #[arg(required = true, value_name = "SPEC")]
    specs: Vec<PathBuf>,
    #[command(flatten)]
    build_options: BuildOptions,
    #[command(flatten)]
    cluster: ClusterOptions,
}

fn parse_namespace(text: &str) -> Result<String, &'static str> {
    let is_plain =
        text.bytes().all(|byte| byte == b'-' || byte.is_ascii_lowercase() || byte.is_ascii_digit());
    let is_valid = is_plain && (1..=63).contains(&text.len()) && text.trim_matches('-') == text;
    if !is_valid {
        return Err("it has up to 63 small letters, digits and hyphens");
    }
    Ok(text.into())
}

impl ClusterOptions {
    /// Returns the settings for pods, and marks the config as using pods.
    ///
    /// The tools move out of the config, since they are in the images and not on this host.
    pub fn pod_settings(&self, config: &mut BuildConfig) -> Result<ClusterConfig> {
        let pods = self.pods.as_ref().ok_or_else(|| {
            Error::usage(
                "pods need an image",
                "write `pods: {default: {image: NAME:TAG}}` in the config file, or in one that --pods names",
            )
        })?;
        let store = config.artifacts.clone().ok_or_else(|| {
            Error::usage(
                "engines go from pod to pod through an artifact store, and there is none",
                "name one with --store s3://BUCKET",
            )
        })?;
        config.uses_pods = true;
        Ok(ClusterConfig {
            namespace: self.namespace.clone(),
            pods: PodConfigs::load(pods, &config.catalog)?,
            tools: std::mem::take(&mut config.tools),
            owner: None,
            store,
        })
    }
}

impl RenderCommand {
    /// Prints the objects of all jobs, or none if any job fails. If partial output were committed, the missing objects
    /// would be pruned from the cluster.
    pub async fn run(mut self, json: bool) -> CommandResult {
        // The file of `--pods` may hold the tools as well.
        if let Some(pods) = &self.cluster.pods
            && super::config::has_mapping(pods, "tools")
        {
            self.build_options.tools.get_or_insert(pods.clone());
        }
        let mut config = self.build_options.build_config()?;
        let pod_settings = &self.cluster.pod_settings(&mut config)?;
        let config = &config;
        let mut objects = Vec::new();
        let mut errors = Vec::new();
        let mut names = Vec::new();
        for NamedJob { name, job } in local::read_jobs(&self.specs, &self.build_options.select)? {
            if names.contains(&name) {
                errors.push(Error::stall(
                    format!("two specs have the name `{name}`"),
                    "give one of them another `name`",
                ));
            }
            names.push(name);
            let work = |journal| async move {
                let job = job?;
                kubernetes::render(pod_settings, config, &job, &journal)
                    .await
                    .map_err(|error| job.location.prefix_error(error))
            };
            match Journal::run(work, |events| progress::follow(events, StepTimes::Hidden)).await {
                Ok(job_objects) => objects.extend(job_objects),
                Err(error) => errors.push(error),
            }
        }
        // The error with the lowest exit code decides, so a wrong spec wins over an unreachable Hub.
        if let Some(deciding_error) = errors.iter().min_by_key(|error| error.exit_code()) {
            let class = deciding_error.class;
            let problems = errors.into_iter().flat_map(|error| error.problems).collect();
            return Err(Error { class, problems });
        }
        if json {
            print::json(&json!({ "apiVersion": "v1", "kind": "List", "items": objects }));
            return Ok(ExitCode::SUCCESS);
        }
        let mut text = String::new();
        for object in &objects {
            let document = yaml::to_string(object)
                .map_err(|cause| Error::stall(format!("no YAML can be written: {cause}"), "use --json"))?;
            text += &format!("---\n{document}");
        }
        print::raw(&text);
        Ok(ExitCode::SUCCESS)
    }
}
