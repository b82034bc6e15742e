//! The errors of calls to the API server, and the time limit on those calls.

use std::time::Duration;

/// The server itself gives up on a request after a minute.
const CALL_TIMEOUT: Duration = Duration::from_secs(65);

/// Why a call to the API server failed.
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Error {
    #[error("no usable kubeconfig: {0}")]
    Config(String),
    /// The server answered with this HTTP error status.
    #[error("{message}")]
    Refused { code: u16, message: String },
    /// No answer came, so the call may or may not have taken effect.
    #[error("{0}")]
    NoAnswer(String),
}

impl Error {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// For a list or a watch, says whether the server does not know the kind, as when a CRD is
    /// absent.
    pub fn is_not_served(&self) -> bool {
        self.code() == Some(404)
    }

    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        if let kube::Error::Api(status) = error {
            return Self::Refused {
                code: status.code,
                message: status.message.trim().to_owned(),
            };
        }
        // Only the innermost cause tells a refused connection from a bad certificate.
        let causes =
            std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
        let outer = error.to_string();
        let inner = causes.last().map(ToString::to_string).unwrap_or_default();
        Self::NoAnswer(if outer.contains(&inner) {
            outer
        } else {
            format!("{outer}: {inner}")
        })
    }
}

/// Gives up on a call that the server has not answered within its own time limit.
pub async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    match tokio::time::timeout(CALL_TIMEOUT, call).await {
        Ok(result) => Ok(result?),
        Err(_) => Err(Error::NoAnswer(format!(
            "no answer in {} s",
            CALL_TIMEOUT.as_secs()
        ))),
    }
}
