//! Which files make up one log: the live ones and their rotated siblings, oldest first.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use globset::{GlobBuilder, GlobSet};
use regex::Regex;
use walkdir::WalkDir;

use super::fingerprint::{FileStat, ListedFile};

/// Names the live files of one log, by a path or by a glob.
#[derive(Clone, Debug)]
pub enum LogFiles {
    File(PathBuf),
    Glob(PathGlob),
}

/// A `file_path` of the configuration, which may have wildcards.
#[derive(Clone, Debug)]
pub struct PathGlob {
    /// The longest leading path without a wildcard.
    base: PathBuf,
    depth: usize,
    /// `rest` is what follows `base`, and `matcher` is its compiled form.
    rest: String,
    matcher: GlobSet,
    /// Files whose names match this are left out.
    blacklist: Option<Regex>,
}

impl PathGlob {
    pub fn new(path: &Path, blacklist: Option<Regex>) -> Result<Self, globset::Error> {
        let is_literal = |path: &&Path| !path.to_string_lossy().contains(['*', '?', '[', '{']);
        let base = path
            .ancestors()
            .skip(1)
            .find(is_literal)
            .unwrap_or(Path::new(""));
        let parts: Vec<_> = path
            .strip_prefix(base)
            .unwrap_or(path)
            .iter()
            .map(OsStr::to_string_lossy)
            .collect();
        // The CloudWatch agent's `**.log` means any depth.
        let deep = |part: &str| {
            part.strip_prefix("**")
                .filter(|end| !end.is_empty())
                .map(|end| format!("**/*{end}"))
        };
        let rest = parts
            .iter()
            .map(|part| deep(part).unwrap_or_else(|| part.to_string()))
            .collect::<Vec<_>>()
            .join("/");
        let depth = if rest.contains("**") {
            usize::MAX
        } else {
            parts.len()
        };
        let glob = GlobBuilder::new(&rest)
            .literal_separator(true)
            .case_insensitive(cfg!(windows))
            .build()?;
        Ok(Self {
            base: base.to_owned(),
            depth,
            rest,
            matcher: GlobSet::new([glob])?,
            blacklist,
        })
    }

    fn matches(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        path.strip_prefix(&self.base)
            .is_ok_and(|rest| self.matcher.is_match(rest))
            && !self
                .blacklist
                .as_ref()
                .is_some_and(|blacklist| blacklist.is_match(&name))
    }

    fn candidates(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in WalkDir::new(&self.base).min_depth(1).max_depth(self.depth) {
            match entry {
                Ok(entry) => paths.push(entry.into_path()),
                Err(error) if error.depth() == 0 => return if_missing(Err(error.into())),
                // One unreadable folder below must not hide the others.
                Err(_) => {}
            }
        }
        Ok(paths)
    }

    /// Returns the paths that the matching logs have, or had before they were rotated.
    pub fn live_paths(&self) -> io::Result<Vec<PathBuf>> {
        let listed_files = LogFiles::Glob(self.clone()).list()?;
        let live = |path: PathBuf| {
            unrotated(&path)
                .map(|(live, _)| live)
                .filter(|live| self.matches(live))
                .unwrap_or(path)
        };
        Ok(listed_files
            .into_iter()
            .map(|listed| live(listed.path))
            .collect())
    }
}

impl LogFiles {
    /// Lists the live files and their rotated siblings, oldest first.
    pub fn list(&self) -> io::Result<Vec<ListedFile>> {
        let paths = match self {
            Self::File(path) => if_missing(entries(path.parent().unwrap_or(path)))?,
            Self::Glob(pattern) => pattern.candidates()?,
        };
        Ok(self.select(&paths))
    }

    /// Picks this log's files out of `paths`, and puts them in that order.
    pub(super) fn select(&self, paths: &[PathBuf]) -> Vec<ListedFile> {
        let all: HashSet<&PathBuf> = paths.iter().collect();
        let mut listed_files = Vec::new();
        for path in paths {
            let rotations = unrotated(path)
                .filter(|(live, _)| self.has(live))
                .map(|(_, rotations)| rotations);
            // While `x` exists, `x.gz` is either a copy of it or still being written.
            let twin = || {
                path.extension() == Some("gz".as_ref()) && all.contains(&path.with_extension(""))
            };
            if (rotations.is_none() && !self.has(path)) || twin() {
                continue;
            }
            // A file that cannot be examined is still listed, so that opening it reports why.
            let metadata = if_missing(fs::metadata(path).map(Some));
            let stat = metadata.map(|found| {
                found
                    .filter(fs::Metadata::is_file)
                    .as_ref()
                    .map(FileStat::from)
            });
            if let Some(stat) = stat.unwrap_or(Some(FileStat::default())) {
                let age = rotations.map_or((true, Reverse(0), stat.modified), |number| {
                    (false, Reverse(number), None)
                });
                listed_files.push((
                    age,
                    ListedFile {
                        path: path.clone(),
                        stat,
                        rotated: rotations.is_some(),
                    },
                ));
            }
        }
        listed_files.sort_by(|(age, listed), (other_age, other)| {
            (age, &listed.path).cmp(&(other_age, &other.path))
        });
        listed_files.into_iter().map(|(_, listed)| listed).collect()
    }

    fn has(&self, path: &Path) -> bool {
        match self {
            Self::File(live) => live == path,
            Self::Glob(pattern) => pattern.matches(path),
        }
    }
}

impl fmt::Display for LogFiles {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => write!(formatter, "{}", path.display()),
            Self::Glob(pattern) => {
                write!(formatter, "{}", pattern.base.join(&pattern.rest).display())
            }
        }
    }
}

pub fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect()
}

/// Treats a file or folder that does not exist as empty.
pub fn if_missing<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        outcome => outcome,
    }
}

/// For a rotated file such as `x.log.20261225-120000.gz`, `x.log-20261225` or `x.log.2`, returns
/// the live path and the number of rotations. That number is 0 for a dated name, since dated names
/// sort by themselves.
pub fn unrotated(path: &Path) -> Option<(PathBuf, u32)> {
    let name = path.file_name()?.to_str()?;
    let name = name.strip_suffix(".gz").unwrap_or(name);
    let (start, end) = name.rsplit_once('.').unwrap_or((name, name));
    let is_suffix = |text: &str| {
        !text.is_empty()
            && text
                .bytes()
                .all(|byte| byte.is_ascii_digit() || b"-_T".contains(&byte))
    };
    let (live, suffix) = if is_suffix(end) && start != name {
        (start, end)
    } else {
        name.rsplit_once('-')
            .filter(|(_, date)| date.len() >= 8 && is_suffix(date))?
    };
    let rotations = if suffix.len() < 5 {
        suffix.parse().unwrap_or(0)
    } else {
        0
    };
    Some((path.with_file_name(live), rotations))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(names: &[&str], listing: impl Fn(&Path) -> LogFiles) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("sub")).unwrap();
        names
            .iter()
            .for_each(|name| fs::write(folder.path().join(name), "").unwrap());
        let listed_files = listing(folder.path()).list().unwrap();
        listed_files
            .iter()
            .map(|listed| {
                listed
                    .path
                    .file_name()
                    .unwrap()
                    .to_string_lossy()
                    .into_owned()
            })
            .collect()
    }

    #[test]
    fn a_kubelet_folder_is_listed_oldest_first_without_half_written_files() {
        let wanted = [
            "0.log.20260101-000000.gz",
            "0.log.20260101-000010",
            "0.log.20260101-000020",
            "0.log",
        ];
        let others = [
            "0.log.20260101-000010.gz",
            "0.log.20260101-000020.tmp",
            "1.log",
            "10.log",
        ];
        assert_eq!(
            listed(&[wanted, others].concat(), |folder| LogFiles::File(
                folder.join("0.log")
            )),
            wanted
        );
    }

    #[test]
    fn patterns_take_logrotate_siblings_and_honour_depth_and_blacklist() {
        let names = [
            "a.log.10.gz",
            "a.log.2",
            "a.log-20260101",
            "a.log",
            "skip.log",
            "skip.log.1",
            "a.txt",
            "sub/b.log",
        ];
        let pattern = |glob: &'static str| {
            move |folder: &Path| {
                LogFiles::Glob(PathGlob::new(&folder.join(glob), Regex::new("^skip").ok()).unwrap())
            }
        };
        assert_eq!(listed(&names, pattern("*.log")), names[..4]);
        assert_eq!(listed(&names, pattern("**.log")).len(), 5);
    }
}
