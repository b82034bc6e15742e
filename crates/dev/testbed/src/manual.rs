//! Keeps the manual true: generated pages are fresh, and the examples of `--help` parse.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use clap::{Arg, Command};

use crate::checkout;

/// A flag that at least this many commands have is described only once.
const SHARED_FROM: usize = 3;
/// clap wraps a line that is longer than this, and a wrapped example cannot be pasted.
const HELP_WIDTH: usize = 100;

/// Compares `docs/NAME` with `page`. With `UPDATE_DOCS` set, writes it instead.
pub fn assert_fresh(name: &str, page: &str) {
    let path = checkout().join("docs").join(name);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, page).unwrap();
    }
    let stored = std::fs::read_to_string(path).unwrap_or_default();
    assert!(
        stored == page,
        "docs/{name} is stale: run this test with UPDATE_DOCS=1"
    );
}

/// Asserts that every command's help has examples, and that the program accepts the arguments of
/// each.
pub fn assert_examples_parse(program: &Command) {
    for (name, command) in commands(program) {
        let help = command
            .get_after_help()
            .map(ToString::to_string)
            .unwrap_or_default();
        let too_long = help
            .lines()
            .find(|line| line.starts_with("  ") && line.len() > HELP_WIDTH);
        assert_eq!(too_long, None, "continue it after a backslash");
        let help = help.replace("\\\n", "");
        let lines = help.lines().filter(|line| line.starts_with("  "));
        let calls: Vec<_> = lines
            .flat_map(|line| calls_in(line, program.get_name()))
            .collect();
        assert!(
            calls.iter().any(|call| call.join(" ").starts_with(&name)),
            "`{name} --help` has no example"
        );
        for call in calls {
            if let Err(error) = program.clone().try_get_matches_from(&call) {
                panic!("`{}`: {error}", call.join(" "));
            }
        }
    }
}

/// Returns the parts of a shell line that start `program`.
fn calls_in(line: &str, program: &str) -> Vec<Vec<String>> {
    let words = shlex::split(line).unwrap_or_else(|| panic!("`{line}` is no shell line"));
    let parts = words.split(|word| word == "|" || word == ">");
    parts
        .filter(|part| part.first().is_some_and(|word| word == program))
        .map(<[_]>::to_vec)
        .collect()
}

/// Lists the program and all its subcommands, with their full names.
fn commands(program: &Command) -> Vec<(String, &Command)> {
    let own = program.get_name();
    let below = program
        .get_subcommands()
        .flat_map(commands)
        .map(|(name, it)| (format!("{own} {name}"), it));
    std::iter::once((own.to_owned(), program))
        .chain(below)
        .collect()
}

/// Renders the flags as Markdown: a section for each command, and then sections for the flags that
/// several share.
pub fn flags_reference(program: &Command) -> String {
    let leaves: Vec<_> = commands(program)
        .into_iter()
        .filter(|(_, it)| !it.has_subcommands())
        .collect();
    let mut users = BTreeMap::<_, Vec<&str>>::new();
    for (name, command) in &leaves {
        flags(command).for_each(|flag| users.entry(row(flag)).or_default().push(name));
    }
    let mut page = String::new();
    let mut shared_rows = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, command) in &leaves {
        let mut own = Vec::new();
        let mut shared = BTreeMap::<_, Vec<_>>::new();
        for flag in flags(command) {
            let Some(section) = shared_section(&users[&row(flag)]) else {
                own.push(row(flag));
                continue;
            };
            shared
                .entry(section.clone())
                .or_default()
                .push(format!("`{}`", long_name(flag)));
            shared_rows
                .entry(section)
                .or_default()
                .insert((long_name(flag), row(flag)));
        }
        let about = command
            .get_about()
            .map(ToString::to_string)
            .unwrap_or_default();
        write!(
            page,
            "\n## `{name}`\n\n{}.\n{}",
            escaped(&about),
            table(own)
        )
        .unwrap();
        for (section, names) in shared {
            let anchor = section.to_lowercase().replace(' ', "-");
            writeln!(page, "\n[{section}](#{anchor}): {}.", names.join(", ")).unwrap();
        }
    }
    for (section, rows) in shared_rows {
        write!(
            page,
            "\n## {section}\n{}",
            table(rows.into_iter().map(|(_, row)| row).collect())
        )
        .unwrap();
    }
    page
}

/// Returns the section in which a flag of these commands is described, or `None` if it goes under
/// each of them.
fn shared_section(users: &[&str]) -> Option<String> {
    let families: BTreeSet<_> = users
        .iter()
        .filter_map(|name| name.split(' ').nth(1))
        .collect();
    if users.len() < SHARED_FROM {
        return None;
    }
    Some(match Vec::from_iter(families)[..] {
        [family] => format!("Shared flags of {family}"),
        _ => "Shared flags".to_owned(),
    })
}

fn flags(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|flag| !flag.is_hide_set())
}

fn table(rows: Vec<String>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    format!(
        "\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n{}\n",
        rows.join("\n")
    )
}

fn long_name(flag: &Arg) -> String {
    flag.get_long()
        .map_or_else(|| value_name(flag), |long| format!("--{long}"))
}

fn value_name(flag: &Arg) -> String {
    flag.get_value_names().map_or_else(
        || flag.get_id().as_str().to_uppercase(),
        |names| names.join(" "),
    )
}

fn row(flag: &Arg) -> String {
    let code = |text: String| {
        if text.is_empty() {
            text
        } else {
            format!("`{}`", text.replace('|', "\\|"))
        }
    };
    let takes_value = flag.get_action().takes_values();
    let short = flag.get_short().map(|short| format!("-{short},"));
    let value = if takes_value && !flag.is_positional() {
        Some(value_name(flag))
    } else {
        None
    };
    let name = [short, Some(long_name(flag)), value]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ");
    let variable = flag
        .get_env()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();

    // A default that is worked out at run time is written into the help text, and is taken from
    // there.
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let (help, described) = help.split_once("[default: ").unwrap_or((&help, ""));
    let fixed: Vec<_> = flag
        .get_default_values()
        .iter()
        .map(|value| value.to_string_lossy())
        .collect();
    let default = if flag.is_required_set() {
        "required".to_owned()
    } else {
        code(fixed.join(",")) + &escaped(described.trim_end_matches(']'))
    };
    let help = help.trim().trim_end_matches('.');
    assert!(!help.is_empty(), "{name} has no help");

    let choices = flag
        .get_value_parser()
        .possible_values()
        .into_iter()
        .flatten()
        .filter(|it| !it.is_hide_set());
    let choices: Vec<_> = choices
        .map(|choice| code(choice.get_name().to_owned()))
        .collect();
    let is_switch = !takes_value || value_name(flag) == "BOOL";
    let choices = if is_switch || choices.is_empty() {
        String::new()
    } else {
        format!(". One of {}", choices.join(", "))
    };
    format!(
        "| {} | {} | {default} | {}{choices} |",
        code(name),
        code(variable),
        escaped(help)
    )
}

fn escaped(text: &str) -> String {
    text.replace('|', "\\|")
        .replace('*', "\\*")
        .replace('<', "\\<")
}
