//! The stand-in Hub's side of an upload: new repositories, Git LFS in parts, and commits.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use enginery_model::digest;

use super::hub::{Contents, Request, commit_id};
use super::{Value, json, list, text};

/// The size of a part, which is also the largest file that may go inside a commit.
const PART_BYTES: usize = 100_000;
/// The only token that may write.
pub const WRITER: &str = "hf_writer";

#[derive(Default)]
pub struct Uploads {
    /// The repositories that were created as private.
    pub private: Vec<String>,
    /// If this is set, only so many more parts are accepted, and later ones fail.
    pub parts_left: Option<usize>,
    /// The key is the file's SHA-256 with the part's number.
    parts: BTreeMap<(String, usize), Vec<u8>>,
    /// The complete LFS files, by their SHA-256.
    lfs_objects: BTreeMap<String, Vec<u8>>,
}

/// Answers a request that has a body.
pub fn handle_write(contents: &mut Contents, hub_url: &str, request: &Request, body: &[u8]) -> Response {
    let segments: Vec<&str> = request.path.split('/').skip(1).collect();
    if let ["parts", sha256, part_number] = segments[..] {
        assert_eq!(request.authorization, None);
        return contents.uploads.store_part(sha256, part_number.parse().unwrap(), body);
    }
    if !request.has_token(WRITER) {
        return StatusCode::FORBIDDEN.into_response();
    }
    let json_body: Value = serde_json::from_slice(body).unwrap_or_default();
    let reply = match segments[..] {
        ["api", "repos", "create"] => create_repo(contents, &json_body),
        [.., "preupload", "main"] => choose_upload_modes(contents, &json_body),
        // A Xet-only repository does not speak Git LFS.
        [.., "objects", "batch"] if contents.is_xet_only => return StatusCode::NOT_FOUND.into_response(),
        [.., "objects", "batch"]
            if contents.xet.is_some() && list(&json_body["transfers"]).contains(&json!("xet")) =>
        {
            json!({ "transfer": "xet", "objects": json_body["objects"] })
        }
        [.., "objects", "batch"] => contents.uploads.start_lfs_upload(hub_url, json_body),
        ["join"] => contents.uploads.join_parts(&json_body),
        ["api", "models", owner, name, "commit", "main"] => {
            commit(contents, &format!("{owner}/{name}"), body)
        }
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    Json(reply).into_response()
}

impl Uploads {
    fn start_lfs_upload(&self, hub_url: &str, request: Value) -> Value {
        let sha256 = text(&request["objects"][0]["oid"]);
        // An object without actions means that the Hub has it already.
        if self.lfs_objects.contains_key(sha256) {
            return request;
        }
        // Parts go to another host name, as they do on the real Hub.
        let storage_url = hub_url.replace("127.0.0.1", "localhost");
        let size = request["objects"][0]["size"].as_u64().unwrap() as usize;
        let mut header = json!({ "chunk_size": PART_BYTES.to_string() });
        for part_number in 1..=size.div_ceil(PART_BYTES) {
            header[format!("{part_number:05}")] =
                format!("{storage_url}/parts/{sha256}/{part_number}").into();
        }
        json!({ "objects": [{ "actions": { "upload": { "href": format!("{hub_url}/join"), "header": header } } }] })
    }

    fn store_part(&mut self, sha256: &str, part_number: usize, body: &[u8]) -> Response {
        match &mut self.parts_left {
            Some(0) => return StatusCode::BAD_GATEWAY.into_response(),
            Some(parts_left) => *parts_left -= 1,
            None => {}
        }
        self.parts.insert((sha256.into(), part_number), body.into());
        [("etag", format!("tag-{part_number}"))].into_response()
    }

    fn join_parts(&mut self, request: &Value) -> Value {
        let sha256 = text(&request["oid"]);
        let mut content: Vec<u8> = Vec::new();
        for (part, part_number) in list(&request["parts"]).iter().zip(1..) {
            assert_eq!(*part, json!({ "partNumber": part_number, "etag": format!("tag-{part_number}") }));
            content.extend(&self.parts[&(sha256.into(), part_number)]);
        }
        assert_eq!(digest::of_bytes(&content), sha256);
        self.lfs_objects.insert(sha256.into(), content);
        json!({})
    }
}

fn create_repo(contents: &mut Contents, request: &Value) -> Value {
    let repo = format!("{}/{}", text(&request["organization"]), text(&request["name"]));
    if request["private"] == true {
        contents.uploads.private.push(repo.clone());
    }
    contents.push(&repo, "main", [(".gitattributes".into(), Vec::new())].into());
    json!({ "url": format!("/{repo}") })
}

fn choose_upload_modes(contents: &Contents, request: &Value) -> Value {
    let supports_xet = request["supportsXetUploadMode"] == true;
    let large_file_mode = if contents.is_xet_only && supports_xet { "xet" } else { "lfs" };
    let mut files = Vec::new();
    for file in list(&request["files"]) {
        let is_large = file["size"].as_u64().unwrap() > PART_BYTES as u64;
        let mode = if is_large { large_file_mode } else { "regular" };
        files.push(json!({ "path": file["path"], "uploadMode": mode }));
    }
    json!({ "files": files })
}

/// The body has one operation a line, as JSON.
fn commit(contents: &mut Contents, repo: &str, body: &[u8]) -> Value {
    let mut files = contents.files(repo);
    for line in str::from_utf8(body).unwrap().lines() {
        let operation: Value = serde_json::from_str(line).unwrap();
        let value = &operation["value"];
        match text(&operation["key"]) {
            "header" => assert_eq!(value["parentCommit"], commit_id(&files)),
            "file" => {
                let content = BASE64_STANDARD.decode(text(&value["content"])).unwrap();
                files.insert(text(&value["path"]).into(), content);
            }
            "lfsFile" => {
                files.insert(text(&value["path"]).into(), uploaded_content(contents, value));
            }
            "deletedFile" => {
                files.remove(text(&value["path"])).unwrap();
            }
            key => panic!("unknown operation {key}"),
        }
    }
    json!({ "commitOid": contents.push(repo, "main", files) })
}

/// Looks up the large file that a commit points to.
fn uploaded_content(contents: &mut Contents, pointer: &Value) -> Vec<u8> {
    let hash = text(&pointer["oid"]);
    if !contents.is_xet_only {
        assert_eq!(pointer["algo"], "sha256");
        return match contents.uploads.lfs_objects.get(hash) {
            Some(content) => content.clone(),
            None => contents.xet.as_ref().unwrap().find_content(hash).unwrap(),
        };
    }
    assert_eq!(pointer["algo"], "xet");
    let content = contents.xet.as_ref().unwrap().content(hash);
    assert_eq!(pointer["size"], content.len());
    contents.xet_hashes.insert(digest::of_bytes(&content), hash.into());
    content
}
