//! How much of a line of the configuration may be shown.
//!
//! A classic line has only a space between its key and its value, and any plugin may take a
//! password under any key. So a value is shown only under the keys that are listed here.

/// The keys whose values name files, tags, parsers and places.
const HARMLESS_KEYS: &str = "@include name tag tag_regex match match_regex path exclude_path \
    parser merge_parser regex_parser multiline.parser format type mode operation action context \
    logical_op kube_tag_prefix region role_arn log_group_name log_stream_name log_stream_prefix \
    log_group_template log_stream_template log_retention_days streams_file regex rule offset_key \
    uuid_key decode_field decode_field_as parser_firstline";
const SWITCHES: [&str; 6] = ["on", "off", "true", "false", "yes", "no"];

/// Returns the start of a line, in either syntax, that cannot hold a secret. Often that is all of
/// the line, and otherwise its key or nothing.
pub fn harmless_part(line: &str) -> &str {
    let line = line.trim();
    let is_word = |text: &str| {
        let is_plain = |letter: char| letter.is_ascii_alphabetic() || "@._-8".contains(letter);
        text.len() <= 40 && text.chars().all(is_plain)
    };
    let header = line.strip_prefix('[').map(|it| it.trim_end_matches(']'));
    if header.is_some_and(|name| is_word(name.trim())) {
        return line;
    }
    let entry = line.strip_prefix("- ").unwrap_or(line).trim_start();
    let (written, value) = entry.split_once([' ', '\t']).unwrap_or((entry, ""));
    let key = written.trim_end_matches(':').to_lowercase();
    // A word by itself may be the rest of a value from the line before.
    if !is_word(&key) || value.is_empty() && !written.ends_with(':') {
        return "";
    }
    let is_switch = SWITCHES.contains(&value.trim().to_lowercase().as_str());
    if is_switch || HARMLESS_KEYS.split_whitespace().any(|it| it == key) {
        line
    } else {
        line[..line.len() - value.len()].trim_end()
    }
}
