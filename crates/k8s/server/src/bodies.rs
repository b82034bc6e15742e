//! Reads the bodies of a listener's requests within one budget of memory.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use futures::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a body was not read.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum BodyError {
    #[error("the limit is {0} bytes")]
    TooLarge(usize),
    #[error("the body breaks off")]
    Broken,
    #[error("the body is too slow")]
    TooSlow,
    #[error("too many requests are being read at once")]
    NoMemory,
}

impl BodyError {
    pub fn status(self) -> StatusCode {
        match self {
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Broken => StatusCode::BAD_REQUEST,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::NoMemory => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// The memory for the bodies that are being read or worked on. It holds two of the largest.
pub struct BodyBudget {
    max_bytes: usize,
    memory: Semaphore,
}

impl BodyBudget {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            memory: Semaphore::new(2 * max_bytes),
        }
    }

    /// Reads a body, which counts against the budget until the permit is dropped.
    pub async fn read(&self, body: Body) -> Result<(Bytes, SemaphorePermit<'_>), BodyError> {
        let reserve = |bytes: usize| {
            let permit = self
                .memory
                .try_acquire_many(u32::try_from(bytes).unwrap_or(u32::MAX));
            permit.map_err(|_| BodyError::NoMemory)
        };
        let reading = async {
            let mut chunks = body.into_data_stream();
            let mut bytes = Vec::new();
            let mut held = reserve(0)?;
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(|_| BodyError::Broken)?;
                if bytes.len() + chunk.len() > self.max_bytes {
                    return Err(BodyError::TooLarge(self.max_bytes));
                }
                held.merge(reserve(chunk.len())?);
                bytes.extend_from_slice(&chunk);
            }
            Ok((bytes.into(), held))
        };
        let outcome = tokio::time::timeout(READ_TIMEOUT, reading).await;
        outcome.unwrap_or(Err(BodyError::TooSlow))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bodies_are_bounded_in_size_and_in_sum() {
        let budget = BodyBudget::new(4);
        let read = async |body: Body| budget.read(body).await.map(|(bytes, _)| bytes);
        assert_eq!(read("12345".into()).await, Err(BodyError::TooLarge(4)));
        let held = (
            budget.read("1234".into()).await,
            budget.read("1234".into()).await,
        );
        assert_eq!(read("1".into()).await, Err(BodyError::NoMemory));
        drop(held);
        assert_eq!(read("1".into()).await, Ok("1".into()));
    }
}
