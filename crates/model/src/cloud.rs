//! Calls to the cloud and their replies, as data.
