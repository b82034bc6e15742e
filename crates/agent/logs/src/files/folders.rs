//! Finds a log's rotated files in its folder. The listing of a large folder is shared, since a
//! thousand logs in one folder would otherwise each list all the others.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use joiner_agent_base::sync::lock;

const LARGE_FOLDER: usize = 64;
/// A change within the same tick of a file system's clock leaves the folder's time as it was.
const CLOCK_TICK: Duration = Duration::from_secs(2);
/// A listing that was taken within that tick is shared only this briefly.
const RACY_LIFETIME: Duration = Duration::from_millis(250);
const LIFETIME: Duration = Duration::from_secs(10);

/// The last listing of each large folder.
#[derive(Default)]
pub struct FolderCache(Mutex<HashMap<PathBuf, Listing>>);

struct Listing {
    /// The names are sorted.
    names: Vec<OsString>,
    taken: Instant,
    /// The folder's modification time just before it was listed.
    modified: Option<SystemTime>,
    racy: bool,
}

impl Listing {
    fn take(folder: &Path, modified: Option<SystemTime>) -> io::Result<Self> {
        let taken = Instant::now();
        let age = modified.and_then(|time| time.elapsed().ok());
        let mut names = fs::read_dir(folder)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(Self {
            names,
            taken,
            modified,
            racy: age.is_none_or(|age| age < CLOCK_TICK),
        })
    }

    /// A log never gets the same racy listing twice, so two scans that agree have missed no rename.
    fn serves(&self, modified: Option<SystemTime>, last_listed: Option<Instant>) -> bool {
        let lifetime = if self.racy { RACY_LIFETIME } else { LIFETIME };
        modified.is_some()
            && modified == self.modified
            && self.taken.elapsed() < lifetime
            && (!self.racy || last_listed < Some(self.taken))
    }

    fn namesakes(&self, live: &Path) -> Vec<PathBuf> {
        let prefix = live.file_name().unwrap_or_default();
        let first = self.names.partition_point(|name| **name < *prefix);
        self.names[first..]
            .iter()
            .take_while(|name| (name.as_encoded_bytes()).starts_with(prefix.as_encoded_bytes()))
            .map(|name| live.with_file_name(name))
            .collect()
    }
}

impl FolderCache {
    /// Returns the paths in the folder of `live` whose names begin with its name. `last_listed` is
    /// when the same log last got an answer.
    pub fn namesakes(&self, live: &Path, last_listed: Option<Instant>) -> io::Result<Vec<PathBuf>> {
        let folder = live.parent().unwrap_or(live);
        let mut listings = lock(&self.0);
        let mut modified = None;
        if let Some(listing) = listings.get(folder) {
            modified = fs::metadata(folder).and_then(|found| found.modified()).ok();
            if listing.serves(modified, last_listed) {
                return Ok(listing.namesakes(live));
            }
            listings.remove(folder);
        }
        let listing = Listing::take(folder, modified)?;
        let paths = listing.namesakes(live);
        if listing.names.len() >= LARGE_FOLDER {
            listings.retain(|_, other| other.taken.elapsed() < LIFETIME);
            listings.insert(folder.to_owned(), listing);
        }
        Ok(paths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_listing_gives_each_log_its_own_files_and_hides_no_rename() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        for number in 0..LARGE_FOLDER {
            fs::write(path(&format!("{number}.log")), "").unwrap();
        }
        let cache = FolderCache::default();
        for name in ["1.log", "10.log", "9.log"] {
            assert_eq!(cache.namesakes(&path(name), None).unwrap(), [path(name)]);
        }
        let last_listed = Some(Instant::now());
        fs::rename(path("9.log"), path("9.log.1")).unwrap();
        let found = cache.namesakes(&path("9.log"), last_listed).unwrap();
        assert_eq!(found, [path("9.log.1")]);
    }

    #[test]
    fn a_listing_serves_until_its_folder_changes() {
        let folder = tempfile::tempdir().unwrap();
        let long_ago = Some(SystemTime::UNIX_EPOCH);
        let mut listing = Listing::take(folder.path(), long_ago).unwrap();
        // A listing from the future does not expire while the test runs.
        listing.taken += Duration::from_secs(3600);
        assert!(listing.serves(long_ago, Some(listing.taken)));
        assert!(!listing.serves(Some(SystemTime::now()), None));
    }
}
