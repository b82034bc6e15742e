//! Converts SDK errors to [`CloudError`]s, which are sorted by what a caller can do about them.

use std::error::Error;

use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::SdkError;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use joiner_model::cloud::{CloudError, ErrorKind};

/// The result of anything that calls AWS.
pub(crate) type Result<T, E = CloudError> = std::result::Result<T, E>;

pub(crate) fn failed<E: ProvideErrorMetadata + Error + 'static>(
    error: SdkError<E, HttpResponse>,
) -> CloudError {
    let status = error
        .raw_response()
        .map(|response| response.status().as_u16());
    match (error.code(), status) {
        (Some(code), Some(status)) => from_code(code, error.message().unwrap_or_default(), status),
        _ => CloudError::new(ErrorKind::Unavailable, "NoAnswer", causes(&error)),
    }
}

pub(crate) fn from_code(code: &str, message: &str, status: u16) -> CloudError {
    let has = |parts: &[&str]| parts.iter().any(|part| code.contains(part));
    let kind = if has(&["Throttl", "RequestLimitExceeded", "TooManyRequests"]) || status == 429 {
        ErrorKind::Throttled
    } else if status >= 500
        || has(&[
            "RequestTimeout",
            "InternalError",
            "Unavailable",
            "RequestExpired",
            "ExpiredToken",
        ])
    {
        ErrorKind::Unavailable
    } else if has(&["AccessDenied", "Unauthorized", "AuthFailure"]) || [401, 403].contains(&status)
    {
        ErrorKind::Denied
    } else if has(&["NotFound", "NoSuchEntity", "NonExistent", "DoesNotExist"]) {
        ErrorKind::NotFound
    } else {
        ErrorKind::Invalid
    };
    // The rest of the message is a long blob that only `sts:DecodeAuthorizationMessage` can read.
    let message = message
        .split("Encoded authorization failure message")
        .next()
        .unwrap_or(message);
    CloudError::new(kind, code, message.trim_end())
}

/// Whether the same call may succeed in a moment.
pub(crate) fn is_transient(error: &CloudError) -> bool {
    matches!(error.kind, ErrorKind::Throttled | ErrorKind::Unavailable)
}

/// Whether the message of a denial leaves it open that the instance type is what a policy forbids.
/// IAM checks `ec2:InstanceType` on the instance, so a denial on any other resource is not about it.
pub(crate) fn may_deny_type(message: &str) -> bool {
    !message.contains("on resource") || message.contains(":instance/")
}

/// Turns a "not found" error into `None`.
pub(crate) fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn invalid(code: &str, message: impl Into<String>) -> CloudError {
    CloudError::new(ErrorKind::Invalid, code, message)
}

fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sorts_codes() {
        for (code, status, kind) in [
            ("RequestLimitExceeded", 503, ErrorKind::Throttled),
            ("ThrottlingException", 400, ErrorKind::Throttled),
            ("InternalError", 500, ErrorKind::Unavailable),
            ("RequestExpired", 400, ErrorKind::Unavailable),
            ("UnauthorizedOperation", 403, ErrorKind::Denied),
            ("AccessDeniedException", 400, ErrorKind::Denied),
            (
                "InvalidLaunchTemplateName.NotFoundException",
                400,
                ErrorKind::NotFound,
            ),
            ("NoSuchEntity", 404, ErrorKind::NotFound),
            ("VcpuLimitExceeded", 400, ErrorKind::Invalid),
        ] {
            assert_eq!(from_code(code, "", status).kind, kind, "{code}");
        }
    }

    #[test]
    fn drops_the_encoded_part_of_a_denial() {
        let error = from_code(
            "UnauthorizedOperation",
            "Not you. Encoded authorization failure message: xyz",
            403,
        );
        assert_eq!(error.message, "Not you.");
    }
}
