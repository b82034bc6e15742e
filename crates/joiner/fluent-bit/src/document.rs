//! Reads the main file with all that it includes, in either syntax, into one list of sections.

mod classic;
mod section;
mod variables;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};

use globset::GlobBuilder;

pub(crate) use self::section::{Kind, Property, Section};
use crate::command_line::Arguments;
use crate::finding::{Finding, Line, Result, Severity};
use crate::{Shipper, Variable};

/// Includes are followed by recursion, so their depth needs a bound.
const MAX_DEPTH: usize = 32;
/// Where the images keep their own parsers.
const IMAGE_PARSERS: [&str; 2] = [
    "/fluent-bit/etc/parsers.conf",
    "/fluent-bit/parsers/parsers.conf",
];

/// The whole configuration, with its variables replaced.
#[derive(Default)]
pub(crate) struct Document {
    pub sections: Vec<Section>,
    /// The image's own file of parsers is loaded.
    pub has_image_parsers: bool,
    /// Some other file of parsers is loaded that is not among the mounted ones.
    pub has_unread_parsers: bool,
}

impl Document {
    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Section> {
        self.sections.iter().filter(move |it| it.kind == kind)
    }
}

/// What a file consists of, in either syntax.
pub(crate) enum Item {
    Section(Section),
    Include(Line, String),
    Set(String, String),
}

/// Reads one file by itself. Its name says which syntax it has.
pub(crate) fn items(path: &str, text: &str) -> Result<Vec<Item>> {
    if path.ends_with(".yaml") || path.ends_with(".yml") {
        yaml::read(path, text)
    } else {
        classic::read(path, text)
    }
}

/// Returns `None` if the main file is not mounted.
pub(crate) fn read(shipper: &Shipper, arguments: &Arguments) -> Result<Option<Document>> {
    let main = join(&arguments.working_folder, &arguments.config);
    if !shipper.files.contains_key(main.as_str()) {
        return Ok(None);
    }
    let mut reader = Reader {
        shipper,
        folders: [arguments.working_folder.clone(), join(&main, "..")],
        seen: BTreeSet::new(),
        set: BTreeMap::new(),
        document: Document::default(),
    };
    reader.load(&main, 0)?;
    reader.expand_from(0);
    let mut parsers_files = arguments.parsers_files.clone();
    for service in reader.document.of_kind(Kind::Service) {
        for property in service.all("parsers_file") {
            parsers_files.push(property.text()?.to_owned());
        }
    }
    let expanded = reader.document.sections.len();
    for name in parsers_files {
        reader.load_parsers(&name)?;
    }
    reader.expand_from(expanded);
    Ok(Some(reader.document))
}

struct Reader<'a> {
    shipper: &'a Shipper<'a>,
    /// A relative path is tried in the working folder, and then beside the main file.
    folders: [String; 2],
    seen: BTreeSet<String>,
    /// The variables that the files set. They hold everywhere, and win over the environment.
    set: BTreeMap<String, String>,
    document: Document,
}

impl Reader<'_> {
    fn load(&mut self, path: &str, depth: usize) -> Result<()> {
        if !self.seen.insert(path.to_owned()) {
            return Ok(());
        }
        let text = self.shipper.files.get(path).copied().unwrap_or_default();
        for item in items(path, text)? {
            match item {
                Item::Section(section) => self.document.sections.push(section),
                Item::Set(name, value) => {
                    self.set.insert(name, value);
                }
                Item::Include(line, _) if depth == MAX_DEPTH => {
                    return Err(line.blocker("includes are nested too deeply"));
                }
                Item::Include(line, name) => {
                    let found = self.find(&name, Some(&join(path, "..")));
                    if found.is_empty() {
                        return Err(line.blocker("no mounted ConfigMap has this file"));
                    }
                    for path in found {
                        self.load(&path, depth + 1)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns the mounted files that a name, which may have wildcards, stands for.
    fn find(&self, name: &str, beside: Option<&str>) -> Vec<String> {
        let files = &self.shipper.files;
        let matching = |folder: &str| {
            let path = join(folder, name);
            if !name.contains('*') {
                return files.contains_key(path.as_str()).then(|| vec![path]);
            }
            let glob = GlobBuilder::new(&path).literal_separator(true).build();
            let glob = glob.ok()?.compile_matcher();
            let paths = files.keys().filter(|path| glob.is_match(path));
            let paths: Vec<_> = paths.map(|path| (*path).to_owned()).collect();
            (!paths.is_empty()).then_some(paths)
        };
        let mut folders = self.folders.iter().map(String::as_str).chain(beside);
        folders.find_map(matching).unwrap_or_default()
    }

    fn load_parsers(&mut self, name: &str) -> Result<()> {
        let is_in_image = |folder: &String| IMAGE_PARSERS.contains(&join(folder, name).as_str());
        match self.find(name, None).first() {
            Some(path) => self.load(path, 0)?,
            None if self.folders.iter().any(is_in_image) => self.document.has_image_parsers = true,
            None => self.document.has_unread_parsers = true,
        }
        Ok(())
    }

    fn expand_from(&mut self, first: usize) {
        let look_up = |name: &str| match self.set.get(name) {
            Some(value) => Some(Variable::Text(value.clone())),
            None => (self.shipper.variable)(name),
        };
        for section in &mut self.document.sections[first..] {
            variables::expand(section, &look_up);
        }
    }
}

/// Warns of a name that cannot stay as it is.
pub(crate) fn pod_name_warning(property: &Property) -> Option<Finding> {
    let message = "this holds the name of Fluent Bit's own pod; the node's name takes its place";
    (property.has_pod_name()).then(|| property.line.finding(Severity::Warning, message))
}

/// Returns the absolute path of `name` as seen from `folder`, without `.` and `..`.
fn join(folder: &str, name: &str) -> String {
    let folder = if name.starts_with('/') { "" } else { folder };
    let mut parts = Vec::new();
    for part in folder.split('/').chain(name.split('/')) {
        match part {
            "" | "." => {}
            ".." => {
                parts.pop();
            }
            _ => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}
