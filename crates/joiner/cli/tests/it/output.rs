//! What all commands have in common when they print.

use joiner_testbed::objects::{deployment, list_of, node_class, pool};

use crate::support::{joiner, run};

#[test]
fn a_name_cannot_begin_a_line_of_its_own() {
    let forged = "a\nforged\u{1b}[2J\u{202e}";
    let mut objects = vec![node_class(), pool(2)];
    objects[1]["metadata"]["name"] = forged.into();
    for (suffix, cpu) in [("", "1"), ("-huge", "4000")] {
        let mut web = deployment("web", 1, cpu, "1Gi");
        web["metadata"]["name"] = format!("{forged}{suffix}").into();
        objects.push(web);
    }
    let old = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&old, node_class().to_string()).unwrap();
    let old = old.path().to_str().unwrap();
    let pod = format!("{forged}-0");
    for args in [
        &["plan", "-f", "-"][..],
        &["explain", "pod", &pod, "-f", "-"],
        &["explain", "node", forged, "-f", "-"],
        &["simulate", "-f", "-", "--for", "1m"],
        &["diff", "--from", old, "--to", "-"],
        &["diff", "--from", old, "--to", "-", "-o", "markdown"],
    ] {
        let ran = run(&mut joiner(args), list_of(objects.clone()));
        let printed = format!("{}{}", ran.stdout, ran.stderr);
        assert!(
            printed.contains(r"a\nforged")
                && !printed.contains(['\u{1b}', '\u{202e}'])
                && !printed
                    .lines()
                    .any(|line| line.trim_start().starts_with("forged")),
            "{args:?}: {printed}"
        );
    }
}
