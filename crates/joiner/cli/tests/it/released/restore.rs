//! Puts recorded objects back on an API server, as a restore from a backup would.

use joiner_model::Timestamp;
use joiner_testbed::ControlPlane;
use joiner_testbed::objects::{list_of, name};
use serde_json::{Value, json};

const DAY: &str = "0000-00-00";
const TIME: &str = "0000-00-00T00:00:00";

pub fn parse_objects(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

#[track_caller]
fn kubectl(plane: &ControlPlane, args: &[&str], input: &str) -> String {
    let output = plane.try_kubectl(&[args, &["-f", "-"]].concat(), input);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Creates the objects with their status, and deletes those that were being deleted. The API server
/// gives each a new UID, so an object must come after those of other kinds that it refers to.
pub fn restore(plane: &ControlPlane, objects: &[Value]) {
    let mut new_uids: Vec<(String, String)> = Vec::new();
    for batch in objects.chunk_by(|left, right| left["kind"] == right["kind"]) {
        let mut text = list_of(batch.iter().cloned());
        for (old, new) in &new_uids {
            text = text.replace(old, new);
        }
        let printed = kubectl(
            plane,
            &["create", "-o", r#"jsonpath={.metadata.uid}{"\n"}"#],
            &text,
        );
        let old_uids = batch
            .iter()
            .map(|it| it["metadata"]["uid"].as_str().unwrap().to_owned());
        new_uids.extend(old_uids.zip(printed.lines().map(str::to_owned)));

        let with_status = batch.iter().filter(|object| object["status"].is_object());
        let statuses: Vec<_> = with_status.map(only_status).collect();
        if !statuses.is_empty() {
            let apply = [
                "apply",
                "--server-side",
                "--force-conflicts",
                "--subresource=status",
            ];
            // kubectl's own validation would ask for a spec.
            kubectl(
                plane,
                &[&apply[..], &["--validate=false"]].concat(),
                &list_of(statuses),
            );
        }
    }
    for object in objects
        .iter()
        .filter(|it| it["metadata"]["deletionTimestamp"].is_string())
    {
        plane.kubectl(&[
            "delete",
            object["kind"].as_str().unwrap(),
            name(object),
            "--wait=false",
        ]);
    }
}

fn only_status(object: &Value) -> Value {
    json!({
        "apiVersion": object["apiVersion"],
        "kind": object["kind"],
        "metadata": {"name": name(object), "namespace": object["metadata"]["namespace"]},
        "status": object["status"],
    })
}

/// Moves every time and date in `text` on by `seconds`. A controller runs on the real clock, and
/// would find that each recorded deadline has long passed.
pub fn shift_times(text: &str, seconds: i64) -> String {
    let shift = |second: i64| Timestamp::from_second(second + seconds).unwrap();
    let mut shifted = String::new();
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let mut used = next.len_utf8();
        if let Some(form) = [TIME, DAY].into_iter().find(|form| starts_like(rest, form)) {
            used = form.len();
            let old: Timestamp = format!("{}{}Z", &rest[..used], &TIME[used..])
                .parse()
                .unwrap();
            shifted += &shift(old.as_second()).to_string()[..used];
        } else if starts_like(rest, " 0000000000=") {
            // This is an entry of `joiner.sh/recent-disruptions`, in seconds since 1970.
            used = " 0000000000".len();
            shifted += &format!(" {}", shift(rest[1..used].parse().unwrap()).as_second());
        } else {
            shifted.push(next);
        }
        rest = &rest[used..];
    }
    shifted
}

/// Whether `text` starts with `form`, in which a zero stands for any digit.
fn starts_like(text: &str, form: &str) -> bool {
    let fits =
        |(found, wanted): (u8, u8)| found == wanted || wanted == b'0' && found.is_ascii_digit();
    text.len() >= form.len() && text.bytes().zip(form.bytes()).all(fits)
}
