//! Which files make up one log: the live ones and their rotated siblings, oldest first.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use globset::{GlobBuilder, GlobSet};
use regex::Regex;
use walkdir::WalkDir;

use super::segment::{Place, Stamp};

#[derive(Clone, Debug)]
pub enum Listing {
    File(PathBuf),
    Pattern(Pattern),
}

#[derive(Clone, Debug)]
pub struct Pattern {
    /// The longest leading path without a wildcard.
    base: PathBuf,
    depth: usize,
    /// What follows `base`, as text and compiled.
    rest: String,
    matcher: GlobSet,
    /// Names to leave out.
    blacklist: Option<Regex>,
}

impl Pattern {
    pub fn new(path: &Path, blacklist: Option<Regex>) -> Result<Self, globset::Error> {
        let is_literal = |path: &&Path| !path.to_string_lossy().contains(['*', '?', '[', '{']);
        let base = path.ancestors().skip(1).find(is_literal).unwrap_or(Path::new(""));
        let parts: Vec<_> = path.strip_prefix(base).unwrap_or(path).iter().map(OsStr::to_string_lossy).collect();
        // The CloudWatch agent's `**.log` means any depth.
        let deep = |part: &str| part.strip_prefix("**").filter(|end| !end.is_empty()).map(|end| format!("**/*{end}"));
        let rest =
            parts.iter().map(|part| deep(part).unwrap_or_else(|| part.to_string())).collect::<Vec<_>>().join("/");
        let depth = if rest.contains("**") { usize::MAX } else { parts.len() };
        let glob = GlobBuilder::new(&rest).literal_separator(true).case_insensitive(cfg!(windows)).build()?;
        Ok(Self { base: base.to_owned(), depth, rest, matcher: GlobSet::new([glob])?, blacklist })
    }

    fn matches(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        path.strip_prefix(&self.base).is_ok_and(|rest| self.matcher.is_match(rest))
            && !self.blacklist.as_ref().is_some_and(|blacklist| blacklist.is_match(&name))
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

    /// The names that the matching logs have, or had before they were rotated.
    pub fn live_paths(&self) -> io::Result<Vec<PathBuf>> {
        let places = Listing::Pattern(self.clone()).list()?;
        let live =
            |path: PathBuf| unrotated(&path).map(|(live, _)| live).filter(|live| self.matches(live)).unwrap_or(path);
        Ok(places.into_iter().map(|place| live(place.path)).collect())
    }
}

impl Listing {
    pub fn list(&self) -> io::Result<Vec<Place>> {
        let paths = match self {
            Self::File(path) => if_missing(entries(path.parent().unwrap_or(path)))?,
            Self::Pattern(pattern) => pattern.candidates()?,
        };
        let mut places = Vec::new();
        for path in &paths {
            let generation = unrotated(path).filter(|(live, _)| self.has(live)).map(|(_, generation)| generation);
            // While `x` is there, `x.gz` is at best the same and at worst half written.
            let twin = || path.extension() == Some("gz".as_ref()) && paths.contains(&path.with_extension(""));
            if (generation.is_none() && !self.has(path)) || twin() {
                continue;
            }
            // A file that cannot be examined is listed all the same: opening it reports why.
            let metadata = if_missing(fs::metadata(path).map(Some));
            let stamp = metadata.map(|found| found.filter(fs::Metadata::is_file).as_ref().map(Stamp::from));
            if let Some(stamp) = stamp.unwrap_or(Some(Stamp::default())) {
                let age =
                    generation.map_or((true, Reverse(0), stamp.modified), |number| (false, Reverse(number), None));
                places.push((age, Place { path: path.clone(), stamp, rotated: generation.is_some() }));
            }
        }
        places.sort_by(|(age, place), (other_age, other)| (age, &place.path).cmp(&(other_age, &other.path)));
        Ok(places.into_iter().map(|(_, place)| place).collect())
    }

    fn has(&self, path: &Path) -> bool {
        match self {
            Self::File(live) => live == path,
            Self::Pattern(pattern) => pattern.matches(path),
        }
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => write!(formatter, "{}", path.display()),
            Self::Pattern(pattern) => write!(formatter, "{}", pattern.base.join(&pattern.rest).display()),
        }
    }
}

pub fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

pub fn if_missing<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        outcome => outcome,
    }
}

/// The live name of `x.log.20261225-120000.gz`, `x.log-20261225` or `x.log.2`, and how many rotations ago the last
/// kind was live. Dated names sort by themselves.
pub fn unrotated(path: &Path) -> Option<(PathBuf, u32)> {
    let name = path.file_name()?.to_str()?;
    let name = name.strip_suffix(".gz").unwrap_or(name);
    let (start, end) = name.rsplit_once('.').unwrap_or((name, name));
    let is_suffix =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || b"-_T".contains(&byte));
    let (live, suffix) = if is_suffix(end) && start != name {
        (start, end)
    } else {
        name.rsplit_once('-').filter(|(_, date)| date.len() >= 8 && is_suffix(date))?
    };
    Some((path.with_file_name(live), suffix.parse().ok().filter(|_| suffix.len() < 5).unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(names: &[&str], listing: impl Fn(&Path) -> Listing) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("sub")).unwrap();
        names.iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
        let places = listing(folder.path()).list().unwrap();
        places.iter().map(|place| place.path.file_name().unwrap().to_string_lossy().into_owned()).collect()
    }

    #[test]
    fn a_kubelet_folder_is_listed_oldest_first_without_half_written_files() {
        let wanted = ["0.log.20260101-000000.gz", "0.log.20260101-000010", "0.log.20260101-000020", "0.log"];
        let others = ["0.log.20260101-000010.gz", "0.log.20260101-000020.tmp", "1.log", "10.log"];
        assert_eq!(listed(&[wanted, others].concat(), |folder| Listing::File(folder.join("0.log"))), wanted);
    }

    #[test]
    fn patterns_take_logrotate_siblings_and_honour_depth_and_blacklist() {
        let names =
            ["a.log.10.gz", "a.log.2", "a.log-20260101", "a.log", "skip.log", "skip.log.1", "a.txt", "sub/b.log"];
        let pattern = |glob: &'static str| {
            move |folder: &Path| Listing::Pattern(Pattern::new(&folder.join(glob), Regex::new("^skip").ok()).unwrap())
        };
        assert_eq!(listed(&names, pattern("*.log")), names[..4]);
        assert_eq!(listed(&names, pattern("**.log")).len(), 5);
    }
}
