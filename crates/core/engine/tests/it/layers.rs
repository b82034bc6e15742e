//! The engine's structure, checked by reading its sources.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// One source file, without its comments, its unit tests and its white space.
struct Source {
    /// The module path, such as `["reconcilers", "binding", "restore"]`.
    module: Vec<String>,
    code: String,
}

impl Source {
    /// Returns the top-level module, or the reconciler if the file belongs to one.
    fn owner(&self) -> String {
        match &self.module[..] {
            [top, reconciler, ..] if top == "reconcilers" => format!("{top}::{reconciler}"),
            module => module[0].clone(),
        }
    }

    /// Returns the identifier after each occurrence of `prefix`, with the code that follows it.
    fn names_after<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.code.split(prefix).skip(1).map(|rest| {
            let end = rest.find(|c: char| !c.is_alphanumeric() && c != '_');
            rest.split_at(end.unwrap_or(rest.len()))
        })
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files_in(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

fn sources() -> Vec<Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |path: PathBuf| {
        let text = std::fs::read_to_string(&path).unwrap();
        let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
        let code = lines.filter(|line| !line.trim_start().starts_with("//"));
        let relative = path.strip_prefix(&root).unwrap().with_extension("");
        Source {
            module: relative
                .iter()
                .map(|part| part.to_string_lossy().into_owned())
                .collect(),
            code: code.flat_map(str::split_whitespace).collect(),
        }
    };
    files_in(&root)
        .into_iter()
        .filter(|path| *path != root.join("lib.rs"))
        .map(read)
        .collect()
}

#[test]
fn top_level_modules_form_no_import_circle() {
    let sources = sources();
    let modules: BTreeSet<_> = sources
        .iter()
        .map(|source| source.module[0].as_str())
        .collect();
    let mut imports = BTreeMap::<&str, BTreeSet<&str>>::new();
    for source in &sources {
        let importer = source.module[0].as_str();
        for (name, _) in source.names_after("crate::") {
            // A re-export of lib.rs, or a group such as `crate::{a, b}`, would hide an import from
            // this test.
            assert!(
                modules.contains(name),
                "{:?} must import from one named module",
                source.module
            );
            if name != importer {
                imports.entry(importer).or_default().insert(name);
            }
        }
    }
    // Peel off the modules that import nothing that is left. Only a circle and its importers can
    // remain.
    while let Some(leaf) = imports
        .iter()
        .find(|(_, used)| used.iter().all(|name| !imports.contains_key(name)))
    {
        let leaf = *leaf.0;
        imports.remove(leaf);
    }
    assert!(
        imports.is_empty(),
        "there is an import circle among {imports:#?}"
    );
}

#[test]
fn no_reconciler_imports_another() {
    for source in sources()
        .iter()
        .filter(|source| source.owner().starts_with("reconcilers::"))
    {
        let to_the_list = "super::".repeat(source.module.len() - 1);
        let escapes =
            source.code.contains("crate::reconcilers") || source.code.contains(&to_the_list);
        assert!(
            !escapes,
            "{:?} reaches into the list of reconcilers",
            source.module
        );
    }
}

#[test]
fn each_signal_has_one_writer() {
    let sources = sources();
    let mut writers = BTreeMap::<&str, BTreeSet<String>>::new();
    for source in &sources {
        for (signal, _) in source
            .names_after("signals.")
            .filter(|(_, rest)| rest.starts_with(".publish("))
        {
            writers.entry(signal).or_default().insert(source.owner());
        }
    }
    assert!(
        !writers.is_empty() && writers.values().all(|owners| owners.len() == 1),
        "{writers:#?}"
    );
}

#[test]
fn only_one_module_reads_the_dry_run_flag() {
    let sources = sources();
    let readers = sources
        .iter()
        .filter(|source| source.names_after(".").any(|(name, _)| name == "dry_run"));
    assert_eq!(readers.map(Source::owner).collect::<Vec<_>>(), ["dry_run"]);
}
