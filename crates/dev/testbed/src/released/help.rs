//! Reads a program's commands and flags from its `-h`, as a user sees them.

use std::process::Command;

use super::Interface;

/// A line that is indented this far continues the entry above it.
const CONTINUATION: &str = "        ";

impl Interface {
    /// Every command of the program that `start` runs, with its required arguments, and every
    /// flag, with its short form, variable, default and choices.
    pub fn of_help(name: &str, start: &dyn Fn() -> Command) -> Self {
        let mut interface = Self::default();
        interface.add_command(name, start);
        interface
    }

    fn add_command(&mut self, command: &str, start: &dyn Fn() -> Command) {
        let output = start().args(command.split(' ').skip(1)).arg("-h").output();
        let help = String::from_utf8(output.expect("the program runs").stdout).expect("UTF-8");
        let help = help.replace(&format!("\n{CONTINUATION}"), CONTINUATION);
        let mut heading = "";
        let mut positionals = 0;
        for line in help.lines().filter(|line| !line.is_empty()) {
            let entry = line.trim_start();
            if let Some(usage) = line.strip_prefix("Usage:") {
                self.add(command, [required_arguments(usage)]);
            } else if entry == line {
                heading = line;
            } else if heading == "Commands:" {
                let name = entry.split(' ').next().unwrap_or_default();
                if name != "help" {
                    self.add_command(&format!("{command} {name}"), start);
                }
            } else if heading.starts_with("Example") {
                continue;
            } else if entry.starts_with('-') {
                self.add_flag(command, entry);
            } else if entry.starts_with(['<', '[']) {
                positionals += 1;
                self.add(
                    &format!("{command} argument {positionals}"),
                    annotations(entry),
                );
            }
        }
    }

    /// `entry` is like `-o, --output <FORMAT>  How to print the result [default: table]`.
    fn add_flag(&mut self, command: &str, entry: &str) {
        let mut properties = annotations(entry);
        let mut long = "";
        let mut form = "switch";
        for word in entry.split("  ").next().unwrap_or_default().split(' ') {
            if word.starts_with("--") {
                long = word.split(['[', '=']).next().unwrap_or(word);
            } else if word.starts_with('-') {
                properties.push(format!("short {}", word.trim_end_matches(',')));
            }
            if word.contains('[') {
                form = "optional value";
            } else if word.contains('<') {
                form = "value";
            }
        }
        properties.push(form.to_owned());
        if !["--help", "--version"].contains(&long) {
            self.add(&format!("{command} {long}"), properties);
        }
    }
}

/// What a usage line has outside square brackets. The names of values do not matter.
fn required_arguments(usage: &str) -> String {
    let words = usage
        .split_whitespace()
        .filter_map(|word| match word.chars().next()? {
            '-' => Some(word),
            '<' => Some("VALUE"),
            _ => None,
        });
    format!("requires [{}]", Vec::from_iter(words).join(" "))
}

/// What clap puts in square brackets after an argument's description.
fn annotations(entry: &str) -> Vec<String> {
    let entry = Vec::from_iter(entry.split_whitespace()).join(" ");
    let bracketed = entry
        .split('[')
        .filter_map(|rest| rest.split_once(']')?.0.split_once(": "));
    let mut properties = Vec::new();
    for (label, text) in bracketed {
        match label {
            "env" => properties.push(format!("env {}", text.split('=').next().unwrap_or(text))),
            "default" => properties.push(format!("default {text}")),
            "possible values" => {
                properties.extend(text.split(", ").map(|it| format!("takes {it}")))
            }
            _ => {}
        }
    }
    properties
}
