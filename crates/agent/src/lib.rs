//! Ships a node's logs to CloudWatch.
