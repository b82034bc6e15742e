//! Reads manifests from files, folders and standard input.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use joiner_k8s_manifests::{MAX_FILE_BYTES, Manifests};
use walkdir::{DirEntry, WalkDir};

pub fn read_into(paths: &[PathBuf], manifests: &mut Manifests) -> Result<()> {
    let mut seen = HashSet::new();
    for path in paths {
        if path == Path::new("-") {
            manifests
                .read("<stdin>", io::stdin().lock())
                .context("cannot read standard input")?;
            continue;
        }
        for file in files_at(path)? {
            // A file may be named both by itself and through its folder.
            if seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())) {
                read(&file, manifests)
                    .with_context(|| format!("cannot read {}", file.display()))?;
            }
        }
    }
    Ok(())
}

fn read(path: &Path, manifests: &mut Manifests) -> Result<()> {
    let file = File::open(path)?;
    ensure!(
        file.metadata()?.len() <= MAX_FILE_BYTES,
        "it is larger than the limit of {} GiB",
        MAX_FILE_BYTES >> 30
    );
    Ok(manifests.read(&path.display().to_string(), file)?)
}

/// Returns the file itself, or for a folder every manifest below it, sorted by name.
fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let is_visible = |entry: &DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(path)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_visible)
    {
        let file = entry
            .with_context(|| format!("cannot read {}", path.display()))?
            .into_path();
        let is_named = |ending: &str| {
            file.extension()
                .is_some_and(|own| own.eq_ignore_ascii_case(ending))
        };
        if ["yaml", "yml", "json"].into_iter().any(is_named) && file.is_file() {
            files.push(file);
        }
    }
    if files.is_empty() {
        bail!("{} holds no .yaml, .yml or .json file", path.display());
    }
    Ok(files)
}
