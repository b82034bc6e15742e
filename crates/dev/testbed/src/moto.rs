//! Runs moto, a Python mock of AWS.

use std::process::Command;

use tempfile::TempDir;

use crate::process::serve;
use crate::{Process, http_get, tool};

/// A running moto server, which is killed when this is dropped.
pub struct Moto {
    process: Process,
    port: u16,
    _folder: TempDir,
}

impl Moto {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts moto with environment variables of its own, such as `MOTO_AMIS_PATH`.
    pub fn start_with(variables: &[(&str, &str)]) -> Self {
        let bin = tool("moto");
        let folder = TempDir::new().expect("a temporary folder");
        let start = |port: u16| {
            let mut command = Command::new(bin.join("moto_server"));
            command.args(["-H", "127.0.0.1", "-p", &port.to_string()]);
            command
                .envs(aws_variables(&format!("http://127.0.0.1:{port}")))
                .envs(variables.iter().copied());
            Process::spawn(&mut command, &folder.path().join("moto.log"))
        };
        let (process, port) = serve("moto", start, |port| {
            matches!(http_get(port, "/moto-api/"), Some((200, _)))
        });
        Self {
            process,
            port,
            _folder: folder,
        }
    }

    /// Returns the server's URL, `http://127.0.0.1:PORT`.
    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn log(&self) -> String {
        self.process.log()
    }
}

/// Returns the variables that keep an AWS SDK on `endpoint`, with dummy keys and none of the user's
/// own settings.
pub fn aws_variables(endpoint: &str) -> Vec<(&'static str, String)> {
    [
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_ACCESS_KEY_ID", "test"),
        ("AWS_SECRET_ACCESS_KEY", "test"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
    ]
    .map(|(name, value)| (name, value.to_owned()))
    .into()
}
