//! Tests of `--version` and of shell completions.

use std::process::Command;

use crate::support::{joiner, run};

#[test]
fn the_version_is_the_crates() {
    assert_eq!(
        run(&mut joiner(&["--version"]), "").stdout,
        concat!("joiner ", env!("CARGO_PKG_VERSION"), "\n")
    );
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = run(&mut joiner(&["completions", "bash"]), "").stdout;
    let complete = |words: &str| {
        let ask = format!(
            r#"COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _joiner joiner "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        run(&mut Command::new("bash"), format!("{script}{ask}\n")).stdout
    };
    let asked = [
        "joiner mig",
        "joiner migrate check --val",
        "joiner diff --output m",
        "joiner boot-logs --clu",
    ];
    assert_eq!(
        asked.map(complete),
        ["migrate\n", "--values\n", "markdown\n", "--cluster-name\n"]
    );
}
