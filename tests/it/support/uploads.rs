//! The stand-in Hub's side of an upload.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use enginery_model::digest;

use super::hub::{Contents, Request, commit};
use super::{Value, json, list, text};

const PART_BYTES: usize = 100_000;
pub const WRITER: &str = "hf_writer";

#[derive(Default)]
pub struct Uploads {
    pub private: Vec<String>,
    /// Parts past so many fail.
    pub parts_left: Option<usize>,
    parts: BTreeMap<(String, usize), Vec<u8>>,
    objects: BTreeMap<String, Vec<u8>>,
}

/// `url` is the Hub's own. Parts go to another host's name, as they do on the real one.
pub fn answer(hub: &mut Contents, url: &str, request: &Request, body: &[u8]) -> Response {
    let asked: Value = serde_json::from_slice(body).unwrap_or_default();
    let path: Vec<&str> = request.path.split('/').skip(1).collect();
    let uploads = &mut hub.uploads;
    let reply = match path[..] {
        ["parts", oid, number] => {
            assert_eq!(request.authorization, None);
            if uploads.parts_left == Some(0) {
                return StatusCode::BAD_GATEWAY.into_response();
            }
            uploads.parts_left = uploads.parts_left.map(|left| left - 1);
            uploads.parts.insert((oid.into(), number.parse().unwrap()), body.into());
            return [("etag", format!("tag-{number}"))].into_response();
        }
        _ if request.authorization != Some(format!("Bearer {WRITER}")) => {
            return StatusCode::FORBIDDEN.into_response();
        }
        ["api", "repos", "create"] => {
            let repo = format!("{}/{}", text(&asked["organization"]), text(&asked["name"]));
            uploads.private.extend((asked["private"] == true).then(|| repo.clone()));
            hub.push(&repo, "main", [(".gitattributes".into(), Vec::new())].into());
            json!({})
        }
        [.., "preupload", "main"] => {
            let mode = |file: &Value| {
                if file["size"].as_u64() > Some(PART_BYTES as u64) { "lfs" } else { "regular" }
            };
            json!({ "files": list(&asked["files"]).iter().map(|file| json!({ "path": file["path"], "uploadMode": mode(file) })).collect::<Vec<_>>() })
        }
        [.., "objects", "batch"] if uploads.objects.contains_key(text(&asked["objects"][0]["oid"])) => asked,
        [.., "objects", "batch"] => {
            let (oid, size) =
                (text(&asked["objects"][0]["oid"]), asked["objects"][0]["size"].as_u64().unwrap() as usize);
            let elsewhere = url.replace("127.0.0.1", "localhost");
            let mut header: Value = (1..=size.div_ceil(PART_BYTES))
                .map(|number| (format!("{number:05}"), format!("{elsewhere}/parts/{oid}/{number}")))
                .collect();
            header["chunk_size"] = PART_BYTES.to_string().into();
            json!({ "objects": [{ "actions": { "upload": { "href": format!("{url}/join"), "header": header } } }] })
        }
        ["join"] => {
            let oid = text(&asked["oid"]);
            let part = |(part, number): (&Value, usize)| {
                assert_eq!(*part, json!({ "partNumber": number, "etag": format!("tag-{number}") }));
                uploads.parts[&(oid.into(), number)].clone()
            };
            let whole: Vec<u8> = list(&asked["parts"]).iter().zip(1..).flat_map(part).collect();
            assert_eq!(digest::of_bytes(&whole), oid);
            uploads.objects.insert(oid.into(), whole);
            json!({})
        }
        ["api", "models", owner, name, "commit", "main"] => {
            let repo = format!("{owner}/{name}");
            let mut files = hub.files(&repo);
            for line in body
                .split(|byte| *byte == b'\n')
                .filter_map(|line| serde_json::from_slice::<Value>(line).ok())
            {
                let (value, path) = (&line["value"], || text(&line["value"]["path"]).to_owned());
                match text(&line["key"]) {
                    "header" => assert_eq!(value["parentCommit"], commit(&files)),
                    "file" => {
                        _ = files.insert(path(), BASE64_STANDARD.decode(text(&value["content"])).unwrap())
                    }
                    "lfsFile" => _ = files.insert(path(), hub.uploads.objects[text(&value["oid"])].clone()),
                    _ => _ = files.remove(&path()).unwrap(),
                }
            }
            json!({ "commitOid": hub.push(&repo, "main", files) })
        }
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    Json(reply).into_response()
}
