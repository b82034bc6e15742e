//! Child processes that do not outlive their test.

use std::fs::{self, File};
use std::net::{TcpListener, UdpSocket};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A running program. It is killed when this is dropped, and when the test process dies in any way.
pub struct Process {
    child: Child,
    /// A shell that kills the child once its own standard input, which only the test process holds
    /// open, is closed.
    watchdog: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command` with both of its outputs appended to the file `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let file = File::options()
            .create(true)
            .append(true)
            .open(log)
            .expect("the log file opens");
        command
            .stdout(file.try_clone().expect("the log file clones"))
            .stderr(file);
        let mut process = Self::spawn_on_terminal(command);
        process.log = log.to_owned();
        process
    }

    /// Starts `command` with its outputs left as they are, and so with no log.
    pub fn spawn_on_terminal(command: &mut Command) -> Self {
        command.stdin(Stdio::null());
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        let watchdog = Command::new("sh")
            .args(["-c", r#"read -r _; kill -9 "$0""#, &child.id().to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("sh runs");
        Self {
            child,
            watchdog,
            log: PathBuf::new(),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns how the program ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().expect("the child can be waited for");
        if status.is_some() {
            // The child's process id is free for reuse, so the watchdog must not kill it.
            let _ = self.watchdog.kill();
        }
        status
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal)
            .expect("the child takes signals");
    }

    /// Sends SIGTERM, as a kubelet would, and waits until the program has stopped.
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        crate::eventually("the process to stop", || self.exit_status())
    }

    /// Returns all that the program has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self, lines: usize) -> String {
        let log = self.log();
        let all: Vec<&str> = log.lines().collect();
        all[all.len().saturating_sub(lines)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        for process in [&mut self.watchdog, &mut self.child] {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

/// Returns a loopback port that was free a moment ago for TCP and UDP, and that this process has
/// not given out lately.
pub fn free_port() -> u16 {
    // These are below the kernel's ephemeral ports, so that no connection takes one before its
    // server starts.
    const PORTS: Range<u32> = 11_000..32_000;
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(PORTS)));
    let candidates = PORTS
        .map(|_| PORTS.start + NEXT.fetch_add(1, Ordering::Relaxed) % (PORTS.end - PORTS.start));
    let is_free = |port: &u16| {
        TcpListener::bind(("127.0.0.1", *port)).is_ok()
            && UdpSocket::bind(("127.0.0.1", *port)).is_ok()
    };
    candidates
        .filter_map(|port| u16::try_from(port).ok())
        .find(is_free)
        .expect("a loopback port is free")
}

/// Starts a server on a free port and waits until `ready`. Another process may take the port first,
/// so a server that exits is tried again.
pub(crate) fn serve(
    name: &str,
    mut start: impl FnMut(u16) -> Process,
    ready: impl Fn(u16) -> bool,
) -> (Process, u16) {
    let mut log = String::new();
    for _ in 0..3 {
        let port = free_port();
        let mut process = start(port);
        let started = crate::eventually(&format!("{name} to start"), || {
            match process.exit_status() {
                Some(_) => Some(false),
                None => ready(port).then_some(true),
            }
        });
        if started {
            return (process, port);
        }
        log = process.log_tail(20);
    }
    panic!("{name} does not start:\n{log}");
}
