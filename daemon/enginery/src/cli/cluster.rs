//! The options for Kubernetes, and `enginery render`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use enginery_artifact::Journal;
use enginery_base::error::{Error, Result};
use enginery_build::BuildConfig;
use enginery_executor::kubernetes::{self, Site, Targets};
use enginery_spec::yaml;
use serde_json::json;

use super::{Outcome, Workshop, local, print, progress};

#[derive(Args, Default, PartialEq)]
pub struct ClusterOptions {
    /// A YAML file whose key `pods` gives the image and the nodes for each target
    #[arg(long, value_name = "FILE")]
    pods: Option<PathBuf>,
    /// The namespace of the objects [default for the daemon: that of its pod or its kubeconfig]
    #[arg(long, value_parser = namespace, value_name = "NAME")]
    namespace: Option<String>,
}

#[derive(Args)]
pub struct Render {
    /// Spec files, or folders of them
    #[arg(required = true, value_name = "SPEC")]
    specs: Vec<PathBuf>,
    #[command(flatten)]
    workshop: Workshop,
    #[command(flatten)]
    cluster: ClusterOptions,
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let is_plain =
        text.bytes().all(|byte| byte == b'-' || byte.is_ascii_lowercase() || byte.is_ascii_digit());
    let is_valid = is_plain && (1..=63).contains(&text.len()) && text.trim_matches('-') == text;
    is_valid.then(|| text.into()).ok_or("it has up to 63 small letters, digits and hyphens")
}

impl ClusterOptions {
    /// It takes the config's tools: those are in the images, and not on this host.
    pub fn site(&self, config: &mut BuildConfig) -> Result<Site> {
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
        Ok(Site {
            namespace: self.namespace.clone(),
            targets: Targets::load(pods, &config.catalog)?,
            tools: std::mem::take(&mut config.tools),
            owner: None,
            store,
        })
    }
}

impl Render {
    /// Prints all or nothing: what is left out of a commit would be pruned from the cluster.
    pub async fn run(mut self, json: bool) -> Outcome {
        if let Some(pods) =
            self.cluster.pods.as_ref().filter(|pods| super::config::has_mapping(pods, "tools"))
        {
            self.workshop.tools.get_or_insert(pods.clone());
        }
        let mut config = self.workshop.build_config()?;
        let (site, config) = (&self.cluster.site(&mut config)?, &config);
        let (mut objects, mut errors, mut names) = (Vec::new(), Vec::new(), Vec::new());
        for (name, job) in local::jobs(&self.specs, &self.workshop.select)? {
            if names.contains(&name) {
                errors.push(Error::stall(
                    format!("two specs have the name `{name}`"),
                    "give one of them another `name`",
                ));
            }
            names.push(name);
            let work = |journal| async move {
                let job = job?;
                kubernetes::render(site, config, &job, &journal).await.map_err(|error| job.place.blame(error))
            };
            match Journal::keep(work, |events| progress::follow(events, false)).await {
                Ok(own) => objects.extend(own),
                Err(error) => errors.push(error),
            }
        }
        if let Some(class) = errors.iter().min_by_key(|error| error.exit_code()).map(|error| error.class) {
            return Err(Error {
                class,
                problems: errors.into_iter().flat_map(|error| error.problems).collect(),
            });
        } else if json {
            print::json(&json!({ "apiVersion": "v1", "kind": "List", "items": objects }));
            return Ok(ExitCode::SUCCESS);
        }
        let texts = objects.iter().map(|object| yaml::to_string(object).map(|text| format!("---\n{text}")));
        let text = texts.collect::<Result<String, _>>();
        print::raw(
            &text.map_err(|cause| Error::stall(format!("no YAML can be written: {cause}"), "use --json"))?,
        );
        Ok(ExitCode::SUCCESS)
    }
}
