//! What `joiner diff` shows of a value. Every secret here is made up.

use joiner_testbed::objects::{deployment, list_of, node_class};
use serde_json::{Value, json};

use super::with;
use crate::support::{Ran, joiner, run};

const FORMATS: [&str; 4] = ["table", "json", "yaml", "markdown"];
const CONTAINER: &str = "/spec/template/spec/containers/0";

fn diff(from: &[Value], to: &[Value], flags: &[&str]) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, list_of(from.to_vec())).unwrap();
    let args = ["diff", "--from", file.path().to_str().unwrap(), "--to", "-"];
    run(joiner(&args).args(flags), list_of(to.to_vec()))
}

fn object(api_version: &str, kind: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {}})
}

/// A place for a secret: an object, a JSON pointer into it, and the value there, in which `@@`
/// stands for the secret.
struct Place(Value, String, Value);

fn places_in_secrets() -> Vec<Place> {
    let secret = |pointer: &str, value| Place(object("v1", "Secret"), pointer.to_owned(), value);
    let wrapped = json!({"apiVersion": "v1", "kind": "Secret", "stringData": {"mode": "@@"}});
    let annotation = |key: &str| json!({key: wrapped.to_string()});
    vec![
        secret("/stringData/mode", json!("@@")),
        secret("/data/mode", json!("@@")),
        secret("/data", json!("@@")),
        secret("/metadata/annotations/copy", json!("@@")),
        secret("/metadata/annotations", annotation("kapp.k14s.io/original")),
        Place(
            object("example.com/v1", "Wrapper"),
            "/spec/manifests".to_owned(),
            json!([wrapped]),
        ),
        Place(
            object("v1", "ConfigMap"),
            "/data".to_owned(),
            annotation("seeded.json"),
        ),
    ]
}

fn free_form_places() -> Vec<Place> {
    let web = || deployment("web", 0, "1", "1Gi");
    let container = |field: &str, value| Place(web(), format!("{CONTAINER}/{field}"), value);
    let variable =
        |name: &str, value: &str| container("env", json!([{"name": name, "value": value}]));
    let file = |text: &str| {
        Place(
            object("v1", "ConfigMap"),
            "/data/app.conf".to_owned(),
            json!(text),
        )
    };
    let custom = |spec| Place(object("example.com/v1", "Widget"), "/spec".to_owned(), spec);
    let user_data = |text: &str| Place(node_class(), "/spec/userData".to_owned(), json!(text));
    let header = json!([{"name": "X-Front-Door", "value": "@@"}]);
    vec![
        variable("GREETING", "@@"),
        variable("STORE", "Server=db;User Id=app;Pwd=@@;"),
        variable("STORE", "app:@@@tcp(db:3306)/shop"),
        variable("STORE", "postgres://app:@@@db/shop"),
        variable("STORE", "jdbc:mysql://db/shop?user=app&x=@@"),
        variable("HOOK", "https://chat.example.com/hooks/@@"),
        variable("ORIGIN", "https://@@@git.example.com/shop.git"),
        variable("JAVA_OPTS", "-Xmx1g -Dshop.door=@@"),
        container("args", json!(["--door", "@@"])),
        container("args", json!(["--door=@@"])),
        container("command", json!(["mysql", "-p@@"])),
        container(
            "command",
            json!(["sh", "-c", "set -e\nredis-cli -a @@ ping\n"]),
        ),
        container(
            "livenessProbe",
            json!({"httpGet": {"port": 80, "httpHeaders": header}}),
        ),
        container(
            "readinessProbe",
            json!({"httpGet": {"port": 80, "path": "/ready/@@"}}),
        ),
        container(
            "lifecycle",
            json!({"preStop": {"exec": {"command": ["logout", "@@"]}}}),
        ),
        Place(web(), "/metadata/annotations/note".to_owned(), json!("@@")),
        Place(
            web(),
            "/spec/template/metadata/annotations/checks".to_owned(),
            json!(r#"{"a": "@@"}"#),
        ),
        file("@@"),
        file("port 6379\nrequirepass @@\n"),
        file("[db]\nhost = db\ndoor = @@\n"),
        file("users:\n  - name: app\n    door: @@\n"),
        file("<server>\n  <door>@@</door>\n</server>\n"),
        file("app:@@\nbackup:@@\n"),
        file("# was @@\r\nlevel: info\r\n"),
        Place(
            object("v1", "ConfigMap"),
            "/binaryData/store".to_owned(),
            json!("@@"),
        ),
        user_data("#!/bin/bash\n/opt/enrol @@\n"),
        user_data("[settings.registry]\ndoor = \"@@\"\n"),
        user_data("<powershell>\nAdd-Member -Door '@@'\n</powershell>"),
        Place(node_class(), "/spec/tags/door".to_owned(), json!("@@")),
        custom(json!({"password": ["@@"]})),
        custom(json!({"credentials": {"app": "@@"}})),
        custom(json!({"tokens": {"@@": "viewer"}})),
        custom(json!({"consumers": [{"key": "@@"}]})),
        custom(json!({"image": "@@", "rules": [{"labels": {"a": "@@"}}]})),
        Place(
            object("storage.k8s.io/v1", "StorageClass"),
            "/parameters/name".to_owned(),
            json!("@@"),
        ),
        Place(
            object("gateway.networking.k8s.io/v1", "HTTPRoute"),
            "/spec/rules".to_owned(),
            json!([{"matches": [{"headers": header}]}]),
        ),
    ]
}

/// Returns an object for each place, with its secret or, for `None`, without the field.
fn filled(places: &[Place], secrets: Option<&[String]>) -> Vec<Value> {
    let fill = |(at, Place(object, pointer, value)): (usize, &Place)| {
        let object = with(
            object.clone(),
            "/metadata/name",
            format!("place-{at}").into(),
        );
        let Some(secrets) = secrets else {
            return object;
        };
        let text = value.to_string().replace("@@", &secrets[at]);
        with(object, pointer, serde_json::from_str(&text).unwrap())
    };
    places.iter().enumerate().map(fill).collect()
}

/// Checks that every place is reported when its secret is changed, added or removed, and that no
/// secret is printed.
fn assert_hidden(places: &[Place], old: &[String], new: &[String], flags: &[&str]) {
    let [none, from, to] = [None, Some(old), Some(new)].map(|secrets| filled(places, secrets));
    for (from, to) in [(&from, &to), (&none, &to), (&from, &none)] {
        let ran = diff(from, to, flags);
        let printed = format!("{}{}", ran.stdout, ran.stderr);
        for secret in old.iter().chain(new) {
            assert!(!printed.contains(secret), "{secret} is in\n{printed}");
        }
        assert_eq!(ran.code, 1, "{ran:#?}");
        assert_eq!(
            ran.stdout.matches("place-").count(),
            places.len(),
            "{printed}"
        );
    }
}

/// Returns a different secret for each place: words, numbers and keys, as people choose them.
fn made_up(count: usize, word: &str) -> Vec<String> {
    let secret = |at: usize| {
        let letters = [at / 26, at % 26].map(|it| char::from(b'a' + it as u8));
        let own = String::from_iter(letters);
        match at % 5 {
            0 => format!("{word}{own}"),
            1 => format!("{word}-{own}-staple"),
            2 => format!("{word}{at}!"),
            3 => format!("{}", 48_151_600 + 1000 * word.len() + at),
            _ => format!("Zq8/{own}+{}x==", word.to_uppercase()),
        }
    };
    (0..count).map(secret).collect()
}

#[test]
fn no_format_shows_a_secret_in_any_free_form_place() {
    let mut places = free_form_places();
    places.extend(places_in_secrets());
    let [old, new] = ["walrus", "marmalade"].map(|word| made_up(places.len(), word));
    for format in FORMATS {
        assert_hidden(&places, &old, &new, &["-o", format]);
    }
}

#[test]
fn random_secrets_are_never_shown() {
    const LOWER: &str = "abcdefghijklmnopqrstuvwxyz";
    let base64 = format!("{LOWER}{}0123456789+/", LOWER.to_uppercase());
    let typed = format!("{base64}!#$%&()*,-.:;<>?[]^_{{|}}~");
    let alphabets = [LOWER, "0123456789", "0123456789abcdef", &base64, &typed];
    let places = free_form_places();
    let mut random = fastrand::Rng::with_seed(19);
    for round in 0..6 {
        let mut secret = |_| {
            let alphabet = random.choice(alphabets).unwrap().as_bytes();
            let length = random.usize(8..48);
            let letters = (0..length).map(|_| char::from(*random.choice(alphabet).unwrap()));
            letters.collect::<String>()
        };
        let [old, new]: [Vec<_>; 2] =
            [(); 2].map(|()| (0..places.len()).map(&mut secret).collect());
        assert_hidden(&places, &old, &new, &["-o", FORMATS[round % 2]]);
    }
}

#[test]
fn show_values_shows_all_but_a_secrets() {
    let places = places_in_secrets();
    let [old, new] = ["walrus", "marmalade"].map(|word| made_up(places.len(), word));
    for format in ["table", "json"] {
        assert_hidden(&places, &old, &new, &["--show-values", "-o", format]);
    }
    let places = free_form_places();
    let new = made_up(places.len(), "walrus");
    let ran = diff(
        &filled(&places, None),
        &filled(&places, Some(&new)),
        &["--show-values"],
    );
    for secret in new {
        assert!(ran.stdout.contains(&secret), "{secret} is not in {ran:#?}");
    }
}

#[test]
fn harmless_values_are_shown_unless_their_name_hints_at_a_secret() {
    let cases = [
        ("LOG_LEVEL", "debug", "debug"),
        ("PORT", "8080", "8080"),
        ("TIMEOUT", "1m30s", "1m30s"),
        ("AWS_REGION", "ca-central-1", "ca-central-1"),
        ("NO_PROXY", "10.0.0.0/8,localhost", "10.0.0.0/8,localhost"),
        (
            "SIDECAR",
            "ghcr.io/shop/proxy:v1.2.3",
            "ghcr.io/shop/proxy:v1.2.3",
        ),
        ("API", "http://api.shop:8080/v1", "http://api.shop:8080/v1"),
        (
            "HOOK",
            "https://chat.example.com/T01/x",
            "https://chat.example.com/***",
        ),
        (
            "OPTIONS",
            "-Xmx512m --workers=4 --door=x",
            "-Xmx512m --workers=4 --door=***",
        ),
        ("OPTIONS", "--user app --password 1234", "--user ***"),
        ("OPTIONS", "--password 1234", "--password ***"),
        ("MOTTO", "install the red door", "***"),
        ("DOOR_PIN", "4821", "***"),
        ("DB_PASSWORD", "production", "***"),
    ];
    for (name, value, shown) in cases {
        let side = |value: &str| {
            let env = json!([{"name": name, "value": value}]);
            [with(
                deployment("web", 0, "1", "1Gi"),
                &format!("{CONTAINER}/env"),
                env,
            )]
        };
        let document = diff(&side("1"), &side(value), &["-o", "json"]).json();
        let field = &document["changes"][0]["fields"][0];
        assert_eq!(field["to"], shown, "{name}={value}");
        assert_eq!(field["masked"] == true, shown != value, "{name}={value}");
    }
}

#[test]
fn the_fields_that_scheduling_depends_on_are_shown() {
    let old = deployment("web", 0, "1", "1Gi");
    let image = format!("registry.example/shop@sha256:{}", "0a1b".repeat(16));
    let new = with(
        old.clone(),
        &format!("{CONTAINER}/image"),
        image.clone().into(),
    );
    let new = with(
        new,
        "/spec/template/spec/nodeSelector/team",
        "checkout".into(),
    );
    let toleration = json!([{"key": "dedicated", "value": "batch-jobs"}]);
    let new = with(new, "/spec/template/spec/tolerations", toleration);
    let text = diff(&[old], &[new], &[]).stdout;
    for part in [&image, "checkout", "batch-jobs"] {
        assert!(text.contains(part) && !text.contains("masked"), "{text}");
    }
}

#[test]
fn a_file_shows_each_line_that_changed_even_if_it_is_masked() {
    let side = |workers: u32, secret: u32| {
        let text =
            format!("workers: {workers}\ndoor: open{secret}\npins:\n- {secret}\nlevel: info\n");
        let map = with(object("v1", "ConfigMap"), "/metadata/name", "app".into());
        [with(map, "/data/config", text.into())]
    };
    let text = diff(&side(2, 4821), &side(3, 9377), &[]).stdout;
    let expected = "~ ConfigMap default/app
      data.config:
-       workers: 2
-       door: ***
+       workers: 3
+       door: ***
        pins:
-       ***
+       ***
        level: info
";
    assert!(text.starts_with(expected), "{text}");
}

#[test]
fn an_error_quotes_no_secret() {
    let class = with(node_class(), "/spec/tags/door", 48_151_623.into());
    let broken = "apiVersion: v1\nkind: Secret\nstringData: {door: *walrus}\n";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{class}\n---\n{broken}")).unwrap();
    let args = ["diff", "--from", "-", "--to", file.path().to_str().unwrap()];
    let ran = run(&mut joiner(&args), node_class().to_string());
    let printed = format!("{}{}", ran.stdout, ran.stderr);
    assert!(
        ran.code == 2 && ran.stderr.contains("spec.tags.door"),
        "{ran:#?}"
    );
    assert!(
        !printed.contains("48151623") && !printed.contains("walrus"),
        "{printed}"
    );
}
