//! Which files make up one log: the live ones and their rotated siblings, oldest first.

mod links;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::SystemTime;
use std::{fmt, fs, io};

use globset::{GlobBuilder, GlobSet};
use regex::Regex;

use self::links::reroot;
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
    /// Absolute links lead to places under this folder, where the node's file system is mounted.
    pub root: PathBuf,
    warned: Arc<Once>,
}

/// A file by the path that a pattern sees, and by the path at which the agent can open it.
struct FoundFile {
    named: PathBuf,
    real: PathBuf,
    is_link: bool,
}

/// Orders files: rotated ones by their number, and then live ones by their last write.
type Age = (bool, Reverse<u32>, Option<SystemTime>);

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
            root: PathBuf::new(),
            warned: Arc::new(Once::new()),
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

    /// Returns what lies below the base, down to the pattern's depth.
    fn candidates(&self) -> io::Result<Vec<FoundFile>> {
        let mut found = Vec::new();
        let mut folders = vec![(self.base.clone(), reroot(&self.root, &self.base), 1)];
        while let Some((named, real, depth)) = folders.pop() {
            let entries = match fs::read_dir(real) {
                Ok(entries) => entries,
                Err(error) if depth == 1 => return if_missing(Err(error)),
                // One unreadable folder below must not hide the others.
                Err(_) => continue,
            };
            for entry in entries.flatten() {
                let Ok(kind) = entry.file_type() else {
                    continue;
                };
                let is_link = kind.is_symlink();
                let named = named.join(entry.file_name());
                let mut real = entry.path();
                if is_link {
                    real = reroot(&self.root, &real);
                }
                // With `**`, a link to a folder could lead in a circle.
                let enters = kind.is_dir() || is_link && self.depth < usize::MAX;
                if enters && depth < self.depth {
                    folders.push((named.clone(), real.clone(), depth + 1));
                }
                found.push(FoundFile {
                    named,
                    real,
                    is_link,
                });
            }
        }
        Ok(found)
    }

    /// Lists the matching files and their rotated siblings. A link's are beside its target.
    fn aged(&self) -> io::Result<Vec<(Age, PathBuf, ListedFile)>> {
        let candidates = self.candidates()?;
        let mut files = aged(&candidates, |path| self.matches(path));
        for FoundFile {
            named,
            real,
            is_link,
        } in &candidates
        {
            if !is_link || named == real || !self.matches(named) {
                continue;
            }
            if !real.parent().is_some_and(Path::exists) {
                self.warned.call_once(|| {
                    let [link, target] = [named, real].map(|path| path.display());
                    tracing::warn!("{link} leads to {target}, which is not there; is it mounted?");
                });
            } else {
                let paths = entries(real.parent().unwrap_or(real)).unwrap_or_default();
                let siblings = aged_siblings(real, &paths).into_iter();
                let rotated = siblings.filter(|(.., listed)| listed.rotated);
                files.extend(rotated.map(|(age, _, listed)| (age, named.clone(), listed)));
            }
        }
        Ok(files)
    }

    /// Returns the paths that the matching logs have, or had before they were rotated, each with
    /// the path at which the agent can open it.
    pub fn live_paths(&self) -> io::Result<Vec<(PathBuf, PathBuf)>> {
        let live = |(_, path, _): (Age, PathBuf, ListedFile)| {
            let named = unrotated(&path)
                .map(|(live, _)| live)
                .filter(|live| self.matches(live))
                .unwrap_or(path);
            let real = reroot(&self.root, &named);
            (named, real)
        };
        Ok(self.aged()?.into_iter().map(live).collect())
    }
}

impl LogFiles {
    /// Lists the live files and their rotated siblings, oldest first.
    pub fn list(&self) -> io::Result<Vec<ListedFile>> {
        Ok(match self {
            Self::File(path) => {
                let paths = if_missing(entries(path.parent().unwrap_or(path)))?;
                rotations_of(path, &paths)
            }
            Self::Glob(pattern) => oldest_first(pattern.aged()?),
        })
    }
}

/// Picks one live file and its rotations out of `paths`, oldest first.
pub(super) fn rotations_of(live: &Path, paths: &[PathBuf]) -> Vec<ListedFile> {
    oldest_first(aged_siblings(live, paths))
}

fn oldest_first(mut files: Vec<(Age, PathBuf, ListedFile)>) -> Vec<ListedFile> {
    files.sort_by(|(age, _, listed), (other_age, _, other)| {
        (age, &listed.path).cmp(&(other_age, &other.path))
    });
    // A pattern may match both a link and its target.
    let mut seen = HashSet::new();
    let files = files.into_iter().map(|(.., listed)| listed);
    files
        .filter(|listed| seen.insert(listed.path.clone()))
        .collect()
}

fn aged_siblings(live: &Path, paths: &[PathBuf]) -> Vec<(Age, PathBuf, ListedFile)> {
    let found = |path: &PathBuf| FoundFile {
        named: path.clone(),
        real: path.clone(),
        is_link: false,
    };
    let candidates: Vec<_> = paths.iter().map(found).collect();
    aged(&candidates, |path| path == live)
}

/// Picks the live files and their rotations, each with its age and the path that it was found by.
fn aged(
    candidates: &[FoundFile],
    is_live: impl Fn(&Path) -> bool,
) -> Vec<(Age, PathBuf, ListedFile)> {
    let all: HashSet<&PathBuf> = candidates.iter().map(|found| &found.named).collect();
    let mut listed_files = Vec::new();
    for FoundFile {
        named: path, real, ..
    } in candidates
    {
        let rotations = unrotated(path)
            .filter(|(live, _)| is_live(live))
            .map(|(_, rotations)| rotations);
        // While `x` exists, `x.gz` is either a copy of it or still being written.
        let twin =
            || path.extension() == Some("gz".as_ref()) && all.contains(&path.with_extension(""));
        if (rotations.is_none() && !is_live(path)) || twin() {
            continue;
        }
        // A file that cannot be examined is still listed, so that opening it reports why.
        let metadata = if_missing(fs::metadata(real).map(Some));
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
                path.clone(),
                ListedFile {
                    path: real.clone(),
                    stat,
                    rotated: rotations.is_some(),
                },
            ));
        }
    }
    listed_files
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
