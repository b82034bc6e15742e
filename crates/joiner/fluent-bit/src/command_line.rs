//! Finds the configuration's files on Fluent Bit's command line.

use crate::finding::{Finding, Result, Severity};

/// Both Fluent Bit's own image and AWS's start with this file.
const DEFAULT_CONFIG: &str = "/fluent-bit/etc/fluent-bit.conf";

/// The flags that name files.
pub(crate) struct Arguments {
    pub config: String,
    pub working_folder: String,
    pub parsers_files: Vec<String>,
}

pub(crate) fn read(command: &[String]) -> Result<Arguments> {
    let mut arguments = Arguments {
        config: DEFAULT_CONFIG.to_owned(),
        working_folder: "/".to_owned(),
        parsers_files: Vec::new(),
    };
    let mut words = own_words(command).into_iter();
    while let Some(word) = words.next() {
        let (flag, attached) = match word.split_once('=') {
            Some((flag, value)) if flag.starts_with("--") => (flag, value),
            _ if word.starts_with("--") => (word.as_str(), ""),
            _ => word.split_at_checked(2).unwrap_or((word.as_str(), "")),
        };
        let mut value = || match attached {
            "" => words.next().unwrap_or_default(),
            _ => attached.to_owned(),
        };
        match flag {
            "-c" | "--config" => arguments.config = value(),
            "-w" | "--workdir" => arguments.working_folder = value(),
            "-R" | "--parser" => arguments.parsers_files.push(value()),
            "-i" | "--input" | "-F" | "--filter" | "-o" | "--output" | "-T" | "--sp-task" => {
                return Err(vec![Finding {
                    severity: Severity::Blocker,
                    line: None,
                    message: format!(
                        "the flag {flag} adds to the pipeline, which is read only from files"
                    ),
                }]);
            }
            _ => {}
        }
    }
    Ok(arguments)
}

/// Returns the words after the program's name, also where a shell's script starts the program.
fn own_words(command: &[String]) -> Vec<String> {
    let file_name = |word: &String| word.rsplit('/').next().unwrap_or_default().to_owned();
    let is_shell = |word| ["sh", "bash", "ash", "dash"].contains(&file_name(word).as_str());
    if !command.first().is_some_and(is_shell) {
        return command.to_vec();
    }
    let scripts = command.iter().filter_map(|script| shlex::split(script));
    let words: Vec<_> = scripts.flatten().collect();
    let program = words.iter().rposition(|it| file_name(it) == "fluent-bit");
    program.map_or_else(Vec::new, |at| words[at + 1..].to_vec())
}
